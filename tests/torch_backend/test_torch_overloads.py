"""The overloads that no OpInfo sample reaches, called by name."""

import pytest
import torch

from tests.torch_backend.harness import check

aten, prims = torch.ops.aten, torch.ops.prims

UNARY = "abs exp neg reciprocal rsqrt sign sqrt"
BINARY = "add sub mul div pow clamp_min clamp_max maximum minimum"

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
    "lists": lambda x, n: [
        *(getattr(torch, f"_foreach_{name}")([x, x[0]]) for name in UNARY.split()),
        *(
            getattr(torch, f"_foreach_{name}")([x, n], other)
            for name in BINARY.split()
            for other in (2, [2, 0.5], [x + 1, x[0]])
        ),
        torch._foreach_add([x, x[0]], x[0, 0], alpha=3),
        torch._foreach_pow(2, [x, x[0]]),
        torch._foreach_lerp([x], [x * x], 0.25),
        torch._foreach_addcmul([x, x], [x, x + 1], [x + 2, x], [2, 3]),
        torch._foreach_addcdiv([x], [x + 1], [x + 2], 3),
        torch._foreach_norm([x, x[0]]),
        torch._foreach_norm([x], 1, torch.float64),
        aten._foreach_copy([x], [n]),
    ],
    "splits": lambda x, n: [each + 1 for each in aten.unsafe_split_with_sizes(x, [1, 2])],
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
