"""The overloads that no OpInfo sample reaches, called by name."""

import pytest
import torch

from tests.torch_backend.harness import check

aten, prims = torch.ops.aten, torch.ops.prims

CASES = {
    "bitwise": lambda x, n: [
        op.Scalar(n, 6) for op in (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
    ],
    "shifts": lambda x, n: [
        op.Tensor_Scalar(n, 2) for op in (aten.bitwise_left_shift, aten.bitwise_right_shift)
    ],
    "arithmetic": lambda x, n: [
        op.Scalar(each, -3)
        for op in (aten.mul, aten.div, aten.fmod, aten.remainder, aten.ge)
        for each in (x, n)
    ],
    "alpha": lambda x, n: [op.Scalar(x, 2, 10) for op in (aten.add, aten.sub, aten.rsub)],
    "rounding": lambda x, n: [
        aten.div.Scalar_mode(each, -2, rounding_mode=mode)
        for mode in ("floor", "trunc", None)
        for each in (x, n)
    ],
    "powers": lambda x, n: [
        aten.pow.Scalar(2, x),
        *(x**e for e in (0, 1, 2, 3, 0.5, -0.5, -1, -2)),
    ],
    "clamps": lambda x, n: [aten.clamp_min(x, 0.5), aten.clamp_max(n, 1)],
    "copies": lambda x, n: [aten.copy(x, n[0]), aten.fill(x, n[0, 0]), aten.alias(x) + 1],
    "positions": lambda x, n: [
        torch.arange(2, 6) * x,
        prims.iota(4, start=1, step=-2, dtype=n.dtype, device=n.device, requires_grad=False) + n,
        aten._unsafe_index(x, [None, n % 4]),
        prims.convert_element_type(aten._unsafe_view(n, [2, 6]), torch.float16),
    ],
}


@pytest.mark.usefixtures("evaluated")
@pytest.mark.parametrize("name", CASES)
def test_overloads(name):
    report = check(CASES[name], 5 * torch.randn(3, 4), torch.arange(-6, 6).view(3, 4))
    assert report.fused
    assert not report.stayed
