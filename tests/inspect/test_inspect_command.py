"""`python -m fuser inspect`."""

import json
import subprocess
import sys
import zipfile

import pytest

SCRIPT = """\
# Größe
import os, sys
import numpy as np
from fuser import FusionDefinition

def negate(x):
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1]))
    return fd.execute([x])

if __name__ == "__main__":
    print("arguments", sys.argv[1:])
    os.chdir("/")
    for size in (4, 16, 8):
        negate(np.ones(size, np.float32))
    with FusionDefinition() as rows:
        rows.add_output(rows.ops.abs(rows.define_tensor([-1])))
    rows.execute([np.ones(8, np.float32)])
    rows.execute([np.ones(8, np.float32)[::2]])
"""


def inspect(folder, contents, *words):
    (folder / "model.py").write_bytes(contents)
    command = [sys.executable, "-m", "fuser", "inspect", "model.py", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_every_fusion_is_reported_whatever_the_cache_and_the_line_ends(tmp_path):
    plain = inspect(tmp_path, SCRIPT.encode(), "--json", "--args", "--size", "3")
    assert "arguments ['--size', '3']" in plain.stderr
    fusions = json.loads(plain.stdout)["fusions"]
    assert [(fusion["name"], *fusion["arguments"]) for fusion in fusions] == [
        ("negate", "float32[16]"),
        ("rows", "float32[8]"),
        ("rows #2", "float32[4] with strides [2]"),
    ]
    from_windows = SCRIPT.replace("\n", "\r\n").encode("utf-8-sig")
    warm = inspect(tmp_path, from_windows, "--json", "--html", "page.html")
    assert (warm.returncode, warm.stdout) == (0, plain.stdout)
    assert "define_tensor" in (tmp_path / "page.html").read_text()


def test_a_script_that_fails_is_reported_as_far_as_it_ran(tmp_path):
    done = inspect(tmp_path, (SCRIPT + "    1 / 0\n").encode(), "--target", "cuda")
    assert done.returncode == 1 and "__global__" in done.stdout
    assert "ZeroDivisionError" in done.stderr and "runpy" not in done.stderr


def test_a_kernel_that_kills_the_process_is_named_and_shown(tmp_path):
    crash = """
    import fuser

    @fuser.custom_op
    def stray(ctx, x):
        return {"y": (x.dtype, x.shape)}

    stray.register("c")(lambda ctx: ctx.kernel("*(volatile int *)8 = 0;"))

    @fuser.jit
    def broken(x):
        return stray(x)

    print("ran", flush=True)
    broken(np.ones(3))
"""
    done = inspect(tmp_path, (SCRIPT + crash).encode(), "--json")
    printed = json.loads(done.stdout)
    assert [each["name"] for each in printed["fusions"]] == ["negate", "rows", "rows #2", "broken"]
    assert "volatile" in printed["fusions"][-1]["kernels"][0]["source"]
    (error,) = printed["errors"]
    assert "Segmentation fault" in error and "running broken(float64[3])" in error
    assert done.returncode == 1 and done.stderr.count("ran\n") == 1


def test_piped_lines_are_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    (kernel,) = json.loads(inspect(tmp_path, SCRIPT.encode(), "--json").stdout)["fusions"][0][
        "kernels"
    ]
    printed = inspect(tmp_path, SCRIPT.encode(), "--source").stdout.splitlines()
    assert {f"  {line}".rstrip() for line in kernel["source"].splitlines()} <= set(printed)
    assert max(map(len, printed)) < 300


def test_a_program_of_our_own_cites_its_line_and_not_pythons(tmp_path):
    command = [sys.executable, "-m", "fuser", "diff-bench", "--suite", "softmax", "--size", "S"]
    subprocess.run([*command, "--code-only", "--save", "a.zip"], cwd=tmp_path, check=True)
    manifest = zipfile.ZipFile(tmp_path / "a.zip").read("manifest.json")
    assert b"programs.py:" in manifest and b"runpy" not in manifest


def test_a_request_to_stop_reaches_the_script(tmp_path):
    script = b"import os, time; os.kill(os.getppid(), 15); time.sleep(100)"
    done = inspect(tmp_path, script)
    assert (done.returncode, done.stdout) == (143, "")


def test_a_script_with_no_fusion(tmp_path):
    done = inspect(tmp_path, b"raise SystemExit(0)")
    assert (done.returncode, done.stdout) == (0, "The script ran no fusion.\n")


@pytest.mark.parametrize("words", [["--html", "no/page.html"], ["--time", "--target", "cuda"]])
def test_misuse_is_refused_before_the_script_runs(tmp_path, words):
    done = inspect(tmp_path, b"print('ran')", *words)
    assert (done.returncode, done.stdout) == (2, "") and words[0] in done.stderr
