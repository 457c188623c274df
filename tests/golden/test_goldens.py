"""A few kernels, kept so that a review shows what a change does to generated source.

After a deliberate change: pytest tests/golden --update-goldens
"""

from pathlib import Path

import pytest

from fuser import DataType, FusionDefinition
from fuser.arguments import TensorInfo
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.settings import Options
from fuser.targets import Cpu, Gpu
from fuser.tools.common.arrays import row_major


def flat_sum(ops, x, y):
    return ops.reshape(x, [-1]) + ops.reshape(y, [-1])


def softmax(ops, x):
    e = ops.exp(x - ops.max(x, dims=[1], keepdim=True))
    return e / ops.sum(e, dims=[1], keepdim=True)


def column_sum(ops, x):
    return ops.sum(x, dims=[0])


SHAPES = {flat_sum: [(2, 3, 4), (6, 4)], softmax: [(64, 64)], column_sum: [(64, 64)]}
TARGETS = {"c": Cpu("avx2"), "cu": Gpu()}


@pytest.mark.parametrize("suffix", TARGETS)
@pytest.mark.parametrize("program", SHAPES)
def test_the_kernel_is_the_golden_one(program, suffix, request):
    with FusionDefinition() as fd:
        tensors = [fd.define_tensor([-1] * len(shape), True) for shape in SHAPES[program]]
        fd.add_output(program(fd.ops, *tensors))
    arguments = [TensorInfo(DataType.Float, shape, row_major(shape)) for shape in SHAPES[program]]
    (kernel,) = compile_fusion(fusion_of(fd), arguments, TARGETS[suffix], Options()).kernels
    golden = Path(__file__).with_name(f"{program.__name__}.{suffix}")
    if request.config.getoption("--update-goldens", default=False):
        golden.write_text(kernel.source)
    assert kernel.source == golden.read_text(), "if meant: pytest tests/golden --update-goldens"
