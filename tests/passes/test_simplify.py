"""simplify, common subexpressions, dead code, and the list that runs them."""

import dataclasses

import numpy as np
import pytest

from fuser import DataType, FuserError, FusionDefinition
from fuser.errors import InternalError
from fuser.ir.printer import format_fusion, op_name
from fuser.ir.verify import verify
from tests.passes.support import optimized, ramp, stages


def remaining_ops(function, dtype=DataType.Float):
    with FusionDefinition() as fd:
        fd.add_output(function(fd.ops, fd.define_tensor([-1], dtype=dtype)))
    return [op_name(t) for t in optimized(fd, [ramp(3, dtype=dtype.numpy)]).tensors()[1:]]


@pytest.mark.parametrize(
    ("function", "dtype", "ops"),
    [
        (lambda o, x: x**2, DataType.Float, ["mul"]),
        (lambda o, x: 1.0 * o.set(x) / 1.0, DataType.Float, []),
        (lambda o, x: 0 + x - 0, DataType.Int, []),
        (lambda o, x: o.cast(o.cast(x, DataType.Float), DataType.Half), DataType.Half, []),
        (lambda o, x: o.exp(x) + o.exp(x), DataType.Float, ["exp", "add"]),
        (lambda o, x: (o.exp(x), -x)[1], DataType.Float, ["neg"]),
        # Each of these would change some bit, or move a boundary that the user asked for.
        (lambda o, x: x + 0.0, DataType.Float, ["add"]),
        (lambda o, x: x * 0.0, DataType.Float, ["mul"]),
        (lambda o, x: x**3, DataType.Float, ["pow"]),
        (lambda o, x: x / 3.0, DataType.Float, ["truediv"]),
        (lambda o, x: x * 1.0, DataType.ComplexFloat, ["mul"]),
        (lambda o, x: o.cast(o.cast(x, DataType.Half), x.dtype()), DataType.Float, ["cast"] * 2),
        (lambda o, x: (x + 0.0) * (x + -0.0), DataType.Float, ["add", "add", "mul"]),
        (lambda o, x: x[::2] + x[::-2], DataType.Float, ["slice", "slice", "add"]),
        (lambda o, x: o.segment_set(x), DataType.Float, ["segment_set"]),
    ],
)
def test_what_is_left(function, dtype, ops):
    assert remaining_ops(function, dtype) == ops


def test_a_slice_that_provably_takes_everything_goes():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(x[: y.size(0)] + (x + y))
    assert "slice" not in format_fusion(optimized(fd, [ramp(3), ramp(3)]))


def test_splitting_an_axis_and_merging_it_again_gives_the_size_back():
    with FusionDefinition() as fd:
        x, heads = fd.define_tensor([-1]), fd.define_scalar(dtype=DataType.Int)
        fd.add_output(fd.ops.reshape(fd.ops.reshape(x, [heads, -1]), [-1]))
    fusion = optimized(fd, [ramp(6), 2])
    assert fusion.results[0].tensor.shape == fusion.inputs[0].shape


def test_outputs_that_become_equal_still_share_no_memory():
    with FusionDefinition() as fd:
        x, target = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.exp(x), target)
        for output in (x * 1.0, x * 1.0, fd.ops.exp(x), fd.ops.exp(x), (x * 1.0)[::-1]):
            fd.add_output(output)
    inputs = [ramp(4), ramp(4)]
    arrays = [*inputs, *fd.execute(inputs)]
    for number, array in enumerate(arrays):
        assert not any(np.shares_memory(array, other) for other in arrays[:number])
    np.testing.assert_allclose([arrays[1], *arrays[4:6]], [np.exp(ramp(4))] * 3, rtol=1e-6)


def negation():
    with FusionDefinition() as fd:
        x, _ = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(-x)
    return fd, [ramp(2), ramp(3)]


def test_the_observer_sees_each_pass_that_is_on():
    seen = stages(*negation(), disabled_passes={"simplify"})
    expected = (
        "concretize replace_sizes common_subexpressions unread_indices dead_code move_reshapes"
    )
    assert list(seen) == expected.split()
    assert [repr(tensor) for tensor in seen["dead_code"].tensors()] == ["T0", "T1", "T2"]


@pytest.mark.parametrize("name", ["concretize", "simplfy"])
def test_only_optional_passes_can_be_disabled(name):
    with pytest.raises(FuserError, match=f"Cannot disable the pass '{name}'. Choose from"):
        stages(*negation(), disabled_passes={name})


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda t: {"name": 0}, "two tensors are named T0"),
        (lambda t: {"domain": t.operands[0].domain}, "shares the name"),
        (lambda t: {"operands": t.operands * 2}, "cannot take operands"),
    ],
)
def test_the_verifier_finds_damage(change, fault):
    fusion = optimized(*negation())
    (result,) = fusion.results
    damaged = dataclasses.replace(result.tensor, **change(result.tensor))
    results = (dataclasses.replace(result, tensor=damaged),)
    with pytest.raises(InternalError, match=f"after a test: .*{fault}"):
        verify(dataclasses.replace(fusion, results=results), "a test")


def test_long_chains_need_no_recursion_and_print_in_linear_size():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for _ in range(600):
            x = fd.ops.pad(x, [1, 1])[2:]
        fd.add_output(x)
    fusion = optimized(fd, [ramp(3)])
    assert len(format_fusion(fusion)) < 400 * len(fusion.tensors())
