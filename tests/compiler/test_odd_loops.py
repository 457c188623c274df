"""Loops that few schedules have."""

import re

from compiling import assert_close, define, numpy_softmax, randn, softmax

from fuser import FusionDefinition, pipeline
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import worth_keeping
from fuser.scheduling.replay import new_sketch


def test_lanes_that_stride_over_a_kept_row_are_masked(monkeypatch, tmp_path):
    def strided(segment, storage, cpu, assume):
        sketch = new_sketch(segment, storage, cpu, {})
        sketch.plan("strided", keep=worth_keeping(segment, {}))
        for domain in (nest.domain for nest in sketch.nests if nest.domain.leaves):
            sketch.split(domain.leaves[0], 32)
            sketch.reorder(*reversed(domain.leaves))
            sketch.vectorize(domain.leaves[-1])
        sketch.parallelize(sketch.outer.leaves[0], Parallel.TASK)
        return [sketch.finish()]

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "schedule_for_cpu", strided)
    x = randn(3, 37)
    fd = define(softmax, x)
    assert_close(fd.execute([x])[0], numpy_softmax(x.astype("f8")))
    stores = re.findall(r"(store_\w+)\(&T\d+_row", fd._executable.variants[0].plan.sources[0].text)
    assert any("strided_first" in name for name in stores)


def test_a_piece_of_a_piece_whose_own_place_is_fixed_later():
    x = randn(3, 100)
    fd = define(lambda ops, x: ops.neg(x).split(1, 30).split(2, 7).reorder({1: 2}), x)
    assert_close(fd.execute([x])[0], -x)


def test_rows_of_two_axes_are_kept_whole_when_they_run_abreast():
    def program(ops, x):
        e = ops.exp(x - ops.max(x, [1, 2], keepdim=True))
        return e / ops.sum(e, [1, 2], keepdim=True)

    x = randn(10, 4, 16)
    fd = define(program, x)
    assert fd.inspect([x]).kernels[0].launches == ("row_bands",)
    assert_close(fd.execute([x])[0].reshape(10, 64), numpy_softmax(x.reshape(10, 64).astype("f8")))


def test_a_row_that_is_written_in_place_is_not_repeated():
    with FusionDefinition() as fd:
        fd.add_output((x := fd.define_tensor([-1, -1], True)) + 1, x)
        sketch = fd.sched.plan("bands")
        rows, columns = sketch.roots(2)
        sketch.move(columns, 0)
        sketch.vectorize(columns)
        sketch.unroll(sketch.split(rows, 4)[1])
    fd.execute([written := randn(5, 40)])
    assert_close(written, randn(5, 40) + 1)


def test_a_merge_whose_inner_axis_is_a_merge_of_pieces():
    x = randn(2, 3, 5)
    fd = define(lambda ops, x: ops.neg(x).split(2, 2).merge(1).merge(0), x)
    assert_close(fd.execute([x])[0], -x)
