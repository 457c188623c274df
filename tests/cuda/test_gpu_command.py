"""The parts of `python -m benchmarks.gpu` that need no GPU."""

import os
import select
import sys

import pytest

gpu = pytest.importorskip("benchmarks.gpu")


def test_a_check_reports_its_exit_status():
    assert [gpu.passes([name], 60) for name in ("true", "false")] == ["passed", "failed"]


def test_a_check_that_runs_out_of_time_leaves_no_child(tmp_path):
    os.mkfifo(pipe := tmp_path / "held")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        command = ["sh", "-c", 'exec 3>"$0"; sleep 60 & wait', pipe]
        assert gpu.passes(command, 1) == "out of time"
        # The pipe ends when its last writer is gone.
        assert select.select([reader], [], [], 20)[0] and reader.read() == b""


def test_it_refuses_to_run_where_the_tests_would_all_skip(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gpu.torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="2"):
        gpu.main()
    assert "nvidia-smi" in capsys.readouterr().err
