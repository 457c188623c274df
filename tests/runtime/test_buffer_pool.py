import itertools
import os
import resource
import time

import numpy as np
import pytest
from handmade_plans import PlanWriter, buffer, empty_plan, launcher, scale_plan

import fuser
from fuser import DataType
from fuser.runtime import hooks
from fuser.runtime.process import container

MIB = 2**20


@pytest.fixture(autouse=True)
def empty_pool():
    fuser.empty_pool()


@pytest.mark.parametrize("count", [20_000, MIB // 2, 3 * MIB + 1])
def test_large_results_are_aligned_and_stop_faulting(count):
    launch, x = launcher(scale_plan()), np.ones(count, np.float32)
    assert launch([x, 2])[0].ctypes.data % 64 == 0
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(20):
        launch([x, 2])
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 20


def test_memory_of_a_live_view_is_not_reused():
    launch, x = launcher(scale_plan()), np.ones(MIB, np.float32)
    views = [launch([x, n])[0][::1000] for n in range(4)]
    launch([x, 99])
    assert [set(view) for view in views] == [{0}, {1}, {2}, {3}]


def test_pooled_result_is_an_ordinary_array():
    (out,) = launcher(scale_plan())([np.ones(MIB, np.float32), 2])
    assert out.flags.owndata
    for size in (2 * MIB, 10):
        out.resize(size, refcheck=False)
        assert out.sum() == 2 * min(size, MIB)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_pool_is_bounded_and_can_be_emptied():
    fuser.configure(pool_bytes=10 * MIB)
    launch = launcher(empty_plan())
    results = [launch([1, MIB]) for _ in range(5)] + [launch([3, MIB])]
    del results
    assert fuser.stats().pooled_bytes == 8 * MIB
    fuser.empty_pool()
    assert fuser.stats().pooled_bytes == 0


@pytest.fixture
def small_machine(monkeypatch):
    """The pool's limit is 16 MiB, and for a moment 32."""
    monkeypatch.setattr(container, "memory_bytes", lambda: 128 * MIB)
    monkeypatch.setattr(hooks, "_POOL_BYTES", 16 * MIB)
    fuser.configure(pool_bytes=None)
    yield
    monkeypatch.undo()
    fuser.configure(pool_bytes=None)


def test_a_result_past_the_default_limit_serves_the_next_call_and_then_goes(small_machine):
    launch, x = launcher(scale_plan()), np.ones(6 * MIB, np.float32)
    launch([x, 2])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert [launch([x, n])[0].min() for n in range(20)] == [*range(20)]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 120
    deadline = time.monotonic() + 60
    while fuser.stats().pooled_bytes > 16 * MIB:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_what_is_past_the_limit_yields_to_new_memory_and_stays_out_of_a_child(small_machine):
    launch = launcher(empty_plan())
    launch([6, MIB])
    if not (child := os.fork()):
        os._exit(fuser.stats().pooled_bytes > 16 * MIB)
    assert os.waitpid(child, 0)[1] == 0
    launch([1, MIB])
    assert fuser.stats().pooled_bytes == 4 * MIB


@pytest.mark.parametrize("kind", ["result", "temporary"])
@pytest.mark.parametrize("shape", [(2**25, 2**25), (2**40, 2**40), (2**61 - 1, 1), (0, 2**62)])
def test_impossible_size(kind, shape):
    with pytest.raises(MemoryError):
        launcher(empty_plan(kind))(shape)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_empty_buffer_has_an_address():
    (address,) = launcher(empty_plan("temporary"))([0, 5])
    assert address != 0 and address % 64 == 0


def test_dead_temporaries_are_reused():
    w = PlanWriter()
    chain = [w.dense(DataType.Int, w.int(MIB // 8), kind="temporary") for _ in range(20)]
    chain.append(w.dense(DataType.Int))
    w.launch("*(int64_t *)a[0].pointer = 0;", [buffer(chain[0])])
    for pair in itertools.pairwise(chain):
        w.launch("*(int64_t *)a[1].pointer = *(int64_t *)a[0].pointer + 1;", map(buffer, pair))
    assert launcher(w.plan(chain[-1]))([]) == [20]
    assert fuser.stats().pooled_bytes == 2 * MIB
