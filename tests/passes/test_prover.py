"""Whatever the prover and the folder claim must hold when the values are enumerated."""

import itertools
import random
import subprocess
import sys

import pytest

from fuser.analysis.prover import Prover
from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.printer import format_scalar
from fuser.ir.scalars import Constant, ScalarInput, ScalarOp, Size, apply, integer
from fuser.ops.table import OPS
from fuser.passes.folding import folder

A, B, C = (Size(DataType.Int, axis, 0, axis, None) for axis in range(3))
N = ScalarInput(DataType.Int, 3, 1)
ARITHMETIC = ["add", "sub", "mul", "mul", "minimum", "maximum", "broadcast_size"]
ARITHMETIC += ["div", "floor_divide", "ceildiv", "mod", "remainder"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
EXTREMES = [-(2**63), -7, -1, 0, 1, 2, 6, 2**62, 2**63 - 1]


def mul(a, b):
    return apply("mul", a, b)


def calls():
    for a, b, c, n in itertools.product([0, 1, 2, 7], [0, 1, 3], [0, 4], EXTREMES):
        yield evaluator([TensorInfo(DataType.Float, (a, b, c), (0, 0, 0)), n])


def random_scalars(rng, count):
    pool = [A, B, A, B, C, N, *map(integer, (0, 1, 2, 4, -1, 2**62))]
    for _ in range(count):
        a, b = rng.choice(pool), rng.choice(pool)
        if rng.random() < 0.1:
            condition = apply(rng.choice(COMPARISONS), rng.choice(pool), a)
            pool.append(apply("where", condition, a, b))
        else:
            pool.append(apply(rng.choice(ARITHMETIC), a, b))
    return pool


@pytest.mark.parametrize("seed", range(20))
def test_folding_keeps_every_value_where_the_facts_hold(seed):
    rng = random.Random(seed)
    scalars = random_scalars(rng, 60)
    scalars += [apply(rng.choice(COMPARISONS), *rng.sample(scalars, 2)) for _ in range(60)]
    possible = [
        apply("gt", B, 0),
        apply("ge", N, 0),
        apply("ne", A, 0),
        apply("eq", apply("remainder", A, B), 0),
    ]
    facts = rng.sample(possible, seed % 5)
    folded = list(map(folder(facts), scalars))
    assert folded != scalars
    for value in calls():
        if all(map(value, facts)):
            for before, after in zip(scalars, folded, strict=True):
                assert value(after) == value(before), format_scalar(before)


@pytest.mark.parametrize("op", ARITHMETIC + COMPARISONS)
def test_size_arithmetic_agrees_with_the_op_table(op):
    for a, b in itertools.product(EXTREMES, repeat=2):
        scalar = apply(op, a, b)
        assert evaluator([])(scalar) == OPS[op].evaluate(a, b, dtype=scalar.dtype), (a, b)


@pytest.mark.parametrize(
    ("scalar", "text"),
    [
        (apply("ceildiv", N, 1), "i3"),
        (mul(N, 1), "i3"),
        (apply("sub", apply("add", A, B), B), "i0"),
        (apply("maximum", mul(A, B), 0), "i0 * i1"),
        (apply("minimum", A, 2**63 - 1), "i0"),
        (apply("minimum", apply("div", A, 2), A), "div(i0, 2)"),
        (apply("where", apply("lt", A, 0), B, C), "i2"),
        (apply("ceildiv", mul(mul(A, 12), B), 4), "i0 * i1 * 3"),
        (apply("ge", apply("add", A, 3), 0), "True"),
        (ScalarOp(DataType.Half, "cast", (Constant(DataType.Double, 2049.0),)), "2048.0"),
        # Each of these would be wrong for some call.
        (apply("ceildiv", mul(A, B), B), "ceilDiv(i0 * i1, i1)"),
        (apply("div", mul(N, 4), 4), "div(i3 * 4, 4)"),
        (apply("maximum", N, 0), "max(i3, 0)"),
        (apply("gt", apply("add", N, 1), N), "i3 + 1 > i3"),
    ],
)
def test_folds(scalar, text):
    assert format_scalar(folder()(scalar)) == text


def test_facts_allow_more_folds():
    fold = folder([apply("gt", B, 0), apply("eq", apply("remainder", C, B), 0)])
    assert fold(apply("ceildiv", mul(A, B), B)) is A
    assert fold(C) is fold(mul(apply("ceildiv", C, B), B)) is C


def test_sympy_proves_what_polynomials_cannot():
    prover = Prover()
    rounded_up, by_hand = apply("ceildiv", A, 4), apply("div", apply("add", A, 3), 4)
    assert prover.form(rounded_up) != prover.form(by_hand)
    assert prover.equal(rounded_up, by_hand)
    assert not prover.equal(rounded_up, apply("div", apply("add", A, 2), 4))


def test_divisibility():
    prover = Prover()
    assert prover.divides(integer(3), apply("add", mul(A, 6), 9))
    assert not prover.divides(integer(4), mul(A, 6))
    assert not prover.divides(B, mul(A, B))
    successor = apply("add", A, 1)
    assert prover.divides(successor, mul(successor, B))


def test_common_programs_import_neither_sympy_nor_networkx():
    script = """
import sys
from fuser.ir.reference import describe
from fuser.passes import optimize
from fuser.settings import Options
from fuser.tools.workloads import CORE
from fuser.frontends.dsl.definition import fusion_of
for workload in CORE.values():
    fusion = fusion_of(workload.define())
    optimize(fusion, describe(fusion, workload.make_inputs((4,) * len(workload.medium))), Options())
import fuser, numpy
fuser.jit(lambda u: u[:-2] + u[1:-1] + u[2:])(numpy.ones(5))
assert not {"sympy", "networkx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=__file__.rsplit("/", 3)[0])
