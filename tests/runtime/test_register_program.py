"""Every instruction against Python's integers or NumPy's doubles."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from handmade_plans import PlanWriter, buffer, launcher, register

from fuser import DataType
from fuser.errors import InternalError
from fuser.runtime import _native
from fuser.runtime.loading import loader
from fuser.runtime.loading.renumbering import LEAVES

INTEGERS = [0, 1, -1, 2, 3, -7, 63, 64, 360, -135, 2**31, 2**63 - 1, -(2**63)]
DOUBLES = [0.0, -0.0, 0.1, -2.5, 3.0, 1e300, -1e19, 2.0**63, math.inf, -math.inf, math.nan]

ON_INTEGERS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "minimum": min,
    "maximum": max,
    "div": lambda a, b: b and math.trunc(Fraction(a, b)),
    "mod": lambda a, b: b and a - b * math.trunc(Fraction(a, b)),
    "floor_divide": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "ceildiv": lambda a, b: b and math.ceil(Fraction(a, b)),
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shift_left": lambda a, b: int(np.left_shift(a, b)),
    "shift_right": lambda a, b: int(np.right_shift(a, b)),
    "pow": lambda a, b: pow(a, b, 2**64) if b >= 0 or abs(a) == 1 else 0,
}
ON_DOUBLES = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "fpow": lambda x, y: x**y,
    "fsqrt": lambda x, _: np.sqrt(x),
    "ffloor": lambda x, _: np.floor(x),
    "fceil": lambda x, _: np.ceil(x),
    "fround32": lambda x, _: np.float64(np.float32(x)),
}
COMPARISONS = {"feq": np.equal, "flt": np.less, "fle": np.less_equal}


def evaluator(dtype, result_dtype, compute):
    w = PlanWriter((dtype, None), (dtype, None))
    leaf = "int_argument" if dtype is DataType.Int else "float_argument"
    value = compute(w, w.op(leaf, 0), w.op(leaf, 1))
    out = w.dense(result_dtype)
    w.launch("*(fuser_argument *)a[0].pointer = a[1];", [buffer(out), register(value)])
    launch = launcher(w.plan(out))
    return lambda a, b=0: launch([a, b])[0].item()


def test_every_opcode_is_tested():
    others = {"where", "to_float", "to_int", "constant", "variable", *LEAVES}
    assert set(_native.OPCODES) == {*ON_INTEGERS, *ON_DOUBLES, *COMPARISONS, *others}


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integer_instruction(name):
    run = evaluator(DataType.Int, DataType.Int, lambda w, a, b: w.op(name, a, b))
    for a, b in itertools.product(INTEGERS, repeat=2):
        assert run(a, b) == (ON_INTEGERS[name](a, b) + 2**63) % 2**64 - 2**63, (a, b)


@pytest.mark.parametrize("name", [*ON_DOUBLES, *COMPARISONS])
def test_double_instruction(name):
    dtype = DataType.Int if name in COMPARISONS else DataType.Double
    run = evaluator(DataType.Double, dtype, lambda w, a, b: w.op(name, a, b))
    for x, y in itertools.product(np.array(DOUBLES), repeat=2):
        with np.errstate(all="ignore"):
            expected = (ON_DOUBLES | COMPARISONS)[name](x, y)
        assert repr(float(run(x, y))) == repr(float(expected)), (x, y)


def test_conversions_and_where():
    to_int = evaluator(DataType.Double, DataType.Int, lambda w, a, _: w.op("to_int", a))
    top, bottom = 2**63 - 1, -(2**63)
    assert list(map(to_int, DOUBLES)) == [0, 0, 0, -2, 3, top, bottom, top, top, bottom, 0]
    choose = evaluator(
        DataType.Int,
        DataType.Double,
        lambda w, a, b: w.op("where", a, w.op("to_float", b), w.op("float", 0.5)),
    )
    assert [choose(2, -7), choose(0, -7)] == [-7.0, 0.5]


def test_long_program():
    def compute(w, a, b):
        for _ in range(20_000):
            a = w.op("add", a, b)
        return a

    run = evaluator(DataType.Int, DataType.Int, compute)
    assert [run(1, 2), run(1, 2), run(1, 3)] == [40_001, 40_001, 60_001]


@pytest.mark.parametrize(
    "instruction", [("size", 0, 1), ("size", 1, 0), ("int_argument", 0), ("add", 0, 0)]
)
def test_invalid_plan_is_refused(instruction):
    w = PlanWriter((DataType.Float, 1))
    w.op(*instruction)
    with pytest.raises(InternalError, match="not valid"):
        loader.load(w.plan())
