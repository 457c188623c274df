"""Every example and every block of Python in the manual runs. The site's build checks its links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import fuser
from fuser.runtime import _native

ROOT = Path(__file__).parents[2]
# test_gpt2_example.py runs the one that is left out.
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples" / "gpt2.py"})
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
PAGES_WITH_CODE = [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())]
TUTORIAL = ROOT / "docs" / "tutorial.md"
OPTIONAL = re.compile(
    r"^\s*(?:import|from) "
    r"(torch|transformers|huggingface_hub|scipy|dask|PIL|matplotlib|numba|jax)\b",
    re.MULTILINE,
)


def run(script, folder):
    for package in OPTIONAL.findall(script.read_text()):
        pytest.importorskip(package)
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs(example, tmp_path):
    assert run(example, tmp_path).strip()


def script_of(page, folder):
    """A page's blocks make one script, with each line at its place on the page."""
    text, lines = page.read_text(), []
    for block in PYTHON_BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    script = folder / f"{page.name}.py"
    script.write_text("\n".join(lines))
    return script


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda path: path.name)
def test_python_blocks_run(page, tmp_path):
    run(script_of(page, tmp_path), tmp_path)


def test_the_tutorial_quotes_what_it_prints(tmp_path, monkeypatch):
    if "avx2" not in _native.supported_isas():
        pytest.skip("needs AVX2")
    monkeypatch.setenv("FUSER_ISA", "avx2")
    output = run(script_of(TUTORIAL, tmp_path), tmp_path)
    printed = (re.sub(r"  (#|//) .*", "", line).strip() for line in output.splitlines())
    blocks = re.findall(r"^```(?:text|c|cuda)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.M)
    assert blocks
    for quoted in "".join(blocks).splitlines():
        if quoted.strip() != "...":
            pattern = ".*".join(map(re.escape, quoted.strip().split("...")))
            assert any(re.fullmatch(pattern, line) for line in printed), quoted


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_files_that_a_page_names_exist(page):
    prose = re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    folders = "fuser|tests|examples|benchmarks|codegen_templates|docs|release"
    for name in re.findall(rf"\b(?<![/.])(?:{folders})/[\w/]+\.(?:py|c|cpp|md)\b", prose):
        assert (ROOT / name).exists(), name


def test_the_api_page_has_every_public_name():
    named = re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text())
    assert set(fuser.__all__) - set(named) == {"__version__"}
