"""The index algebra, checked by enumeration against Python's integers."""

import itertools
import math
import random

import pytest

from fuser import DataType
from fuser.analysis.algebra import ZERO, Algebra, Fixed, Index, Quotient, Sealed, Var
from fuser.ir.scalars import Size, apply, integer

SIZES = [Size(DataType.Int, n, 0, n, None) for n in range(2)]


def value(index, given):
    def of(atom):
        if isinstance(atom, Quotient):
            return value(atom.numerator, given) // value(atom.denominator, given)
        if isinstance(atom, Sealed):
            return value(atom.index, given)
        return given[atom.scalar if isinstance(atom, Fixed) else atom]

    return sum(factor * math.prod(map(of, atoms)) for atoms, factor in index.terms.items())


@pytest.mark.parametrize("seed", range(20))
def test_random_indices_keep_their_values_and_their_proofs_hold(seed):
    rng = random.Random(seed)
    for _ in range(10):
        algebra = Algebra()
        scalars = [*SIZES, integer(2), integer(6), apply("mul", *SIZES), apply("mul", SIZES[0], 2)]
        extents = [algebra.extent(scalar) for scalar in scalars]
        variables = [Var(rng.choice(extents)) for _ in range(2)]
        # Each index is paired with a function that works it out naively.
        pool = [(Index.of(v), lambda given, v=v: given[v]) for v in variables]
        for _ in range(6):
            (a, f), (b, g), n = rng.choice(pool), rng.choice(pool), rng.choice(extents)
            shift = rng.randint(-3, 3)
            choices = [
                (a * n + b, lambda s, f=f, g=g, n=n: f(s) * value(n, s) + g(s)),
                (algebra.divide(a, n), lambda s, f=f, n=n: f(s) // value(n, s)),
                (a - algebra.divide(a, n) * n, lambda s, f=f, n=n: f(s) % value(n, s)),
                (n - a + shift, lambda s, f=f, n=n, shift=shift: value(n, s) - f(s) + shift),
            ]
            index, naive = rng.choice(choices)
            pool.append((algebra.sealed(index), naive))
        for sizes in itertools.product([1, 2, 3], repeat=2):
            fixed = dict(zip(SIZES, sizes, strict=True))
            for point in itertools.product(*(range(value(v.extent, fixed)) for v in variables)):
                given = fixed | dict(zip(variables, point, strict=True))
                for index, naive in pool:
                    assert value(index, given) == naive(given)
                    assert naive(given) >= 0 or not index.is_nonnegative()
                    highest = index.highest()
                    assert highest is None or naive(given) <= value(highest, given)


def test_a_quotient_and_its_remainder_recombine():
    algebra = Algebra()
    a, b = map(algebra.extent, SIZES)
    flat = Index.of(Var(a * b * 4))
    rows = algebra.divide(flat, b)
    planes = algebra.divide(rows, a)
    assert (planes * a + (rows - planes * a)) * b + (flat - rows * b) == flat


def test_ranges_remove_divisions():
    algebra = Algebra()
    a, b = map(algebra.extent, SIZES)
    i, j = Index.of(Var(a * 5)), Index.of(Var(b))
    assert algebra.divide(j, b) == ZERO
    assert algebra.divide(i * b + j, b) == i
    assert algebra.divide(i * b + j, a * b) == algebra.divide(i, a)
