"""How graphs are divided and run: fusions, views, strides, aliasing and mutations."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.errors import InputError
from fuser.frontends.torch_backend import backend
from tests.torch_backend.harness import assert_matches, check, compiled, stayed

evaluated = pytest.mark.usefixtures("evaluated")


@evaluated
def test_a_path_through_pytorch_divides_a_fusion():
    def function(x, w):
        y = x.sin()
        return (y @ w).cos() + y

    report = check(function, torch.randn(4, 4), torch.randn(4, 4))
    assert (report.fusions, report.fused, report.ops) == (2, 3, 4)
    assert stayed([report]) == {"aten.mm": "a matrix product"}
    assert report.stayed[0].where == f"{__file__}:{function.__code__.co_firstlineno + 2}"


@evaluated
def test_work_on_weights_joins_the_fusion_that_reads_it():
    report = check(lambda x, w: (x @ x).tanh() * (1 + w), torch.randn(4, 4), torch.randn(4))
    assert report.fusions == 1


@evaluated
def test_readers_of_one_tensor_share_a_fusion():
    assert check(lambda x: (x.sum(0), x.t().exp()), torch.randn(3, 4)).fusions == 1


@evaluated
def test_views_around_a_product_are_no_fusion():
    def function(x, w):
        return (x.view(6, 4)[1:] @ w.t()).t().unsqueeze(0)

    assert check(function, torch.randn(30)[6:], torch.randn(5, 4)).fusions == 0


@evaluated
def test_a_clone_that_nothing_can_observe_is_dropped():
    assert check(lambda x: x.clone() @ x, torch.randn(3, 3)).fusions == 0


@evaluated
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_of_fused_and_other_ops(seed):
    rng = random.Random(seed)
    ops = [
        lambda a, b: a @ b / 4,
        lambda a, b: (a * b).tanh(),
        lambda a, b: a.t(),
        lambda a, b: a.sort(0).values,
        lambda a, b: a - b.mean(1, keepdim=True),
        lambda a, b: torch.cat([a[:1], b[1:]]),
        lambda a, b: a.clone(),
        lambda a, b: a[:, 2:3].expand(4, 4),
    ]
    program = [(rng.choice(ops), rng.randrange(n), rng.randrange(n)) for n in range(2, 40)]

    def function(*values):
        for op, a, b in program:
            values = (*values, op(values[a], values[b]))
        return values[-12:]

    inputs = torch.randn(4, 4), torch.randn(4, 4).t()
    ours, _ = compiled(function, fullgraph=True)
    torch.testing.assert_close(ours(*inputs), function(*inputs))


@pytest.mark.usefixtures("library_products")
def test_layers_share_one_compilation():
    def function(x, w):
        for _ in range(5):
            x = F.gelu(x @ w + 0.375)
        return x

    before = fuser.stats().compilations
    report = check(function, torch.randn(5, 8), torch.randn(8, 8) / 3)
    assert (report.fusions, report.distinct_fusions) == (5, 1)
    assert fuser.stats().compilations == before + 1


@evaluated
def test_fusions_that_differ_in_a_number_are_not_shared():
    def function(x, y, z):
        return 1 / (x * 0.0), 1 / (y * -0.0), z * 0

    assert check(function, *torch.rand(3, 4).unbind()).distinct_fusions == 3


def test_outputs_have_eager_strides():
    def function(image, x):
        return image.relu() + 1, x.t() * 2, (x + 1).t(), x.t().contiguous(), x.sum(0).expand(2, 5)

    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(function, image, torch.randn(3, 5))


def test_outputs_alias_as_in_eager():
    def function(x):
        y = x + 1
        return x[1], x.clone(), x * 1, y, y[1:], x + 1

    x = torch.randn(3, 4)
    memory = [y.untyped_storage().data_ptr() for y in (x, *compiled(function)[0](x))]
    assert [memory.index(address) for address in memory] == [0, 0, 2, 3, 4, 4, 6]


def _update(x, y):
    x.mul_(0.5).add_(y, alpha=3)
    return x


def _swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def _assign_slices(x, y):
    x[1:] = x[:-1] * y[1:]
    x[:, 2] += 1
    y[::2] = 7


def _product_reads_the_old_value(x, y):
    new, product = x + 1, x @ (x + 1)
    x.copy_(new)
    return product


def _transpose_in_place(x, y):
    x.copy_(x.t() + y)


@pytest.mark.parametrize(
    "function", [_update, _swap, _assign_slices, _product_reads_the_old_value, _transpose_in_place]
)
def test_mutations(function):
    expected = [torch.randn(4, 4), torch.randn(4, 4)]
    actual = [x.clone() for x in expected]
    assert_matches(compiled(function, fullgraph=True)[0](*actual), function(*expected))
    assert_matches(actual, expected)


def test_an_update_is_written_in_place_by_its_fusion():
    ours, reports = compiled(_update)
    x = torch.ones(4, 4)
    assert ours(x, torch.ones(4, 4)) is x
    assert (reports[0].fusions, reports[0].stayed) == (1, ())
    assert x._version > 0


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_step_is_all_fused(foreach):
    def train(wrap):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 15).view(5, 3))
        weight.grad = weight.detach().cos()
        step = wrap(torch.optim.AdamW([weight], lr=0.1, foreach=foreach).step)
        for _ in range(3):
            step()
        return weight

    reports = []
    options = {"backend": "fuser", "options": {"report": reports.append}}
    torch.testing.assert_close(train(torch.compile(**options)), train(lambda step: step))
    assert reports
    assert not stayed(reports)


@evaluated
def test_an_lstm_cell_is_one_fusion():
    state = torch.randn(3, 8), torch.randn(3, 8)
    report = check(torch.nn.LSTMCell(5, 8), torch.randn(3, 5), state)
    assert (report.fusions, stayed([report])) == (1, {})


@pytest.mark.parametrize("offset", [1, 2, 29])
def test_unaligned_weights_are_used_in_place(offset):
    # As a safetensors file maps them. A copy would cost a whole embedding table on each call.
    def function(table, rows):
        y = table[rows].softmax(1) + table[:37].t().sum(1)
        table.mul_(2)
        return y

    expected, rows = torch.randn(50, 37), torch.tensor([3, -1, 0])
    memory = bytearray(offset) + expected.numpy().tobytes()
    table = torch.frombuffer(memory, dtype=torch.float32, offset=offset).view(50, 37)
    assert table.data_ptr() % 4
    ours, reports = compiled(function)
    assert_matches((ours(table, rows), table), (function(expected, rows), expected))
    assert not stayed(reports)


def test_a_changed_weight_is_noticed_by_backward():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    y = compiled(lambda x, w: F.linear(x, w).sum())[0](x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.usefixtures("library_products")
def test_new_sizes_compile_nothing():
    def function(x, w):
        batch, length, _ = x.shape
        y = (x @ w).view(batch, length, 2, 4).transpose(1, 2)[:, :, 1:]
        return (y * length + torch.arange(length - 1)[:, None]).softmax(2).flatten(0, 1) @ w[:4]

    ours, reports = compiled(function, dynamic=True)
    w = torch.randn(8, 8) / 8
    counts = []
    for batch, length in [(3, 5), (2, 9), (7, 40)]:
        x = torch.randn(batch, length, 8)
        assert_matches(ours(x, w), function(x, w))
        counts.append(fuser.stats().compilations)
    assert len(set(counts)) == len(reports) == 1
    assert stayed(reports).keys() == {"aten.mm"}


@evaluated
def test_dynamic_numbers():
    def function(x, n, scale):
        return x[:n] * scale + n / x.shape[0]

    ours, _ = compiled(function, dynamic=True)
    for arguments in [(torch.randn(9), 4, 0.5), (torch.randn(7), 5, -2.25)]:
        assert_matches(ours(*arguments), function(*arguments))


@evaluated
def test_promotion_and_alpha():
    def function(small, half, single, flag):
        return (
            small * 2.5,
            small + torch.tensor(300),
            half * single[0],
            half + single,
            half == 0.1,
            small / small.abs().clamp(min=1),
            flag + flag,
            flag.sum(),
            torch.sub(single, small, alpha=10),
            torch.rsub(single, small[:1], alpha=10),
        )

    small = torch.tensor([-128, 3, 127], dtype=torch.int8)
    half = torch.tensor([0.1, 3, -7], dtype=torch.bfloat16)
    assert not check(function, small, half, torch.randn(3), small > 0).stayed


@evaluated
def test_random_ops_give_eager_numbers():
    def function(x):
        first = F.dropout((x @ x).exp(), 0.5)
        return torch.rand_like(x) + x + first, F.dropout(x, 0.25)

    x = torch.randn(6, 6)
    torch.manual_seed(1)
    expected = function(x)
    torch.manual_seed(1)
    assert_matches(compiled(function)[0](x), expected)


@evaluated
def test_what_we_lack_stays_with_a_reason():
    def function(x, z):
        return (z * z).abs() + x, x.to(torch.float8_e5m2fnuz).float() + x.digamma()

    report = check(function, torch.rand(4) + 1, torch.randn(4, dtype=torch.complex64))
    assert stayed([report]) == {
        "aten.mul.Tensor": "a tensor is torch.complex64",
        "aten.abs": "a tensor is torch.complex64",
        "aten._to_copy": "a tensor is torch.float8_e5m2fnuz",
        "aten.digamma": "fuser has no rule for it",
    }
    assert "2 of 7 ops fused (29%)" in str(report)


@evaluated
def test_sizes_that_depend_on_data_stay():
    def function(x):
        return (x[x > 0] * 2).sum() + x * x.argmax().item()

    report = check(function, torch.randn(9))
    assert stayed([report])["aten.mul.Tensor"] == "a size or number depends on data"


@evaluated
def test_control_flow_and_custom_ops_stay():
    @torch.library.custom_op("fuser_tests::halve_", mutates_args=["x"])
    def halve_(x: torch.Tensor) -> None:
        x.div_(2)

    def function(x):
        y = x + 1
        halve_(y)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) * (x + 1)

    assert check(function, torch.randn(5)).fused >= 4


@pytest.mark.parametrize("index", [(0, 3), (1, -4), (2, 0), (2**62, 0)])
def test_an_index_out_of_range_names_the_line(index):
    def function(x, rows, columns):
        return x[rows, columns]

    line = f"{__file__}:{function.__code__.co_firstlineno + 1}"
    with pytest.raises(InputError, match=re.escape(line)):
        compiled(function)[0](torch.randn(2, 3), *(torch.tensor([i]) for i in index))


@pytest.mark.parametrize("keywords", [{"mode": "fastest"}, {"options": {"reprot": print}}])
def test_unknown_settings_are_refused(keywords):
    with pytest.raises(RuntimeError, match="The fuser back end has no"):
        torch.compile(torch.sin, backend="fuser", **keywords)(torch.ones(2))


@evaluated
@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_of_inductors_is_taken(mode, monkeypatch):
    monkeypatch.setenv("FUSER_TUNE_SECONDS", "0")
    x = torch.randn(3)
    assert_matches(torch.compile(torch.sin, backend="fuser", mode=mode)(x), x.sin())


@evaluated
def test_an_option_of_inductors_warns_once():
    backend._ignore_option.cache_clear()
    x, settings = torch.randn(3), {"backend": "fuser", "options": {"epilogue_fusion": True}}
    with pytest.warns(UserWarning, match="epilogue_fusion") as caught:
        for function in (lambda x: x.sin(), lambda x: x.cos()):
            assert_matches(torch.compile(function, **settings)(x), function(x))
    assert sum("epilogue_fusion" in str(each.message) for each in caught) == 1
