import numpy as np
import pytest
from handmade_plans import PlanWriter, buffer, launcher, register
from numpy.testing import assert_array_equal

from fuser import DataType
from fuser.plan import LibraryCall
from fuser.runtime.building import plan_json
from fuser.runtime.custom import registry

pytestmark = pytest.mark.filterwarnings("error")
DTYPES = [DataType(name) for name in ("float32", "float16", "bfloat16", "int64", "uint32", "bool")]


@pytest.fixture(params=["numpy", "torch"])
def call(request):
    torch = pytest.importorskip("torch") if request.param == "torch" else None

    def run(name, dtype, operands, shape, result_dtype=None, transposed=False, **attributes):
        w = PlanWriter(*[(dtype, x.ndim) for x in operands])
        out = w.dense(result_dtype or dtype, *map(w.int, shape[::-1] if transposed else shape))
        if transposed:
            dense = w.buffers.pop()
            out = w.add("result", dense.dtype, dense.shape[::-1], dense.strides[::-1])
        buffers = tuple(buffer(w.argument(n)) for n in range(len(operands)))
        w.steps.append(LibraryCall(name, tuple(attributes.items()), buffers, (out,)))
        launch = launcher(w.plan(out))
        if not torch:
            return launch([x.astype(dtype.numpy) for x in operands])[0].astype(np.float64)
        tensors = [torch.tensor(x).to(getattr(torch, dtype.value)) for x in operands]
        return launch([x.requires_grad_(dtype.is_float) for x in tensors])[0].double().numpy()

    return run


def small_integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 3, shape).astype(float) for shape in shapes]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4, 5)],
        [(4,), (4,)],
        [(4,), (4, 5)],
        [(4,), (2, 4, 5)],
        [(2, 3, 4), (4,)],
        [(2, 3, 4), (4, 5)],
        [(2, 1, 3, 4), (6, 4, 5)],
        [(2, 3, 0), (0, 5)],
        [(0, 3, 4), (4, 5)],
    ],
)
def test_matmul(call, shapes, transposed):
    a, b = small_integers(*shapes)
    for dtype in DTYPES:
        out = call("matmul", dtype, [a, b], (a @ b).shape, transposed=transposed)
        assert_array_equal(out, (a @ b).astype(dtype.numpy).astype(float))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (2, 3, 0)])
def test_linear(call, shape, transposed):
    x, weight, bias = small_integers(shape, (5, shape[-1]), (5,))
    for dtype in DTYPES:
        for operands, expected in [
            ([x, weight], x @ weight.T),
            ([x, weight, bias], x @ weight.T + bias),
        ]:
            out = call("linear", dtype, operands, expected.shape, transposed=transposed)
            assert_array_equal(out, expected.astype(dtype.numpy).astype(float))


@pytest.mark.parametrize("dtype", [DataType.Half, DataType.BFloat16])
@pytest.mark.parametrize("rows", [1, 2, 40])
def test_half_precision_accumulates_in_float32(call, dtype, rows):
    a, b = np.ones((rows, 8192)), np.ones((8192, rows))
    assert (call("matmul", dtype, [a, b], (rows, rows)) == 8192).all()
    assert (call("linear", dtype, [a, a, b[0] * 64], (rows, rows)) == 8256).all()


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize(
    ("descending", "order"), [(False, [1, 4, 0, 3, 2, 5]), (True, [2, 5, 0, 3, 1, 4])]
)
def test_argsort_is_stable_with_nan_largest(call, dtype, descending, order):
    x = np.array([[2, 0.0, np.nan, 2, -0.0, np.nan]]).T
    out = call("argsort", dtype, [x], (6, 1), DataType.Int, dim=0, descending=descending)
    assert out[:, 0].tolist() == order


def test_library_call_between_kernels(monkeypatch):
    def shift(ctx):
        assert ctx.attrs.get("by", tuple) == (1j, "x") and ctx.operands[1:] == (7, 0.5)
        ctx.results[0][...] = ctx.operands[0] + 1

    monkeypatch.setitem(registry._entries, "shift", (registry.Entry("python", None, shift),))
    w = PlanWriter()
    first, second = (w.dense(DataType.Int, kind="temporary") for _ in range(2))
    out = w.dense(DataType.Int)
    w.launch("*(int64_t *)a[0].pointer = 20;", [buffer(first)])
    operands = buffer(first), register(w.int(7)), register(w.op("float", 0.5))
    w.steps.append(LibraryCall("shift", (("by", (1j, "x")),), operands, (second,)))
    body = "*(int64_t *)a[1].pointer = 2 * *(int64_t *)a[0].pointer;"
    w.launch(body, [buffer(second), buffer(out)])
    plan = plan_json.loads(plan_json.dumps(w.plan(out)))
    assert plan == w.plan(out)
    assert launcher(plan)([]) == [42]
