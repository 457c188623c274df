"""`inspect` and diff-bench on a script that calls torch.compile."""

import json
import runpy
import subprocess
import sys

import pytest
import torch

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


TRAINING = """\
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))

@torch.compile(backend="fuser")
def loss(x):
    return model(x).sort().values[:, 0].sum()

for _ in range(2):
    loss(torch.randn(32, 8)).backward()
state = [*model.buffers(), model[0].weight.grad, torch.rand(3)]
torch.save(state, "state.pt")
"""


@pytest.mark.usefixtures("library_products")
def test_inspect_shows_whole_graphs_and_leaves_the_script_undisturbed(script, monkeypatch):
    script.write_text(TRAINING)
    done = run(script.parent, "inspect", script.name, "--json", "--html", "page.html")
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    forward, backward = printed["graphs"]
    assert [(g["kind"], g["calls"]) for g in printed["graphs"]] == [("forward", 2), ("backward", 2)]
    for graph in (forward, backward):
        assert sum(step["share"] for step in graph["steps"]) == pytest.approx(1)
    steps = forward["steps"] + backward["steps"]
    assert {s["fusion"] for s in steps if not s["reason"]} == {
        f["name"] for f in printed["fusions"]
    }
    first, *_, second = (s for s in forward["steps"] if s["reason"] == "a matrix product")
    assert (first["results"], first["operands"], first["line"]) == (["float32[32, 16]"], [], 9)
    assert forward["steps"][second["operands"][0]]["fusion"]
    assert any(step["name"].startswith("aten.sort") and step["reason"] for step in steps)
    assert "aten.addmm" in (script.parent / "page.html").read_text()

    monkeypatch.chdir(script.parent)
    watched = torch.load("state.pt")
    torch.testing.assert_close(watched, runpy.run_path(script.name)["state"], rtol=0, atol=0)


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
