"""Mistakes in loops and branches, as they are defined and as they run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuser import DataType, FusionDefinition
from fuser.errors import DefinitionError, FuserError, InputError
from tests.loops.support import define, here

X = np.arange(6.0)


def escaping(ops, x):
    kept = []
    ops.for_loop(0, 2, lambda i, x: kept.append(x + 1) or x, x)
    return -kept[0]


def nested(ops, x, depth=40):
    return ops.for_loop(0, 2, lambda _, x: nested(ops, x, depth - 1), x) if depth else x


def assigning(_, x):
    x[0] = 1


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (escaping, "made inside a loop or a branch, and is used outside"),
        (nested, "nest at most 32 deep"),
        (assigning, r"Write `x = x.at\[key\].set"),
        (lambda o, x: o.for_loop(0, 2, lambda x: x, x), "body is called with 2 arguments"),
        (lambda o, x: o.for_loop(0, 2, lambda i, x: None, x), "1 values are carried, but .* 0"),
        (lambda o, x: o.for_loop(0, 2, lambda i, x: x[0], x), "starts as a tensor .* rank 1"),
        (lambda o, x: o.for_loop(0, 2, lambda i, s: s + x[i], 0), "starts as a scalar of .*Int"),
        (lambda o, x: o.for_loop(0, 2, lambda i, x: x, x, step=0), "step cannot be 0"),
        (lambda o, x: o.for_loop(0, 2.5, lambda i, x: x, x), "needs a 64-bit integer"),
        (lambda o, x: o.for_loop(0, x, lambda i, x: x, x), "needs a 64-bit integer, not a tensor"),
        (lambda o, x: o.for_loop(0, 2, x, x), "needs a function"),
        (lambda o, x: o.for_loop(0, 2, lambda i, x: x, x, resized=[(1, 0)]), "no carried tensor"),
        (lambda o, x: o.for_loop(0, 2, lambda i, x: x + o.rand_like(x), x), "a seed and an offset"),
        (lambda o, x: o.while_loop(lambda x: x > 0, lambda x: x, x), "must be one Bool"),
        (lambda o, x: o.cond(x[0], lambda: x, lambda: x), "must be one Bool"),
        (lambda o, x: o.cond(True, lambda: x, lambda: (x, x)), "one arm gives 1 values"),
        (lambda o, x: o.cond(True, lambda: x, lambda: x[0]), "result 0 is .* in one arm"),
        (lambda o, x: o.item(x), "needs a tensor of rank 0"),
        (lambda o, x: o.iota(3).at[0].set(0.5), "cannot hold"),
        (lambda o, x: x.at[0].set(x), "rank 1 does not fit a shape of rank 0"),
    ],
)
def test_a_bad_definition_names_its_cause_and_line(program, message):
    with pytest.raises(FuserError, match=rf"^{re.escape(__file__)}:\d+: .*{message}"):
        define(program, X)


def test_a_body_that_fails_leaves_no_trace():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Double)
        with pytest.raises(ZeroDivisionError):
            fd.ops.for_loop(0, 3, lambda i, x: x.at[99].set(x[i]) + 1 / 0, x)
        with pytest.raises(DefinitionError, match="outside loops and branches"):
            fd.ops.cond(True, lambda: fd.add_output(x), lambda: None)
        fd.add_output(fd.ops.for_loop(0, 2, lambda _, x: x + 1, x))
    assert_array_equal(fd.execute([X])[0], X + 2)
    assert "99" not in repr(fd)


@pytest.mark.parametrize("width", [1, 2000])
def test_an_index_out_of_range_keeps_the_writes_before_it(width):
    def program(ops, y, order):
        def body(i, y):
            lines.append(here())
            return y.at[order[i]].set(i + 1)

        return ops.for_loop(0, order.size(0), body, y)

    lines, memory = [], np.zeros((8, width))
    inputs = [memory[2:6], np.array([3, -4, 4, 1])]
    fd = define(program, *inputs, written=0)
    path, line = lines[0].rsplit(":", 1)
    with pytest.raises(InputError) as error:
        fd.execute(inputs)
    assert str(error.value) == (
        f"{path}:{int(line) + 1}: select: index 4 is out of range for axis 0, which has size 4."
    )
    assert_array_equal(memory[:, 0], [0, 0, 2, 0, 0, 1, 0, 0])
    fd.execute([inputs[0], np.array([1])])
    assert memory[3, 0] == 1


def test_a_range_that_passes_the_end_fails_only_when_it_gets_there():
    def program(ops, y, turns):
        return ops.for_loop(1, turns, lambda i, y: y.at[i].set(y[i - 1] + 1), y)

    fd = define(program, y := np.zeros(4), 0, written=0)
    fd.execute([y, 3])
    with pytest.raises(InputError, match="index 4 is out of range"):
        fd.execute([y, 10**15])
    assert_array_equal(y, [0, 1, 2, 3])


def test_a_bad_gather_in_a_loop_stops_it():
    def program(ops, y, x, rows):
        def body(i, y):
            return y.at[i].set(y[i - 1] + ops.sum(ops.index_select(x, rows[i], 0), [0]))

        return ops.for_loop(1, y.size(0), body, y)

    inputs = [np.zeros(4), X, np.array([[0, 0], [1, 2], [3, 6], [1, 1]])]
    with pytest.raises(InputError, match=r"\.py:\d+: index_select got an index out of range"):
        define(program, *inputs, written=0).execute(inputs)
    assert_array_equal(inputs[0], [0, 3, 0, 0])


def test_a_bad_scatter_leaves_its_argument_as_it_was():
    inputs = [np.zeros(4), np.array([0, 1, 4])]
    fd = define(lambda _, y, rows: y.at[rows].set(1), *inputs, written=0)
    with pytest.raises(InputError, match="the index is 4, and the size is 4"):
        fd.execute(inputs)
    assert not inputs[0].any()


def test_a_size_that_changes_unannounced_is_explained():
    fd = define(lambda ops, x: ops.for_loop(0, 2, lambda _, x: x[1:], x), X)
    with pytest.raises(InputError, match=r"has size [56].*has size [56].*`resized`"):
        fd.execute([X])


def test_ctrl_c_ends_every_kind_of_call_and_the_next_one_works():
    script = Path(__file__).with_name("endless.py")
    environment = os.environ | {"PYTHONPATH": str(script.parents[2]), "FUSER_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=300, env=environment
    )
    assert done.stdout.count(" stopped after ") == 9, done.stdout + done.stderr
    assert done.returncode == 0, done.stderr


def test_an_unread_index_counts_only_in_the_arm_that_is_taken():
    def program(ops, x, rows, flag):
        return ops.cond(flag > 0, lambda: ops.index_select(x, rows, 0)[:1], lambda: x[:1])

    fd = define(program, X, rows := np.array([2, 99]), 0)
    assert fd.execute([X, rows, 0])[0] == 0
    with pytest.raises(InputError, match="index_select got an index out of range"):
        fd.execute([X, rows, 1])
