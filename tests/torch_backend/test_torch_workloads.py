"""A workload written in PyTorch gets the kernels of its DSL form."""

import pytest

from benchmarks.peers import with_torch
from fuser import settings
from fuser.executable import check_arguments
from fuser.frontends.dsl.definition import fusion_of
from fuser.frontends.torch_backend import backend
from fuser.pipeline import compile_fusion
from fuser.targets import Cpu
from fuser.tools.workloads import CORE
from tests.torch_backend.harness import Evaluated, compiled, stayed


def routines(fusion, inputs):
    """For each launch, its kernel's number and the kind of its loops."""
    arguments = check_arguments(fusion, inputs)
    plan = compile_fusion(fusion, arguments, Cpu("avx2"), settings.options()).plan
    return [(step.source, step.function) for step in plan.steps]


@pytest.mark.parametrize("name", CORE)
def test_same_routines(name, monkeypatch):
    found = []

    class Planned(Evaluated):
        def prepare(self, inputs):
            found.append(routines(self.fusion, inputs))

    monkeypatch.setattr(backend, "Executable", Planned)
    workload = CORE[name]
    inputs = [with_torch.to_torch(x) for x in workload.make_inputs(workload.medium)]
    ours, reports = compiled(getattr(with_torch, name), dynamic=True, fullgraph=True)
    ours(*inputs)
    assert not stayed(reports)
    assert found == [routines(fusion_of(workload.define()), inputs)]
