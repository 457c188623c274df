"""Whole fusions: wrong arguments, plans on disk, and many callers."""

import gc
import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fuser
from fuser import DataType, pipeline
from fuser.errors import InputError, InternalError
from fuser.executable import Executable
from fuser.ir.builder import Builder
from fuser.runtime.building.cache import Cache

X = np.arange(6, dtype=np.float32)

SCRIPT = """
import os, sys, numpy as np, fuser
def define():
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1], contiguity=True, dtype=fuser.DataType.Float)
        fd.add_output(x * x + x)
    return fd
def run():
    assert define().execute([np.arange(3, dtype="f4")])[0].tolist() == [0, 2, 6]
"""


def multiply(repro=None, op="mul"):
    b = Builder()
    x, s = b.tensor_input(DataType.Float, [None]), b.scalar_input(DataType.Float)
    b.output(b.pointwise(op, x, s))
    return Executable(b.finish(), repro)


@pytest.fixture
def pipeline_runs(monkeypatch, cold_cache):
    runs, real = [], pipeline.compile_fusion
    monkeypatch.setattr(pipeline, "compile_fusion", lambda *a, **k: runs.append(a) or real(*a, **k))
    return runs


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "takes 2 arguments, but got 0. The first one missing is defined at LINE"),
        ([X, 1, 2], "takes 2 arguments, but got 3"),
        ([X.astype("f8"), 1], "Argument 0 is a tensor of dtype float64 and rank 1, but LINE"),
        ([X[None], 1], "rank 2, but LINE defines it as a tensor of dtype float32 and rank 1"),
        ([1.5, 1], "Argument 0 is the float 1.5, but LINE"),
        (["x", 1], "Argument 0 is of type str, but LINE"),
        ([[[1.0]], 1], "Argument 0 is of type list, but LINE"),
        ([X, X], "Argument 1 is a tensor of dtype float32 and rank 1, but LINE defines it"),
        ([X, 1j], "Argument 1 is the complex 1j"),
    ],
)
def test_wrong_arguments(inputs, message):
    executable = multiply()
    line = str(executable.fusion.inputs[0].where)
    assert line.startswith(__file__)
    for _ in ("cold", "warm"):
        with pytest.raises(InputError, match=re.escape(message.replace("LINE", line))):
            executable.launch(inputs)
        assert_array_equal(executable.launch([X, 2])[0], X * 2)


def test_plans_come_from_disk(pipeline_runs):
    for _ in range(2):
        executable = multiply()
        for x in (X, X[:3], X[::2], X[::-1]):
            assert_array_equal(executable.launch([x, 2])[0], x * 2)
        assert len(executable.variants) == len(pipeline_runs)
    assert executable.variants[0].arguments[0].shape == (6,)


def test_program_and_options_are_in_the_key(pipeline_runs):
    settings = ["", "disable=simplify", "disable=dead_code", "representative=name"]
    for options in settings * 2:
        fuser.configure(options=options)
        assert_array_equal(multiply().launch([X, 2])[0], X * 2)
    assert_array_equal(multiply(op="add").launch([X, 2])[0], X + 2)
    assert len(pipeline_runs) == len(settings) + 1


def test_damaged_plan_is_made_again(pipeline_runs):
    multiply().launch([X, 2])
    (path,) = Cache.current().root.glob("plans/*/*")
    path.write_bytes(path.read_bytes().replace(b'"size"', b'"stride"'))
    for _ in range(2):
        assert_array_equal(multiply().launch([X, 2])[0], X * 2)
    assert len(pipeline_runs) == 2


