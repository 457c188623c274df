"""The dtype of each op's result."""

import itertools
import operator

import numpy as np
import pytest
from dsl_programs import assert_equal, define, interpret, run

from fuser import DataType, FusionDefinition
from fuser.ir.sizes import constant

D = DataType
DTYPES = [dtype for dtype in D if dtype not in (D.Index, D.Null)]
REAL_DTYPES = [dtype for dtype in DTYPES if not dtype.is_complex]

# Operands: a dtype is a tensor with axes, [dtype] a 0-d tensor, and (dtype,) a scalar input.
CASES = [
    ("add", [D.Half, D.Half], D.Float),
    ("exp", [D.Half], D.Float),
    ("neg", [D.BFloat16], D.Float),
    ("relu", [D.Half], D.Half),
    ("abs", [D.Half], D.Half),
    ("abs", [D.ComplexDouble], D.Double),
    ("real", [D.Int32], D.Int32),
    ("clamp", [D.Half, 0.0, 1.0], D.Half),
    ("where", [D.Bool, D.Half, D.Half], D.Half),
    ("where", [D.Bool, D.Half, D.BFloat16], D.Float),
    ("where", [D.Bool, D.Half, 0.0], D.Half),
    ("where", [D.Bool, 3.0, 5.0], D.Double),
    ("where", [D.Bool, (D.Float,), (D.Float,)], D.Float),
    ("where", [D.Bool, D.Int, (D.Half,)], D.Float),
    ("mul", [D.Float, (D.Double,)], D.Float),
    ("mul", [D.Float, [D.Double]], D.Float),
    ("mul", [[D.Float], 2.0], D.Float),
    ("mul", [D.Int, [D.Double]], D.Double),
    ("add", [D.Int32, (D.Int,)], D.Int32),
    ("add", [D.Int32, (D.Index,)], D.Int32),
    ("add", [D.Int32, 1.0], D.Double),
    ("add", [D.Bool, 1.0], D.Double),
    ("add", [D.Bool, 1], D.Int),
    ("add", [D.Int, D.Half], D.Float),
    ("add", [D.Int8, D.UInt8], D.Int16),
    ("add", [D.UInt32, D.Int8], D.Int),
    ("add", [D.UInt8, D.UInt32], D.UInt32),
    ("add", [D.UInt64, D.Int], D.UInt64),
    ("add", [D.Double, D.ComplexFloat], D.ComplexDouble),
    ("add", [D.Float, 1j], D.ComplexFloat),
    ("add", [D.Half, 1j], D.ComplexFloat),
    ("add", [D.Double, [D.ComplexFloat]], D.ComplexDouble),
    ("add", [D.Int, 1j], D.ComplexDouble),
    ("truediv", [D.Int, D.Int], D.Float),
    ("div", [D.Int, D.Int], D.Int),
    ("sqrt", [D.Int], D.Float),
    ("reciprocal", [(D.Int,)], D.Float),
    ("lt", [D.Int, 0.5], D.Bool),
    ("isnan", [D.Half], D.Bool),
    ("logical_and", [D.Float, D.Int], D.Bool),
    ("bitwise_not", [D.Bool], D.Bool),
    ("complex", [D.Float, D.Float], D.ComplexFloat),
    ("nextafter", [D.Float, D.Half], D.Float),
    ("sum", [D.Bool], D.Int),
    ("prod", [D.Int32], D.Int),
    ("sum", [D.Half], D.Half),
    ("max", [D.Int8], D.Int8),
    ("mean", [D.Int], D.Float),
    ("mean", [D.Half], D.Half),
    ("var", [D.ComplexFloat], D.Float),
    ("argmax", [D.Half], D.Int),
    ("cumsum", [D.Int32, 0], D.Int32),
    ("rand_like", [D.BFloat16], D.BFloat16),
]


def operand(fd, spec):
    if isinstance(spec, DataType):
        return fd.define_tensor([-1], dtype=spec)
    if isinstance(spec, list):
        return fd.define_tensor([], dtype=spec[0])
    return fd.define_scalar(spec[0]) if isinstance(spec, tuple) else spec


@pytest.mark.parametrize(("name", "specs", "want"), CASES, ids=str)
def test_result_dtype(name, specs, want):
    with FusionDefinition() as fd:
        assert getattr(fd.ops, name)(*(operand(fd, spec) for spec in specs)).dtype() is want


