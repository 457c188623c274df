"""Intermediates that are kept between calls never show in a result."""

import copy
import functools
import gc
import itertools
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fuser
from fuser.errors import InputError, InternalError
from fuser.executable import Executable
from fuser.frontends.torch_backend import workspace
from fuser.ir.builder import Builder
from tests.torch_backend.harness import Evaluated, assert_matches, compiled

pytestmark = pytest.mark.usefixtures("library_products")
evaluated = pytest.mark.usefixtures("evaluated")


def layers(x, w):
    residual = (x @ w).tanh()
    for _ in range(3):
        residual = residual + ((residual * 2) @ w.t()).tanh() @ w
    return residual


def operands(rows=4):
    return torch.randn(rows, 8), torch.randn(8, 8) / 4


def check_calls(function, make=operands, **keywords):
    """Every result is compared after the last call, so one that was overwritten shows."""
    ours, reports = compiled(function, fullgraph=True, **keywords)
    calls = [make() for _ in range(3)]
    assert_matches([ours(*each) for each in calls], [function(*each) for each in calls])
    return reports[0].source


def test_layers_share_blocks(monkeypatch):
    made = []
    take = workspace.Workspace.take
    monkeypatch.setattr(workspace.Workspace, "take", lambda w: made.append(take(w)) or made[-1])
    assert "out=Kept" in check_calls(layers)
    assert made[0][0] is made[1][0] is made[2][0]
    assert len({tensor.data_ptr() for tensor in made[0][0]}) <= 4


@evaluated
def test_models_share_memory_which_goes_when_they_do():
    def model(width):
        sizes = itertools.pairwise([8, width, width, 8])
        return torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in sizes)).requires_grad_(
            False
        )

    workspace.free_arenas()
    x, models = torch.randn(4, 8), [model(width) for width in (16, 64, 32)]
    compiled_models = [compiled(each, dynamic=False)[0] for each in models]
    for _ in range(2):
        assert_matches([each(x) for each in compiled_models], [each(x) for each in models])
    (storage,) = (weakref.ref(arena.storage) for arena in workspace._idle)
    del models, compiled_models
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    "ending",
    [
        lambda y, w: y,
        lambda y, w: y.t()[1:],
        lambda y, w: y.clone(),
        lambda y, w: y.split(2),
        lambda y, w: y.detach(),
        lambda y, w: y.as_strided((2, 2), (1, 3)),
        lambda y, w: y.view(torch.int32).view(torch.float32),
        lambda y, w: torch.ops.aten._unsafe_view(y, [2, 16]),
        lambda y, w: (y @ w, y.view(-1)),
        lambda y, w: (y.relu() @ w, y.relu() * 1),
        lambda y, w: (y[1:] @ w, y[:, 2:4].t() @ y),
    ],
)
def test_results_are_their_own(ending):
    check_calls(lambda x, w: ending((x @ w).relu() @ w, w))


@evaluated
def test_a_dynamic_view_of_a_static_intermediate():
    def function(x, w):
        return (w @ w)[: len(x)] @ w + x

    ours, reports = compiled(function, fullgraph=True)
    for rows in (3, 4, 5, 6):
        inputs = operands(rows)
        assert_matches(ours(*inputs), function(*inputs))
    assert "out=Kept" in reports[-1].source


@evaluated
def test_two_forwards_and_then_their_backwards():
    ours, reports = compiled(layers, fullgraph=True)
    calls = [[each.double().requires_grad_() for each in operands()] for _ in range(2)]

    def gradients(function):
        losses = [function(*each).square().sum() for each in calls]
        return [torch.autograd.grad(*pair) for pair in zip(losses, calls, strict=True)]

    torch.testing.assert_close(gradients(ours), gradients(layers))
    assert all("Kept" in report.source for report in reports)


@evaluated
def test_inference_mode_and_then_none():
    ours, _ = compiled(layers, fullgraph=True)
    inputs = operands()
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        with mode():
            assert_matches(ours(*inputs), layers(*inputs))


@evaluated
@pytest.mark.parametrize("unchecked", [False, True])
def test_selective_checkpointing_that_saves_products(unchecked):
    def function(x, w):
        return (x @ w * 2 @ w).tanh() @ w

    def policy(context, op, *_, **__):
        return op.overloadpacket is torch.ops.aten.mm

    ours, reports = compiled(function, fullgraph=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy, unchecked)
    xs, w = torch.randn(3, 4, 8), torch.randn(8, 8, requires_grad=True)
    loss = sum(checkpoint(ours, x, w, use_reentrant=False, context_fn=contexts) for x in xs).sum()
    expected = sum(function(x, w) for x in xs).sum()
    gradients = [torch.autograd.grad(each, w) for each in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert "out=Kept" in reports[0].source


@evaluated
def test_a_dispatch_mode_may_hold_what_it_sees():
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **(keywords or {}))
            if op.overloadpacket is torch.ops.aten.mm:
                seen.append((result, *arguments))
            return result

    ours, reports = compiled(layers, fullgraph=True)
    loss = ours(*(each.requires_grad_() for each in operands())).sum()
    with Recording():
        loss.backward()
    assert seen and "out=Kept" in reports[1].source
    for product, x, w in seen:
        torch.testing.assert_close(product, x @ w)


