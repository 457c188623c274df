"""Pooling, scatters and dropout in compiled kernels, with their backwards."""

import pytest
import torch
import torch.nn.functional as F

from tests.torch_backend.harness import assert_matches, compiled, stayed


def with_gradient(function, x, *others):
    x = x.detach().requires_grad_()
    torch.manual_seed(3)
    y, *rest = results if isinstance(results := function(x, *others), tuple) else [results]
    weights = torch.arange(y.numel()).remainder(7).view(y.shape).to(y)
    return y, rest, torch.autograd.grad(y, x, weights), torch.rand(1)


POOLS = {
    "small max": lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
    "large max": lambda x: F.max_pool2d(x, (7, 5), 2, (3, 1), return_indices=True),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    "small average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (4, 15)),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", POOLS)
def test_pooling_with_ties_nans_and_lowest_values(name, channels_last):
    ours, reports = compiled(POOLS[name], fullgraph=True, dynamic=channels_last)
    x = torch.randint(4, (2, 3, 10, 13)).float()
    x[0, 0] = -torch.inf
    x[1, 1, 2::3, ::4] = torch.nan
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    assert_matches(with_gradient(ours, x), with_gradient(POOLS[name], x))
    assert not stayed(reports)


SCATTERS = {
    "embedding": lambda x, i: F.embedding(i, x, padding_idx=2, scale_grad_by_freq=True),
    "subscript": lambda x, i: x[i - 3, i[0] + 5] + x.gather(0, i),
    "index_add": lambda x, i: x.sin().index_add(1, i[0], x[:, :4], alpha=2).exp(),
    "assignment": lambda x, i: x.index_put((i[0, 1:], i[1, 1:] - 9), x[0, :3]) * 2,
    "mask": lambda x, i: x.index_put((x[:, 0] > 0,), x.new_ones(()), accumulate=True),
    "max": lambda x, i: x.scatter(1, i, 9.0).max(0).values,
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_and_the_backwards_of_lookups(name):
    ours, reports = compiled(SCATTERS[name], fullgraph=True)
    inputs = torch.randn(5, 19), torch.tensor([[0, 2, 0, 4], [4, 4, 1, 2]])
    assert_matches(with_gradient(ours, *inputs), with_gradient(SCATTERS[name], *inputs))
    assert not stayed(reports)
    assert reports[0].fusions == 1


@pytest.mark.usefixtures("evaluated")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_splits_no_fusion_and_has_eagers_bits(dtype, dynamic):
    def function(x):
        return F.dropout(F.dropout(x * 3, 0.1).t().abs(), 0.3) * 2

    ours, reports = compiled(function, fullgraph=True, dynamic=dynamic)
    x = torch.randn(33, 50).to(dtype)
    actual, expected = with_gradient(ours, x), with_gradient(function, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual[0].stride() == expected[0].stride()
    assert [report.fusions for report in reports] == [1, 1]
    assert stayed(reports).keys() == {"fuser.dropout_mask"}
