"""The backward of a definition, and the derivatives of custom ops."""

import pickle

import numpy as np
import pytest

import fuser
from fuser import DataType, FusionDefinition, NoDerivativeError
from fuser.errors import DefinitionError, InputError
from fuser.executable import Executable
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import nodes, reference
from fuser.tools.workloads import formulas, programs
from tests.cuda.emulation import emulated
from tests.gradients.support import gradient, random
from tests.gradients.trials import trial

X, W, G = random(5, 8), random(8), random(5, 8, seed=1)


def define(body, *ranks):
    with FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * rank, dtype=DataType.Double) for rank in ranks]
        fd.add_output(body(fd.ops, *inputs))
    return fd


def evaluate(fd, *inputs):
    return reference.evaluate(fusion_of(fd), inputs)


def reductions(fd):
    tensors = fusion_of(fd).without_dead_code().tensors()
    return sum(isinstance(tensor.op, nodes.Reduce) for tensor in tensors)


def test_a_backward_is_a_definition_like_any_other(tmp_path):
    backward = define(programs.layer_norm, 2, 1, 1).backward()
    mean, rstd = X.mean(1, keepdims=True), (X.var(1, keepdims=True) + formulas.EPSILON) ** -0.5
    expected, scope = formulas.layer_norm_backward(G, X, W, mean, rstd), dict(vars(fuser))
    exec(repr(backward), scope)
    with FusionDefinition() as printed:
        scope["nvfuser_fusion"](printed)
    assert printed.fusion == pickle.loads(pickle.dumps(backward)).fusion == backward.fusion
    assert len(backward.inspect([X, W, W, G]).kernels) == 1
    assert "__global__" in backward.cuda_code_for([X, W, W, G])
    for actual, wanted in zip(backward.validate([X, W, W, G]), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-10, 1e-13)
    with pytest.raises(InputError, match="argument 3, the gradient of an output, has size 4"):
        backward.execute([X, W, W, G[:4]])


def test_a_backward_takes_a_schedule_and_more_ops():
    fd = define(lambda ops, x, w: ops.sin(x) * w, 2, 1)
    fd.fusion.outputs()[0].split(1, 3)
    fd.sched.transform_like(fd.fusion.outputs()[0])
    with fd.backward() as backward:
        by_x, by_w = backward.fusion.outputs()
        backward.add_output(backward.fusion.inputs()[1] - 0.5 * by_w)
    by_x.split(1, 7)
    backward.sched.transform_like(by_x)
    backward.sched.inline_most()
    assert any("{7}" in kernel.schedule for kernel in backward.inspect([X, W, G]).kernels)
    found, _, stepped = pickle.loads(pickle.dumps(backward)).manual_execute([X, W, G])
    np.testing.assert_allclose(found, G * W * np.cos(X))
    np.testing.assert_allclose(stepped, W - 0.5 * (G * np.sin(X)).sum(0))


def test_a_backward_exports(tmp_path):
    fuser.export({"back": define(lambda ops, x: x * x, 1).backward()}, tmp_path)
    assert "back" in (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("body", "ranks", "shapes", "sums"),
    [
        (programs.softmax, [2], [(5, 8)], 1),
        (programs.bias_gelu, [2, 1], [], 1),
        (programs.rms_norm, [2, 1], [(5, 1)], 2),
        (lambda ops, x, w: ops.sin(ops.matmul(x, w)), [2, 1], [(5,)], 0),
    ],
)
def test_only_what_is_costly_to_compute_is_saved(body, ranks, shapes, sums):
    fd, inputs = define(body, *ranks), [X, W][: len(ranks)]
    forward, backward = fd.vjp()
    y, *saved = evaluate(forward, *inputs)
    assert [each.shape for each in saved] == shapes and reductions(backward) == sums
    found = evaluate(backward, *inputs, *saved, y)
    for actual, expected in zip(found, evaluate(fd.backward(), *inputs, y), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-15)


