"""Definitions and jitted functions in PyTorch's autograd."""

import numpy as np
import pytest
import torch

import fuser
from fuser import DataType, FusionDefinition, NoDerivativeError
from tests.gradients.support import random


def leaf(*shape):
    return torch.tensor(random(*shape), requires_grad=True)


def eagerly(function):
    return function


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


with FusionDefinition() as NORM:
    _x, _w = (NORM.define_tensor([-1] * rank, dtype=DataType.Double) for rank in (2, 1))
    _scale = NORM.ops.rsqrt(NORM.ops.sum(_x * _x, [1], True) + NORM.define_scalar(DataType.Double))
    for _output in (_x * _scale * _w, NORM.ops.argmax(_x, [1]), _scale):
        NORM.add_output(_output)


def by_definition(x, w):
    y, _, scale = NORM.execute([x, w, 0.5])
    return y + scale


@fuser.jit
def _norm(x, *, w, kind):
    scale = 1 / np.sqrt(getattr(np, kind)(x * x, 1, keepdims=True) + 0.5)
    return x * scale * w, x.argmax(1), scale


def by_jit(x, w):
    y, _, scale = _norm(x, w=w, kind="sum")
    return y + scale


def in_torch(x, w):
    scale = torch.rsqrt((x * x).sum(1, keepdim=True) + 0.5)
    return x * scale * w + scale


@pytest.mark.parametrize("wrap", [eagerly, compiled])
@pytest.mark.parametrize("function", [by_definition, by_jit])
def test_gradients_are_pytorchs(function, wrap):
    function = wrap(function)
    for rows in 3, 6:
        inputs, given = (leaf(rows, 5), leaf(5)), leaf(rows, 5).detach()
        ours, theirs = (
            torch.autograd.grad(f(*inputs), inputs, given) for f in (function, in_torch)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("function", [by_definition, by_jit])
def test_gradients_of_gradients(function):
    x, w = leaf(3, 5), leaf(5)

    def twice(f):
        slopes = torch.autograd.grad(f(x, w).square().sum(), (x, w), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), (x, w))

    torch.testing.assert_close(twice(function), twice(in_torch))


def test_an_input_that_no_used_result_follows_gets_none():
    x, w = leaf(3, 5), leaf(5)
    NORM.execute([x, w, 0.5])[2].sum().backward()
    assert w.grad is None and x.grad.all()


@pytest.mark.parametrize("function", [by_definition, by_jit])
def test_a_change_to_what_was_saved_is_noticed(function):
    x = leaf(3, 5) * 1
    y = function(x, leaf(5))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@fuser.jit
def _fill(out, x):
    for i in range(1, len(out)):
        out[i] = out[i - 1] * x[i]


def test_a_tensor_that_is_written_gains_a_history():
    x, out = leaf(4), torch.ones(4, dtype=torch.float64)
    _fill(out, x)
    found = torch.autograd.grad(out.sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(x[1:].cumprod(0).sum(), x))


@fuser.jit
def _spectrum(x, out):
    out[:] = np.fft.fft(x).real
    return x * 2


def test_what_runs_in_python_raises_only_in_a_backward_pass():
    x, out = leaf(4), torch.zeros(4, dtype=torch.float64)
    doubled = _spectrum(x, out)
    torch.testing.assert_close([doubled, out], [x * 2, torch.fft.fft(x).real])
    for result in doubled, out:
        with pytest.raises(NoDerivativeError, match=r"test_autograd.py:\d+: .*`fft`"):
            result.sum().backward()


@pytest.mark.parametrize("wrap", [eagerly, compiled])
def test_a_complex_value_raises_only_in_a_backward_pass(wrap):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Double)
        fd.add_output(fd.ops.abs(fd.ops.complex(x, x)))
    y = wrap(lambda x: fd.execute([x])[0])(leaf(3))
    with pytest.raises(NoDerivativeError, match=r"test_autograd.py:\d+: a complex value"):
        y.sum().backward()


@pytest.mark.parametrize("wrap", [eagerly, compiled])
def test_dropout_keeps_its_mask(wrap):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Double)
        fd.add_output(fd.ops.where(fd.ops.rand_like(x) < 0.5, x, 0.0))
    y = wrap(lambda x: fd.execute([x])[0])(x := leaf(40))
    y.sum().backward()
    assert torch.equal(x.grad != 0, y != 0) and 0 < x.grad.sum() < 40


def test_running_statistics_gain_no_history():
    with FusionDefinition() as fd:
        given, mean, variance = (
            fd.define_tensor([-1] * n, dtype=DataType.Double) for n in (2, 1, 1)
        )
        fd.add_output(fd.ops.batch_norm(given, None, None, mean, variance, 0.1, 1e-5, True)[0])
    x, ours, theirs = leaf(6, 3), *(torch.ones(2, 3, dtype=torch.float64) for _ in range(2))
    found = fd.execute([x, *ours])[0], torch.nn.functional.batch_norm(x, *theirs, training=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in found))
    torch.testing.assert_close(ours, theirs)
    assert not ours.requires_grad


@pytest.mark.parametrize(("padding", "by_frequency"), [(1, None), (-1, True), (None, False)])
def test_an_embeddings_options(padding, by_frequency):
    with FusionDefinition() as fd:
        i, w = fd.define_tensor([-1, -1], dtype=DataType.Int), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.embedding_fwd(i, w, padding, None, None, by_frequency))
    index, table = torch.tensor([[1, 0, 0], [3, 0, 1]]), torch.randn(4, 5, requires_grad=True)
    (ours,) = fd.execute([index, table])
    theirs = torch.nn.functional.embedding(index, table, padding, None, 2.0, bool(by_frequency))
    assert torch.equal(ours, theirs)
    given = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, table, given) for y in (ours, theirs)))
