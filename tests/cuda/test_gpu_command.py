"""`python -m benchmarks.gpu`, with the CPU in the place of its GPU."""

import json
import os
import select
import sys

import pytest

command = pytest.importorskip("benchmarks.gpu.__main__")
checks, kernels, report, training = (
    command.checks,
    command.kernels,
    command.report,
    command.training,
)


def test_a_check_reports_its_exit_status():
    assert [checks.passes([name], 60) for name in ("true", "false")] == ["passed", "failed"]


def test_a_check_that_runs_out_of_time_leaves_no_child(tmp_path):
    os.mkfifo(pipe := tmp_path / "held")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert checks.passes(["sh", "-c", 'exec 3>"$0"; sleep 60 & wait', pipe], 1) == "out of time"
        # The pipe ends when its last writer is gone.
        assert select.select([reader], [], [], 20)[0] and reader.read() == b""


def test_it_refuses_to_run_where_the_tests_would_all_skip(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command.torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert "nvidia-smi" in capsys.readouterr().err


def test_the_page_holds_the_stored_figures():
    results = json.loads(command.RESULTS.read_text()) if command.RESULTS.exists() else {}
    page = command.PAGE.read_text()
    assert report.render(results) in page


def test_figures_are_stored_as_they_come_and_a_failure_costs_only_its_own(monkeypatch, tmp_path):
    path, stored = tmp_path / "gpu.json", []

    def train(model, backend, seconds):
        stored.append(json.loads(path.read_text()))
        if (model, backend) == ("Llama", "fuser"):
            raise RuntimeError("no room")
        return {"step": 2 if backend == "fuser" else 4, "first": 1 if backend == "fuser" else 10}

    for timer in ("device_seconds", "host_seconds"):
        monkeypatch.setattr(kernels, timer, lambda call: (call(), 1e-5)[1])
    for name, value in {"DEVICE": "cpu", "ROW_LENGTHS": (65,), "ROW_ELEMENTS": 200}.items():
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(command.torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(training, "measure", train)
    results = {"gpu": "mock", "torch": "2"} | {part: {} for part in command.PARTS}
    small = command.WORKLOADS["add_alpha"]
    monkeypatch.setitem(vars(small), "large", (3,) * len(small.axes))
    command.run(results, ["add_alpha", "rows", "training"], path)

    assert (len(stored[0]["rows"]), len(stored[0]["kernels"])) == (6, 1)
    assert json.loads(path.read_text()) == results
    assert results["checks"] == {"Llama, fuser": "failed: no room"}
    page = report.render(results)
    assert "step's time over Inductor's: most | 1 | 0.50 |" in page
    assert "| RMS norm, bfloat16, 65 | 10 µs | 10 µs |" in page


@pytest.mark.parametrize("model", training.MODELS)
def test_a_training_step_is_checked_against_eager(model):
    pytest.importorskip("transformers")
    figures = training.measure_here(model, "aot_eager", "cpu", (1, 48, 2, 64, 2, 8))
    assert figures["first"] > 0 and figures["step"] > 0
