"""The process that compiles, runs and times one side's fusions. See `protocol`."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import functools
import gc
import hashlib
import importlib.util
import json
import os
import platform
import random
import resource
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import fuser
from fuser.arguments import TensorInfo
from fuser.errors import ToolchainError
from fuser.executable import Executable, describe
from fuser.frontends.dsl.definition import executable_of
from fuser.ir.fingerprint import fingerprint
from fuser.ir.nodes import Call as LibraryCall
from fuser.runtime.arrays.torch_tensors import as_tensor
from fuser.runtime.building import backlog
from fuser.runtime.building.toolchain import host_cpu
from fuser.tools.common.arrays import row_major
from fuser.tools.common.recording import Call, Recorder
from fuser.tools.common.scripts import run_script, summary
from fuser.tools.diffbench import counting, protocol
from fuser.tools.diffbench.gpus import accelerator
from fuser.tools.diffbench.records import WORKLOADS, FunctionEstimate, KernelCode, Trial
from fuser.tools.diffbench.sizes import choose_sizes
from fuser.tools.diffbench.suites import workloads_named
from fuser.tools.diffbench.values import Value, ValueFolder, argument_of, spelled
from fuser.tools.inspection import inspect
from fuser.tools.inspection.contents import Kernel
from fuser.tools.workloads import CORE, Check, Workload

# A sample is the quickest of several batches of calls, as noise only ever adds time.
_BATCH_SECONDS = 50e-6
_SAMPLE_SECONDS = 1.2e-3
# Long enough for the one wait at its end not to count.
_GPU_BATCH_SECONDS = 2e-3
# Of the other calls of one fusion. Each counts for some more, which bounds their number.
_MOST_BYTES = 1 << 30
_CALL_BYTES = 1 << 20

Reply = dict[str, Any]


@dataclasses.dataclass
class _Fusion:
    executable: Executable
    call: Call
    # Where its kernels were last compiled to.
    cache: str


class Worker:
    def __init__(self, store: ValueFolder) -> None:
        self._store = store
        self._fusions: dict[int, _Fusion] = {}
        self._placed: list[Any] = []
        self._thread = ThreadPoolExecutor(1)
        self._spacer = bytearray()
        self._random = random.Random()
        self._is_warm = False

    def answer(self, request: str, **fields: Any) -> Reply:
        handlers: dict[str, Callable[..., Reply]] = {
            "collect": self._collect,
            "compile": self._compile,
            "code": self._code,
            "run": self._run,
            "place": self._place,
            "time": self._time,
            "sizes": self._sizes,
            "count": self._count,
            "gpu": self._gpu,
        }
        try:
            if "fusion" in fields:
                fields["fusion"] = self._fusions[fields["fusion"]]
            return handlers[request](**fields)
        except Exception as error:
            return {"error": summary(error)}

    def _collect(
        self,
        kind: str,
        items: list[str],
        size: str,
        marker: str = os.devnull,
        fatal: dict[str, str] | None = None,
        **_: object,
    ) -> Reply:
        fusions: list[Reply] = []
        others: dict[object, list[list[Value]]] = {}
        held: Counter[object] = Counter()
        left_out: Counter[object] = Counter()
        notes: list[str] = []

        def note(call: Call) -> None:
            held[call.kind] += call.size + _CALL_BYTES
            if held[call.kind] > _MOST_BYTES:
                left_out[call.kind] += 1
            else:
                inputs = list(map(self._store.save, call.inputs, call.arguments))
                others.setdefault(call.kind, []).append(inputs)

        def add(executable: Executable, call: Call) -> None:
            self._fusions[len(fusions)] = _Fusion(executable, call, os.environ["FUSER_CACHE_DIR"])
            inputs = list(map(self._store.save, call.inputs, call.arguments))
            call.inputs.clear()
            kept = others.get(call.kind, [])
            calls = [each for each in kept if each != inputs]
            if (missed := left_out[call.kind] - (inputs not in kept)) > 0:
                notes.append(f"{call.name} took too much data to keep {missed} of its calls.")
            fusions.append(
                {"name": call.name, "inputs": inputs, "error": call.error, "calls": calls}
            )

        if kind == WORKLOADS:
            for name, workload in workloads_named(items).items():
                try:
                    add(*call_of(name, workload, size))
                except Exception as error:
                    fusions.append({"name": name, "inputs": [], "error": summary(error)})
            return {"fusions": fusions, "failure": None}

        # So that the two sides draw the same sizes, if the code draws any.
        random.seed(0)
        np.random.seed(0)
        recorder = Recorder(True, functools.partial(_marked, marker, fatal or {}), note)
        with recorder.watching():
            failure = run_script(items[0]) if kind == "script" else _run_tests(items[0], recorder)
        for found in recorder.calls():
            add(*found)
        return {"fusions": fusions, "failure": failure, "notes": notes}

    def _compile(self, fusion: _Fusion, inputs: list[Value], **_: object) -> Reply:
        if not self._is_warm:
            # The first compilation of a process also imports and loads templates.
            fuser.configure(cache_dir=tempfile.mkdtemp())
            CORE["row_sum"].define().execute([np.ones((2, 2), np.float32)])
            self._is_warm = True
        fusion.cache, fusion.executable = tempfile.mkdtemp(), Executable(fusion.executable.fusion)
        arrays = self._prepare(fusion, inputs)
        backlog.finish()
        with _no_collections():
            start = _cpu_seconds()
            fusion.executable.launch(arrays)
            backlog.finish()
            return {"seconds": _cpu_seconds() - start}

    def _code(self, fusion: _Fusion, target: str, **_: object) -> Reply:
        fuser.configure(cache_dir=fusion.cache)
        # A new executable has no variants for the report to work through.
        executable, arguments = Executable(fusion.executable.fusion), fusion.call.arguments
        try:
            report = inspect(executable, arguments, target, assembly=True)
        except ToolchainError:  # without objdump or NVRTC there is still the source
            report = inspect(executable, arguments, target)
        ops = (tensor.op for tensor in executable.fusion.tensors())
        return {
            "kernels": [dataclasses.asdict(_kernel_code(kernel)) for kernel in report.kernels],
            "library_calls": [op.name for op in ops if isinstance(op, LibraryCall)],
        }

    def _sizes(self, fusion: _Fusion, inputs: list[Value], target: str, **_: object) -> Reply:
        machine = host_cpu() if target == "c" else accelerator(fusion.call.uses_torch).target
        program = fusion.executable.fusion
        calls, unreached = choose_sizes(program, [*map(argument_of, inputs)], machine)
        trials = (
            Trial([*map(spelled, given)], kind, bool(program.lookups)) for given, kind in calls
        )
        return {"trials": list(map(dataclasses.asdict, trials)), "unreached": unreached}

    def _gpu(self, **_: object) -> Reply:
        try:
            return {"gpu": f"sm_{accelerator(False).target.architecture}"}
        except ToolchainError as error:
            return {"reason": str(error)}

    def _count(self, calls: list[tuple[int, list[Value]]], **_: object) -> Reply:
        isa, cache, plans = counting.countable_isa(), tempfile.mkdtemp(), []
        fuser.configure(cache_dir=cache, isa=isa)
        try:
            for number, inputs in calls:
                executable = Executable(self._fusions[number].executable.fusion)
                executable.prepare(list(map(self._store.load, inputs)))
                plans.append((executable.variants[0].plan, inputs))
        finally:
            fuser.configure(isa=None)
            backlog.abandon()
        return {"instructions": counting.count(plans, self._store, cache), "isa": isa}

    def _run(
        self,
        fusion: _Fusion,
        inputs: list[Value],
        target: str = "c",
        threads: int | None = None,
        limit: float | None = None,
        **_: object,
    ) -> Reply:
        arrays = self._prepare(fusion, inputs, target)
        with _limited(threads, limit):
            outputs = fusion.executable.launch(arrays)
        backlog.finish()
        parameters = fusion.executable.variants[0].plan.parameters
        outputs += [array for array, p in zip(arrays, parameters, strict=True) if p.written]
        saved = []
        for output, info in zip(outputs, describe(outputs), strict=True):
            assert isinstance(info, TensorInfo)
            dense = dataclasses.replace(info, strides=row_major(info.shape))
            saved.append(self._store.save(output, dense))
        return {"outputs": saved}

    def _place(self, fusion: _Fusion, inputs: list[Value], target: str = "c", **_: object) -> Reply:
        """Move all the memory that a call touches.

        Where it lies decides how it collides in the caches, by several percent. Moving it for
        each round turns that from a bias into noise. A new thread has a new stack and scratch
        memory, and a spacer shifts what it takes from the heap.
        """

        def place() -> None:
            self._spacer = bytearray(self._random.randrange(1024, 9 * 1024))
            self._placed = self._prepare(fusion, inputs, target)
            fuser.empty_pool()
            fusion.executable.launch(self._placed)
            backlog.abandon()  # a new process would build the other routines as it is timed

        self._thread.shutdown()
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(place).result()
        return {}

    def _time(self, fusion: _Fusion, cpu: int | None, target: str = "c", **_: object) -> Reply:
        wait = accelerator(fusion.call.uses_torch).wait if target == "cuda" else None
        sample = self._thread.submit(_sample, fusion.executable.launch, self._placed, cpu, wait)
        return {"seconds": sample.result()}

    def _prepare(self, fusion: _Fusion, inputs: list[Value], target: str = "c") -> list[Any]:
        fuser.configure(cache_dir=fusion.cache)
        if target == "cuda":
            upload = accelerator(fusion.call.uses_torch).upload
            return [self._store.load(value, upload) for value in inputs]
        arrays = [self._store.load(value) for value in inputs]
        return list(map(as_tensor, arrays)) if fusion.call.uses_torch else arrays


def _sample(
    launch: Callable[..., object],
    inputs: list[Any],
    cpu: int | None,
    wait: Callable[[], None] | None,
) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            launch(inputs)
        if wait:
            wait()
        return (time.perf_counter() - start) / calls

    if cpu is not None:
        os.sched_setaffinity(0, {cpu})
    with _no_collections():
        deadline = time.perf_counter() + _SAMPLE_SECONDS
        # The first call may only fill the caches.
        times = [batch(1), batch(1)]
        calls = max(1, round((_GPU_BATCH_SECONDS if wait else _BATCH_SECONDS) / min(times)))
        while time.perf_counter() < deadline or (wait and len(times) < 3):
            times.append(batch(calls))
    return min(times)


def call_of(name: str, workload: Workload | Check, size: str) -> tuple[Executable, Call]:
    if isinstance(workload, Check):
        fd, inputs = workload.call()
    else:
        small = tuple(min(n, 64) for n in workload.medium)
        shape = {"S": small, "M": workload.medium, "L": workload.large}[size]
        fd, inputs = workload.define(), workload.make_inputs(shape)
    return executable_of(fd), Call(name, describe(inputs), inputs, uses_torch=False)


def _run_tests(path: str, recorder: Recorder) -> str | None:
    import pytest

    failures = []

    class Plugin:
        def pytest_runtest_logstart(self, nodeid: str) -> None:
            recorder.label = nodeid.partition("::")[2]

        def pytest_runtest_logreport(
            self, report: pytest.TestReport | pytest.CollectReport
        ) -> None:
            if report.failed:
                failures.append(f"{report.nodeid} failed:\n{report.longreprtext}")

        pytest_collectreport = pytest_runtest_logreport

    # xdist would run the tests in processes that nobody watches.
    serial = ["-n0"] * bool(importlib.util.find_spec("xdist"))
    status = pytest.main([path, "--tb=short", "-p", "no:cacheprovider", *serial], [Plugin()])
    return "\n".join(failures) or (f"pytest ended with {status!r}" if status else None)


@contextlib.contextmanager
def _marked(marker: str, fatal: dict[str, str], executable: Executable, _: Call) -> Iterator[None]:
    """Leave word of which fusion is running, in case the process does not survive it."""
    key = hashlib.sha256(os.fsencode(fingerprint(executable.fusion))).hexdigest()
    if key in fatal:
        raise RuntimeError(fatal[key])
    Path(marker).write_text(key)
    try:
        yield
    finally:
        Path(marker).write_text("")


def _kernel_code(kernel: Kernel) -> KernelCode:
    def most(figure: str) -> int | None:
        return max((getattr(each, figure) for each in kernel.resources), default=None)

    ptx = kernel.assembly if kernel.resources else None
    estimates = tuple(
        FunctionEstimate.from_json({"function": each.function, **dataclasses.asdict(each.estimate)})
        for each in kernel.resources
        if each.estimate
    )
    figures = (most("registers"), most("shared_bytes"), most("spill_bytes"))
    return KernelCode(kernel.source, kernel.instructions, ptx, *figures, estimates)


def _cpu_seconds() -> float:
    """With the C compiler's. Unlike the clock, this does not count waiting for a core."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextlib.contextmanager
def _limited(threads: int | None, seconds: float | None) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TimeoutError(f"The call did not end in {seconds} seconds.")

    fuser.configure(num_threads=threads)
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        fuser.configure(num_threads=None)


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def main(descriptor: int, store: Path) -> None:
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    worker = Worker(ValueFolder(store))
    # Snapshots get passed around, so the host's name is only hashed.
    host = hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:8]
    machine = f"{host}, {platform.machine()}, {os.cpu_count()} cores"
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as requests:

        def send(message: Reply) -> None:
            connection.sendall(json.dumps(message).encode() + b"\n")

        greeting = {"protocol": protocol.VERSION, "version": fuser.__version__, "machine": machine}
        send(greeting | {"requests": ["sizes", "count", "gpu"]})
        for line in requests:
            send(worker.answer(**json.loads(line)))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
