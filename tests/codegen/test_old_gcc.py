"""The oldest gcc that fuser supports, which lacks `__builtin_shufflevector`."""

import shutil

import numpy as np
import pytest

import fuser
from fuser import DataType
from fuser.runtime import _native


@pytest.mark.parametrize("isa", _native.supported_isas())
def test_gcc_11_builds_every_kind_of_shuffle(isa, monkeypatch):
    monkeypatch.setenv("CC", shutil.which("gcc-11") or pytest.skip("needs gcc-11"))
    monkeypatch.setenv("FUSER_ISA", isa)
    with fuser.FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1, 75], True) for _ in range(2))
        fd.add_output(fd.ops.sum(x, [1]))
        fd.add_output(fd.ops.cast(fd.ops.cast(x, DataType.Double) * 3 + 1, DataType.Half) + x)
        fd.add_output(fd.ops.cast(x[:, ::-1], DataType.BFloat16))
        fd.add_output(fd.ops.permute(y, [1, 0]) + 1, stride_order=[1, 0])
    x = np.random.default_rng(0).integers(-99, 99, (37, 75)).astype(np.float32)
    wanted = x.sum(1), 4 * x + 1, x[:, ::-1], x.T + 1
    for result, want in zip(fd.execute([x, x.copy()]), wanted, strict=True):
        np.testing.assert_array_equal(result.astype(np.float32), want)
