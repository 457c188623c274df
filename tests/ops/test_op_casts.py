"""Casts between every pair of dtypes, and constants."""

import numpy as np
import pytest
from op_samples import DTYPES, random_values, same_bits, special_values

from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import DataType
from fuser.ops.formats import limits
from fuser.ops.lower import lower_op
from fuser.ops.table import OPS
from fuser.ops.values import constant, parts
from fuser.runtime.building.toolchain import host_cpu


def values_of(dtype):
    rng = np.random.default_rng(2)
    groups = [special_values(dtype), random_values(dtype, 2000, rng)]
    # Just off the midpoints of 16-bit floats, where rounding twice goes wrong.
    if dtype is DataType.Double:
        for bits, scale in ((11, 1), (11, 2.0**-24), (8, 1), (8, 2.0**-133)):
            midpoints = (np.r_[0:40, 2 ** (bits - 1) : 2 ** (bits - 1) + 40] + 0.5) * scale
            groups += [np.nextafter(midpoints, toward) for toward in (0, np.inf)]
    elif dtype.is_integer and dtype.itemsize >= 4:
        shift = 8 * dtype.itemsize - 11
        near = [(m << shift) + d for m in range(257, 280, 2) for d in (-1, 0, 1)]
        groups.append(
            np.array(near + ([] if dtype.is_unsigned else [-n for n in near]), dtype.numpy)
        )
    return np.concatenate(groups)


def defined(x, source, target):
    """A float outside an integer type's range has no defined cast."""
    if not target.is_integer or not (source.is_float or source.is_complex):
        return np.ones(len(x), bool)
    low, high = limits(target)
    return np.array([low <= value <= high for value in x.real.astype(np.float64).tolist()])


@pytest.mark.parametrize("source", DTYPES, ids=lambda dtype: dtype.name)
def test_casts_round_once(source):
    def formula(x):
        """Each cast, and the same widened again, which shows whether it narrowed in the kernel."""
        casts = [(lower_op("cast", [x], [source], target), target) for target in DTYPES]
        return casts + [(value, target.compute) for value, target in casts]

    x = values_of(source)
    outputs = ElementwiseLoop(formula, [source], host_cpu())(x)
    for target, found in zip(DTYPES * 2, outputs, strict=True):
        expected = OPS["cast"].evaluate(x, dtype=target).astype(found.dtype)
        wrong = ~same_bits(found, expected) & defined(x, source, target)
        assert not wrong.any(), (target, x[wrong][:5], found[wrong][:5])


@pytest.mark.parametrize("source", [DataType.Double, DataType.Int, DataType.ComplexDouble], ids=str)
def test_constants_are_cast_as_values_are(source):
    x = values_of(source)
    x = np.concatenate([x[:100], x[2000:]])
    for target in DTYPES:
        kept = x[defined(x, source, target)]
        found = [[part.value for part in parts(constant(n, target))] for n in kept.tolist()]
        found = np.array(found, target.real.compute.numpy).view(target.compute.numpy)[:, 0]
        expected = OPS["cast"].evaluate(kept, dtype=target).astype(found.dtype)
        assert same_bits(found, expected).all(), target


def test_the_reference_rounds_to_bfloat16_once():
    above_a_tie = np.array([1 + 2.0**-8 + 2.0**-40])
    assert OPS["cast"].evaluate(above_a_tie, dtype=DataType.BFloat16)[0] == 1 + 2.0**-7