def test_a_full_reduction_still_ranks_as_a_tensor_with_axes():
    with FusionDefinition() as fd:
        x, total = fd.define_tensor([-1]), fd.ops.sum(fd.define_tensor([-1], dtype=D.Double))
        assert (x + total).dtype() is D.Double
        assert (x + fd.ops.set(total)).dtype() is D.Float


def test_tensors_of_the_types_that_pytorch_promotes_agree_with_it():
    torch = pytest.importorskip("torch")
    dtypes = [d for d in DTYPES if d not in (D.UInt16, D.UInt32, D.UInt64) and not d.is_float8]
    with FusionDefinition() as fd:
        for a, b in itertools.product(dtypes, dtypes):
            chosen = fd.ops.where(True, operand(fd, a), operand(fd, b))
            want = torch.promote_types(getattr(torch, a.value), getattr(torch, b.value))
            assert getattr(torch, chosen.dtype().value) is want


def test_every_dtype_goes_in_and_comes_out():
    inputs = [np.array([0, 1, 96]).astype(dtype.numpy) for dtype in REAL_DTYPES]
    got = run(lambda ops, *xs: [ops.where(x > 0, x, True) for x in xs], *inputs)
    assert [array.dtype for array in got] == [x.dtype for x in inputs]
    assert_equal(got, [[1, 1, 1], *[[1, 1, 96]] * (len(inputs) - 1)])


def test_constants_are_rounded_to_their_dtype():
    values = [0.1, -1 / 3, 257.0, 259.0, 1e-39, 3e-41, 3.39e38, 3.4e38, 1e308, -0.0, np.inf]
    for dtype in (D.BFloat16, D.Half, D.Float):
        with np.errstate(over="ignore"):
            want = np.array(values).astype(dtype.numpy).astype(np.float64)
        got = np.array([constant(value, dtype).value for value in values])
        assert got.tobytes() == want.tobytes()


def test_the_largest_unsigned_constant():
    x = np.uint64([5])
    assert_equal(interpret(define(lambda ops, x: x ^ (2**64 - 1), x), [x]), [~x])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_compare_by_value(dtype):
    info = np.iinfo(dtype)
    values = [info.min, 0, 5, 44, info.max]
    numbers = [-(2**63), -1, 5, 300, 2**32 + 5, 2**63 - 1]
    tests = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1], dtype=DataType(dtype)), fd.define_scalar(DataType.Int)
        point = fd.define_tensor([], dtype=DataType.Int)
        for test in tests:
            for result in test(x, n), test(point, x), test(x, -1), test(2**64 - 1, x):
                fd.add_output(result)
    for n in numbers:
        results = fd.execute([np.array(values, dtype), n, np.array(n)])
        pairs = [[(v, n), (n, v), (v, -1), (2**64 - 1, v)] for v in values]
        expected = [[test(*row[k]) for row in pairs] for test in tests for k in range(4)]
        assert [each.tolist() for each in results] == expected


def test_a_bound_beyond_the_dtype_does_not_wrap():
    with FusionDefinition() as fd:
        x, ops = fd.define_tensor([-1], dtype=DataType.Int8), fd.ops
        for same in ops.clamp(x, -200, 300), ops.minimum(x, 300), ops.fmax(-(2**40), x):
            fd.add_output(same)
        fd.add_output(ops.threshold(x, 300, 7))
        fd.add_output(ops.threshold(x, -2.5, 7))
    values = [-100, -2, 100]
    results = [each.tolist() for each in fd.execute([np.array(values, np.int8)])]
    assert results == [values, values, values, [7, 7, 7], [7, -2, 100]]


def test_a_divisor_an_exponent_or_a_count_beyond_the_dtype_does_not_wrap():
    with FusionDefinition() as fd:
        x, ops = fd.define_tensor([-1], dtype=DataType.Int8), fd.ops
        n = fd.define_scalar(DataType.Int)
        for result in x // n, ops.fmod(x, n), ops.gcd(x, 258), x**n, x << n, x >> 257, 300 // x:
            fd.add_output(result)
    results = fd.execute([np.array([-100, 6], np.int8), 256])
    assert {each.dtype.name for each in results} == {"int8"}
    expected = [[-1, 0], [-100, 6], [2, 6], [0, 0], [0, 0], [-1, 0], [-3, 50]]
    assert [each.tolist() for each in results] == expected