def test_threads():
    ours, _ = compiled(layers, fullgraph=True)
    calls = [operands(64) for _ in range(4)]
    expected = [ours(*each) for each in calls]
    results = [[] for _ in calls]

    def work(inputs, into):
        into.extend(ours(*inputs) for _ in range(200))

    threads = [threading.Thread(target=work, args=p) for p in zip(calls, results, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_matches(results, [[each] * 200 for each in expected])


def test_a_call_after_one_that_failed():
    def function(index, w):
        return (w @ w)[index].relu() @ w

    ours, _ = compiled(function, fullgraph=True)
    w = torch.randn(8, 8)
    with pytest.raises(InputError):
        ours(torch.tensor([1, 8]), w)
    assert_matches(ours(torch.tensor([1, 7]), w), function(torch.tensor([1, 7]), w))


@evaluated
def test_parameters_that_change():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    ours, _ = compiled(model, fullgraph=True)
    x = torch.randn(2, 3, 8)
    with torch.no_grad():
        ours(x)
        model[0].weight.data = torch.randn(8, 8)
        model[2].weight.mul_(3)
        assert_matches(ours(x), model(x))
        for _ in range(6):
            model[2].weight.data = torch.randn(8, 8)
            assert_matches([ours(x), ours(x)], [model(x)] * 2)


@evaluated
def test_a_graph_holds_no_memory_of_weights():
    layer, x = torch.nn.Linear(8, 6).requires_grad_(False), torch.randn(4, 8)
    ours, _ = compiled(layer, fullgraph=True)
    for _ in range(2):
        for _ in range(3):
            layer.weight.add_(1)
            assert_matches(ours(x), layer(x))
        storage = weakref.ref(layer.weight.untyped_storage())
        layer.weight.data = torch.randn(7, 8)[1:]
        gc.collect()
        assert storage() is None


@evaluated
def test_layers_that_share_a_graph():
    layers, x = [torch.nn.Linear(8, 8) for _ in range(3)], torch.randn(4, 8)
    ours, reports = compiled(lambda layer, x: layer(x).relu(), fullgraph=True)
    with torch.no_grad():
        for layer in layers * 3:
            assert_matches(ours(layer, x), layer(x).relu())
    assert len(reports) == 1


@evaluated
def test_weights_whose_storage_is_resized():
    layer, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    ours, _ = compiled(layer, fullgraph=True)
    for size in (256, 1 << 20, 256):
        layer.weight.untyped_storage().resize_(size)
        layer.weight.normal_()
        assert_matches([ours(x), ours(x)], [layer(x)] * 2)


@evaluated
def test_a_weight_that_is_replaced_during_a_call(monkeypatch):
    """As by another thread."""
    layer, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    launch = Evaluated.launch

    def replace_and_launch(*arguments):
        layer.weight.data = layer.weight.clone()
        return launch(*arguments)

    monkeypatch.setattr(Evaluated, "launch", replace_and_launch)
    ours, _ = compiled(lambda x: layer(x.relu()), fullgraph=True)
    assert_matches([ours(x) for _ in range(3)], [layer(x.relu())] * 3)


@evaluated
def test_a_custom_op_that_moves_a_weight():
    layer, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    moves = False

    @torch.library.custom_op("fuser_tests::reload", mutates_args=())
    def reload(x: torch.Tensor) -> torch.Tensor:
        if moves:
            values = layer.weight.clone()
            layer.weight.zero_().untyped_storage().resize_(1 << 16)
            layer.weight.copy_(values)
        return x.clone()

    reload.register_fake(torch.empty_like)
    ours, _ = compiled(lambda x: layer(reload(x)), fullgraph=True)
    for call in range(3):
        moves = call == 2
        assert_matches(ours(x), layer(x))


@evaluated
def test_a_buffer_that_is_multiplied_and_then_changed():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", torch.randn(8, 8))

        def forward(self, x):
            y = x @ self.w.t()
            self.w.add_(1)
            return y @ self.w.t()

    model, x = Model(), torch.randn(4, 8)
    ours, _ = compiled(copy.deepcopy(model), fullgraph=True)
    for _ in range(2):
        assert_matches(ours(x), model(x))


@evaluated
@pytest.mark.parametrize("length", [1, 5])
def test_attention(length):
    def function(x, w):
        q, k = ((x @ each).view(1, -1, 2, 4).transpose(1, 2) for each in (w, w.t()))
        return F.scaled_dot_product_attention(q, k, k).transpose(1, 2).reshape(-1, 8) @ w

    assert "out=Kept" in check_calls(function, lambda: operands(length))


@evaluated
def test_no_more_is_kept_than_the_pool_may_hold():
    fuser.configure(pool_bytes=0)
    try:
        assert "Kept" not in check_calls(layers)
    finally:
        fuser.configure(pool_bytes=None)


def test_fill_reaches_any_target():
    b = Builder()
    x = b.cast(b.tensor_input(fuser.DataType.Int, [None, None]), fuser.DataType.Float)
    b.output(x, [1, 0])
    fill, numbers = Executable(b.finish()).launcher.fill, torch.arange(6).view(2, 3)
    for target in torch.zeros(2, 3), torch.zeros(3, 2).t(), torch.zeros(2, 3, dtype=torch.int8):
        assert fill([numbers], (target,))[0] is target
        assert target.tolist() == numbers.tolist()
    with pytest.raises(RuntimeError, match="size"):
        fill([numbers], (torch.zeros(2, 2),))
    with pytest.raises(InternalError, match="for each result"):
        fill([numbers], ())


@evaluated
def test_inputs_that_need_gradients_and_a_result_that_has_none():
    def function(x, w):
        return layers(x, w).detach()

    assert "out=Kept" in check_calls(function, lambda: [t.requires_grad_() for t in operands()])
