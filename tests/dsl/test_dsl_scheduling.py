"""Manual schedules shape the loops, on a CPU and on an emulated GPU, and leave results alone."""

import contextlib
import copy
import pickle
import re

import numpy as np
import pytest

import fuser
from fuser import (
    DataType,
    FusionDefinition,
    IdMappingMode,
    MemoryType,
    ParallelType,
    ScheduleError,
    SchedulerType,
    idm,
)
from tests.cuda.emulation import emulated

X = np.random.default_rng(0).standard_normal((37, 300)).astype(np.float32)
GRID, BLOCK = ParallelType.grid_x, ParallelType.block_x


def copied(fd, x):
    y = fd.ops.set(x)
    y.merge(0, 1)
    y.split(0, 256)
    y.axis(0).parallelize(GRID)
    y.axis(1).parallelize(BLOCK)
    return y


def vectorized(fd, x):
    y = fd.ops.exp(x + x)
    cache = x.cache_after()
    y.cache_before()
    y.merge(0, 1).split(0, 4).split(0, 96).split(0, 2)
    fd.sched.transform_like(y)
    for axis, kind in enumerate([GRID, ParallelType.unroll, BLOCK]):
        y.axis(axis).parallelize(kind)
    fd.sched.parallelize_like(y)
    cache.axis(-1).parallelize(ParallelType.vectorize)
    fd.sched.inline_most()
    return y


def row_sum(fd, x):
    y = fd.ops.sum(x, [1])
    y.axis(0).parallelize(GRID)
    y.axis(1).parallelize(BLOCK)
    return y


def grid_sum(fd, x):
    y = fd.ops.sum(x)
    y.merge(0, 1).split(0, 64).split(0, 10)
    partial = y.rfactor([0])
    partial.axis(1).parallelize(GRID)
    partial.axis(2).parallelize(BLOCK)
    y.axis(0).parallelize(GRID)
    y.axis(1).parallelize(BLOCK)
    return y


def column_sum(fd, x):
    y = fd.ops.sum(x, [0])
    y.split(1, 20).split(0, 3)
    for axis, kind in enumerate(["serial", "block_y", GRID, BLOCK]):
        y.axis(axis).parallelize(kind)
    return y


def rows_outermost(fd, x):
    return fd.ops.sum(x, [0]).split(1, 50)


def normalized(fd, x):
    variance, mean = fd.ops.var_mean(x, [1], 0, True)
    y = (x - mean) * fd.ops.rsqrt(variance)
    cache = x.cache_after()
    cache.set_memory_type(MemoryType.shared)
    y.split(-1, 128 * 4).split(-1, 4)
    fd.sched.transform_like(y)
    for each in filter(fd.sched.is_reduction, fd.sched.tensors()):
        each.rfactor([1, 3])
    y.axis(0).parallelize(GRID)
    y.axis(-2).parallelize(BLOCK)
    fd.sched.parallelize_like(y)
    cache.axis(-1).parallelize(ParallelType.vectorize)
    fd.sched.inline_most()
    return y


def transposed(fd, x):
    y = fd.ops.set(fd.ops.permute(x, [1, 0]))
    tile = x.cache_after()
    tile.set_memory_type(MemoryType.shared)
    y.split(1, 16).split(0, 16).reorder({2: 1})
    fd.sched.transform_like(y)
    y.axis(0).parallelize(GRID)
    fd.sched.parallelize_like(y)
    fd.sched.inline_at(y, 2)
    tile.reorder({-1: -2})
    for each in (tile, y):
        each.axis(-2).parallelize(ParallelType.block_y)
        each.axis(-1).parallelize(BLOCK)
    return y


# The reference, and what the C and the CUDA must hold.
SCHEDULES = {
    copied: (lambda x: x, r"\* 256", r"__launch_bounds__\(256"),
    vectorized: (lambda x: np.exp(x + x), "#pragma GCC unroll", "load_f32x4"),
    row_sum: (lambda x: x.sum(1), "= begin", "sum_along_x"),
    grid_sum: (np.sum, "T1_partial", "sum_across_row"),
    column_sum: (lambda x: x.sum(0), r"\* 20", "sum_along_y"),
    rows_outermost: (lambda x: x.sum(0), r"T1_acc\[", r"T1_acc\["),
    normalized: (
        lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
        r"T\d+_row",
        r"T\d+_row = \(float \*\)\(scratch",
    ),
    transposed: (np.transpose, r"T\d+_tile\[", r"(?s)T\d+_tile\[.*__syncthreads"),
}


