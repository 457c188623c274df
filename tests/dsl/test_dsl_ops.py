"""Each op that is not a row of the op table, compiled, against NumPy or PyTorch."""

import numpy as np
import pytest
from dsl_programs import assert_close, assert_equal, counting, define, interpret, normal, run

from fuser import DataType, FusionDefinition
from fuser.errors import InputError
from fuser.ops.table import OPS


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_every_public_row_of_the_table_is_an_op():
    with FusionDefinition() as fd:
        assert {name for name in OPS if hasattr(fd.ops, name)} - {"cast"} == {
            name for name, row in OPS.items() if row.public
        }


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_operators_mean_what_they_do_in_numpy(dtype):
    def program(a, b):
        results = [a + b, 2 - a, 3 * a, a // b, 7 // b, b**2, 2**b, -a, +a, abs(a), *divmod(a, b)]
        results += [a == b, a != 1, a < b, a <= b, dtype(2) > a, a >= b]
        if dtype is np.float32:
            return [*results, a / b, 1 / b, a % b, 5 % b]
        return [*results, a & b, 5 | a, a ^ b, a << b, 64 >> b, ~a]

    a, b = np.array([-7, 1, 2, 9], dtype), np.array([2, 1, 3, 4], dtype)
    assert_close(run(lambda ops, a, b: program(a, b), a, b), program(a, b))


def test_ops_of_several_rows(torch):
    def program(ops, a, b, c):
        clamps = ops.clamp(a, -0.5, 0.5), ops.clamp(a, None, 0), ops.clamp(a, 1, -1)
        return *clamps, ops.threshold(a, 0.1, 9), ops.lerp(a, b, c), ops.addcmul(a, b, c, 3)

    inputs = [normal(21, seed=seed) for seed in range(3)]
    inputs[0][3] = np.nan
    a, b, c = map(torch.from_numpy, inputs)
    want = [a.clamp(-0.5, 0.5), a.clamp(max=0), a.clamp(1, -1), torch.threshold(a, 0.1, 9)]
    assert_close(run(program, *inputs), [*want, a.lerp(b, c), a.addcmul(b, c, value=3)])


def test_a_float_alpha_is_not_truncated():
    a, b = np.int32([1, 2]), np.int32([3, 5])
    got = run(lambda ops, a, b, s: (ops.add_alpha(a, b, s), ops.sub_alpha(a, b, 2)), a, b, 0.5)
    assert [array.dtype for array in got] == [np.float64, np.int32]
    assert_equal(got, [[2.5, 4.5], [-5, -8]])


def test_complex_numbers():
    def program(ops, z, x):
        parts = ops.real(z), ops.imag(z), abs(z), ops.complex(x, x + 1)
        return *parts, z * x + 2j, ops.sum(z), *ops.var_mean(z, [0])

    x = normal(9)
    z = x + 1j * normal(9, seed=1)
    want = [z.real, z.imag, abs(z), x + 1j * (x + 1), z * x + 2j, z.sum(), z.var(ddof=1), z.mean()]
    assert_close(run(program, z, x), want)


def test_casting_complex_to_real_warns():
    z = np.complex64([1 + 2j])
    with pytest.warns(UserWarning, match="imaginary") as caught:
        fd = define(lambda ops, z: ops.cast(z, DataType.Float), z)
    assert caught[0].filename == __file__
    assert_equal(interpret(fd, [z]), [[1]])


@pytest.mark.parametrize("dims", [[0], [-1], [0, 2], None])
def test_reductions(dims):
    names = ["sum", "prod", "max", "min", "mean"]

    def program(ops, x):
        plain = [getattr(ops, name)(x, dims) for name in names]
        return *plain, ops.var(x, dims, 0, True), *ops.var_mean(x, dims), *ops.welford(x, dims)

    x = normal(3, 5, 11)
    wide, axes = x.astype(np.float64), None if dims is None else tuple(dims)
    mean = wide.mean(axes)
    count = x.size // mean.size
    want = [getattr(wide, name)(axes) for name in names]
    want += [wide.var(axes, keepdims=True), wide.var(axes, ddof=1), mean]
    want += [mean, wide.var(axes) * count, np.full(mean.shape, count)]
    assert_close(run(program, x), want)


def test_spellings_of_a_reduction():
    def program(ops, x):
        along = ops.sum(x, 1), ops.sum(x, dim=1), ops.sum(x, dims=(1,), dtype=DataType.Null)
        return *along, ops.sum(x, DataType.Int32), ops.sum(ops.sum(x), []), ops.argmax(ops.sum(x))

    x = counting(2, 3) + 0.75
    assert_equal(interpret(define(program, x), [x]), [*[x.sum(1)] * 3, 15, x.sum(), 0])


def test_empty_reductions_give_the_identity():
    def program(ops, x, n):
        return ops.sum(x), ops.prod(x), ops.max(x), ops.min(x), ops.max(n), ops.var(x)

    got = run(program, np.empty(0, np.float32), np.empty(0, np.int32))
    assert_equal(got, [0, 1, -np.inf, np.inf, -(2**31), np.nan])


def test_reducing_broadcast_and_expanded_axes():
    def program(ops, x, n):
        return ops.sum(x, [0]), ops.sum(ops.expand(x, [n, -1]), [0]), ops.cumsum(x, 0)

    x = counting(1, 5)
    assert_equal(run(program, x, 3), [x[0], 3 * x[0], x])


@pytest.mark.parametrize("dim", [0, -1])
def test_scans(dim):
    def program(ops, x):
        scans = [scan(x, dim) for scan in (ops.cumsum, ops.cumprod, ops.cummax, ops.cummin)]
        return *scans, ops.cumsum(x, dim, 10), ops.cummax(x, dim, 0.5)

    x = normal(4, 19)
    want = [f.accumulate(x, dim, np.float64) for f in (np.add, np.multiply, np.maximum, np.minimum)]
    assert_close(run(program, x), [*want, want[0] + 10, np.maximum(want[2], 0.5)])


def test_sorting(torch):
    def program(ops, x, k):
        orders = ops.argsort(x, 1), ops.argsort(x, 0, descending=True)
        return *orders, *ops.topk(x, k), ops.topk(x, 2, 0, largest=False)[0]

    x = torch.from_numpy(normal(4, 9))
    want = [x.argsort(1), x.argsort(0, descending=True), *x.topk(3), x.topk(2, 0, False)[0]]
    assert_equal(run(program, x.numpy(), 3), want)


def test_sorting_a_single_number():
    x = np.array(2.5, np.float32)
    assert_equal(run(lambda ops, x: (ops.argsort(x, 0), *ops.topk(x, 1)), x), [0, 2.5, 0])


def test_factories():
    def program(ops, n, v):
        fulls = ops.full([2, n], v, DataType.Int32), ops.full([], True, DataType.Half)
        return *fulls, ops.iota(n), ops.iota(n, 5, -2), ops.iota(3, v, 0.5, DataType.Float)

    want = [np.full((2, 4), 2), 1, [0, 1, 2, 3], [5, 3, 1, -1], [2.75, 3.25, 3.75]]
    assert_equal(run(program, 4, 2.75), want)


def test_scalar_arithmetic_serves_in_shapes():
    def program(ops, x, f):
        half = ops.div(x.size(0) * x.size(1), 2)
        return (
            ops.reshape(x, [half, 2]),
            ops.iota(ops.cast(ops.sqrt(f), DataType.Int)),
            x[: f * 0.2],
        )

    x = counting(4, 3)
    assert_equal(run(program, x, 10.0), [x.reshape(6, 2), [0, 1, 2], x[:2]])


def test_triu():
    x = normal(2, 5, 7)
    got = run(lambda ops, x, k: (ops.triu(x), ops.triu(input=x, diagonal=k)), x, -2)
    assert_equal(got, [np.triu(x), np.triu(x, -2)])


def test_gathers():
    def program(ops, x, small, row, vector, point):
        along = ops.gather(x, small, 1), ops.take_along_axis(x, row, -1)
        chosen = ops.index_select(x, vector, 0), ops.index_select(x, point, 1)
        return *along, *chosen, ops.select(x, -1, 0), ops.embedding_fwd(small, x)

    x, small, row = counting(5, 6), np.array([[4, 0], [1, 1]]), np.int32([[5, 0, 2]])
    vector, point = np.array([3, 3, 0]), np.array(2)
    want = [
        np.take_along_axis(x[:2], small, 1),
        x[:, row[0]],
        x[vector],
        x[:, 2:3],
        x[-1],
        x[small],
    ]
    assert_equal(run(program, x, small, row, vector, point), want)


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
@pytest.mark.parametrize("name", ["gather", "index_select", "scatter"])
def test_an_index_out_of_range_names_the_op(name, bad):
    def program(ops, x, index):
        return (
            ops.scatter(x, index, 1.0, 0) if name == "scatter" else getattr(ops, name)(x, index, 0)
        )

    with pytest.raises(InputError, match=name):
        run(program, counting(3), np.array([0, bad]))


def test_scatters(torch):
    def program(ops, x, index, values, rows):
        scattered = ops.scatter(x, index, values, 1), ops.scatter(x, index, 7, 0)
        return *scattered, ops.index_put_accumulate(x, rows, values)

    inputs = counting(4, 5), np.array([[3, 0], [1, 2]]), -counting(3, 5), np.array([2, 0, 2])
    x, index, values, rows = map(torch.from_numpy, inputs)
    want = [x.scatter(1, index, values), x.scatter(0, index, 7), x.index_add(0, rows, values)]
    assert_equal(run(program, *inputs), want)


@pytest.mark.parametrize("power", [None, 1.0, np.inf])
def test_embedding_with_a_limit_on_the_norm(torch, power):
    index, table = np.array([[0, 3], [2, 2]]), normal(4, 6) * np.float32([[0.1], [1], [2], [3]])
    want = torch.nn.functional.embedding(
        torch.from_numpy(index), torch.tensor(table), max_norm=1.5, norm_type=power or 2.0
    )
    fd = define(lambda ops, i, w: ops.embedding_fwd(i, w, None, 1.5, power), index, table)
    assert_close(interpret(fd, [index, table]), [want])


@pytest.mark.parametrize(
    "shapes",
    [
        ((4, 5), (5, 3)),
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((4, 1), (1, 3)),
        ((4, 0), (0, 3)),
    ],
)
def test_matmul(shapes):
    a, b = normal(*shapes[0]), normal(*shapes[1], seed=1)
    assert_close(run(lambda ops, a, b: a @ b, a, b), [a.astype(np.float64) @ b])


def test_linear():
    def program(ops, x, w, bias, point):
        biased = ops.linear(x, w, bias), ops.linear(x, w, point)
        return ops.linear(x, w), *biased, ops.linear(x, w[0], point)

    x, w, bias, point = normal(2, 3, 5), normal(4, 5), normal(4), normal()
    y = x.astype(np.float64) @ w.T
    assert_close(run(program, x, w, bias, point), [y, y + bias, y + point, y[..., 0] + point])


@pytest.mark.parametrize("option", ["plain", "causal", "bias", "mask"])
def test_attention(torch, option):
    q, k, v = normal(2, 3, 4, 8), normal(2, 3, 6, 8), normal(2, 3, 6, 5)
    extra = normal(4, 6) > -0.5 if option == "mask" else normal(4, 6)
    extra[1] = 0

    def program(ops, q, k, v, extra):
        options = {"causal": {"is_causal": True, "scale": 0.3}, "plain": {}}
        return ops.sdpfa_fwd(q, k, v, **options.get(option, {option: extra}))[:2]

    tq, tk, tv, mask = map(torch.from_numpy, (q, k, v, extra))
    options = {"causal": {"is_causal": True, "scale": 0.3}, "plain": {}}
    want = torch.nn.functional.scaled_dot_product_attention(
        tq, tk, tv, **options.get(option, {"attn_mask": mask})
    )
    output, log_total = run(program, q, k, v, extra)
    assert_close([output], [want])
    if option == "plain":
        assert_close([log_total], [(tq @ tk.mT / 8**0.5).logsumexp(-1)])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(torch, training):
    inputs = [normal(4, 3, 5), normal(3), normal(3, seed=1), normal(3, seed=2), normal(3) ** 2]
    x, weight, bias, mean, var = map(torch.tensor, inputs)
    want = torch.nn.functional.batch_norm(x, mean, var, weight, bias, training, 0.1, 1e-5)
    got = run(lambda ops, *args: ops.batch_norm(*args, 0.1, 1e-5, training)[0], *inputs)
    assert_close([*got, *inputs[3:]], [want, mean, var])


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("largest", [False, True])
def test_a_few_of_many_are_in_a_stable_sorts_order(largest, as_tensor):
    x = np.random.default_rng(0).integers(40, size=(3, 500, 2)).astype(np.float32)
    x[0, ::9, 0], x[1, 1:, 1], x[2, 7, 0] = np.nan, np.nan, np.nan
    with FusionDefinition() as fd:
        source, k = fd.define_tensor([-1, -1, -1]), fd.define_scalar(DataType.Int)
        fd.add_output(fd.ops.topk(source, k, 1, largest)[1])
    keys = np.nan_to_num(x, nan=99)
    order = np.argsort(-keys if largest else keys, 1, stable=True)
    for count in 0, 1, 30, 400:
        given = pytest.importorskip("torch").from_numpy(x) if as_tensor else x
        assert fd.execute([given, count])[0].tolist() == order[:, :count].tolist()
