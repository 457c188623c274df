"""Each row's derivative, and the derivative of that, against PyTorch and finite differences."""

import itertools

import numpy as np
import pytest
import torch

from fuser import DataType
from fuser.autodiff.transform import backward
from fuser.dtypes import Category
from fuser.executable import Executable
from fuser.ir import reference
from fuser.ir.builder import Builder
from fuser.ops.table import OPS, TypeRule
from tests.gradients.in_torch import function_of

_NOT_REAL = (
    TypeRule.COMPARE,
    TypeRule.PREDICATE,
    TypeRule.COMPLEX,
    TypeRule.EXPLICIT,
    TypeRule.WHERE,
)
ROWS = [op for op in OPS.values() if Category.FLOAT in op.accepts and op.rule not in _NOT_REAL]
SMOOTH = [-7.31, -2.63, -0.87, -0.23, 0.11, 0.59, 1.37, 1.83, 4.19, 23.7]
KINKS = [-2.0, -1.0, 0.0, 0.5, 1.0, 2.0]


def operands(op, values):
    return [
        np.array(column) for column in zip(*itertools.product(values, repeat=op.arity), strict=True)
    ]


def fusion_of(*ops):
    b = Builder()
    for op in ops:
        b.output(
            b.pointwise(
                op.name, *(b.tensor_input(DataType.Double, [None]) for _ in range(op.arity))
            )
        )
    return b.finish()


def derived(fusion, count=None):
    return backward(fusion, fusion.inputs[:count], [result.tensor for result in fusion.results])


def in_torch(op, inputs):
    """The gradients, and those of their sum."""
    xs = [torch.tensor(x, requires_grad=True) for x in inputs]
    y = function_of(op.name)(*xs)
    found = []
    for _ in range(2):
        options = {"create_graph": True, "materialize_grads": True}
        slopes = (
            torch.autograd.grad(y.sum(), xs, **options) if y.requires_grad else [0 * x for x in xs]
        )
        found.append([each.numpy(force=True) for each in slopes])
        y = sum(slopes)
    return found


@pytest.mark.parametrize("op", ROWS, ids=lambda op: op.name)
def test_a_derivative_is_pytorchs(op):
    inputs = operands(op, SMOOTH + KINKS)
    ones, first = np.ones_like(inputs[0]), derived(fusion_of(op))
    ours = [
        reference.evaluate(first, [*inputs, ones]),
        reference.evaluate(derived(first, op.arity), [*inputs, *[ones] * (1 + op.arity)]),
    ]
    is_defined = np.isfinite(op.evaluate(*inputs, dtype=DataType.Double))
    is_smooth = is_defined & np.all([np.isin(x, SMOOTH) for x in inputs], 0)
    # PyTorch's trigamma has 9 digits.
    for found, wanted, where, error in zip(
        ours, in_torch(op, inputs), (is_defined, is_smooth), (1e-12, 1e-8), strict=True
    ):
        for actual, expected in zip(found, wanted, strict=True):
            known = where & ~np.isnan(expected)
            assert known.any()
            np.testing.assert_allclose(actual[known], expected[known], error, 1e-14)


@pytest.mark.parametrize(
    "op", [op for op in ROWS if op.name != "stop_gradient"], ids=lambda op: op.name
)
def test_a_derivative_is_the_slope(op):
    inputs = operands(op, SMOOTH)
    inputs[-1] = inputs[-1] * 1.013
    found = reference.evaluate(derived(fusion_of(op)), [*inputs, np.ones_like(inputs[0])])
    for number, actual in enumerate(found):
        moved = ([x + step * (n == number) for n, x in enumerate(inputs)] for step in (1e-6, -1e-6))
        above, below = (op.evaluate(*each, dtype=DataType.Double) for each in moved)
        with np.errstate(invalid="ignore"):
            known = np.abs(above - below) < 1e-3
        slopes = (above[known] - below[known]) / 2e-6
        np.testing.assert_allclose(actual[known], slopes, 1e-6, 1e-7)


def test_kernels_give_the_same():
    rows = [OPS[name] for name in ("pow", "lgamma", "maximum")]
    fusion = derived(fusion_of(*rows))
    inputs = [np.resize(x, 256) for op in rows for x in operands(op, SMOOTH + KINKS)]
    inputs += [np.linspace(-1, 1, 256)] * len(rows)
    found = zip(Executable(fusion).launch(inputs), reference.evaluate(fusion, inputs), strict=True)
    for actual, expected in found:
        np.testing.assert_allclose(actual, expected, 1e-11, 1e-14)
