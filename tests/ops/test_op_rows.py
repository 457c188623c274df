"""Each row of the table, lowered and compiled, against its NumPy reference."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from op_samples import DTYPES, operand_pairs, same_bits, ulps

from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import Category, DataType
from fuser.errors import DefinitionError
from fuser.ops.lower import lower_op
from fuser.ops.table import OPS, TypeRule
from fuser.ops.values import constant
from fuser.runtime.building.toolchain import host_cpu

# These give IEEE's bits. So does every row that is marked exact, or has no float result.
CORRECTLY_ROUNDED = {
    *("neg", "abs", "add", "sub", "mul", "div", "truediv", "reciprocal", "sqrt", "rsqrt"),
    *("nextafter", "remainder", "floor_divide"),
}
# NumPy's choice between 0 and -0 depends on the CPU.
EITHER_ZERO = {"maximum", "minimum", "fmax", "fmin"}


def result_dtype(op, dtype):
    if op.rule in (TypeRule.PREDICATE, TypeRule.COMPARE, TypeRule.LOGICAL):
        return DataType.Bool
    if op.rule is TypeRule.COMPLEX:
        return DataType.ComplexFloat if dtype is DataType.Float else DataType.ComplexDouble
    return dtype.real if op.rule is TypeRule.REAL else dtype


def rows_for(dtype):
    narrow = dtype.is_float and dtype.compute is not dtype
    skipped = (
        (TypeRule.EXPLICIT, TypeRule.FULL_FLOAT, TypeRule.COMPLEX)
        if narrow
        else (TypeRule.EXPLICIT,)
    )
    return [op for op in OPS.values() if dtype.category in op.accepts and op.rule not in skipped]


def pick(op, condition, a, b):
    return [condition, a, b] if op.rule is TypeRule.WHERE else [a, b][: op.arity]


@functools.cache
def inputs(dtype):
    a, b = operand_pairs(dtype)
    return np.arange(len(a)) % 3 == 0, a, b


@functools.cache
def compiled(dtype, vector):
    """One loop with every op that takes `dtype`."""

    def formula(*values):
        for op in rows_for(dtype):
            result, dtypes = result_dtype(op, dtype), pick(op, DataType.Bool, dtype, dtype)
            yield lower_op(op.name, pick(op, *values), dtypes, result), result

    dtypes = [DataType.Bool, dtype, dtype]
    return ElementwiseLoop(lambda *v: list(formula(*v)), dtypes, host_cpu(), vector=vector)


@functools.cache
def results(dtype, vector=True):
    outputs = compiled(dtype, vector)(*inputs(dtype))
    return {op.name: output for op, output in zip(rows_for(dtype), outputs, strict=True)}


def precisely(op, operands):
    """The reference, in more digits than the kernel has."""
    wide = np.clongdouble if operands[-1].dtype.kind == "c" else np.longdouble
    with np.errstate(all="ignore"):
        return op.reference(*(x if x.dtype == bool else x.astype(wide) for x in operands))


def real_misses(op, found, operands, dtype):
    if op.name in EITHER_ZERO:
        expected = op.evaluate(*operands, dtype=dtype)
        return ~same_bits(found, expected) & ((found != 0) | (expected != 0))
    if not dtype.is_float or op.exact or op.name in CORRECTLY_ROUNDED:
        return ~same_bits(found, op.evaluate(*operands, dtype=dtype))
    exact = precisely(op, [x.astype(np.float64) for x in operands])
    wrong = ulps(found, exact, dtype) > (4 if dtype.compute is dtype else 0.51)
    x, info = operands[0].astype(np.longdouble), np.finfo(dtype.compute.numpy)
    # The exceptions that docs/numerics.md lists, as absolute errors.
    with np.errstate(all="ignore"):
        allowed = {
            "logaddexp": 4 * info.eps,
            "lgamma": 32 * info.eps,  # mostly the reference's
            "silu": 5 * info.eps * abs(exact) + 2 * abs(x) * info.smallest_subnormal,
            "erfcinv": 1e-10 * exact * (x < np.finfo(float).tiny),
        }
        if op.name in allowed:
            wrong &= ~(abs(found.astype(np.float64) - exact) <= allowed[op.name])
    return wrong


def complex_misses(op, found, operands, dtype):
    exact = precisely(op, operands)
    if exact.dtype == bool:
        return found != exact
    # The tolerance is relative to the modulus, and follows what the exponent magnifies.
    allowed = 8 * np.finfo(dtype.numpy).eps * abs(exact)
    if op.name == "pow":
        allowed *= 1 + abs(operands[1] * np.log(operands[0] + (operands[0] == 0)))
    elif op.name in ("exp2", "expm1", "sigmoid"):
        allowed *= 1 + abs(operands[0]) * np.maximum(1, abs(exact) if op.name == "sigmoid" else 1)
    elif op.name == "log1p":  # NumPy rounds 1 + z
        allowed += 2 * np.finfo(np.longdouble).eps
    allowed += 4 * np.finfo(dtype.numpy).smallest_subnormal
    with np.errstate(all="ignore"):
        finite = np.isfinite(exact.astype(dtype.numpy))
        return np.where(finite, ~(abs(found - exact) <= allowed), np.isfinite(found))


@pytest.mark.parametrize(
    ("dtype", "op"),
    [pytest.param(d, op, id=f"{op.name}-{d.name}") for d in DTYPES for op in rows_for(d)],
)
def test_row_matches_its_reference(dtype, op):
    found, operands = results(dtype)[op.name], pick(op, *inputs(dtype))
    misses = complex_misses if dtype.is_complex else real_misses
    wrong = np.flatnonzero(misses(op, found, operands, result_dtype(op, dtype)))[:5]
    expected = op.evaluate(*operands, dtype=result_dtype(op, dtype))
    assert not len(wrong), [([x[k] for x in operands], found[k], expected[k]) for k in wrong]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda d: d.name)
def test_a_result_depends_on_neither_its_lane_nor_its_neighbours(dtype):
    scalar = results(dtype, vector=False)
    assert [n for n, found in results(dtype).items() if not same_bits(found, scalar[n]).all()] == []


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (DataType.Float, (0.0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5, -1.5, 2.5, 7, -3, 32, np.nan)),
        (DataType.Double, (-0.0, 2, 3, 4, -2, 0.5, -0.5, 1.5, -1.5, 2.5)),
        (DataType.Int8, (0, 1, 4, 7, 9, -1, -128)),
        (DataType.Int, (0, 5, 8, 64, -1)),
        (DataType.UInt32, (0, 3, 32, 2**31)),
    ],
    ids=str,
)
def test_cheaper_forms_for_constants(dtype, numbers):
    names = ["pow", "maximum", "minimum"]
    if dtype.is_integer:
        names += ["remainder", "floor_divide", *(name for name in OPS if name.endswith("shift"))]
    cases = [(OPS[n], number, 1) for n in names for number in numbers]
    cases += [(OPS[n], number, -1) for n in names[1:] for number in numbers[:2]]

    def formula(x):
        return [
            (lower_op(op.name, [x, constant(number, dtype)][::order], [dtype] * 2, dtype), dtype)
            for op, number, order in cases
        ]

    x = inputs(dtype)[1]
    outputs = ElementwiseLoop(formula, [dtype], host_cpu())(x)
    for (op, number, order), found in zip(cases, outputs, strict=True):
        wrong = real_misses(op, found, [x, np.full_like(x, number)][::order], dtype)
        assert not wrong.any(), (op.name, number, order, x[wrong][:5], found[wrong][:5])


def test_every_row_is_tested_here_or_needs_a_dtype():
    tested = {op.name for dtype in DTYPES for op in rows_for(dtype)}
    assert set(OPS) - tested == {"cast", "random_uniform", "random_normal"}
    assert all((Category.COMPLEX in op.accepts) == bool(op.lower_complex) for op in OPS.values())


def test_integer_faults_of_other_compilers():
    a, b = np.int32([-135, -(2**31), 5]), np.int32([360, -1, 0])
    dtype = DataType.Int32
    names = [op.name for op in rows_for(dtype)]
    found = dict(zip(names, compiled(dtype, True)(a > 0, a, b), strict=True))
    assert found["remainder"].tolist() == [225, 0, 0]
    assert found["floor_divide"].tolist() == [-1, -(2**31), 0]


def test_nextafter_refuses_a_dtype_that_it_would_not_step_in():
    half = DataType.Half
    with pytest.raises(DefinitionError, match="not Half"):
        lower_op("nextafter", [constant(1, half), constant(2, half)], [half, half], half)


def test_the_table_imports_no_lowering():
    code = "import sys, fuser.ops.table; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fuser.ops.table" in loaded
    assert not {"fuser.ops.terms", "scipy", "ml_dtypes"} & set(loaded)
