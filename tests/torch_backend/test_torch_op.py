"""Definitions and jitted functions on torch tensors: autograd, tracing, resizing and profilers."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fuser
from fuser import DataType, FuserError, FusionDefinition
from tests.torch_backend.harness import assert_matches, compiled


def define(body, *ranks):
    with FusionDefinition() as fd:
        inputs = [
            fd.define_tensor([-1] * n) if n else fd.define_scalar(DataType.Int) for n in ranks
        ]
        for output in body(fd, *inputs):
            fd.add_output(output)
    return fd


def several(fd, x, n):
    turned = fd.ops.stride_order(x * n, [0, 1])
    return turned, fd.ops.argmax(x, [1]), fd.ops.reshape(x, [-1])[n:], x


def several_in_torch(x, n):
    return [(x * n).t().contiguous().t(), x.argmax(1), x.reshape(-1)[n:], x]


def accumulate(fd, total, x):
    fd.add_output(new := total + x, total)
    return new, x * 2


SQUARE, SEVERAL, ACCUMULATE = (
    define(lambda _, x: [x * x], 1),
    define(several, 2, 0),
    define(accumulate, 1, 1),
)


@fuser.jit
def centre(x, scale, how="mean"):
    middle = getattr(x, how)(1)
    return (x - middle[:, None]) * scale, middle.sum()


def centre_in_torch(x, scale):
    return (x - x.mean(1, keepdim=True)) * scale, x.mean(1).sum()


class Model(torch.nn.Module):
    def forward(self, x):
        return SEVERAL.execute([x.sin(), 2])[2] + 1, centre(x, 0.5, how="mean")[0] * 2


CALLS = {
    "definition": lambda w: SQUARE.execute([w])[0],
    "written": lambda w: ACCUMULATE.execute([torch.zeros(3), w])[0],
    "jit": lambda w: centre(w[None], 2)[0][0],
}
GRADIENTS = {"definition": [2.0, 4, 8], "written": [1.0, 2, 4], "jit": [-8 / 3, -2 / 3, 10 / 3]}


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: compiled(f, fullgraph=True)[0]])
@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_never_vanishes(name, wrap):
    w = torch.ones(3, requires_grad=True)
    y = wrap(lambda w: CALLS[name](w) + w)(w)
    assert_matches(y.detach(), CALLS[name](w.detach()) + 1)
    weights = torch.tensor([1.0, 2.0, 4.0])
    y.backward(weights)
    assert_matches(w.grad, torch.tensor(GRADIENTS[name]) + weights)
    with torch.no_grad():
        assert not CALLS[name](w).requires_grad


def test_a_result_that_the_loss_does_not_use_needs_no_gradient():
    w = torch.ones(3, requires_grad=True)
    loss, _ = compiled(lambda w: (3 * w.sum(), SQUARE.execute([w])), fullgraph=True)[0](w)
    loss.backward()
    assert w.grad.tolist() == [3, 3, 3]


def test_a_dual_tensor_is_refused():
    with forward_ad.dual_level():
        assert SQUARE.execute([torch.ones(1)])[0] == 1
        with pytest.raises(FuserError, match="dual tensor"):
            SQUARE.execute([forward_ad.make_dual(torch.ones(1), torch.ones(1))])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_torch_func_is_refused(transform):
    for function in fuser.jit(lambda x: np.sin(x).sum()), lambda x: SQUARE.execute([x])[0].sum():
        with pytest.raises(FuserError, match=r"torch\.func|wrapped tensor"):
            transform(function)(torch.ones(2) if transform is torch.func.grad else torch.ones(2, 2))


def test_writes_under_autograd():
    w, state = torch.nn.Parameter(torch.ones(3)), torch.zeros(3)
    assert ACCUMULATE.execute([w, torch.ones(3)])[0] is w
    assert w.is_leaf and w.tolist() == [2, 2, 2]
    for _ in range(3):
        ACCUMULATE.execute([state, w])
    assert state.tolist() == [6, 6, 6]
    ACCUMULATE.execute([doubled := w * 2, torch.ones(3)])
    (state + doubled).sum().backward()
    assert w.grad.tolist() == [5, 5, 5]


@pytest.mark.parametrize("backend", ["fuser", "aot_eager"])
def test_one_graph_serves_every_size(backend):
    def function(x, n):
        return SEVERAL.execute([x + 1, n]), centre(x, n / 2)

    graphs = torch._dynamo.utils.counters["stats"]
    ours = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    before = graphs["unique_graphs"]
    for x, n in (torch.randn(3, 4), 2), (torch.randn(5, 7), 6):
        assert_matches(ours(x, n), (several_in_torch(x + 1, n), centre_in_torch(x, n / 2)))
    assert graphs["unique_graphs"] == before + 1


def test_a_graph_notices_another_program():
    ours, _ = compiled(lambda fd, f, x: (fd.execute([x]), f(x)), fullgraph=True)
    x, grown = torch.tensor([3.0]), define(lambda _, x: [x + 1], 1)
    double, negate = fuser.jit(lambda x: x * 2), fuser.jit(np.negative)
    assert ours(SQUARE, double, x) == ([9], 6)
    assert ours(grown, double, x) == ([4], 6)
    assert ours(grown, negate, x) == ([4], -3)
    with grown:
        grown.add_output(grown.ops.full([1], 7.0, DataType.Float))
    assert ours(grown, negate, x) == ([4, 7], -3)


def test_writes_and_random_numbers_in_a_graph():
    noise = define(lambda fd, x: [fd.ops.rand_like(x)], 1)

    def function(total, x):
        return ACCUMULATE.execute([total, x]), noise.execute([x]), noise.execute([x])

    runs = []
    for run in function, compiled(function, fullgraph=True)[0]:
        torch.manual_seed(5)
        total = torch.zeros(3)
        runs.append([run(total, torch.ones(3)) for _ in range(2)])
        assert runs[-1][0][0][0] is total
    assert_matches(*runs)


def test_tensors_with_no_data():
    def layouts(x):
        results = *SEVERAL.execute([x, 2]), *centre(x, 2.0)
        return [(y.shape, y.stride(), y.dtype, y.device == x.device) for y in results]

    with FakeTensorMode():
        fake = layouts(torch.ones(3, 4))
    assert layouts(torch.ones(3, 4)) == fake == layouts(torch.ones(3, 4, device="meta"))
    with pytest.raises(FuserError, match="rank 2"):
        SEVERAL.execute([torch.ones(3, device="meta"), 2])
    graph = make_fx(lambda x: SQUARE.execute([x]))(torch.ones(2))
    assert graph(torch.tensor([3.0, 4.0]))[0].tolist() == [9, 16]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    rows = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Model(), (torch.ones(3, 4),), dynamic_shapes=rows, strict=strict)
    x = torch.randn(6, 4)
    assert_matches(program.module()(x), Model()(x))


def test_an_exported_definition_runs_in_another_process(tmp_path):
    class Squares(torch.nn.Module):
        def forward(self, x):
            return SEVERAL.execute([x, 3])[0] + SQUARE.execute([x[0]])[0]

    torch.export.save(
        torch.export.export(Squares(), (torch.ones(1, 2),)), path := tmp_path / "a.pt2"
    )
    code = (
        "import sys, torch, fuser.frontends.torch_op;"
        "print(torch.export.load(sys.argv[1]).module()(torch.tensor([[1.0, 2.0]])).tolist())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[[4.0, 10.0]]\n"
    )


@pytest.mark.parametrize("fullgraph", [False, True])
def test_numpy_arrays_in_a_compiled_function_reach_a_cold_program(fullgraph):
    jitted, fd = fuser.jit(centre.__wrapped__), define(lambda _, x: [x * 7], 2)

    def function(x):
        return torch.from_numpy(fd.execute([jitted(x.numpy(), 2)[0]])[0]) + 1

    ours, _ = compiled(function, fullgraph=fullgraph)
    for x in torch.randn(3, 3, 4):
        assert_matches(ours(x), function(x))


@pytest.mark.parametrize("run", [*map(CALLS.get, ["definition", "jit"]), compiled(torch.square)[0]])
def test_large_results_can_be_resized(run):
    x = torch.arange(100_000.0) / 1024
    y, expected = run(x), run(x).clone()
    assert torch.equal(y.resize_(5_000_000)[:100_000], expected)
    storage = run(x).untyped_storage()
    assert storage.resize_(0).nbytes() == 0
    assert storage.resize_(1 << 20).nbytes() == 1 << 20


def test_resizable_results_still_come_from_the_pool():
    x = torch.ones(1 << 24)
    SQUARE.execute([x])[0].untyped_storage().resize_(0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    SQUARE.execute([x])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 30
    assert fuser.stats().pooled_bytes >= x.nbytes


def test_the_profiler_names_each_fusion(library_products):
    def function(x):
        return (x.exp().sum(0) @ x).tanh()

    ours, x = compiled(function)[0], torch.randn(4, 4)
    ours(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_matches(ours(x), function(x))
        SQUARE.execute([x[0]])
    line = function.__code__.co_firstlineno + 1
    names = [event.name for event in profile.events() if event.name.startswith("fuser: ")]
    assert names[:2] == [f"fuser: {ops} (test_torch_op.py:{line})" for ops in ("exp, sum", "tanh")]
    assert names[2].startswith("fuser: mul (")


def test_nvtx_ranges_under_nsight():
    code = """if True:
        import sys, types, numpy, fuser
        nvtx = types.SimpleNamespace(available=True, RangePush=print, RangePop=lambda: print("end"))
        cuda = types.SimpleNamespace(nvtx=nvtx)
        sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda, ndarray=())
        fuser.jit(lambda x: -x)(numpy.ones(2))
    """
    environment = os.environ | {"NVTX_INJECTION64_PATH": "tool.so"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == "fuser: neg (<string>:6)\nend\n"


def test_a_jitted_function_whose_shapes_change_under_a_graph():
    halve = fuser.jit(lambda x: x[::2] * 1 if len(x) > 4 else x * 1)
    ours, _ = compiled(lambda x: halve(x) + 1, fullgraph=True, dynamic=True)
    assert len(ours(torch.ones(3))) == 3
    with pytest.raises(FuserError, match="other shapes"):
        ours(torch.ones(8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_jit_trace_records_the_call_and_not_its_result():
    def function(x):
        return SQUARE.execute([x[0]])[0] + centre(x, 2)[0]

    function(torch.ones(2, 3))
    traced, x = torch.jit.trace(function, torch.ones(2, 3), check_trace=False), torch.randn(4, 5)
    torch.testing.assert_close(traced(x), x[0] ** 2 + centre_in_torch(x, 2.0)[0])
