"""Kernels that the compiler makes for real programs, on every instruction set and compiler."""

import functools
import operator

import numpy as np
import pytest
from machines import MACHINES, Call

from fuser import settings
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.tools.workloads import CORE, WORKLOADS

SIZES = {1: [(1003,)], 2: [(37, 83), (150, 3)], 4: [(2, 3, 5, 38)]}
# Each machine takes a turn of these, but NEON, which nothing else in the tests runs, takes all.
NAMES = [*CORE, "causal_softmax", "embedding_layer_norm", "cumsum"]
CASES = [
    (machine, name)
    for turn, machine in enumerate(MACHINES)
    for name in (NAMES if str(machine) == "neon-gcc" else NAMES[turn % 4 :: 4])
]
ON_INTEGERS = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "eq", "ne", "lt", "le", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "minimum": min,
    "maximum": max,
    "div": lambda a, b: b and int(a / b),
    "mod": lambda a, b: b and a - b * int(a / b),
    "floor_divide": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "ceildiv": lambda a, b: b and -(-a // b),
    "where": lambda condition, a, b: a if condition else b,
}


def registers_of(plan, inputs):
    leaves = {
        "int": int,
        "float": float,
        "size": lambda argument, axis: inputs[argument].shape[axis],
        "stride": lambda argument, axis: describe(inputs)[argument].strides[axis],
    }
    values = []
    for op, operands in plan.program:
        if op in leaves:
            values.append(leaves[op](*operands))
        else:
            values.append(int(ON_INTEGERS[op](*(values[k] for k in operands))))
    return values


def run(plan, inputs, machine, build):
    """What the launcher does, for a plan that has only kernels and no views."""
    values = registers_of(plan, inputs)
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
