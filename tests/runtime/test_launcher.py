import gc
import sys
import weakref

import numpy as np
import pytest
from handmade_plans import (
    PlanWriter,
    buffer,
    checked_plan,
    copy_plan,
    launcher,
    linked,
    register,
    scale_plan,
)
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

from fuser import DataType
from fuser.arguments import TensorInfo
from fuser.errors import InputError, InternalError
from fuser.runtime import _native
from fuser.runtime._native import Launcher
from fuser.runtime.arrays.inputs import describe

F32 = DataType.Float
X = np.arange(12, dtype=np.float32)


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype)
    result[:] = x
    return result


def field(x):
    records = np.zeros(len(x), [("value", x.dtype), ("tag", "u1")])
    records["value"] = x
    return records["value"]


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype)


@pytest.mark.parametrize("name", _native.DTYPES)
def test_every_dtype(name):
    dtype = DataType(name)
    x = np.arange(9).astype(dtype.numpy)[::-2]
    (out,) = launcher(copy_plan(dtype))([x])
    assert_array_equal(out, x, strict=True)


@pytest.mark.parametrize(
    "x",
    [X[::-1], X[1::3], X[:0], np.broadcast_to(X[3], 5)]
    + [make(X) for make in (unaligned, field, swapped, read_only)],
)
def test_any_layout_is_read(x):
    (out,) = launcher(scale_plan())([x, 2.0])
    assert_array_equal(out, x * 2, strict=True)


def test_aligned_stride_that_splits_an_element():
    x = as_strided(X.view(np.complex64), (3,), (12,))
    assert_array_equal(launcher(copy_plan(DataType.ComplexFloat))([x])[0], [1j, 3 + 4j, 6 + 7j])


def test_memory_map_is_written_in_place(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=12)
    x[:] = X
    assert launcher(scale_plan(in_place=True))([x, 3])[0] is x
    assert_array_equal(np.fromfile(tmp_path / "x", np.float32), X * 3)


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (read_only(X), "read-only"),
        (as_strided(X.copy(), (4,), (0,)), "overlap"),
        (unaligned(X), "unaligned"),
        (swapped(X), "byte-swapped"),
    ],
)
def test_bad_destination(x, problem):
    before = x.copy()
    with pytest.raises(InputError, match=f"writes to argument 0.*{problem}"):
        launcher(scale_plan(in_place=True))([x, 2.0])
    assert_array_equal(x, before)


def test_overlap_within_a_destination():
    w = PlanWriter((F32, 2, True))
    launch = launcher(w.plan(w.argument(0)))
    for fine in (np.ones((7, 10), "f4")[::-2, ::3].T, X.copy()[None], X.copy()[:0, None]):
        assert launch([fine])[0] is fine
    for strides in [(4, 4), (8, 4), (-4, 8)]:
        with pytest.raises(InputError, match="overlap"):
            launch([as_strided(X.copy()[2:], (3, 3), strides)])


def test_masked_array_is_refused():
    with pytest.raises(InputError, match="Argument 0 is a masked array"):
        launcher(scale_plan())([np.ma.masked_less(X, 3), 2.0])


@pytest.mark.parametrize("number", [3, 3.0, True, 2**70, np.float32(3), np.int8(3), np.True_])
def test_numbers(number):
    assert_array_equal(launcher(scale_plan())([X, number])[0], X * float(number))


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (DataType.Bool, [True], [1, 1.0]),
        (DataType.Int8, [-128, 127, False], [128, 1.0]),
        (DataType.Int, [-(2**63), 2**63 - 1], [2**63, -(2**63) - 1]),
        (DataType.UInt64, [0, 2**64 - 1], [-1, 2**64]),
        (DataType.Double, [10**400, 1.5], [1j, "1", None, np.array(1.0), np.timedelta64(1, "s")]),
        (DataType.ComplexFloat, [1, np.complex64(1j)], []),
    ],
)
def test_which_numbers_convert(dtype, good, bad):
    launch = launcher(PlanWriter((dtype, None)).plan())
    assert [launch.recent().serves([n]) for n in good + bad] == [True] * len(good) + [False] * len(
        bad
    )


def test_inputs_are_flattened_one_level():
    w = PlanWriter(*[(DataType.Int, None)] * 100)
    launch = launcher(w.plan(w.dense(F32, w.op("int_argument", 7), w.op("int_argument", 99))))
    assert launch([0, list(range(1, 50)), (), tuple(range(50, 100))])[0].shape == (7, 99)
    assert not launch.recent().serves([list(range(99)), [[99]]])
    with pytest.raises(InputError, match="list or a tuple"):
        launch(X)