def define(program):
    with FusionDefinition() as fd:
        fd.add_output(program(fd, fd.define_tensor([-1, -1], True)))
    return fd


def sources(fd, target="c"):
    return [kernel.source for kernel in fd.inspect([X], target).kernels]


def assert_right(fd, reference, x=X):
    expected = reference(x.astype("f8"))
    np.testing.assert_allclose(fd.manual_execute([x])[0], expected, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("program", SCHEDULES)
def test_a_schedule_shapes_one_kernel_that_serves_any_size(program, target):
    reference, *patterns = SCHEDULES[program]
    with emulated() if target == "cuda" else contextlib.nullcontext():
        fd = define(program)
        assert_right(fd, reference)
        assert_right(fd, reference, X[:3, :5].copy())
    (source,) = sources(fd, target)
    assert re.search(patterns[target == "cuda"], source)


def chain(schedule):
    def program(fd, x):
        y = fd.ops.tanh(inner := fd.ops.exp(x))
        fd.sched.transform_like(y.split(1, 8))
        schedule(fd, inner, y)
        return y

    return define(program)


def test_inlining_and_memory_types_decide_what_is_stored():
    assert len(sources(chain(lambda fd, inner, y: None))) == 2
    assert len(sources(chain(lambda fd, inner, y: inner.set_memory_type("global")))) == 2
    (fused,) = sources(chain(lambda fd, inner, y: fd.sched.inline_most()))
    (tiled,) = sources(chain(lambda fd, inner, y: fd.sched.inline_at(y, 2)))
    assert "T1_tile" in tiled
    assert "T1_tile" not in fused


def test_what_is_inlined_is_computed_again_whatever_it_costs():
    def program(fd, x):
        y = x * fd.ops.tanh(x[:1])
        fd.sched.transform_like(y.split(1, 8))
        fd.sched.inline_most()
        return y

    assert len(sources(define(lambda fd, x: x * fd.ops.tanh(x[:1])))) == 2
    fd = define(program)
    assert len(sources(fd)) == 1
    assert_right(fd, lambda x: x * np.tanh(x[:1]))


def test_a_long_serial_sum_stays_accurate():
    fd = define(lambda fd, x: fd.ops.sum(x).merge(0, 1))
    x = np.full((1000, 1000), 0.1, np.float32)
    np.testing.assert_allclose(fd.manual_execute([x])[0], x.sum(dtype="f8"), rtol=1e-6)


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 2, 3), (2, 40, 3)])
def test_chunks_that_add_up_in_memory_may_be_empty(shape):
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.sum(fd.define_tensor([-1, -1, -1]), [0, 1]))
        y.axis(0).parallelize(GRID)
    fd.execute([np.ones((2, 40, 3), np.float32)])
    assert_right(fd, lambda x: x.sum((0, 1)), np.ones(shape, np.float32))


def test_a_launch_may_have_any_name():
    fd = define(lambda fd, x: fd.ops.neg(x))
    fd.sched.plan("int")
    assert_right(fd, np.negative)


def test_a_scheduled_fusion_is_exported_with_its_loops(tmp_path):
    fuser.export({"copied": define(copied)}, tmp_path / "bundle")
    assert any("* 256" in path.read_text() for path in tmp_path.rglob("*.c"))


def test_with_no_schedule_one_thread_runs_it():
    fd = define(lambda fd, x: x - fd.ops.sum(x, [0], True))
    with emulated() as gpu:
        assert not fd.ke.is_compiled()
        assert_right(fd, lambda x: x - x.sum(0), X[:5, :7].copy())
    assert fd.ke.is_compiled()
    assert [shape[:2] for _, shape, _ in gpu.launches] == [(1, (1, 1))]


