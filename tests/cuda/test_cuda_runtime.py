"""Calls on a GPU: what they check and refuse, and the driver's interface."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fuser import DataType, FusionDefinition, executable
from fuser.errors import InputError, ToolchainError
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.building import nvrtc
from fuser.runtime.cuda import device
from tests.cuda.emulation import emulated
from tests.cuda.mock_driver import FUNCTIONS, HEADER

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_the_whole_path_on_a_mock_driver():
    pytest.importorskip("cuda.bindings")
    script = Path(__file__).with_name("on_mock_driver.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=script.parents[2])
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_driver_is_declared_as_nvidia_declares_it():
    nvidia = pytest.importorskip("nvidia")
    headers = [h for folder in nvidia.__path__ for h in Path(folder).glob("*/include/cuda.h")]
    if not headers or not shutil.which("gcc"):
        pytest.skip("needs gcc and NVIDIA's headers")
    same = [
        *("sizeof(CudaLaunch) == sizeof(CUlaunchConfig)",),
        *("sizeof(CudaAttribute) == sizeof(CUlaunchAttribute)",),
        "offsetof(CudaAttribute, value) == offsetof(CUlaunchAttribute, value.clusterDim)",
        *(
            f"offsetof(CudaLaunch, {ours}) == offsetof(CUlaunchConfig, {theirs})"
            for ours, theirs in (
                *(("block", "blockDimX"), ("shared_bytes", "sharedMemBytes")),
                *(("stream", "hStream"), ("attributes", "attrs"), ("attribute_count", "numAttrs")),
            )
        ),
        *(
            f"(int){ours} == (int){theirs}"
            for ours, theirs in (
                ("CUDA_ASSERTION_FAILED", "CUDA_ERROR_ASSERT"),
                ("CUDA_STATIC_SHARED", "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES"),
                ("CUDA_MOST_DYNAMIC_SHARED", "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"),
                ("CUDA_ANY_CLUSTER_SIZE", "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED"),
                ("CUDA_CLUSTER_SHAPE", "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION"),
                ("CUDA_DEVICE_OF_POINTER", "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"),
                ("CUDA_MOST_SHARED_OF_DEVICE", device._LIMITS[1]),
            )
        ),
        *(
            f"CU_DEVICE_ATTRIBUTE_{name} == {number}"
            for number, name in zip(
                (*device._CAPABILITY, *device._LIMITS, *device._MEMORY),
                (
                    *("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"),
                    *("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
                    *("MAX_THREADS_PER_BLOCK", "MAX_GRID_DIM_X"),
                    *("GLOBAL_MEMORY_BUS_WIDTH", "L2_CACHE_SIZE"),
                ),
                strict=True,
            )
        ),
    ]
    source = f'#include "{HEADER}"\n#include "{headers[0]}"\n'
    source += "".join(f'_Static_assert({each}, "");\n' for each in same)
    subprocess.run(["gcc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)

    theirs = re.sub(r"/\*.*?\*/", "", headers[0].read_text(), flags=re.DOTALL)
    for name in FUNCTIONS:
        ours = re.search(rf"X\({name},(.*)\)", HEADER.read_text())[1]
        found = (re.search(rf"CUDAAPI {n}\(([^;]*)\);", theirs) for n in (name, name[:-3]))
        assert ours.count(",") == next(filter(None, found))[1].count(","), name


def test_a_number_is_checked_on_every_call():
    with emulated():
        with FusionDefinition() as fd:
            x, count = fd.define_tensor([-1, -1]), fd.define_scalar(dtype=DataType.Int32)
            rows = fd.define_scalar(dtype=DataType.Int)
            fd.add_output(fd.ops.reshape(x * count, [rows, -1]))
        np.testing.assert_array_equal(fd.execute([X, 2, 2])[0], 2 * X.reshape(2, 6))
        np.testing.assert_array_equal(fd.execute([X, 2, 6])[0], 2 * X.reshape(6, 2))
        with pytest.raises(InputError, match="int32 can hold"):
            fd.execute([X, 2**31, 2])
        with pytest.raises(InputError, match="reshape"):
            fd.execute([X, 2, 5])
        np.testing.assert_array_equal(fd.execute([X, -7, 2])[0], -7 * X.reshape(2, 6))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T[::2], lambda t: t.conj()[1, 2]])
def test_an_unaligned_tensor_is_copied_by_bytes(view):
    torch = pytest.importorskip("torch")
    values = (X + 1j * X[::-1]).astype(np.complex64)
    odd = torch.frombuffer(bytearray(b"." + values.tobytes()), dtype=torch.complex64, offset=1)
    copy = torch_tensors._copied_by_bytes(view(odd.view(3, 4)))
    assert copy.data_ptr() % 8 == 0
    assert torch.equal(copy, view(torch.from_numpy(values)))


def test_arguments_that_overlap_are_told_from_those_that_do_not():
    with emulated():
        with FusionDefinition() as fd:
            a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
            fd.add_output(a + b, alias_input=a)
        memory = np.ones(4001, np.float32)
        fd.execute([memory[:2000], memory[2000:4000]])
        memory[:] = 1
        fd.execute([memory[1:2001], memory[:2000]])
        np.testing.assert_array_equal(memory[1:2001], 2)


def test_a_written_argument_must_not_overlap_itself():
    with emulated():
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1])
            fd.add_output(x + 1, alias_input=x)
        with pytest.raises(InputError, match="strides let elements overlap"):
            fd.execute([np.lib.stride_tricks.as_strided(X.copy(), (3, 4), (8, 4))])


def test_torch_tensors_views_and_library_calls():
    torch = pytest.importorskip("torch")
    with emulated():
        with FusionDefinition() as fd:
            x, weight = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
            fd.add_output(fd.ops.relu(fd.ops.linear(x + 1, weight)))
            fd.add_output(fd.ops.permute(x, [1, 0]))
        x, weight = torch.from_numpy(X), torch.nn.Parameter(torch.linspace(-1, 1, 20).view(5, 4))
        for given in (x, torch._neg_view(-x), x):
            product, transposed = fd.execute([given, weight])
            torch.testing.assert_close(product, ((x + 1) @ weight.detach().T).relu())
            torch.testing.assert_close(transposed, x.T)


@pytest.mark.parametrize("op", ["matmul", "linear"])
@pytest.mark.parametrize("dtype", [DataType.Int, DataType.UInt8])
def test_a_product_that_torch_lacks_on_a_gpu_is_refused(op, dtype):
    torch = pytest.importorskip("torch")
    with emulated():
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1], dtype=dtype)
            fd.add_output(getattr(fd.ops, op)(x, x))
        with pytest.raises(InputError, match=rf"runtime.py:\d+: {op}: .* {dtype.value} matrices"):
            fd.execute([torch.ones(2, 2, dtype=getattr(torch, dtype.value))])


@pytest.mark.parametrize("named", ["cuda", "cuda:0"])
def test_a_call_without_arrays_needs_a_torch_that_finds_a_gpu(monkeypatch, named):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(executable, "observers", [])  # no emulation, even with --target=cuda
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(4))
    with pytest.raises(ToolchainError, match="torch finds none"):
        fd.execute([], device=named)


def test_without_the_extra_or_a_driver(monkeypatch):
    with pytest.raises(ToolchainError, match=r"cuda:0: no such.*a driver for CUDA 12"):
        device.Device(0, "no such")
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(nvrtc, "_nvrtc", nvrtc._nvrtc.__wrapped__)
    with pytest.raises(ToolchainError, match=r"pip install 'fuser\[cuda\]'"):
        nvrtc.compile("", 90)
