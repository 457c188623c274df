"""Every example runs, and so does every block of Python in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# test_gpt2_example.py runs the one that is left out.
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples" / "gpt2.py"})
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
    if PYTHON_BLOCK.search(page.read_text())
]
OPTIONAL = re.compile(
    r"^\s*(?:import|from) (torch|transformers|huggingface_hub|scipy|dask|PIL)\b", re.MULTILINE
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


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_python_blocks_run(page, tmp_path):
    """A page's blocks make one script, with each line at its place on the page."""
    text, lines = page.read_text(), []
    for block in PYTHON_BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    script = tmp_path / f"{page.name}.py"
    script.write_text("\n".join(lines))
    run(script, tmp_path)
