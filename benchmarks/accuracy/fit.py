"""Fit the polynomials of the vector math, and write fuser/ops/coefficients.py.

    python benchmarks/accuracy/fit.py

Lawson's reweighted least squares tends to the fit with the least maximum error. Coefficients are
rounded one at a time, lowest first, and the rest are fitted again to make up for it.
"""

from __future__ import annotations

import decimal
import subprocess
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

POINTS = 160
DIGITS = 75
OUTPUT = Path(__file__).parents[2] / "fuser/ops/coefficients.py"


class Sample(NamedTuple):
    """P(at) / Q(at) should be `value`. A miss of `unit` is a relative error of 1 in the result."""

    at: Any
    value: Any
    unit: Any


class Shape(NamedTuple):
    """The interval to fit, and how many coefficients P and Q have, besides Q(0) = 1."""

    low: float
    high: float
    numerator: int
    denominator: int = 0


def series(
    function: Callable[[Any], Any], lead: Callable[[Any], Any], power: int, step: int
) -> Any:
    """function(x) = lead(x) + x^power P(x^step)"""
    return lambda x: Sample(x**step, (function(x) - lead(x)) / x**power, function(x) / x**power)


def erf_slope(x: Any) -> Sample:
    flatness = mp.erfc(x) * (1 + mp.erf(x))
    y = mp.erf(x) * mp.sqrt(mp.pi / 4 / flatness)
    return Sample(x * x, (y - x) / x**3, y / flatness / x**3)


def scaled_erfc(x: Any) -> Sample:
    value = mp.erfc(x) * mp.exp(x * x)
    return Sample(x, value, value)


def inverse_erf(x: Any) -> Sample:
    value = x / mp.erf(x)
    return Sample(mp.sqrt(-mp.log(mp.erfc(x) * (1 + mp.erf(x)))), value, value)


def one(_: Any) -> int:
    return 1


def same(x: Any) -> Any:
    return x


# Each interval has a margin for the rounding of the range reduction.
# Name: the formula, its samples, and the shapes for Float and Double.
FITS: dict[str, tuple[str, Callable[[Any], Sample], Shape | None, Shape]] = {
    "EXP": (
        "exp(r) = 1 + r P(r)",
        series(mp.exp, one, 1, 1),
        Shape(-0.3467, 0.3467, 5),
        Shape(-0.3467, 0.3467, 11),
    ),
    "EXP2": (
        "2^r = 1 + r P(r)",
        series(lambda r: 2**r, one, 1, 1),
        Shape(-0.5, 0.5, 5),
        Shape(-0.5, 0.5, 11),
    ),
    "EXPM1": (
        "exp(r) - 1 = r + r^2 P(r)",
        series(mp.expm1, same, 2, 1),
        Shape(-0.3467, 0.3467, 5),
        Shape(-0.3467, 0.3467, 10),
    ),
    "TANH": (
        "tanh(r) = r + r^3 P(r^2)",
        series(mp.tanh, same, 3, 2),
        Shape(0, 0.1734, 2),
        Shape(0, 0.1734, 6),
    ),
    "SINH": (
        "sinh(x) = x + x^3 P(x^2)",
        series(mp.sinh, same, 3, 2),
        Shape(0, 1, 3),
        Shape(0, 1, 7),
    ),
    "LOG": (
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        series(lambda s: 2 * mp.atanh(s), lambda s: 2 * s, 3, 2),
        Shape(0, 0.1716, 3),
        Shape(0, 0.1716, 7),
    ),
    "FLOAT_POW_LOG2": (
        "2 atanh(s) / ln 2 = s P(s^2)",
        series(lambda s: 2 * mp.atanh(s) / mp.ln2, lambda _: 0, 1, 2),
        None,
        Shape(0, 0.1716, 5),
    ),
    "FLOAT_POW_EXP2": (
        "2^r = 1 + r P(r)",
        series(lambda r: 2**r, one, 1, 1),
        None,
        Shape(-0.5, 0.5, 6),
    ),
    "DOUBLE_POW_LOG": (
        "3 atanh(s) = 3 s + s^3 + s^5 P(s^2)",
        series(lambda s: 3 * mp.atanh(s), lambda s: 3 * s + s**3, 5, 2),
        None,
        Shape(0, 0.1716, 7),
    ),
    "SIN": (
        "sin(r) = r + r^3 P(r^2)",
        series(mp.sin, same, 3, 2),
        Shape(0, 0.792, 3),
        Shape(0, 0.786, 6),
    ),
    "COS": (
        "cos(r) = 1 + r^2 P(r^2)",
        series(mp.cos, one, 2, 2),
        Shape(0, 0.792, 4),
        Shape(0, 0.786, 7),
    ),
    "ASIN": (
        "asin(s) = s + s^3 P(s^2)",
        series(mp.asin, same, 3, 2),
        Shape(0, 0.5, 5),
        Shape(0, 0.5, 12),
    ),
    "ATAN": (
        "atan(t) = t + t^3 P(t^2)",
        series(mp.atan, same, 3, 2),
        Shape(0, 1, 8),
        Shape(0, 1, 19),
    ),
    "ERF": (
        "erf(x) = y / sqrt(y^2 + pi / 4), where y = x + x^3 P(x^2)",
        erf_slope,
        Shape(0, 3.92, 8),
        Shape(0, 5.95, 27),
    ),
    "ERFC": ("erfc(x) exp(x^2) = P(x) / Q(x)", scaled_erfc, None, Shape(0, 10.1, 5, 5)),
    "ERFINV": (
        "erfinv(y) / y = P(s) / Q(s), where s^2 = -log(1 - y^2)",
        inverse_erf,
        None,
        Shape(0, 27.3, 14, 13),
    ),
}


