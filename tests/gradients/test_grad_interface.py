"""`grad`, `value_and_grad` and `vjp`: their arguments, their effects and their errors."""

import collections
import dataclasses
import inspect
import pickle

import numpy as np
import pytest

import fuser
from fuser import NoDerivativeError
from fuser.errors import InputError
from tests.gradients.support import gradient, random
from tests.jit.against_numpy import assert_same, in_python, interpreted

Pair = collections.namedtuple("Pair", "first second")
X = np.array([1.0, 2.0, 3.0])


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    bias: float | None = None


def cubes(x):
    return (x**3).sum()


def test_containers_keep_their_form():
    def loss(p, scale):
        return (p["layers"][0].weight * p["pair"].second).sum() * scale + p["layers"][1].bias

    given = {"layers": [Layer(X), Layer(X, 2.0)], "pair": Pair(X, X * 2)}
    found = gradient(loss, given, 3)
    assert_same(found["pair"], Pair(0 * X, 3 * X))
    assert_same(
        [vars(each) for each in found["layers"]],
        [{"weight": 6 * X, "bias": None}, {"weight": 0 * X, "bias": np.float64(1)}],
    )
    assert type(found["layers"][0]) is Layer


def test_argnums_and_aux_have_the_meaning_that_jax_gives_them():
    def loss(x, y, *, scale):
        return (x * y * y).sum() * scale, {"y": y + 1, "name": "loss"}

    aux = {"y": X + 1, "name": "loss"}
    with interpreted():
        assert_same(fuser.grad(loss, -1, has_aux=True)(X, X, scale=2), (4 * X * X, aux))
        assert_same(fuser.grad(loss, (0,), True)(X, X, scale=2), ((2 * X * X,), aux))
        found = fuser.value_and_grad(loss, (1, 0), True)(X, X, scale=1)
    assert_same(found, ((np.float64(36), aux), (2 * X * X, X * X)))


def test_gradients_of_gradients_of_a_number():
    assert gradient(fuser.grad(fuser.grad(lambda x: x**5 if x > 0 else -x)), 2.0) == 240
    # The inner gradient must not take the outer variable for its own.
    assert gradient(lambda x: x * fuser.grad(lambda y: x + y)(x), 3.0) == 1


def test_a_jitted_function_may_take_gradients_in_its_loop():
    @fuser.jit(strict=True)
    def descend(x, steps):
        for _ in range(steps):
            _, pullback = fuser.vjp(np.square, x)
            x = x - 0.1 * fuser.grad(fuser_cubes)(x) / x + 0.0 * pullback(x)[0]
        return x

    with interpreted():
        np.testing.assert_allclose(descend(X, 20), X * 0.7**20)
    assert not in_python(descend)


fuser_cubes = fuser.jit(cubes)


def test_only_the_variables_are_copied():
    def loss(x, log):
        x *= 2
        log[0] += x.sum()
        return x @ x

    x, log = X.copy(), np.zeros(1)
    assert_same([gradient(loss, x, log), x, log], [8 * X, X, np.array([12.0])])


def test_a_new_closure_needs_no_new_trace():
    with interpreted():
        slopes = [fuser.grad(lambda x, n=n: (x * n).sum()) for n in (X, 2 * X)]
        assert_same([slope(X) for slope in slopes], [X, 2 * X])
    assert len(slopes[0]._run.tracer.program.executables) == 1


def test_a_pullback_keeps_what_it_needs():
    x, weights = X.copy(), X.copy()

    def function(x, s):
        return {"y": np.exp(x) * weights * s, "count": x.argmax()}, "aux"

    value, pullback, aux = fuser.vjp(function, x, 2.0, has_aux=True)
    assert aux == "aux" and value["count"] == 2
    x[:] = weights[:] = value["y"][:] = 0
    for scale in 1, 2:
        found = pullback({"count": None, "y": [scale] * 3})
        assert_same(found, (2 * scale * np.exp(X) * X, scale * np.exp(X) @ X))
    with pytest.raises(InputError, match=r"shape \(2,\), and its output float64 of shape \(3,\)"):
        pullback({"count": None, "y": np.ones(2)})
    with pytest.raises(NoDerivativeError, match=r"has a ndarray where the function gave a dict"):
        pullback(X)


def test_a_gradient_pickles_and_exports(tmp_path):
    assert_same(pickle.loads(pickle.dumps(fuser.grad(cubes)))(X), 3 * X * X)
    fuser.export({"slope": fuser.jit(fuser.grad(cubes))}, tmp_path, examples={"slope": [[X]]})
    assert "slope" in (tmp_path / "manifest.json").read_text()


def in_numpy(x):
    y = np.fft.rfft(x)
    return np.abs(y).sum()


def in_complex(x):
    y = np.exp(x * 1j)
    return y.real.sum()


def in_a_list(x):
    y = x.tolist()
    return y[0]


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [(in_numpy, 1, "`rfft`"), (in_complex, 2, "complex"), (in_a_list, 1, "`tolist`")],
)
def test_what_has_no_derivative_is_named(function, line, cause):
    line += inspect.getsourcelines(function)[1]
    with pytest.raises(NoDerivativeError, match=f"test_grad_interface.py:{line}: .*{cause}"):
        fuser.grad(function)(X)


def test_a_complex_constant_is_no_obstacle():
    assert_same(
        gradient(lambda x, z: (x * np.abs(z)).sum(), X, np.array([3 + 4j])), np.full(3, 5.0)
    )


@pytest.mark.parametrize(
    ("function", "options", "argument", "message"),
    [
        (np.sin, {}, X, "one real floating-point number, and it gave an array"),
        (np.argmax, {}, X, "it gave a number of type int64"),
        (cubes, {}, np.arange(3), "argument 0 holds an array of int64"),
        (np.sin, {}, 3, "argument 0 holds a number of type int"),
        (cubes, {}, {"name": "x"}, "argument 0 holds a `str`"),
        (cubes, {"argnums": 1}, X, "`argnums` has 1, and the call 1 positional"),
        (cubes, {"has_aux": True}, X, "must return a pair"),
    ],
)
def test_wrong_uses_are_refused(function, options, argument, message):
    with pytest.raises(NoDerivativeError, match=f"test_grad_interface.py:.*{message}"):
        fuser.grad(function, **options)(argument)


def checked(x, y, index):
    if x[0] < 0:
        raise KeyError("negative")
    return (x + y).sum() + y[index].sum() + np.linalg.inv(np.diag(x)).sum()


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ((-X, X, np.array([0])), KeyError),
        ((X, random(2), np.array([0])), ValueError),
        ((X, X, np.array([3])), IndexError),
        ((X - 1, X, np.array([0])), np.linalg.LinAlgError),
    ],
)
def test_the_functions_own_errors_are_raised(args, error):
    with pytest.raises(error):
        fuser.grad(checked)(*args)
