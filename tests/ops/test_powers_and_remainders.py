"""pow and fmod where their formulas are under most strain, with and without FMA."""

import functools

import numpy as np
import pytest
from op_samples import same_bits, ulps

from benchmarks.accuracy.exhaustive import checked_cpus
from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import DataType
from fuser.ops.lower import lower_op

COUNT = 40_000
pytestmark = [
    pytest.mark.parametrize("cpu", checked_cpus(), ids=lambda cpu: cpu.isa),
    pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double], ids=lambda d: d.name),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@functools.cache
def compiled(name, dtype, cpu):
    loop = ElementwiseLoop(
        lambda a, b: [(lower_op(name, [a, b], [dtype] * 2, dtype), dtype)], [dtype] * 2, cpu
    )
    return lambda a, b: loop(a, b)[0]


def test_pow_is_within_one_ulp_up_to_overflow_and_underflow(dtype, cpu):
    rng, info = np.random.default_rng(2), np.finfo(dtype.numpy)
    exponents = rng.uniform(info.minexp - info.nmant, info.maxexp, (4, COUNT))
    near_one = 1 + rng.uniform(-1, 1, COUNT) * 2 ** rng.uniform(-info.nmant, -1, COUNT)
    bases = [2 ** exponents[0], rng.uniform(0.6, 1.5, COUNT), near_one]
    x = np.concatenate(bases).astype(dtype.numpy)
    y = (exponents[1:].ravel() / np.log2(x)).astype(dtype.numpy)
    errors = ulps(compiled("pow", dtype, cpu)(x, y), x.astype(np.longdouble) ** y, dtype)
    assert errors.max() < 1


def test_exact_powers_are_exact(dtype, cpu):
    limit = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    cases = [(b, k, b**k) for b in range(-300, 300) for k in range(54) if abs(b**k) <= limit]
    cases += [(power, 1 / k, b) for b, k, power in cases if b > 0 and k in (2, 4, 8)]
    cases += [(2, k, 2.0**k) for k in range(-149, 128)]
    x, y, expected = np.array(cases, dtype.numpy).T
    assert (compiled("pow", dtype, cpu)(x, y) == expected).all()


def test_fmod_is_exact_next_to_a_multiple(dtype, cpu):
    rng, info = np.random.default_rng(3), np.finfo(dtype.numpy)
    b = (2 ** rng.uniform(info.minexp - info.nmant, info.maxexp, COUNT)).astype(dtype.numpy)
    # In order, so that small quotients share a vector.
    a = (b * np.rint(2 ** np.linspace(0, 30, COUNT))).astype(dtype.numpy)
    a = np.concatenate([a, np.nextafter(a, 0), -np.nextafter(a, np.inf), a * 0.7, info.max + 0 * b])
    b = np.concatenate([*[b] * 4, info.max / np.arange(1, COUNT + 1, dtype=dtype.numpy)])
    assert same_bits(compiled("fmod", dtype, cpu)(a, b), np.fmod(a, b)).all()
