"""Kernels that the compiler makes for real programs, on every instruction set and compiler."""

import functools

import numpy as np
import pytest
from machines import MACHINES, Call

from fuser import settings
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.runtime.loading import loader
from fuser.tools.workloads import CORE, WORKLOADS

SIZES = {1: [(1003,)], 2: [(37, 83), (150, 3)], 4: [(2, 3, 5, 38)]}
# Each machine takes a turn of these, but NEON, which nothing else in the tests runs, takes all.
NAMES = [*CORE, "causal_softmax", "embedding_layer_norm", "cumsum"]
CASES = [
    (machine, name)
    for turn, machine in enumerate(MACHINES)
    for name in (NAMES if str(machine) == "neon-gcc" else NAMES[turn % 4 :: 4])
]


def run(plan, inputs, machine, build):
    """What the launcher does, for a plan that has only kernels and no views."""
    values = loader.evaluate(plan, describe(inputs))
    assert all(values[guard] for guard in plan.guards)
    memory, arrays = [], []
    for buffer in plan.buffers:
        if buffer.kind == "argument":
            array = inputs[buffer.source]
            memory.append(array)
        else:
            shape, dtype = [values[size] for size in buffer.shape], buffer.dtype.numpy
            memory.append(np.full(int(np.prod(shape)), np.nan).astype(dtype))
            strides = [values[stride] * dtype.itemsize for stride in buffer.strides]
            array = np.ndarray(shape, dtype, memory[-1].view(np.uint8), strides=strides)
        arrays.append(array)
    for step in plan.steps:
        if values[step.when]:
            arguments = [(memory if kind == "buffer" else values)[k] for kind, k in step.operands]
            call = Call(step.function, arguments, values[step.tasks], values[step.scratch])
            assert machine.execute(build(plan.sources[step.source].text), [call]) == [0]
    return [arrays[k] for k in plan.results]


@pytest.mark.parametrize(("machine", "name"), CASES, ids=str)
def test_workloads_match_numpy(machine, name):
    workload, build = WORKLOADS[name], functools.cache(machine.build)
    fusion = fusion_of(workload.define())
    for shape in SIZES.get(len(workload.axes), [(7, 45, 19)]):
        inputs = workload.make_inputs(shape)
        plan = compile_fusion(fusion, describe(inputs), machine.cpu, settings.options()).plan
        results = run(plan, inputs, machine, build)
        for result, expected in zip(results, workload.reference(inputs), strict=True):
            rounding = 2**-8 if result.itemsize == 2 else 2e-6
            spread = 2e-6 * np.abs(expected).max()
            np.testing.assert_allclose(result.astype(float), expected, rtol=rounding, atol=spread)
