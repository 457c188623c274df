"""Whole vectors of complex numbers are interleaved in registers."""

import numpy as np
import pytest

import fuser


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_adjacent_and_spaced_complex_stores(dtype):
    def update(z, spaced):
        spaced[::2] += z
        z *= z
        return z.real + 2j

    function = fuser.jit(update)
    for count in (3, 16, 133):
        z, spaced = ((np.arange(n) * (1 - 3j) + 1j).astype(dtype) for n in (count, 2 * count))
        copies = z.copy(), spaced.copy()
        np.testing.assert_array_equal(function(z, spaced), update(*copies))
        np.testing.assert_array_equal(z, copies[0])
        np.testing.assert_array_equal(spaced, copies[1])
