import ctypes
import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from handmade_plans import (
    HEAVY,
    PlanWriter,
    buffer,
    launcher,
    register,
    scale_plan,
    thread_ids_plan,
)

import fuser
from fuser import DataType
from fuser.errors import InputError
from fuser.runtime.process import container

TASKS = np.zeros(96, bool)
WORK_PER_THREAD = 6 * 10**6  # as in threads.h


def test_small_job_stays_on_the_calling_thread():
    fuser.configure(num_threads=4)
    (ids,) = launcher(thread_ids_plan(work=10**6))([TASKS[:8]])
    assert set(ids) == {threading.get_native_id()}


@pytest.mark.parametrize("threads", [1, 3, 2])
def test_thread_count_is_obeyed(threads):
    fuser.configure(num_threads=threads)
    assert len(set(launcher(thread_ids_plan())([TASKS])[0])) == threads


@pytest.mark.parametrize(
    ("own", "openmp", "expected"), [("2", "3", 2), ("", "3,1", 3), ("", "", 1)]
)
def test_limits_from_the_environment_and_affinity(monkeypatch, own, openmp, expected):
    monkeypatch.setenv("FUSER_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    fuser.configure()
    launch, cpus = launcher(thread_ids_plan()), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        assert len(set(launch([TASKS])[0])) == expected
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize("scratch", [64, 5000, 2**21])
@pytest.mark.parametrize("threads", [2, 7, 80])
def test_each_task_runs_once_with_private_scratch(threads, scratch):
    fuser.configure(num_threads=threads)
    w = PlanWriter((DataType.Int, 1, True))
    body = """
    if ((intptr_t)scratch % 64) return 1;
    volatile int64_t *last = (int64_t *)((char *)scratch + a[1].integer) - 1;
    for (int64_t i = begin; i < end; i++) {
        *last = i;
        ((int64_t *)a[0].pointer)[i] += *last + 1;
    }
    """
    operands = buffer(w.argument(0)), register(w.int(scratch))
    w.launch(body, operands, w.op("size", 0, 0), HEAVY, scratch, failures=["unaligned"])
    launch = launcher(w.plan())
    for count in [*range(30), 223, 225, 100_003]:
        counts = np.zeros(count + 1, np.int64)
        launch([counts[:-1]])
        assert (counts == [*range(1, count + 1), 0]).all()


def test_a_quota_lowers_only_the_default(monkeypatch):
    for name in ("FUSER_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(container, "cpu_quota", lambda: 1)
    launch = launcher(thread_ids_plan())
    for threads, expected in [(None, 1), (3, 3)]:
        fuser.configure(num_threads=threads)
        assert len(set(launch([TASKS])[0])) == expected


@pytest.mark.parametrize("threads", [3, 20, 80])
def test_each_thread_starts_on_the_same_share_in_every_call(threads):
    fuser.configure(num_threads=threads)
    w = PlanWriter((DataType.Int, 1, True), (DataType.Int, None))
    # No thread leaves its first chunk until all have come, so none can take another's.
    body = """
    extern int gettid(void), usleep(unsigned);
    int64_t *ids = a[0].pointer, threads = a[1].integer, *arrived = ids + threads;
    if (__atomic_fetch_add(arrived, 1, __ATOMIC_SEQ_CST) < threads) ids[begin / 10] = gettid();
    for (int i = 0; __atomic_load_n(arrived, __ATOMIC_SEQ_CST) < threads; i++, usleep(1000))
        if (i == 20000) return 1;
    """
    count = w.op("int_argument", 1)
    operands, tasks = [buffer(w.argument(0)), register(count)], w.op("mul", count, w.int(10))
    w.launch(body, operands, tasks, HEAVY, failures=["a thread never came"])
    launch, ids = launcher(w.plan()), np.zeros((4, threads + 1), np.int64)
    for row in ids:
        launch([row, threads])
    assert len(set(ids[0, :-1]) - {0}) == threads and (ids == ids[0])[:, :-1].all()


def test_callers_share_the_workers():
    fuser.configure(num_threads=5)
    launch = launcher(thread_ids_plan(work=3 * WORK_PER_THREAD))
    together = threading.Barrier(2)

    def call(_):
        together.wait()
        launch([TASKS[:3]])  # so that the next call is worth waking them for
        return set(launch([TASKS])[0])

    def threads_of_two_calls():
        with ThreadPoolExecutor(2) as pool:
            return len(set.union(*pool.map(call, range(2))))

    assert any(threads_of_two_calls() == 6 for _ in range(50))


def test_a_short_job_wakes_no_worker():
    fuser.configure(num_threads=2)
    launcher(thread_ids_plan())([TASKS])
    launch = launcher(thread_ids_plan(work=2 * WORK_PER_THREAD))
    time.sleep(0.5)
    assert set(launch([TASKS])[0]) == {threading.get_native_id()}


def test_workers_round_as_the_caller_does():
    fuser.configure(num_threads=3)
    w = PlanWriter((DataType.Float, 1, True))
    body = """
    extern int usleep(unsigned);
    for (int64_t i = begin; i < end; i++, usleep(1000)) ((float *)a[0].pointer)[i] += 1e-10f;
    """
    w.launch(body, [buffer(w.argument(0))], w.op("size", 0, 0), HEAVY)
    launch, libm = launcher(w.plan()), ctypes.CDLL("libm.so.6")
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    for mode in (0, upward, 0):
        x = np.ones(96, np.float32)
        libm.fesetround(mode)
        try:
            launch([x])
        finally:
            libm.fesetround(0)
        assert set(x > 1) == {mode == upward}


def test_failure_in_any_task_is_raised():
    fuser.configure(num_threads=4)
    w = PlanWriter((DataType.Int, None))
    bad = register(w.op("int_argument", 0))
    body = "return begin <= a[0].integer && a[0].integer < end;"
    w.launch(body, [bad], w.int(100), HEAVY, failures=["bad task"])
    launch = launcher(w.plan())
    for task in range(100):
        with pytest.raises(InputError, match="bad task"):
            launch([task])
    assert launch([100]) == []


def test_scratch_that_cannot_be_had():
    w = PlanWriter()
    w.launch("", [], w.int(4), HEAVY, scratch=2**60)
    with pytest.raises(MemoryError):
        launcher(w.plan())([])


def test_concurrent_callers():
    fuser.configure(num_threads=3)
    shared = launcher(scale_plan(HEAVY))

    def work(number):
        own = launcher(scale_plan(HEAVY))
        for size in range(1, 60_000, 601):
            x = np.arange(size + number, dtype=np.float32)
            assert (own([*shared([x, number]), 2])[0] == x * number * 2).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_gil_is_released_for_real_work():
    w = PlanWriter((DataType.Int32, 1, True))
    body = """
    extern int usleep(unsigned);
    int32_t *flags = a[0].pointer;
    __atomic_store_n(flags, 1, __ATOMIC_SEQ_CST);
    for (int i = 0; i < 20000; i++, usleep(1000))
        if (__atomic_load_n(flags + 1, __ATOMIC_SEQ_CST)) return 0;
    return 1;
    """
    w.launch(body, [buffer(w.argument(0))], work=HEAVY, failures=["Python never ran"])
    flags = np.zeros(2, np.int32)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(launcher(w.plan()), [flags])
        while not flags[0] and not call.done():
            time.sleep(0.001)
        flags[1] = 1
        assert call.result() == []


def test_idle_workers_sleep():
    fuser.configure(num_threads=3)
    workers = set(launcher(thread_ids_plan())([TASKS])[0]) - {threading.get_native_id()}

    def activity():
        time.sleep(0.2)
        lines = [Path(f"/proc/self/task/{n}/status").read_text().splitlines() for n in workers]
        return [line for each in lines for line in each if "State" in line or "ctxt" in line]

    first = activity()
    assert sum("sleeping" in line for line in first) == 2
    assert activity() == first


def test_fork_while_another_thread_is_in_a_kernel(run_python):
    script = """
    import os, threading, numpy as np
    from handmade_plans import *
    launch, tasks = launcher(thread_ids_plan()), np.zeros(96, bool)
    # The thread sanitizer cannot follow a fork while a thread is starting.
    has_worker = threading.Event()
    def spin():
        while True:
            if len(set(launch([tasks])[0])) == 2:
                has_worker.set()
    threading.Thread(target=spin, daemon=True).start()
    has_worker.wait()
    for _ in range(5):
        if os.fork() == 0:
            os.environ["FUSER_NUM_THREADS"] = "3"
            os._exit(len(set(launch([tasks])[0])))
        print(os.waitstatus_to_exitcode(os.wait()[1]), end="", flush=True)
    """
    assert run_python(script, FUSER_NUM_THREADS="2") == "33333"


def test_torch_threads_are_shared_but_not_after_fork(run_python):
    pytest.importorskip("torch")
    script = """
    import os, sys, torch
    from pathlib import Path
    torch.set_num_threads(3)
    torch.ones(10**6).sum()
    tasks = torch.zeros(96, dtype=torch.bool)
    def report():
        from handmade_plans import launcher, thread_ids_plan
        ids = set(launcher(thread_ids_plan())([tasks])[0].tolist())
        names = [Path(f"/proc/self/task/{n}/comm").read_text() for n in ids]
        print(len(ids), names.count("fuser\\n"), flush=True)
    def report_in_child():
        if os.fork() == 0:
            report()
            os._exit(0)
        os.wait()
    report_in_child()  # before fuser is imported
    report()
    report_in_child()
    torch.set_num_threads(1)
    report()
    """
    assert run_python(script, FUSER_NUM_THREADS="").splitlines() == ["3 2", "3 0", "3 2", "1 0"]