def test_bug_carries_its_reproduction(monkeypatch, cold_cache):
    monkeypatch.setattr(pipeline, "compile_fusion", lambda *_, **__: 1 // 0)
    executable = multiply(lambda arguments: f"script for {arguments[0].shape}")
    with pytest.raises(InternalError, match=r"(?s)ZeroDivisionError.*script for \(6,\)"):
        executable.launch([X, 2])


def test_eight_threads_start_cold(pipeline_runs):
    shared = multiply()

    def work(number):
        own = multiply(op="add")
        for size in range(2, 300_000, 30_011):
            x = np.arange(size, dtype=np.float32)
            assert_array_equal(own.launch([shared.launch([x, number]), 1])[0], x * number + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert (len(pipeline_runs), len(shared.variants)) == (2, 1)


def test_sixteen_cold_processes_compile_once_and_the_next_is_warm(run_python, cold_cache):
    cold = """
for _ in range(16):
    if os.fork() == 0:
        run()
        os._exit(10 + fuser.stats().compilations)
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) - 10 for _ in range(16)))
"""
    assert run_python(SCRIPT + cold) == str([0] * 15 + [1])
    warm = """
run()
heavy = {"sympy", "networkx", "jinja2", "torch", "ml_dtypes", "subprocess", "fuser.pipeline"}
print(fuser.stats().compilations, sorted(heavy & set(sys.modules)))
"""
    assert run_python(SCRIPT + warm) == "0 []"


def test_fork_while_another_thread_imports_the_compiler(run_python, cold_cache):
    script = """
import threading, time
thread = threading.Thread(target=run)
thread.start()
while "fuser.pipeline" not in sys.modules and thread.is_alive():
    time.sleep(0.001)
if os.fork() == 0:
    run()
    os._exit(7)
thread.join()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(SCRIPT + script) == "7"


def test_fork_waits_for_a_compile_that_logs(run_python):
    script = """
import logging, threading, time
from fuser.runtime.process import locks
def compile_and_log():
    with locks.no_fork:
        started.set()
        time.sleep(0.3)
        print(logging._lock.acquire(timeout=5) and not logging._lock.release(), flush=True)
started = threading.Event()
threading.Thread(target=compile_and_log).start()
started.wait()
if os.fork() == 0:
    os._exit(0)
"""
    assert run_python(SCRIPT + script) == "True"


def usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([resident, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))])


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_million_calls_leave_memory_flat(is_jitted):
    jitted = fuser.jit(lambda pair: {"product": pair[0] * pair[1]})
    launch = jitted if is_jitted else multiply().launch
    launch([X, 2])
    before = usage()
    for number in range(1_000_000):
        launch([X, number])
    assert (usage() - before <= [2**20, 100, 0]).all()


def test_a_warm_call_allocates_only_its_results(run_python, tmp_path):
    (tmp_path / "count.c").write_text("""
    void *__libc_malloc(unsigned long);
    long mallocs;
    void *malloc(unsigned long bytes) { return mallocs++, __libc_malloc(bytes); }
    """)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "count.c", "-o", "count.so"], cwd=tmp_path, check=True
    )
    script = """
    import ctypes, numpy as np, fuser
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.segment_set(x + 1) * x)
    mallocs = ctypes.c_long.in_dll(ctypes.CDLL(None), "mallocs")
    for size in (16, 1000):
        inputs = [np.ones(size, "f4")]
        fd.execute(inputs)
        before = mallocs.value
        for _ in range(1000):
            fd.execute(inputs)
        print(round((mallocs.value - before) / 1000))
    """
    # NumPy keeps the memory of the smallest arrays itself.
    assert run_python(script, LD_PRELOAD=str(tmp_path / "count.so")).split() == ["0", "1"]


def in_the_dsl(_):
    with fuser.FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1]))
    fd.execute([X])


def in_jit(number):
    fuser.jit(lambda x, scale: x * scale)(X, number)


def each_different_and_never_run(number):
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1])[:number] * (number + 0.5))


@pytest.mark.parametrize("define", [in_the_dsl, in_jit, each_different_and_never_run])
def test_short_lived_definitions_leave_memory_flat(define):
    numbers = itertools.count(2)

    def churn(count):
        for number in itertools.islice(numbers, count):
            define(number)

    churn(300)
    before = usage()
    churn(2000)
    assert (usage() - before <= [2**21, 1000, 0]).all()
