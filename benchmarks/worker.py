"""One contender's process. It answers requests, a line of JSON each, until its input closes."""

import importlib
import json
import os
import statistics
import sys
import time
import traceback
from pathlib import Path

import numpy as np

import fuser
from benchmarks import programs
from benchmarks.cases import Case
from benchmarks.checking import WrongResultError, check
from benchmarks.peers import Call
from fuser.runtime.building import backlog

# A call longer than this needs no other to wake the threads and fill the caches.
_LONG_CALL = 0.01
_BATCH = 2e-4


class Worker:
    def __init__(self, module: str, options: dict):
        self._peer = importlib.import_module(f"benchmarks.peers.{module}")
        self._options = options
        self._timer = None
        self._estimate = 0.0

    def prepare(self, key: str, reference: str) -> None:
        """Compile a case and check its result."""
        case = Case.from_key(key)
        call = self._bind(case, case.problem.make_inputs(case.shape))
        check(case, [call.to_numpy(y) for y in call.run()], Path(reference))
        backlog.finish()
        self._timer = call.timer()
        self._estimate = self._timer.timeit(1)

    def turn(self, seconds: float) -> float:
        """The median time of a call, with its output's allocation and release."""
        if self._estimate < _LONG_CALL:
            self._estimate = self._median(seconds / 3)
        self._estimate = self._median(seconds)
        return self._estimate

    def release(self) -> None:
        self._timer = None

    def first_calls(self, keys: list[str]) -> dict:
        """The time to define, compile and run each case; and the kernels that fuser built."""
        seconds = []
        for case in map(Case.from_key, keys):
            inputs = case.problem.make_inputs(case.shape)
            start = time.perf_counter()
            self._bind(case, inputs).run()
            seconds.append(time.perf_counter() - start)
        return {"seconds": seconds, "compilations": fuser.stats().compilations}

    def large_program(self, name: str, shape: list[int]) -> dict:
        """After a small program, which has paid for the imports."""
        fuser.jit(lambda x: x + 1)(np.zeros(1))
        return programs.first_call(name, *shape)

    def extra_memory(self, key: str) -> int:
        """How far one call raises resident memory, less its outputs."""
        case = Case.from_key(key)
        problem = case.problem
        self._bind(case, problem.make_inputs(problem.medium)).run()
        call = self._bind(case, problem.make_inputs(case.shape))
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _resident("VmRSS")
        outputs = call.run()
        peak = _resident("VmHWM")
        return max(0, peak - before - sum(y.nbytes for y in outputs))

    def _bind(self, case: Case, inputs: list) -> Call:
        return self._peer.bind(case, inputs, **self._options)

    def _median(self, seconds: float) -> float:
        count = max(1, int(_BATCH / self._estimate))
        end, times = time.perf_counter() + seconds, []
        while not times or time.perf_counter() < end:
            times.append(self._timer.timeit(count) / count)
        return statistics.median_low(times)


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(dict(line.split(":", 1) for line in lines)[field].split()[0])


def main() -> None:
    # Whatever a library prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, options = sys.argv[1], json.loads(sys.argv[2])
    if module == "limit":
        from benchmarks.peers.limit import LimitWorker

        worker = LimitWorker()
    elif module == "models":
        from benchmarks.models import ModelWorker

        worker = ModelWorker(**options)
    else:
        worker = Worker(module, options)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(worker, method)(*arguments)}
        except WrongResultError as error:
            answer = {"error": f"wrong result: {error}"}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": type(error).__name__}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
