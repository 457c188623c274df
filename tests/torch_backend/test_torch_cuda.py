"""Graphs of CUDA tensors. Fake ones need no GPU, so all but the launch is tested everywhere."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fuser import executable
from fuser.frontends.torch_backend.backend import compile_graph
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
