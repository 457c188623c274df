"""The accuracy of the vector math, with and without FMA."""

import functools

import mpmath
import numpy as np
import pytest
from op_samples import random_values, special_values, ulps

from benchmarks.accuracy import exhaustive
from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import DataType
from fuser.ops.lower import lower_op
from fuser.ops.table import OPS
from fuser.runtime.building.toolchain import host_cpu

CPUS = exhaustive.checked_cpus()
FLOATS = [DataType.Float, DataType.Double]
NAMES = list(exhaustive.PARITY)


@functools.cache
def compiled(dtype, cpu):
    loop = ElementwiseLoop(
        lambda x: [(lower_op(name, [x], [dtype], dtype), dtype) for name in NAMES], [dtype], cpu
    )
    return lambda x: dict(zip(NAMES, loop(np.asarray(x, dtype.numpy)), strict=True))


def hard_inputs(dtype):
    """Dense over the places where formulas switch, cancel, overflow or turn subnormal."""
    rng = np.random.default_rng(1)
    info = np.finfo(dtype.numpy)
    spans = [(-1, 1), (-8, 8), (-45, 45), (-2e5, 2e5), (-2e8, 2e8)]
    for edge in (info.max, info.tiny):
        spans += [(np.log(edge) - 40, np.log(edge) + 2), (np.log2(edge) - 60, np.log2(edge) + 2)]
    quarter_turns = np.rint(2 ** rng.uniform(0, 27, 10000)) * np.arccos(np.longdouble(0))
    near_one = 1 + rng.uniform(-1, 1, 3000) * 2 ** rng.uniform(-53, 0, 3000)
    groups = [special_values(dtype), random_values(dtype, 10000, rng), quarter_turns, near_one]
    groups += [rng.uniform(low, high, 6000) for low, high in spans]
    groups += [rng.random(1000) * info.tiny]
    return np.concatenate([group.astype(dtype.numpy) for group in groups])


@functools.cache
def exact_values(name, dtype):
    with np.errstate(all="ignore"):
        return OPS[name].reference(hard_inputs(dtype).astype(np.longdouble))


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.isa)
@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
def test_within_four_ulp(dtype, cpu):
    x = hard_inputs(dtype)
    errors = {
        name: ulps(found, exact_values(name, dtype), dtype)
        for name, found in compiled(dtype, cpu)(x).items()
    }
    print(dtype.name, cpu.isa, *(f"{name} {e.max():.2f}" for name, e in errors.items()))
    assert {name: (e.max(), x[e.argmax()]) for name, e in errors.items() if e.max() > 4} == {}


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.isa)
@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
def test_values_that_programs_rely_on_are_exact(dtype, cpu):
    run = compiled(dtype, cpu)
    at_zero = {name: value[0] for name, value in run([0]).items()}
    assert [at_zero[name] for name in ("exp", "cos", "cosh", "erfc", "sigmoid")] == [
        1,
        1,
        1,
        1,
        0.5,
    ]
    info = np.finfo(dtype.numpy)
    whole = np.arange(info.minexp - info.nmant, info.maxexp)
    assert (run(whole)["exp2"] == 2.0**whole).all()
    assert (run(2.0**whole)["log2"] == whole).all()
    decades = range(info.precision + 5)
    assert run([float(10**k) for k in decades])["log10"].tolist() == list(decades)
    assert not run([-np.inf, info.min, -1e4])["exp"].any()

    far = run(np.concatenate([np.linspace(40, 1000, 999), [info.max, np.inf]]))
    assert all((far[name] == 1).all() for name in ("tanh", "erf", "sigmoid"))
    near = run(np.linspace(-40, 40, 200001))
    assert all(abs(near[name]).max() == 1 for name in ("tanh", "erf", "sigmoid", "cos"))


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.isa)
@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
def test_both_exponentials_give_the_same_bits(dtype, cpu):
    ties = ((np.arange(1100) + 0.5) * np.log(2)).astype(dtype.numpy)
    x = -abs(np.concatenate([hard_inputs(dtype), ties]))
    short = ElementwiseLoop(
        lambda x: [(lower_op("exp", [x], [dtype], dtype, nonpositive=True), dtype)], [dtype], cpu
    )
    np.testing.assert_array_equal(short(x)[0], compiled(dtype, cpu)(x)["exp"])


def test_erf_of_a_small_number_has_all_its_digits():
    assert compiled(DataType.Float, host_cpu())([1e-7])["erf"][0] == pytest.approx(
        1.128379e-7, rel=3e-7, abs=0
    )


def test_the_exhaustive_check_passes_a_sample_and_can_fail(monkeypatch):
    assert 0.5 < exhaustive.measure("tanh", CPUS[:1], step=4099)[0][0] < 4
    monkeypatch.setattr(exhaustive, "lower_op", lambda _, *rest: lower_op("erf", *rest))
    assert exhaustive.measure("tanh", CPUS[:1], step=4099)[0][0] > 1e5


@pytest.mark.parametrize(
    ("name", "inverse", "points"),
    [
        ("erfinv", mpmath.erf, [1e-300, 1e-9, 0.3, 0.5, 0.9, -0.999]),
        ("erfcinv", mpmath.erfc, [5e-324, 1e-310, 1e-300, 1e-20, 0.3, 1.7]),
    ],
)
def test_references_of_the_inverse_error_functions(name, inverse, points):
    for y, x in zip(points, OPS[name].evaluate(points, dtype=DataType.Double), strict=True):
        with mpmath.workdps(40):
            ends = [inverse(mpmath.mpf(x) * (1 + side * mpmath.mpf(1e-15))) for side in (-1, 1)]
            assert min(ends) < y < max(ends)
