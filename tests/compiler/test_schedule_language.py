"""Schedules are lists of checked calls, which can be printed, changed and replayed."""

import ast
from pathlib import Path

import numpy as np
import pytest
from compiling import assert_close, define, randn, softmax

import fuser
from fuser import settings
from fuser.errors import ScheduleError
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.evaluate_scalars import evaluator
from fuser.pipeline import compile_fusion
from fuser.scheduling.language.calls import Axis, Call, format_script, with_numbers
from fuser.scheduling.replay import script_of
from fuser.targets import Cpu, Gpu
from tests.cuda.emulation import emulated

CPU, GPU = Cpu("avx2"), Gpu()
PROGRAMS = {
    "tanh": lambda ops, x: ops.tanh(x),
    "softmax": softmax,
    "column_sum": lambda ops, x: ops.sum(x, [0]),
    "sum": lambda ops, x: ops.sum(x, [0, 1]),
    "cumsum": lambda ops, x: ops.cumsum(x, 1),
}
X = randn(300, 700)
i0, i1, i2, i3, a, b, c, d = map(Axis, [0, 1, 2, 3, 50, 51, 52, 53])


def kernel(name, target, script=None):
    fusion, scripts = fusion_of(define(PROGRAMS[name], X)), script and {0: script}
    options = settings.options()
    return compile_fusion(fusion, describe([X]), target, options, scripts=scripts).kernels[0]


def call(primitive, *results, **arguments):
    return Call(primitive, arguments, results)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["c", "cuda"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_replayed_script_gives_the_same_routines(name, target):
    automatic = kernel(name, target)
    script = script_of(automatic.schedules, evaluator(describe([X])))
    again = kernel(name, target, script)
    assert script_of(again.schedules, evaluator(describe([X]))) == script
    lines = {line.split("//")[0] for line in again.source.splitlines() if line.startswith("  ")}
    assert lines <= {line.split("//")[0] for line in automatic.source.splitlines()}


def test_a_script_can_be_printed_and_given_other_factors():
    evaluate = evaluator(describe([X]))
    script = with_numbers(script_of(kernel("tanh", CPU).schedules, evaluate), evaluate)
    assert 'i3, i4 = s.split(i2, 4096, label="tile")' in format_script(script)
    other = tuple(c.changed(factor=777) if c.primitive == "split" else c for c in script)
    assert "777" in kernel("tanh", CPU, other).source


SPLIT = call("split", a, b, axis=i1, factor=48)
TILE = call("move", axis=i1, nest=0), call("compute_at", tensor="T1")
IN_MEMORY = [
    call("drop", nest=1),
    call("defer", nest=0, in_memory=True),
    call("move", axis=i1),
    call("move", axis=i0, nest=0),
    SPLIT,
    call("rfactor", axis=a),
    call("split", c, d, axis=b, factor=8),
    call("split", Axis(54), Axis(55), axis=d, factor=2),
    call("parallelize", axis=Axis(55), parallel="thread_x"),
]
ILLEGAL = [
    ("softmax", CPU, [call("parallelize", axis=i1, parallel="task")], "axis i1 .* reduce T1"),
    ("softmax", CPU, [SPLIT, SPLIT], r"split\(i1, 48\): axis i1 is no loop"),
    ("softmax", CPU, [call("merge", a, axes=(i0, i1))], "axis i1 is not in the same nest as i0"),
    ("softmax", CPU, [call("split", a, b, axis=i1, factor=0)], "factor from 1"),
    ("softmax", CPU, [call("split", a, b, axis=i1, factor="2")], "factor cannot be '2'"),
    ("softmax", CPU, [call("drop", nest=0)], "nest 1 needs T1"),
    ("softmax", CPU, [call("drop", nest=2)], "none stores"),
    ("softmax", CPU, [call("combine", a, nest=0)], "no earlier launch"),
    ("tanh", CPU, [call("parallelize", axis=i1, parallel="task")], "must be the outermost"),
    ("tanh", CPU, [call("vectorize", a, b, axis=i0)], "i1 must lie outside it"),
    ("cumsum", CPU, [SPLIT, call("reorder", axes=(b, a))], "takes the scan T1 out of order"),
    ("sum", CPU, [call("defer", nest=0), call("drop", nest=1)], "needs rfactor"),
    ("tanh", CPU, [*TILE, call("vectorize", a, b, axis=i0)], "must be a loop of the tiles"),
    ("column_sum", GPU, IN_MEMORY, "threads that would share accumulators"),
    ("softmax", GPU, [call("parallelize", axis=i1, parallel="thread_x")], "each repeat nest 1"),
    ("sum", GPU, [SPLIT, call("parallelize", axis=b, parallel="thread_x")], "whole warps"),
]


@pytest.mark.parametrize(("name", "target", "calls", "message"), ILLEGAL)
def test_an_illegal_call_is_named_with_its_axis_and_the_reason(name, target, calls, message):
    with pytest.raises(ScheduleError, match=message):
        kernel(name, target, (call("plan", name="mine"), *calls))


def test_a_loop_over_shifted_vectors_takes_the_spare_one():
    with emulated():
        fd = define(PROGRAMS["tanh"], x := randn(5, 7))
        sketch = fd.sched.plan("alone")
        rows, columns = sketch.roots(2)
        sketch.vectorize(columns, shift=3, lead="T1", along=[rows, columns])
        assert_close(fd.execute([x])[0], np.tanh(x.astype("f8")))


def test_only_the_primitives_change_a_schedule():
    fields = {"leaves", "root", "parallel", "copies", "masked", "block_loops", "sinks", "lockstep"}
    package = Path(fuser.__file__).parent
    editors = set()
    for path in [*package.glob("scheduling/**/*.py"), *package.glob("lowering/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            target = node.value if isinstance(node, ast.Subscript) else node
            is_write = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if is_write and getattr(target, "attr", None) in fields:
                editors.add(path.stem if path.parent.name != "language" else "sketch")
    # A plan is built in `nests`, and `trees` finishes a sketch.
    assert editors == {"sketch", "trees", "loop_domain", "nesting"}
