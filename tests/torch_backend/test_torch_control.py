"""`torch.cond` and `torch.while_loop` as branches and loops of a fusion."""

import pytest
import torch

from tests.torch_backend.harness import assert_matches, check, compiled, stayed


def test_a_branch_on_data_is_one_fusion():
    def function(x, y):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * y, lambda x: x.cos(), (x * 2,)) + 1

    ours, reports = compiled(function, fullgraph=True, dynamic=True)
    for sign, size in ((1, 3), (-1, 3), (1, 70)):
        x, y = sign * torch.rand(size, 5), torch.randn(size, 5)
        assert_matches(ours(x, y), function(x, y))
    assert [(report.fusions, report.stayed) for report in reports] == [(1, ())]


def test_a_branch_on_a_size():
    def function(x):
        return torch.cond(x.shape[0] * 2 > 9, lambda x: x + x.shape[0] // 2, torch.neg, (x,))

    ours, reports = compiled(function, fullgraph=True, dynamic=True)
    for size in (3, 8):
        assert_matches(ours(x := torch.randn(size)), function(x))
    assert not stayed(reports)


@pytest.mark.parametrize("width", [4, 200])
def test_a_recurrence_with_products_and_a_nested_branch(width):
    layer = torch.nn.Linear(width, width)

    @torch.no_grad()
    def function(x, turns):
        def body(i, h):
            h = torch.tanh(layer(h) + x.index_select(0, i.reshape(1))[0] + h @ layer.weight)
            return i + 1, torch.cond(i % 2 == 0, torch.neg, torch.abs, (h,))

        return torch.while_loop(lambda i, _: i < turns, body, (turns * 0, x[0] * 0))

    ours, reports = compiled(function, fullgraph=True)
    x = torch.randn(5, 3, width)
    for turns in (5, 0, 2):
        assert_matches(
            ours(x, torch.tensor(turns)), function(x, torch.tensor(turns)), atol=1e-5, rtol=1e-5
        )
    assert [(report.fusions, report.stayed) for report in reports] == [(1, ())]
    with pytest.raises(IndexError, match=r"test_torch_control.py:\d+: .* out of range"):
        ours(x, torch.tensor(6))


def test_the_gradient_of_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sqrt(), lambda x: x * x, (x,)).sum()

    ours, reports = compiled(function, fullgraph=True)
    for sign in (1, -1):
        x = (sign * torch.rand(6)).requires_grad_()
        assert_matches(torch.autograd.grad(ours(x), x), torch.autograd.grad(function(x), x))
    assert not stayed(reports)


def test_a_body_with_an_op_that_stays_does_so_whole():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sort()[0], torch.neg, (x,))

    (each,) = check(function, torch.rand(5)).stayed
    assert "its body has aten.sort" in each.reason
