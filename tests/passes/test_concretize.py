"""Which calls share a variant, and what a call with sizes that disagree is told."""

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.errors import InputError
from fuser.ir.evaluate_scalars import run_checks
from fuser.ir.printer import format_scalar
from fuser.ir.reference import describe, evaluate
from tests.passes.support import optimized, ramp, serves

OPTIONAL = ["replace_sizes", "simplify", "common_subexpressions", "dead_code"]


def iota_plus_vector():
    with FusionDefinition() as fd:
        length = fd.define_scalar(dtype=DataType.Int)
        fd.add_output(fd.ops.iota(length) + fd.define_tensor([-1]))
    return fd


def refusal(fusion, inputs):
    with pytest.raises(InputError) as caught:
        run_checks(fusion, describe(fusion, inputs))
    return str(caught.value)


def test_only_a_need_to_stretch_makes_a_new_variant():
    plain = optimized(iota_plus_vector(), [3, ramp(3)])
    for length, size in [(5, 5), (1, 1), (0, 0), (2, 3), (3, 1)]:
        assert serves(plain, [length, ramp(size)])
    assert not serves(plain, [1, ramp(3)])
    assert not serves(plain, [1, ramp(0)])


def test_the_variant_that_stretches_serves_every_other_size():
    stretched = optimized(iota_plus_vector(), [1, ramp(3)])
    for size in (0, 1, 4):
        assert serves(stretched, [1, ramp(size)])
        np.testing.assert_array_equal(evaluate(stretched, [1, ramp(size)])[0], ramp(size))
    assert not serves(stretched, [3, ramp(3)])


def test_an_ordinary_axis_of_size_1_does_not_stretch():
    message = refusal(optimized(iota_plus_vector(), [3, ramp(1)]), [3, ramp(1)])
    assert "axis 0 of argument 1 has size 1" in message
    assert "of the iota at" in message
    assert "(sized by argument 0;" in message


@pytest.mark.parametrize(("m", "n"), [(1, 4), (4, 1), (4, 4), (1, 1), (1, 0), (0, 1)])
def test_either_of_two_symbolic_axes_may_stretch(m, n):
    with FusionDefinition() as fd:
        first, second = fd.define_vector(2)
        fd.add_output(fd.ops.iota(first, 10) + fd.ops.iota(second))
    fusion = optimized(fd, [m, n])
    assert format_scalar(fusion.results[0].tensor.shape[0]) in ("i0", "i1")
    np.testing.assert_array_equal(evaluate(fusion, [m, n])[0], 10 + np.arange(m) + np.arange(n))


def test_a_size_that_cannot_be_1_needs_no_guard():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.pad(fd.define_tensor([-1]), [1, 1]) + fd.define_tensor([-1]))
    assert optimized(fd, [ramp(2), ramp(4)]).guards == ()


def test_a_failed_check_quotes_the_path():
    source = """\
with FusionDefinition() as fd:
    x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
    x = fd.ops.exp(x)
    x = fd.ops.sum(x, [0])
    fd.add_output(x * y)
"""
    namespace = {"FusionDefinition": FusionDefinition}
    exec(compile(source, "{0}.py", "exec"), namespace)
    inputs = [ramp(2, 3), ramp(4)]
    assert refusal(optimized(namespace["fd"], inputs), inputs) == (
        "{0}.py:5: sizes disagree in mul: axis 1 of argument 0 (by way of exp at {0}.py:3, "
        "sum at {0}.py:4) has size 3, but axis 0 of argument 1 has size 4."
    )


@pytest.mark.parametrize("disabled", [None, *OPTIONAL])
def test_dead_ops_are_checked_whatever_pass_is_off(disabled):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.ops.add(x, y)
        fd.add_output(fd.ops.neg(y))
    fusion = optimized(fd, [ramp(2), ramp(2)], disabled_passes={disabled} - {None})
    assert "in add" in refusal(fusion, [ramp(2), ramp(3)])


def test_a_check_that_follows_from_others_is_left_out():
    with FusionDefinition() as fd:
        x, y, z = (fd.define_tensor([-1]) for _ in range(3))
        for a, b in ((x, y), (y, z), (z, x), (y, x)):
            fd.add_output(a + b)
    checks = optimized(fd, [ramp(2)] * 3).checks
    assert [format_scalar(check.condition) for check in checks] == ["i0 == i1", "i1 == i2"]


def test_sizes_that_are_always_equal_need_no_check():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.reshape(x, [-1]) + fd.ops.reshape(fd.ops.permute(x, [1, 0]), [-1]))
    fusion = optimized(fd, [ramp(2, 3)])
    assert (fusion.checks, fusion.guards) == ((), ())
