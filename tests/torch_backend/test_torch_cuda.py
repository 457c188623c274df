"""Graphs of CUDA tensors. Fake ones need no GPU, so all but the launch is tested everywhere."""

from unittest import mock

import pytest
import torch
from torch._inductor import cudagraph_trees
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fuser import executable
from fuser.errors import ToolchainError
from fuser.frontends.torch_backend import backend, gpus
from fuser.frontends.torch_backend.backend import compile_graph
from fuser.runtime.cuda import device
from tests.torch_backend.harness import check, stayed


def function(x, host):
    steps = torch.arange(4, device=x.device).exp()
    return (x @ x).softmax(1) * host.cos(), steps


def test_a_fusion_keeps_to_one_device(monkeypatch):
    with FakeTensorMode():
        graph = make_fx(function)(torch.empty(4, 4, device="cuda"), torch.empty(()))
    made, reports = [], []
    monkeypatch.setattr(executable, "observers", [made.append])
    compile_graph("inference", reports.append, graph, [])
    assert stayed(reports) == {
        "aten.mm": "a matrix product",
        "aten.mul.Tensor": "it involves more than one device",
    }
    # exp and softmax wait for the GPU, and cos is compiled for the CPU.
    assert [len(each.variants) for each in made] == [0, 0, 1]
    assert "([], DEVICE_" in reports[0].source


@pytest.mark.gpu
def test_on_a_gpu():
    assert check(function, torch.randn(4, 4, device="cuda"), torch.randn(())).fusions == 3


@pytest.fixture
def on_fake_gpu(monkeypatch):
    """Compiles a function of one CUDA tensor through `compile_module`, and gives its reports."""

    def compile_(function, grad=False, **settings):
        reports = []

        def aot_autograd(**compilers):
            kinds = ["fw", "bw"] if grad else ["inference"]
            return lambda *_: [compilers[f"{kind}_compiler"](trace(), []) for kind in kinds]

        def trace():
            with FakeTensorMode():
                return make_fx(lambda x: (function(x),))(torch.empty(4, device="cuda"))

        monkeypatch.setattr(backend, "aot_autograd", aot_autograd)
        runs = backend.compile_module(None, [], options={"report": reports.append}, **settings)
        return reports, runs

    gpus.obstacle.cache_clear()
    yield compile_
    gpus.obstacle.cache_clear()


@pytest.mark.parametrize("hip", ["6.4", None])
def test_pytorch_runs_the_graph_on_a_gpu_that_we_cannot_use(hip, on_fake_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(device, "device", mock.Mock(side_effect=ToolchainError("It is too old.")))
    reason = "ROCm" if hip else "It is too old."
    with pytest.warns(UserWarning, match=reason) as caught:
        for function in (torch.sin, lambda x: x.view(2, 2).t().exp()):
            (report,), (run,) = on_fake_gpu(function)
            assert report.fused == report.fusions == 0
            assert all(reason in each.reason for each in report.stayed)
            x = torch.randn(4)  # the graph is all PyTorch's, so it runs on any device
            torch.testing.assert_close(run([x])[0], function(x))
    assert sum(reason in str(each.message) for each in caught) == 1


@pytest.fixture
def trees(monkeypatch):
    """Stands in for the part of PyTorch that captures."""
    monkeypatch.setattr(device, "device", mock.Mock())
    trees = mock.create_autospec(cudagraph_trees.cudagraphify, return_value=(mock.Mock(), []))
    monkeypatch.setattr(cudagraph_trees, "cudagraphify", trees)
    return trees


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_hands_graphs_to_pytorchs_cuda_graphs(mode, on_fake_gpu, trees):
    _, runs = on_fake_gpu(lambda x: torch.ops.aten.copy_.default(x, x.sin()), grad=True, mode=mode)
    for run in runs:
        run([torch.ones(4)])
    forward, backward = (call.kwargs for call in trees.call_args_list)
    assert (forward["is_backward"], backward["is_backward"]) == (False, True)
    assert (forward["device_index"], forward["mutated_input_idxs"]) == (0, (0,))


def test_a_graph_that_touches_the_cpu_is_not_replayed(on_fake_gpu, trees):
    reports, _ = on_fake_gpu(lambda x: x.sin().cpu(), grad=True, mode="reduce-overhead")
    assert "not replayed as a CUDA graph: it has tensors on cpu and cuda:0" in str(reports[0])
    assert "its forward graph is not" in str(reports[1])


@pytest.mark.gpu
def test_training_under_cuda_graphs():
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)
    ).cuda()
    ours = torch.compile(model, backend="fuser", mode="reduce-overhead")
    for x in torch.randn(5, 4, 8, device="cuda"):
        gradients = [torch.autograd.grad(f(x).sin().sum(), model[0].weight) for f in (ours, model)]
        torch.testing.assert_close(*gradients)


def test_dropout_and_scatters_on_a_gpu(on_fake_gpu, trees):
    def function(x):
        y = torch.ops.aten.native_dropout(x.sin(), 0.5, True)[0]
        few, many = (torch.zeros(n, dtype=torch.int64, device=x.device) for n in (4, 1000))
        return y.scatter(0, few, 1.0).index_fill(0, many, 2.0)

    reports, _ = on_fake_gpu(function)
    assert reports[0].fusions == 1
    assert stayed(reports).keys() == {"fuser.dropout_mask", "aten.index_fill.int_Scalar"}
