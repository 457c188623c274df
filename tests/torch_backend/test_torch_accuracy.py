"""Compiled kernels, forward and backward, against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.torch_backend.harness import compiled

CASES = {
    # A large mean, so that a variance in one pass would cancel.
    "layer_norm": lambda x, w: F.layer_norm(x + 100, w.shape, w, w),
    "softmax": lambda x, w: (x * w).softmax(-1),
    "gelu": lambda x, w: F.gelu(x + w),
    "tanh_gelu": lambda x, w: F.gelu(x + w, approximate="tanh"),
    "cross_entropy": lambda x, w: F.cross_entropy(x * w, torch.arange(len(x))),
}


def _with_gradients(function, inputs, weights):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    weights = weights.to(y) if y.ndim else None
    return y, *torch.autograd.grad(y, inputs, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_as_accurate_as_eager(name, dtype):
    inputs = [(3 * torch.randn(37, 1001)).to(dtype), torch.randn(1001).to(dtype)]
    weights = torch.randn(37, 1001).to(dtype)
    ours, reports = compiled(CASES[name], fullgraph=True)
    actual = _with_gradients(ours, inputs, weights)
    eager = _with_gradients(CASES[name], inputs, weights)
    exact = _with_gradients(CASES[name], [x.double() for x in inputs], weights)
    assert [(report.kind, report.stayed) for report in reports] == [
        ("forward", ()),
        ("backward", ()),
    ]
    for y, theirs, truth in zip(actual, eager, exact, strict=True):
        assert y.dtype is dtype
        rounding = torch.finfo(dtype).eps * truth.norm()
        assert (y - truth).norm() <= 1.5 * (theirs - truth).norm() + rounding


def test_training_steps_follow_eager():
    def train(wrap):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()]
        model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(36, 5))
        optimizer, forward = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
        for batch in (4, 6, 7):
            optimizer.zero_grad()
            F.mse_loss(forward(torch.randn(batch, 3, 5, 5)), torch.randn(batch, 5)).backward()
            optimizer.step()
        return model.state_dict()

    actual = train(lambda model: compiled(model, dynamic=True)[0])
    torch.testing.assert_close(actual, train(lambda model: model))


def test_autocast():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.layer_norm(F.silu(x @ w) + x, [16])

    x, w = torch.randn(5, 16), torch.randn(16, 16)
    torch.testing.assert_close(compiled(function)[0](x, w), function(x, w))


NORMS = {
    "batch": lambda: torch.nn.BatchNorm2d(8),
    "group": lambda: torch.nn.GroupNorm(2, 8),
    "layer": lambda: torch.nn.LayerNorm(7),
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_channels_last_net_trains_under_autocast(norm):
    def gradients(wrap, dtype):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 8, 3, bias=False), NORMS[norm](), torch.nn.SiLU()]
        model = torch.nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)
        x = torch.randn(4, 3, 9, 9).to(dtype, memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.float32):
            y = wrap(model)(x)
        grads = torch.autograd.grad(y.to(dtype).square().sum(), list(model.parameters()))
        return y, *grads, *(each for each in model.buffers() if each.is_floating_point())

    actual = gradients(lambda model: compiled(model)[0], torch.float32)
    eager, exact = (gradients(lambda m: m, dtype) for dtype in (torch.float32, torch.float64))
    for y, theirs, truth in zip(actual, eager, exact, strict=True):
        assert (y.dtype, y.stride()) == (theirs.dtype, theirs.stride())
        assert (y - truth).norm() <= 1.2 * (theirs - truth).norm()
