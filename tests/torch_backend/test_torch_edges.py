"""Arguments at the edges: eager's errors, hidden layouts, and values that round or overflow."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.torch_backend.harness import assert_matches, check, compiled, stayed

evaluated = pytest.mark.usefixtures("evaluated")
BYTES = torch.tensor([100, 1], dtype=torch.uint8)


def assert_raises_as_eager(function, *inputs, ours=None):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(*inputs)
    with pytest.raises(expected.type) as actual:
        (ours or compiled(function, fullgraph=True)[0])(*inputs)
    # From the call, where the program can catch it, and not from the compiler.
    assert not isinstance(actual.value, torch._dynamo.exc.TorchDynamoException)
    return str(actual.value), str(expected.value)


@evaluated
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(max=300),
        lambda x: torch.where(x > 1, x, 300),
        lambda x: x.masked_fill(x > 1, 300),
        lambda x: torch.full_like(x, 300) + x,
        lambda x: F.pad(x, (1, 1), value=256),
        lambda x: F.threshold(x, 2, 300),
        lambda x: x.char().add(x.char(), alpha=200),
        lambda x: x.half().masked_fill(x > 1, -1e9),
        lambda x: x // 256,
        lambda x: torch.celu_(x.float(), 0.0),
    ],
)
def test_a_number_that_eager_refuses(function):
    ours, eager = assert_raises_as_eager(function, BYTES)
    assert ours == eager


@evaluated
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, n: x.clamp(max=n), 300),
        (lambda x, n: x.int() ** n, -2),
        (lambda x, n: x // (n - 5), 5),
        (lambda x, n: x.masked_fill(x > 1, torch.tensor(1) * n), 300),
    ],
)
def test_a_number_that_eager_refuses_in_a_later_call(function, bad):
    ours, _ = compiled(function, dynamic=True)
    assert_matches(ours(BYTES, 3), function(BYTES, 3))
    assert_raises_as_eager(function, BYTES, bad, ours=ours)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a // b,
        lambda a, b: (a % b)[:3] + 1,
        lambda a, b: a.fmod_(b),
        lambda a, b: torch.where(b != 0, a.div(b, rounding_mode="trunc"), 0),
    ],
)
def test_an_integer_divided_by_zero(function):
    ours, reports = compiled(function, fullgraph=True)
    a, b = torch.arange(-20, 20), torch.arange(40, 0, -1)
    assert_matches(ours(a.clone(), b), function(a.clone(), b))
    assert not stayed(reports)
    message, _ = assert_raises_as_eager(function, a, b - 1, ours=ours)
    assert f"{__file__}:{function.__code__.co_firstlineno}: ZeroDivisionError" in message


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.embedding(i, x)[1:] * 2,
        lambda x, i: F.embedding(i, x[:, :0]),
        lambda x, i: x[:1].expand(5, 5)[i] + 1,
        lambda x, i: torch.zeros_like(x.gather(0, i[:, None])),
        lambda x, i: F.nll_loss(x[:2], i, reduction="none")[1],
    ],
)
def test_a_bad_index_whose_value_nothing_needs(function):
    assert_raises_as_eager(function, torch.ones(5, 5), torch.tensor([7, 2]))


@evaluated
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone().as_strided((3,), (2,), 1) * 2,
        lambda x: x.clone()[1:].as_strided((3,), (2,), 1) * 2,
        lambda x: x.slice_scatter(x[:2] * 9, 0, 0, 2).as_strided((3,), (2,), 1) * 2,
        lambda x: x.clone().view(torch.float64) * 2,
        lambda x: torch.view_as_complex(x.clone().view(5, 2)) * 2,
    ],
)
def test_a_later_input_lies_elsewhere_in_its_storage(function):
    ours, _ = compiled(function, fullgraph=True)
    for x in torch.arange(10.0), torch.arange(20.0)[5:15]:
        assert_matches(ours(x), function(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_level_data_is_level(dtype):
    def function(x):
        norms = (
            F.group_norm(x, 2),
            F.layer_norm(x, [12]),
            F.batch_norm(x, None, None, training=True),
        )
        return *norms, F.instance_norm(x), x.var(), x.std(1)

    ours, _ = compiled(function, fullgraph=True)
    for level in (1000.1, -0.3, 1e20, 3e38):
        for y in ours(torch.full((3, 4, 12), level, dtype=dtype)):
            assert not y.any()


def test_the_gradient_of_a_group_norm_far_from_zero():
    def gradient(function, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x, 2), x, weights.to(x))

    x, weights = torch.randn(2, 4, 12) + 1000, torch.randn(2, 4, 12)
    actual, exact = gradient(compiled(F.group_norm)[0], x), gradient(F.group_norm, x.double())
    torch.testing.assert_close(actual, exact, rtol=0, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: x.std(correction=0), [1e30, -1e30]),
        (lambda x: x.std(correction=0) * 1e30, [1e-30, -1e-30]),
        (lambda x: x.var(), [1e19, -1e19] * 50),
        (lambda x: x.cumsum(0), [3e38, 3e38, -3e38]),
        (lambda x: x.cumprod(0), [1e30, 1e30, 1e-30]),
        (lambda x: x.nan_to_num(posinf=1e300, neginf=-2), [torch.inf, -torch.inf, torch.nan]),
        (lambda x: x.bfloat16() % 0.1, [100.0, 1.0]),
    ],
)
def test_only_the_result_is_rounded_as_in_eager(function, values):
    assert not check(function, torch.tensor(values)).stayed


def test_a_gradient_shared_among_more_maxima_than_float16_can_count():
    x = torch.ones(2**17, dtype=torch.float16, requires_grad=True)
    compiled(torch.amax)[0](x).backward()
    assert (x.grad == 2**-17).all()


@evaluated
def test_the_report_lists_a_random_op_under_checkpoint():
    def function(x):
        return checkpoint(lambda x: F.dropout(x.sin()).exp(), x, use_reentrant=False)

    ours, reports = compiled(function, fullgraph=True)
    ours(torch.randn(8, requires_grad=True)).sum().backward()
    for report in reports:
        assert stayed([report]) == {"aten.native_dropout": "it draws from PyTorch's generator"}
    assert [report.kind for report in reports] == ["forward", "backward"]


@evaluated
def test_the_report_lists_ops_that_give_no_tensor():
    def function(x):
        torch._assert_async(x.sum() > 0, "it is not positive")
        return x * x.argmax().item()

    report = check(function, torch.rand(4))
    assert {"aten._assert_async.msg", "aten._local_scalar_dense"} <= stayed([report]).keys()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_casts_have_eagers_bits(dtype):
    def function(x, stored):
        return (x * 2).to(dtype).t(), (x.double() + 1e-12).to(dtype), stored[1:].bfloat16() * 2

    x = torch.cat([torch.linspace(-2, 2, 2**15 + 1), torch.logspace(-6, 6, 2**15 - 1)]).view(64, -1)
    stored = torch.arange(256, dtype=torch.uint8).view(dtype)
    ours, reports = compiled(function, fullgraph=True)
    for actual, expected in zip(ours(x, stored), function(x, stored), strict=True):
        assert actual.dtype is expected.dtype
        assert_matches(actual.float(), expected.float(), rtol=0, atol=0)
    assert not stayed(reports)
