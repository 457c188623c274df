"""Contenders' processes, each stopped except while it answers: idle thread pools spin."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender

_ROOT = Path(__file__).parent.parent


class ContenderError(Exception):
    """A contender gave a wrong result, raised, or died."""


class Process:
    def __init__(self, contender: Contender, caches: Path):
        self.contender = contender
        arguments = [contender.module, json.dumps(contender.options)]
        self._child = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", *arguments],
            cwd=_ROOT,
            env=contender.environment(caches),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # If we are killed, the system hangs up a stopped process in a group of its own.
            process_group=0,
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, *request: Any) -> Any:
        self._child.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._child.stdin, flush=True)
        line = self._child.stdout.readline()
        if not line:
            raise ContenderError(f"its process ended with status {self._child.wait()}")
        self._child.send_signal(signal.SIGSTOP)
        answer = json.loads(line)
        if "error" in answer:
            raise ContenderError(answer["error"])
        return answer["value"]

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()


class Pool:
    """Long-lived processes, so that imports and compiles are paid once in a run."""

    def __init__(self, caches: Path):
        self.caches = caches
        self._processes: dict[str, Process] = {}

    def get(self, contender: Contender) -> Process:
        key = repr(contender)
        if key not in self._processes or not self._processes[key].alive:
            self._processes[key] = Process(contender, self.caches)
        return self._processes[key]

    def close(self, which: Callable[[Contender], bool] = lambda _: True) -> None:
        for key, process in list(self._processes.items()):
            if which(process.contender):
                self._processes.pop(key).close()
