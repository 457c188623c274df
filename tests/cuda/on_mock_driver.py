"""The runtime from `execute` down to the driver. test_cuda_runtime.py runs this file apart."""

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.errors import InputError
from fuser.runtime.cuda import device
from fuser.tools.workloads import WORKLOADS
from tests.cuda import mock_driver

driver, cupy = mock_driver.install()
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def scale():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=DataType.Float)
        fd.add_output(x * fd.define_scalar(dtype=DataType.Float))
    return fd


def test_a_warm_call_only_launches_on_the_current_stream():
    fd, x = scale(), cupy.asarray(X)
    fd.execute([x, 2.0])
    for stream, factor in [(0x77, 3.0), (0x88, -0.5), (0x77, 4.0)]:
        cupy.current_stream = stream
        driver.calls.clear()
        (y,) = fd.execute([x, factor])
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_array_equal(y.get(), X * factor)
        assert driver.launches[-1][:2] == ("elements", stream)
    assert set(driver.calls) <= {"cuCtxSetCurrent", "cuLaunchKernelEx"}


def test_two_stages_with_shared_memory():
    workload = WORKLOADS["column_sum"]
    (x,) = workload.make_inputs((300, 37))
    (y,) = workload.define().execute([cupy.asarray(x)])
    np.testing.assert_allclose(y.get(), x.sum(0, dtype=float), atol=1e-5)
    assert [launch[0] for launch in driver.launches[-2:]] == ["chunks", "combine"]


def test_a_call_runs_on_its_arrays_device_and_leaves_the_current_one():
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    with cupy.cuda.Device(0):
        (y,) = scale().execute([x, 2.0])
        assert cupy.cuda.runtime.getDevice() == 0
    assert (y.data.device_id, driver.launches[-1][2]) == (1, mock_driver.CONTEXTS[1])


def test_mixed_devices_are_refused():
    fd, x = WORKLOADS["silu_mul"].define(), cupy.asarray(X)
    with cupy.cuda.Device(1):
        other = cupy.asarray(X)
    with pytest.raises(InputError, match=r"argument 0 is a CuPy array on cuda:0 and .* cuda:1"):
        fd.execute([x, other])
    with pytest.raises(InputError, match="argument 0 is a NumPy array and argument 1 is a CuPy"):
        fd.execute([X, x])
    with pytest.raises(InputError, match="The device is 'cuda:1', but argument 0"):
        fd.execute([x, x], device="cuda:1")


def test_cubins_come_from_the_disk_cache(monkeypatch):
    scale().execute([cupy.asarray(X), 2.0])
    device.device.cache_clear()
    monkeypatch.setattr(device.nvrtc, "compile", None)
    driver.calls.clear()
    (y,) = scale().execute([cupy.asarray(X), 2.0])
    assert "cuLibraryLoadData" in driver.calls
    np.testing.assert_array_equal(y.get(), 2 * X)
