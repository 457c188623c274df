"""`inspect` and diff-bench on a script that calls torch.compile."""

import json
import subprocess
import sys

import pytest

SCRIPT = """\
import torch

def gate(x, w):
    return (x @ w).sigmoid() * SCALE

SCALE = {scale}
x = torch.linspace(-1, 1, 16).view(4, 4)
torch.compile(gate, backend="fuser")(x, x.t())
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "fuser", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(SCRIPT.format(scale=2))
    return path


def test_inspect(script):
    done = run(script.parent, "inspect", script.name, "--json")
    assert done.returncode == 0, done.stderr
    (report,) = json.loads(done.stdout)["fusions"]
    assert len(report["kernels"]) == 1
    assert {(op["path"], op["line"]) for op in report["ops"]} == {(str(script), 4)}


def test_diff_bench_sees_a_changed_model(script):
    saved = run(
        script.parent, "diff-bench", "--suite", script.name, "--code-only", "--save", "a.zip"
    )
    assert saved.returncode == 0, saved.stderr
    script.write_text(SCRIPT.format(scale=3))
    done = run(script.parent, "diff-bench", "a.zip", "--code-only", "--markdown")
    assert done.returncode == 1, done.stderr
    (row,) = (line for line in done.stdout.splitlines() if line.startswith("|") and "gate" in line)
    assert "changed" in row
    assert "different" in row
