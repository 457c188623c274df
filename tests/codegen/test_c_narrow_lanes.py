"""Arithmetic on bytes, shorts and booleans runs in narrow lanes, and gives NumPy's values."""

import functools
import random
import re

import numpy as np
import pytest
from machines import MACHINES
from test_c_plans import run

import fuser
from fuser import DataType, settings
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion

NARROW = ["uint8", "int8", "uint8", "uint16", "int16"]
# By the DSL's name, NumPy's.
BINARY = {"add": "add", "sub": "subtract", "mul": "multiply"}
BINARY |= {
    name: name for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "minimum", "maximum")
}
BY_CONSTANT = {"bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift"}
BY_CONSTANT |= {"floor_divide": "floor_divide", "remainder": "remainder"}
COMPARISONS = {"lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "gt": "greater"}
NARROW_VECTOR = re.compile(r"\b(load|store)\w*_([iu]8|[iu]16|bool)x(\d+)\(")


def corners(dtype, rng, count=1003):
    if dtype == "bool":
        return rng.random(count) < 0.5
    info = np.iinfo(dtype)
    edges = [info.min, info.min + 1, 0, 1, 127, info.max // 2, info.max // 2 + 1, info.max]
    others = rng.integers(info.min, info.max, count, endpoint=True)
    return np.where(rng.random(count) < 0.3, rng.choice(edges, count), others).astype(dtype)


class Drawn:
    """A random expression. Each value is a pair: the DSL's tensor, and NumPy's array."""

    def __init__(self, seed):
        self.pick, self.rng, self.inputs = random.Random(seed), np.random.default_rng(seed), []
        self.dtypes = NARROW[: self.pick.choice([1, 2, 3, 5, 5])]
        with fuser.FusionDefinition() as self.fd:
            dtype = self.pick.choice([*self.dtypes, "bool"])
            tensor, self.expected = self.value(dtype, self.pick.randint(2, 4))
            self.fd.add_output(tensor)

    def apply(self, names, *operands):
        ours, theirs = self.pick.choice([*names.items()])
        tensors, arrays = zip(*operands, strict=True)
        return getattr(self.fd.ops, ours)(*tensors), getattr(np, theirs)(*arrays)

    def other(self, dtype, depth):
        """A tensor, a constant, or a number that each call gives."""
        number, kind = int(corners(dtype, self.rng)[0]), self.pick.random()
        if kind > 0.4:
            return self.value(dtype, depth)
        if kind > 0.15 or dtype == "int32":
            return number, number
        self.inputs.append(number)
        return self.fd.define_scalar(dtype=DataType.Int), number

    def value(self, dtype, depth):
        pick, less = self.pick, depth - 1
        kind = pick.choice(["binary"] * 3 + ["cast", "cast", "constant", "where", "unary"])
        if not depth and dtype != "int32":
            self.inputs.append(array := corners(dtype, self.rng))
            return self.fd.define_tensor([-1], True, DataType(dtype)), array
        if kind == "cast" or not depth:
            source = pick.choice([*self.dtypes, "bool", *["int32"] * bool(depth)])
            tensor, array = self.value(source, max(less, 0))
            return self.fd.ops.cast(tensor, DataType(dtype)), array.astype(dtype)
        if kind == "where":
            arms = self.value(dtype, less), self.value(dtype, less // 2)
            return self.apply({"where": "where"}, self.value("bool", less), *arms)
        x = self.value(dtype, less) if dtype != "bool" or kind != "binary" else None
        if dtype == "bool" and x is None:
            compared = pick.choice(self.dtypes)
            return self.apply(COMPARISONS, self.value(compared, less), self.other(compared, less))
        if dtype == "bool":
            logic = {name: name for name in ("logical_and", "logical_or", "bitwise_xor")}
            return self.apply(logic, x, self.value(dtype, less))
        if kind == "unary":
            return self.apply({"neg": "negative", "bitwise_not": "invert", "abs": "abs"}, x)
        if kind == "constant":
            return self.apply(BY_CONSTANT, x, (pick.choice([1, 3, 4, 7, 8, 9, 17]),) * 2)
        return self.apply(BINARY, x, self.other(dtype, less))


def is_narrow(source, register):
    return any(4 * int(lanes) > register for *_, lanes in NARROW_VECTOR.findall(source))


def check(machine, seed):
    """Gives whether the program ran in narrow lanes."""
    drawn = Drawn(seed)
    fusion, arguments = fusion_of(drawn.fd), describe(drawn.inputs)
    plan = compile_fusion(fusion, arguments, machine.cpu, settings.options()).plan
    if not any(is_narrow(each.text, machine.cpu.vector_bytes) for each in plan.sources):
        return False
    with np.errstate(invalid="ignore"):
        (result,) = run(plan, drawn.inputs, machine, functools.cache(machine.build))
    np.testing.assert_array_equal(result, drawn.expected, strict=True, err_msg=repr(drawn.fd))
    return True


@pytest.mark.parametrize("number", range(len(MACHINES)), ids=lambda n: str(MACHINES[n]))
def test_random_programs_match_numpy(number):
    assert sum(check(MACHINES[number], 100 * number + seed) for seed in range(10)) >= 4


def life(g):
    near = sum(g[i : i + 38, j : j + 148] for i in range(3) for j in range(3))
    return (near == 3) | (near == 4) & (g[1:-1, 1:-1] == 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda g: life(g & 1),
        lambda g: ((g.astype(np.uint16) + g[0] + 7) // 3).astype(np.uint8),
        lambda g: np.where(g > 100, g - g[:, :1], g ^ 0xF0),
        lambda g: np.pad(g, 3, constant_values=9)[3:] + 200,
    ],
)
def test_images_run_in_narrow_lanes(function):
    image, jitted = corners("uint8", np.random.default_rng(0), (40, 150)), fuser.jit(function)
    np.testing.assert_array_equal(jitted(image), function(image), strict=True)
    lanes = [int(n) for *_, n in NARROW_VECTOR.findall(jitted.inspect(image).kernels[-1].excerpt)]
    assert max(lanes) > min(lanes)


def test_a_value_that_outgrows_its_lanes_keeps_wide_ones():
    def average(a, b):
        return ((a.astype(np.int32) + b) >> 1).astype(np.uint16)

    a, b = (corners("uint16", np.random.default_rng(seed)) for seed in range(2))
    np.testing.assert_array_equal(fuser.jit(average)(a, b), average(a, b), strict=True)