def test_describe():
    x = X.reshape(3, 4).T[::-1]
    info = TensorInfo(F32, (4, 3), (-1, 4), x.ctypes.data)
    assert describe([x, (np.int32(2), 1j), True, info]) == (info, 2, 1j, True, info)
    with pytest.raises(InputError, match="Argument 1 is of type ndarray and dtype object"):
        describe([1, X.astype(object)])


def test_guards_choose_the_variant_and_a_miss_adds_one():
    def plan_for(size):
        w = PlanWriter((F32, 1))
        w.guards.append(w.op("eq", w.op("size", 0, 0), w.int(size)))
        return w.plan(w.dense(F32, w.int(size + 100)))

    misses = []

    def miss(inputs, place):
        misses.append(len(inputs[0]))
        launch.add(linked(plan_for(misses[-1])))

    launch = Launcher(miss)
    sizes = [0, 2, 2, 0, 5, 2, 5, 0]
    assert [len(launch([X[:n]])[0]) - 100 for n in sizes] == sizes
    assert misses == [0, 2, 5]
    assert launch.recent().serves([X[:0]])


def test_miss_that_adds_nothing():
    with pytest.raises(InternalError):
        Launcher(lambda inputs, place: None)([])


def test_overlap_matches_tensor_info():
    w = PlanWriter((F32, 1), (F32, 1))
    w.guards.append(w.op("overlap", 0, 1))
    launch = launcher(w.plan())
    views = [X[:4], X[3:6], X[4:], X[5::-1], X[2:2], X[::5], X.copy()]
    for pair in ([a, b] for a in views for b in views):
        assert launch.recent().serves(pair) == TensorInfo.overlaps(*describe(pair))
        assert launch.recent().serves(pair) == np.may_share_memory(*pair)


def test_failed_check():
    launch = launcher(checked_plan())
    for _ in range(2):
        with pytest.raises(InputError, match=r"^size 12 with 0\.5$"):
            launch([X, 0.5])
    assert len(launch([X[:3], 0.5])[0]) == 3


def test_kernel_failure_and_when():
    w = PlanWriter((DataType.Int, None), (DataType.Bool, None))
    code, when = register(w.op("int_argument", 0)), w.op("int_argument", 1)
    w.launch("return a[0].integer;", [code], when=when, failures=["first", "second"])
    launch = launcher(w.plan())
    assert launch([0, True]) == launch([2, False]) == []
    with pytest.raises(InputError, match="second"):
        launch([2, True])
    with pytest.raises(InternalError, match="status 3"):
        launch([3, True])


def reversed_tail_plan():
    """x[:0:-1], listed twice, for a contiguous x."""
    w = PlanWriter((F32, 1))
    last = w.op("sub", w.op("size", 0, 0), w.int(1))
    view = w.add("view", F32, (last,), (w.int(-1),), w.argument(0), last)
    return w.plan(view, view)


def test_view_keeps_its_base_and_writeability():
    launch = launcher(reversed_tail_plan())
    x = X.copy()
    base = weakref.ref(x)
    view, again = launch([x])
    assert view is again
    assert view.flags.writeable
    assert np.shares_memory(view, x)
    del x
    assert base() is not None
    assert_array_equal(view, X[:0:-1])
    assert not launch([read_only(X)])[0].flags.writeable
    assert launch([X[:1]])[0].shape == (0,)


def test_result_strides_and_view_of_a_temporary():
    w = PlanWriter()
    two, three, one = w.int(2), w.int(3), w.int(1)
    columns = w.add("temporary", F32, (two, three), (one, two))
    w.launch("for (int i = 0; i < 6; i++) ((float *)a[0].pointer)[i] = i;", [buffer(columns)])
    tail = w.add("view", F32, (two,), (one,), columns, three)
    w.launch("*(float *)a[0].pointer = -1;", [buffer(tail)])
    whole, part = launcher(w.plan(columns, tail))([])
    assert_array_equal(whole, [[0, 2, 4], [1, -1, 5]])
    assert_array_equal(part, [-1, 4])


def test_calls_leak_no_references():
    launch, checked = launcher(scale_plan()), launcher(checked_plan())
    x, odd, factor = X.copy(), swapped(X), float("2.5")
    before = [sys.getrefcount(value) for value in (x, odd, factor)]
    for _ in range(100):
        launch([x, factor])
        launch([[odd], factor])
        for failing in (lambda: launch([x]), lambda: checked([x, factor])):
            with pytest.raises(InputError):
                failing()
    gc.collect()
    assert [sys.getrefcount(value) for value in (x, odd, factor)] == before
