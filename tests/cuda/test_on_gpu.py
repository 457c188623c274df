"""What only a real GPU can show. `python -m benchmarks.gpu` runs these, also under a sanitizer."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuser
from fuser import DataType, FusionDefinition
from fuser.errors import InputError
from fuser.tools.workloads import WORKLOADS
from tests.export.bundles import build

pytestmark = pytest.mark.gpu
SHAPES = {
    "rc": [
        (1, 1),
        (515, 3),
        (37, 17),
        (130, 1001),
        (64, 4096),
        (3, 70001),
        (140, 50257),
        (2, 262144),
    ],
    "bhsd": [(2, 2, 3, 5), (3, 5, 67, 128)],
    "nchw": [(3, 24, 5, 7), (5, 40, 32, 20)],
    "bhs": [(2, 3, 7), (2, 3, 132)],
}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    return torch


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_right_and_repeats(torch, name):
    from benchmarks.peers.with_torch import to_torch

    workload = WORKLOADS[name]
    fd = workload.define()
    for shape in SHAPES[workload.axes]:
        inputs = workload.make_inputs(shape)
        tensors = [to_torch(x).cuda() for x in inputs]
        results = fd.execute(tensors), fd.execute(tensors), workload.reference(inputs)
        for output, again, expected in zip(*results, strict=True):
            assert output.is_cuda and torch.equal(output, again)
            tolerance = 2**-8 if output.dtype == torch.bfloat16 else 1e-5
            scale = tolerance * np.sqrt(np.mean(expected**2))
            np.testing.assert_allclose(output.double().cpu(), expected, tolerance, scale)


@pytest.mark.parametrize("dtype", [DataType.Half, DataType.BFloat16])
def test_narrowing_rounds_as_torch_does(torch, dtype):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cast(fd.define_tensor([-1]), dtype))
    x = torch.arange(-(2**31), 2**31, 4096, device="cuda").int().view(torch.float32)[1:]
    expected = x.to(getattr(torch, dtype.value))
    torch.testing.assert_close(fd.execute([x])[0], expected, rtol=0, atol=0, equal_nan=True)


def test_a_call_joins_the_current_stream_and_does_not_wait(torch):
    fd, x = WORKLOADS["row_sum"].define(), torch.zeros(64, 1000, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        fd.execute([x.fill_(0)])
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        (y,) = fd.execute([x.fill_(1)])
        assert not stream.query()
    stream.synchronize()
    assert (y == 1000).all()


def test_graph_capture(torch):
    fd, x = WORKLOADS["column_sum"].define(), torch.zeros(300, 1000, device="cuda")
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (y,) = fd.execute([x])
    x.fill_(2)
    graph.replay()
    assert (y == 600).all()


def test_offsets_past_two_to_the_31(torch):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.max(fd.define_tensor([-1], dtype=DataType.UInt8), [0]))
    x = torch.zeros(2**31 + 8, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    assert fd.execute([x])[0].item() == 7


BAD_INDEX = """
import torch
from fuser import DataType, FusionDefinition
with FusionDefinition() as fd:
    x, index = fd.define_tensor([-1]), fd.define_tensor([-1], dtype=DataType.Int)
    fd.add_output(fd.ops.index_select(x, index, 0))
(y,) = fd.execute([torch.arange(5.0, device="cuda"), torch.tensor([5, 1], device="cuda")])
print("read", y.tolist())
"""


def test_a_bad_index_leaves_nothing_to_read(torch):
    done = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True)
    assert done.returncode and "read" not in done.stdout
    assert "index_select got an index out of range" in done.stdout + done.stderr


def test_a_new_thread_and_an_unaligned_tensor(torch):
    fd, x = WORKLOADS["row_sum"].define(), torch.ones(65, 1001, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        for part in (x, x.view(-1)[1 : 1 + 64 * 1001].view(64, 1001)):
            assert (pool.submit(fd.execute, [part]).result()[0] == 1001).all()


def test_a_bundle(torch, tmp_path):
    fd, x = WORKLOADS["column_sum"].define(), torch.randn(300, 1001, device="cuda")
    fuser.export({"sum": fd}, tmp_path, isa="sm_{}{}".format(*torch.cuda.get_device_capability()))
    (y,) = fuser.load(build(tmp_path))["sum"].execute([x])
    torch.testing.assert_close(y, x.double().sum(0).float(), rtol=1e-5, atol=1e-5)


def test_a_host_tensor_among_device_tensors(torch):
    x = torch.ones(2, 2)
    with pytest.raises(InputError, match="one device"):
        WORKLOADS["silu_mul"].define().execute([x, x.cuda()])


def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.matmul(a + 1, b) * 2)
    x = cupy.arange(12, dtype="float32").reshape(3, 4)
    with cupy.cuda.Stream():
        (y,) = fd.execute([x[::-1], x.T])
        np.testing.assert_array_equal(y.get(), (x.get()[::-1] + 1) @ x.get().T * 2)
