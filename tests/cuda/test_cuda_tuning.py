"""The tuner's GPU path. on_mock_driver.py has it with CuPy's events."""

from unittest import mock

import numpy as np
import pytest

import fuser
from fuser.runtime.cuda import frameworks
from fuser.tools.workloads import WORKLOADS
from tests.cuda.emulation import emulated
from tests.tuning.rigging import rigged

pytestmark = pytest.mark.filterwarnings("error:Tuning")


def test_a_tuned_block_shape_runs_under_the_emulator():
    def softmax(x):
        e = np.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    x = np.random.default_rng(0).standard_normal((5, 601), np.float32)
    with emulated() as gpu:
        fuser.jit(softmax)(x)
        (_, (_, default, _), _) = gpu.launches[-1]
        tuned = fuser.jit(softmax, tune=True)
        with rigged(r"along x × 0\.5, along y × 1"):
            np.testing.assert_allclose(tuned(x), softmax(x.astype(float)), 1e-5)
    (_, (_, block, _), _) = gpu.launches[-1]
    assert tuned.tunings[0].changes and (default, block) == ((160, 1), (128, 1))


def test_max_autotune_under_the_emulator():
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    x = torch.arange(5000.0)
    with emulated() as gpu, rigged(r"along x × 2,"):
        torch.compile(lambda x: x.add_(1), backend="fuser", mode="max-autotune-no-cudagraphs")(x)
    torch._dynamo.reset()
    assert torch.equal(x, torch.arange(1.0, 5001)) and gpu.launches[-1][1][1] == (512, 1)


def test_torchs_events_give_seconds():
    torch = pytest.importorskip("torch")
    event = mock.create_autospec(torch.cuda.Event)
    event.return_value.elapsed_time.return_value = 250.0
    with mock.patch.object(torch.cuda, "Event", event):
        framework = frameworks.Torch()
        assert framework.seconds_between(framework.new_event(), framework.new_event()) == 0.25
    event.assert_called_with(enable_timing=True)
    calls = [name for name, *_ in event.return_value.method_calls]
    assert calls == ["record", "record", "synchronize", "elapsed_time"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bias_gelu", "softmax", "column_sum", "layer_norm_backward"])
def test_tuning_on_a_gpu(name):
    torch = pytest.importorskip("torch")
    workload = WORKLOADS[name]
    fd, inputs = workload.define(), workload.make_inputs((4099, 1001))
    tensors = [torch.from_numpy(x).cuda() for x in inputs]
    tuning = fd.tune(tensors, seconds=5)
    assert tuning.candidates and not tuning.bugs
    for got, want in zip(fd.execute(tensors), workload.reference(inputs), strict=True):
        np.testing.assert_allclose(got.cpu(), want, 1e-4, 1e-5 * abs(want).max())
    assert workload.define().tune(tensors).is_cached


@pytest.mark.gpu
def test_tuning_before_a_cuda_graph_is_captured(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("FUSER_TUNE_SECONDS", "5")
    model = torch.nn.Sequential(torch.nn.LayerNorm(1000), torch.nn.GELU()).cuda()
    ours = torch.compile(model, backend="fuser", mode="max-autotune")
    with torch.no_grad():
        for x in torch.randn(4, 512, 1000, device="cuda"):
            torch.testing.assert_close(ours(x), model(x))