def test_wrt_picks_inputs_and_scalars():
    with FusionDefinition() as fd:
        x, index = fd.define_tensor([-1], dtype=DataType.Double), fd.define_scalar(DataType.Int)
        scale = fd.define_scalar(DataType.Double)
        fd.add_output(x * (scale * scale) * index)
    by_scale, by_x = evaluate(fd.backward([scale, 0]), W, 2, 3.0, W)
    np.testing.assert_allclose([by_scale, *by_x], [12 * W @ W, *18 * W])
    for wrong, message in ([index], "argument 1 is no real float"), ([3], "3 is neither"):
        with pytest.raises(DefinitionError, match=message):
            fd.backward(wrong)


def test_a_backward_sees_the_random_numbers_of_its_forward():
    fd = define(lambda ops, x: x * ops.rand_like(x), 1)
    with pytest.raises(DefinitionError, match="other random numbers"):
        fd.backward()
    forward, backward = fd.vjp()
    y, *saved = forward.execute([W])
    np.testing.assert_allclose(backward.execute([W, *saved, W])[0], y)


@pytest.fixture
def scaled():
    @fuser.custom_op
    def scaled(ctx, x, factor):
        return {"y": (x.dtype, x.shape), "total": (x.dtype, [])}

    @scaled.register("python")
    def _(ctx):
        (x, factor), (y, total) = ctx.operands, ctx.results
        y[...], total[...] = x ** ctx.attrs.get("power", int) * factor, x.sum()

    yield scaled
    scaled.remove()


def test_a_custom_op_supplies_its_derivative(scaled):
    def loss(x, factor):
        y, total = scaled(x, factor, power=3)
        return y.sum() + 2 * total

    with pytest.raises(NoDerivativeError, match=r"definitions.py:\d+: scaled has no derivative"):
        gradient(loss, W, 2.0)

    @scaled.derivative
    def _(gradients, results, x, factor, power):
        lower = scaled(x, factor * power, power=power - 1)[0]
        return gradients[0] * lower + gradients[1], np.sum(gradients[0] * results[0]) / factor

    np.testing.assert_allclose(gradient(loss, W, 2.0), 6 * W**2 + 2)
    np.testing.assert_allclose(gradient(lambda x: fuser.grad(loss)(x, 2.0).sum(), W), 12 * W)
    with FusionDefinition() as fd:
        x, factor = fd.define_tensor([-1], dtype=DataType.Double), fd.define_scalar(DataType.Double)
        fd.add_output(scaled(x, factor, power=2)[0])
    by_x, by_factor = evaluate(fd.backward([0, 1]), W, 2.0, W)
    np.testing.assert_allclose([by_factor, *by_x], [np.sum(W**3), *4 * W**2])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, y, x, factor, power: (None, None), "give an array for each of the operands"),
        (lambda g, y, x, factor, power: (g[1], None), "gives float64 of rank 0 for operand 0"),
        (lambda g, y, x, factor, power: (g[0][:1], None), "has size 1 on axis 0"),
    ],
)
def test_a_wrong_derivative_is_refused(scaled, rule, message):
    scaled.derivative(rule)
    with pytest.raises(fuser.FuserError, match="has a derivative already"):
        scaled.derivative(rule)
    with pytest.raises(fuser.FuserError, match=message):
        evaluate(define(lambda _, x: scaled(x, 1.0, power=2)[0], 1).backward(), W, W)


@pytest.mark.parametrize(
    ("kind", "seeds"), [("straight", range(16)), ("loops", range(6)), ("python", range(6))]
)
def test_random_programs(kind, seeds):
    with np.errstate(all="ignore"):
        judged = [trial(kind, seed, compiled=False)["differences"] for seed in seeds]
    assert sum(judged) >= len(seeds) / 3


def test_a_backward_runs_as_cuda():
    def body(ops, x, w):
        return ops.max(ops.cumsum(x * w, 1), [1], keepdim=True) * ops.slice(x, [0, 1], [5, 7])

    backward = define(body, 2, 1).backward()
    inputs = [X, W, G[:, :6].copy()]
    with emulated() as device:
        found = Executable(fusion_of(backward)).launch(inputs)
    assert device.launches
    for pair in zip(found, evaluate(backward, *inputs), strict=True):
        np.testing.assert_allclose(*pair, 1e-12, 1e-12)
