"""Random numbers that depend only on a seed, an offset and an index: Philox 4x32-10."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops.logarithms import log
from fuser.ops.terms import Term, helper, primitive, sqrt
from fuser.ops.trigonometry import sin

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(seed: Term, offset: Term, index: Term) -> tuple[Term, Term, Term, Term]:
    """Each word is the low half of 64 bits, where x86 wants it for a multiplication."""
    key = seed.unsigned.named("key_low"), (seed.unsigned >> 32).named("key_high")
    a, b, c, d = index.unsigned, index.unsigned >> 32, offset.unsigned, offset.unsigned >> 32
    for k in range(10):
        k0, k1 = (
            half + k * step if k else half for half, step in zip(key, _KEY_STEPS, strict=True)
        )
        first = primitive("mul_low", a, _MULTIPLIERS[0]).named(f"d{k}")
        second = primitive("mul_low", c, _MULTIPLIERS[1]).named(f"b{k}")
        a, c = ((b ^ k0) ^ second >> 32).named(f"a{k}"), ((d ^ k1) ^ first >> 32).named(f"c{k}")
        b, d = second, first
    a, b, c, d = (word.to(DataType.UInt32) for word in (a, b, c, d))
    return a, b, c, d


def _fraction(high: Term, low: Term, dtype: DataType) -> Term:
    """The leading bits of two words, as many as `dtype` holds, as a number in [0, 1)."""
    leading = (high >> 8).to(DataType.Int32).to(dtype) * 2.0**-24
    if dtype is DataType.Float:
        return leading
    trailing = ((high & 255) << 21 | low >> 11).to(DataType.Int32).named("trailing")
    return leading + trailing.to(dtype) * 2.0**-53


def _box_muller(seed: Term, offset: Term, index: Term, dtype: DataType) -> Term:
    a, b, c, d = _words(seed, offset, index)
    radius = sqrt(-2 * log(1 - _fraction(a, b, dtype))).named("radius")
    return radius * sin((math.pi * (_fraction(c, d, dtype) - 0.5)).named("angle"))


@helper
def _uniform_float(seed: Term, offset: Term, index: Term) -> Term:
    """A number in [0, 1), from Philox 4x32-10."""
    return _fraction(*_words(seed, offset, index)[:2], DataType.Float)


@helper
def _uniform_double(seed: Term, offset: Term, index: Term) -> Term:
    """A number in [0, 1), from Philox 4x32-10."""
    return _fraction(*_words(seed, offset, index)[:2], DataType.Double)


@helper
def _normal_float(seed: Term, offset: Term, index: Term) -> Term:
    """A standard normal number, from Philox 4x32-10 and the Box-Muller transform."""
    return _box_muller(seed, offset, index, DataType.Float)


@helper
def _normal_double(seed: Term, offset: Term, index: Term) -> Term:
    """A standard normal number, from Philox 4x32-10 and the Box-Muller transform."""
    return _box_muller(seed, offset, index, DataType.Double)


def random_uniform(seed: Term, offset: Term, index: Term, dtype: DataType) -> Term:
    return (_uniform_double if dtype is DataType.Double else _uniform_float)(seed, offset, index)


def random_normal(seed: Term, offset: Term, index: Term, dtype: DataType) -> Term:
    return (_normal_double if dtype is DataType.Double else _normal_float)(seed, offset, index)
