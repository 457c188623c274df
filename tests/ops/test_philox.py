"""Random numbers."""

import numpy as np
import pytest
from op_samples import random_values

from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import DataType
from fuser.ops.lower import lower_op
from fuser.ops.references import philox
from fuser.ops.table import OPS
from fuser.runtime.building.toolchain import host_cpu

INT = DataType.Int
CASES = [
    (n, d) for n in ("random_uniform", "random_normal") for d in (DataType.Float, DataType.Double)
]


def test_the_reference_gives_the_generators_known_answers():
    seed = np.uint64([0, 0x299F31D0_A4093822])
    index, offset = np.uint64([0, 0x85A308D3_243F6A88]), np.uint64([0, 0x03707344_13198A2E])
    assert np.transpose(philox(seed, offset, index)).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


@pytest.mark.parametrize("vector", [True, False])
def test_kernels_match_the_reference(vector):
    loop = ElementwiseLoop(
        lambda *state: [(lower_op(name, state, [INT] * 3, dtype), dtype) for name, dtype in CASES],
        [INT] * 3,
        host_cpu(),
        vector=vector,
    )
    rng = np.random.default_rng(4)
    state = [random_values(INT, 5000, rng) for _ in range(3)]
    for (name, dtype), found in zip(CASES, loop(*state), strict=True):
        tolerance = 0 if name == "random_uniform" else 4 * np.finfo(dtype.numpy).eps
        np.testing.assert_allclose(found, OPS[name].evaluate(*state, dtype=dtype), rtol=tolerance)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_distribution(name, dtype):
    count = 100_000
    x = OPS[name].evaluate(7, 1, np.arange(count), dtype=dtype).astype(np.float64)
    if name == "random_normal":
        x = (1 + OPS["erf"].evaluate(x / np.sqrt(2), dtype=DataType.Double)) / 2
    assert x.min() >= 0 and x.max() < 1
    # Kolmogorov and Smirnov's test at 0.1%, and neighbours are unrelated.
    assert abs(np.sort(x) - np.arange(count) / count).max() < 1.95 / np.sqrt(count)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 3.3 / np.sqrt(count)
