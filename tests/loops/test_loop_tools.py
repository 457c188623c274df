"""Loops in reports, bundles and diff-bench."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fuser
from benchmarks.loops.programs import PROGRAMS
from fuser.errors import FuserError, InputError
from fuser.frontends.dsl.definition import executable_of
from fuser.runtime.loading.lifetimes import buffers_of
from tests.export.bundles import build
from tests.loops.support import define, rng


def report_on(name, size, *arguments, **options):
    inputs = PROGRAMS[name].inputs(rng, size)
    return PROGRAMS[name].define(inputs).inspect(inputs, *arguments, **options)


def test_a_report_says_why_a_loop_is_serial():
    (loop,) = report_on("moving average", 9).loops
    assert loop.serial_because == "each turn computes carried value 0 for the next"
    outer, inner = report_on("edit distance", 9).loops
    assert outer.kernel == inner.kernel is not None
    assert "reads what another turn may write" in inner.serial_because
    report = report_on("Jacobi steps", 99)
    assert "may be large enough for threads" in report.loops[0].repeats_because
    for text in (" ".join(str(report).split()), report.to_html()):
        assert "repeats its kernels, since" in text
    assert json.loads(report.to_json())["loops"][0]["kernel"] is None


@pytest.mark.parametrize(
    ("target", "wanted"),
    [("c", [("threads",), ("lanes",), ()]), ("cuda", [("threads",), ("threads",), ()])],
)
def test_independent_turns_need_no_annotation(target, wanted):
    if target == "cuda":
        pytest.importorskip("cuda.bindings")
    report = report_on("Mandelbrot set", 9, target, assembly=True)
    assert [loop.parallel for loop in report.loops] == wanted
    assert "for (;;)" in report.kernels[-1].source and report.kernels[-1].instructions > 10


def test_the_exact_map_crosses_the_back_edge():
    def program(ops, x, y):
        return ops.for_loop(0, 3, lambda _, z: y * ops.sum(z, [0]), x)

    x = np.ones(5)
    report = define(program, x, x).inspect([x, x])
    (group,) = (g for g in report.exact_map.groups if "T0" in {m.tensor for m in g.members})
    assert "T1" in {member.tensor for member in group.members}
    assert any("back edge" in edge.op for edge in group.edges)


def test_the_trip_count_is_no_part_of_the_code():
    fd = PROGRAMS["Jacobi steps"].define([u := np.ones((40, 40)), 0])
    for steps in (10, 11, 5000, 0):
        fd.execute([u, steps])
    assert len(executable_of(fd).variants) == 1


def test_kernels_in_loops_and_arms_are_timed_if_they_run():
    def program(ops, x, turns):
        def body(i, x):
            return ops.cond(i < 100, lambda: ops.sin(x), lambda: ops.cumsum(x, 0))

        return ops.for_loop(0, turns, body, x)

    inputs = [np.ones(50_000), 3]
    kernels = define(program, *inputs).inspect(inputs, timed=True).kernels
    assert [kernel.timing is not None for kernel in kernels[:3]] == [True, True, False]


def shrinking(ops, x, turns):
    return ops.sum(ops.for_loop(0, turns, lambda _, x: x[1:] * x[:-1], x, resized=[(0, 0)]), [0])


def rotating(ops, x, turns):
    return ops.for_loop(0, turns, lambda i, a, b: (b + a[i], ops.cumsum(a, 0) / 1000), [x, x])


def test_bundles_hold_loops(tmp_path):
    x = rng.random(700)
    cases = {name: (p.define(given := p.inputs(rng, 30)), given) for name, p in PROGRAMS.items()}
    cases |= {each.__name__: (define(each, x, 0), [x, 5]) for each in (shrinking, rotating)}
    fuser.export({name: fd for name, (fd, _) in cases.items()}, tmp_path)
    bundle = fuser.load(build(tmp_path))
    for name, (fd, inputs) in cases.items():
        for found, wanted in zip(bundle[name].execute(inputs), fd.execute(inputs), strict=True):
            assert_allclose(found, wanted, rtol=1e-12)
    assert_array_equal(bundle["shrinking"].execute([x, 1000]), [0])
    with pytest.raises(InputError, match=r"tools.py:\d+: select: index 700 .* has size 700"):
        bundle["rotating"].execute([x, 701])
    starts, columns, *rest = cases["CSR product"][1]
    with pytest.raises(InputError, match=r"^programs.py:\d+: select: index -99 .* has size 30"):
        bundle["CSR product"].execute([starts, columns * 0 - 99, *rest])


def test_a_bundle_refuses_an_output_whose_shape_depends_on_the_run(tmp_path):
    fd = define(lambda _, x, n: x[: n[0]] + 1, np.ones(3), np.ones(1, int))
    with pytest.raises(FuserError, match=r"output 0, .* known only after the run"):
        fuser.export({"head": fd}, tmp_path)


def test_the_stages_of_a_turn_share_their_temporaries():
    def program(ops, x, turns):
        def body(_, x):
            for _ in range(8):
                x = ops.segment_set(x[::-1] + 1)
            return x

        return ops.for_loop(0, turns, body, x)

    fd = define(program, x := np.arange(1000.0), 0)
    assert_array_equal(fd.execute([x, 3])[0], x + 24)
    steps = executable_of(fd).variants[0].plan.steps
    # The argument, the result, two that are swapped and two that take turns.
    assert len({number for step in steps for number in buffers_of(step)}) == 6


def test_a_schedule_cannot_assume_a_size_that_changes_between_turns():
    pytest.importorskip("cuda.bindings")
    with fuser.FusionDefinition() as fd:
        ops, x = fd.ops, fd.define_tensor([-1], contiguity=True)

        def body(grown, turn):
            return [ops.cat([grown, x[:2]], 0), turn + 1]

        grown, _ = ops.while_loop(lambda _, turn: turn < 3, body, [x, 0], resized=[(0, 0)])
        fd.add_output(grown)
    inputs = [np.ones(6, np.float32)]
    kernels = fd.inspect(inputs, target="cuda").kernels
    varying = next(n for n, kernel in enumerate(kernels) if not kernel.code)
    sketch = fd.sched.plan("elements", kernel=varying)
    sketch.parallelize(sketch.roots(1)[0], "thread_x")
    with pytest.raises(
        fuser.ScheduleError, match=r"tools.py:\d+: .*threads.*\n.*from turn to turn"
    ):
        fd.inspect(inputs, target="cuda")
