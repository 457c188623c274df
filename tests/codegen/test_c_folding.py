"""Short chains of exact ops, which a C compiler may fold. It must keep every bit, and -0."""

import itertools
import shutil

import numpy as np
import pytest

from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import DataType
from fuser.ops.lower import lower_op
from fuser.ops.table import OPS
from fuser.ops.values import constant
from fuser.runtime.building.toolchain import host_cpu

VALUES = [0.0, 1e-40, 0.25, 0.5, 1, 1.5, 2.5, 100.1, 16777217.5, 1e30, np.inf, np.nan]
THROUGH = [
    DataType.Int32,
    DataType.Int,
    DataType.Int8,
    DataType.Bool,
    DataType.Float,
    DataType.Double,
]


def steps(apply, number, dtype):
    """Each takes a value of `dtype` to another."""

    def op(name, *operands, given=dtype, result=dtype):
        values = [number(each, given) if isinstance(each, float) else each for each in operands]
        return apply(name, values, [given] * len(values), result)

    def through(other):
        def step(x):
            # Out of range, the integer is unspecified.
            x = op("fmax", op("fmin", x, 120.5), -120.5) if other.is_integer else x
            return op("cast", op("cast", x, result=other), given=other)

        return step

    def choose(x, then, otherwise):
        condition = op("lt", x, 0.0, result=DataType.Bool)
        return apply("where", [condition, then, otherwise], [DataType.Bool, dtype, dtype], dtype)

    return {
        **{
            name: lambda x, n=name: op(n, x)
            for name in ("neg", "abs", "trunc", "floor", "sqrt", "relu")
        },
        **{f"{n} itself": lambda x, n=n: op(n, x, x) for n in ("sub", "mul", "truediv")},
        **{f"through {other.name}": through(other) for other in THROUGH if other is not dtype},
        "plus 0": lambda x: op("add", x, 0.0),
        "from 0": lambda x: op("sub", 0.0, x),
        "times 0": lambda x: op("mul", x, 0.0),
        "times -1": lambda x: op("mul", x, -1.0),
        "over 3": lambda x: op("truediv", x, 3.0),
        "negated if negative": lambda x: choose(x, op("neg", x), x),
        "0 if negative": lambda x: choose(x, number(0.0, dtype), x),
        "-0 if negative": lambda x: choose(x, number(-0.0, dtype), x),
        "0 unless negative": lambda x: choose(x, x, number(0.0, dtype)),
    }


def chains(x, dtype, apply, number, length=2):
    every = steps(apply, number, dtype)
    for names in itertools.product(every, repeat=length):
        y = x
        for name in names:
            y = every[name](y)
        yield names, y


def wrong_chains(dtype, vector, length=2, part=slice(None)):
    def formula(x):
        return [(y, dtype) for _, y in list(chains(x, dtype, lower_op, constant, length))[part]]

    def evaluate(name, operands, _, result):
        return OPS[name].evaluate(*operands, dtype=result)

    x = np.array([sign * value for value in VALUES for sign in (1, -1)], dtype.numpy)
    found = ElementwiseLoop(formula, [dtype], host_cpu(), vector=vector)(x)
    expected = list(chains(x, dtype, evaluate, lambda n, d: np.array(n, d.numpy), length))[part]
    return [
        names
        for ours, (names, y) in zip(found, expected, strict=True)
        if not np.where(
            np.isnan(y), np.isnan(ours), (ours == y) & (np.signbit(ours) == np.signbit(y))
        ).all()
    ]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double], ids=str)
@pytest.mark.parametrize("vector", [False, True])
def test_every_pair_of_steps(compiler, dtype, vector, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CC", compiler)
    assert wrong_chains(dtype, vector) == []