ILLEGAL = {
    r"split\(tv1, 2, 4\): tv1 has 2 axes": lambda fd, y: y.split(2, 4),
    "axis 1 of tv1 needs a factor": lambda fd, y: y.split(1, 0),
    r"merge\(tv1, 0, 1\): axis 1 of tv1 is reduced, and axis 0": lambda fd, y: y.merge(0, 1),
    "axis 0 of tv1 is not reduced": lambda fd, y: y.rfactor([0]),
    "axis 1 of tv1 needs a fixed extent": lambda fd, y: y.axis(1).parallelize("vectorize"),
    "cannot both be block_x": lambda fd, y: [a.parallelize(BLOCK) for a in y.domain()],
    "axis 0 of tv1 cannot be of type mma": lambda fd, y: y.axis(0).parallelize("mma"),
    r"parallelize\(tv1, 1, 'vectorize'\): axis 1 of tv1 is vectorized, so it must be the inner": (
        lambda fd, y: y.split(1, 8, False).axis(1).parallelize("vectorize")
    ),
    "axis 2 of tv1 gives a block more than 1024 threads": (
        lambda fd, y: y.split(1, 2048).axis(2).parallelize(BLOCK)
    ),
    "tv0 is an input, and has no loops": lambda fd, y: fd.fusion.inputs()[0].split(0, 2),
    r"axis 3 of tv1 gives the loops more than 2\*\*56 turns": (
        lambda fd, y: y.split(1, 2**31).split(0, 2**31)
    ),
    "no output needs tv2": lambda fd, y: fd.ops.neg(y).split(0, 2),
    "swizzle is not supported": lambda fd, y: y.swizzle(0, 1),
}


@pytest.mark.parametrize("message", ILLEGAL)
def test_an_illegal_schedule_names_the_line_the_call_the_axis_and_the_reason(message):
    def program(fd, x):
        ILLEGAL[message](fd, y := fd.ops.sum(x, [1]))
        return y

    with pytest.raises(ScheduleError, match=rf"test_dsl_scheduling.py:\d+: .*{message}"):
        define(program).manual_execute([X])


def test_a_scan_keeps_its_order():
    fd = define(lambda fd, x: fd.ops.cumsum(x, 1).split(1, 4).reorder({1: 2}))
    with pytest.raises(ScheduleError, match="axis 1 of tv1 takes the scan tv1 out of order"):
        fd.execute([X])


class Legacy(FusionDefinition):
    factor = 48

    def definition(self):
        self.y = self.ops.neg(self.define_tensor([-1, -1], True))
        self.add_output(self.y)

    def schedule(self):
        self.sched.merge(self.y, dim=0)
        self.sched.split(self.y, dim=0, factor=self.factor)
        self.sched.parallelize(self.y, axis=1, parallel_type=BLOCK)


def test_a_subclass_is_scheduled_once_unless_that_is_overridden():
    fd = Legacy()
    for overrides in (True, False, True):
        np.testing.assert_array_equal(fd.execute([X], override_user_schedule=overrides)[0], -X)
    assert ["48" in each.plan.sources[0].text for each in fd._executable.variants] == [True]
    assert sources(pickle.loads(pickle.dumps(fd))) == sources(fd)


def test_a_schedule_that_fails_leaves_nothing_behind():
    fd = Legacy()
    fd.factor = 0
    with pytest.raises(ScheduleError, match="needs a factor"):
        fd.execute([X])
    fd.factor = 48
    assert repr(fd) == repr(Legacy())


def without_comments(texts):
    return [re.sub(r"\s*//.*", "", text) for text in texts]


@pytest.mark.parametrize("program", [normalized, transposed, grid_sum])
def test_a_schedule_is_printed_copied_and_pickled(program):
    fd = define(program)
    exec(repr(fd), names := {"FusionDefinition": FusionDefinition, "DataType": DataType})
    with FusionDefinition() as printed:
        names["nvfuser_fusion"](printed)
    for other in (printed, copy.deepcopy(fd), pickle.loads(pickle.dumps(fd))):
        assert without_comments(sources(other)) == without_comments(sources(fd))


