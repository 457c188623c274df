"""A quick subset of `python -m tests.torch_backend.opinfo`."""

import pytest
import torch

from tests.torch_backend.harness import evaluating
from tests.torch_backend.opinfo import NAMES, check_sample, op_infos, samples

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("op", op_infos(NAMES), ids=lambda op: op.full_name)
def test_every_op(op):
    chosen = samples(op, torch.float32, 1) or samples(op, torch.int64, 1)
    assert chosen
    with evaluating():
        check_sample(op, chosen[0])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", op_infos(["cat", "var", "__getitem__"]), ids=lambda op: op.full_name)
def test_compiled(op, dynamic):
    for sample in samples(op, torch.bfloat16, 2):
        check_sample(op, sample, dynamic)