def solve(matrix: Any, right: Any) -> Any:
    """Gauss-Jordan elimination. A positive definite matrix needs no pivoting."""
    rows = np.column_stack([matrix, right])
    for k in range(len(rows)):
        pivot = rows[k] / rows[k, k]
        rows = rows - np.outer(rows[:, k], pivot)
        rows[k] = pivot
    return rows[:, -1]


def fit(
    sample: Callable[[Any], Sample], shape: Shape, rounded: type
) -> tuple[list[float], list[float], float]:
    """The coefficients of P and Q, lowest first, and the greatest relative error."""
    nodes = ((1 - mp.cospi(mp.mpf(2 * k + 1) / (2 * POINTS))) / 2 for k in range(POINTS))
    samples = [sample(shape.low + (shape.high - shape.low) * node) for node in nodes]
    at, value, unit = np.array([[Decimal(str(field)) for field in s] for s in samples]).T
    # P - value * (Q - 1) = value is linear in the coefficients.
    powers = np.array([*range(shape.numerator), *range(1, shape.denominator + 1)], object)
    in_q = np.arange(len(powers)) >= shape.numerator
    monomials = at[:, None] ** powers
    basis = np.where(in_q, -value[:, None] * monomials, monomials)

    coefficients = np.full(len(powers), Decimal(0))
    free = np.ones(len(powers), bool)
    weight = np.full(POINTS, Decimal(1))
    scale = 1 / abs(unit)
    for step, k in enumerate(np.argsort(powers, kind="stable")):
        for iteration in range(4 if step else 40):
            rows = basis[:, free] * scale[:, None]
            right = (value - basis[:, ~free] @ coefficients[~free]) * scale
            coefficients[free] = solve(rows.T * weight @ rows, rows.T * weight @ right)
            scale = 1 / abs(unit * (1 + monomials[:, in_q] @ coefficients[in_q]))
            if step or iteration >= 10:
                # The root damps the swings that a changing denominator causes.
                weight = weight * np.sqrt(abs(basis @ coefficients - value) * scale)
                weight = weight / weight.max() + Decimal("1e-12")
        coefficients[k] = Decimal(float(rounded(coefficients[k])))
        free[k] = False
    error = (abs(basis @ coefficients - value) * scale).max()
    p, q = ([float(c) for c in coefficients[part]] for part in (~in_q, in_q))
    return p, [1.0, *q], float(error)


def main() -> None:
    mp.mp.dps = decimal.getcontext().prec = DIGITS
    lines = [
        '"""Polynomials, lowest power first. Written by benchmarks/accuracy/fit.py."""',
        "from fuser.dtypes import DataType",
    ]
    for name, (formula, sample, single, double) in FITS.items():
        tables: dict[str, list[str]] = {}
        errors = []
        for dtype, shape, rounded in (("Float", single, np.float32), ("Double", double, float)):
            if shape is None:
                continue
            p, q, error = fit(sample, shape, rounded)
            errors.append(f"{error:.1e}")
            parts = {f"{name}_P": p, f"{name}_Q": q} if shape.denominator else {name: p}
            for table, values in parts.items():
                tables.setdefault(table, []).append(f"DataType.{dtype}: {tuple(values)},")
        lines.append(f"\n# {formula}. Relative error {' and '.join(errors)}.")
        print(lines[-1].strip())
        for table, entries in tables.items():
            lines.append(f"{table}: dict[DataType, tuple[float, ...]] = {{{''.join(entries)}}}")
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", OUTPUT], check=True)


if __name__ == "__main__":
    main()