def test_schedules_of_one_line_do_not_share_a_cached_plan():
    for factor in (24, 56):
        fd = define(lambda fd, x: fd.ops.neg(x).split(1, factor))  # noqa: B023
        fd.execute([X])
        assert f"+= {factor}" in fd._executable.variants[0].plan.sources[0].text


def softmax(fd, x):
    e = fd.ops.exp(x - fd.ops.max(x, [1], True))
    return e / fd.ops.sum(e, [1], True)


def numpy_softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_the_code_that_inspect_prints_can_be_pasted_back_and_edited(target):
    fd = define(softmax)
    (kernel,) = fd.inspect([X], target).kernels
    assert kernel.code in str(fd.inspect([X], target)).replace("\n  ", "\n")
    exec(kernel.code, {"fd": fd})
    assert fd.inspect([X], target).kernels[0].code == kernel.code
    # A GPU's runs on a CPU too.
    assert_right(pickle.loads(pickle.dumps(fd)), numpy_softmax)
    exec(
        re.sub(r"s.parallelize\(\w+, .task.\)", "s.unroll(i2)", kernel.code),
        {"fd": (fd := define(softmax))},
    )
    with pytest.raises(ScheduleError, match=r"<string>:\d+: unroll\(i2\): axis i2 "):
        fd.inspect([X], target)


def test_the_automatic_schedule_can_be_asked_for_by_its_type():
    fd = define(softmax)
    assert fd.sched.find_compatible_schedulers(fd.fusion, [X]) == [SchedulerType.inner_persistent]
    assert not fd.sched.can_schedule(fd.fusion, SchedulerType.pointwise, [X])[0]
    parameters = fd.sched.schedule(fd.fusion, SchedulerType.inner_persistent, [X])
    assert_right(fd, numpy_softmax)
    assert parameters.code == fd.inspect([X]).kernels[0].code
    assert fd._executable.variants


def test_an_output_takes_its_allocation_domain():
    fd = define(lambda fd, x: fd.ops.neg(x))
    (y,) = fd.fusion.outputs()
    y.set_allocation_domain(y.get_logical_domain()[::-1], True)
    for result in (fd.execute([X])[0], fd.execute([X], override_user_schedule=True)[0]):
        assert result.flags.f_contiguous
        np.testing.assert_array_equal(result, -X)


def test_a_reshape_shows_its_transforms():
    with FusionDefinition() as fd:
        y = fd.ops.reshape(x := fd.define_tensor([4, 8]), [32])
    merge = y.get_logical_domain()[0].definition()
    assert y.has_root()
    assert not x.has_root()
    assert isinstance(merge, fuser.Merge)
    assert [merge.outer(), merge.inner()] == y.get_root_domain()
    assert isinstance(y.definition(), fuser.ReshapeOp)
    assert y.definition().input(0) is x


def test_mapping_two_axes_maps_what_equal_transforms_make_of_them():
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([10, 20]) for _ in "ab")
        c, d = (fd.ops.reshape(each, [20, 10]) for each in (a, b))
        wide = a + fd.ops.broadcast(line := fd.define_tensor([20]), [True, False])
    model = idm.IdModel(fd.fusion)
    graph = model.maybe_build_graph(IdMappingMode.exact)
    are_mapped = graph.disjoint_val_sets().strict_are_mapped
    assert are_mapped(a.axis(0), c.get_root_domain()[0])
    assert are_mapped(a.axis(1), line.axis(0))
    assert not are_mapped(a.axis(0), b.axis(0))
    graph.map_vals(a.axis(0), b.axis(0))
    assert not are_mapped(c.axis(0), d.axis(0))
    graph.map_vals(a.axis(1), b.axis(1))
    assert all(map(are_mapped, c.domain(), d.domain()))
    stretched = wide.definition().input(1).axis(0)
    permissive = model.maybe_build_graph(IdMappingMode.permissive).disjoint_val_sets()
    assert permissive.strict_are_mapped(stretched, wide.axis(0))
    assert not are_mapped(stretched, wide.axis(0))
    assert "tv0.i0{10}" in str(model)
