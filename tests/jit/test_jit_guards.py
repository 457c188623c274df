"""No stale answers, and clear refusals."""

import collections
import dataclasses
import functools
import random as python_random
import threading
import time
import types
from math import sqrt

import numpy as np
import pytest
import scipy.stats
from numpy import float32, zeros
from numpy.random import randn

import fuser
from tests.jit.against_numpy import assert_same, check, interpreted, random

X = random(4)
SCALE, TABLE, OPTIONS, CALLS = 2.0, np.ones(4), {"shift": [1, 2]}, 0
RNG = np.random.default_rng(0)
settings = types.ModuleType("settings")
settings.gain = 3


@pytest.fixture(autouse=True)
def _without_compiling():
    with interpreted():
        yield


def helper(x):
    return x * SCALE


@fuser.jit
def inner(x):
    return x - SCALE


@functools.cache
def cached(n):
    return np.arange(n)


class Constants:
    RATE = 0.5


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object

    def total(self):
        return self.first + self.second * SCALE


def reads_everything(x):
    import math

    own = zeros(len(x), float32) + float32(sqrt(len(x))) + math.sqrt(len(x)) + cached(4)
    return (
        helper(x) + inner(x) + TABLE + OPTIONS["shift"][-1] * settings.gain + Constants.RATE + own
    )


def test_changed_globals_are_seen(monkeypatch):
    jitted = check(reads_everything, X)
    for change in (
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 4),
        lambda: monkeypatch.setitem(globals(), "TABLE", np.arange(4)),
        lambda: TABLE.fill(7),
        lambda: monkeypatch.setitem(OPTIONS, "shift", [5]),
        lambda: OPTIONS["shift"].append(9),
        lambda: monkeypatch.setattr(settings, "gain", -1),
        lambda: monkeypatch.setattr(Constants, "RATE", 8.0),
        lambda: monkeypatch.setitem(globals(), "helper", np.sin),
        lambda: monkeypatch.setitem(globals(), "len", lambda x: 4),
    ):
        change()
        check(reads_everything, X, jitted=jitted)


def test_methods_of_an_object_made_inside_see_changed_globals(monkeypatch):
    def function(x):
        return Pair(x, x + 1).total()

    jitted = check(function, X)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    check(function, X, jitted=jitted)


def test_a_class_in_a_closure_is_guarded():
    class Settings:
        gains = [1.0, {"last": np.ones(4)}]  # noqa: RUF012

        @classmethod
        def apply(cls, x):
            return x * cls.gains[0] * cls.gains[1]["last"]

    def function(x):
        return Settings.apply(x)

    jitted = check(function, X)
    Settings.gains[0] = 2.0
    check(function, X, jitted=jitted)
    Settings.gains[1]["last"][2] = 5
    check(function, X, jitted=jitted)


class Noise:
    def draw(self):
        return RNG.normal()


def test_a_class_that_draws_may_be_named_but_not_run():
    check(lambda x: x + isinstance(x, Noise), X)
    with pytest.raises(fuser.FuserError, match="pass the numbers in"):
        fuser.jit(lambda x: x + Noise().draw())(X)


def test_a_number_that_keeps_changing_becomes_a_run_time_value():
    rate = 0.0
    jitted = fuser.jit(lambda x: x * rate)
    for rate in (0.0, -0.0, 1.5, 2.5, 3.5):
        assert jitted(X).tobytes() == (X * rate).tobytes()
    assert len(jitted._executables) == 2


def test_specialised_values_are_guarded():
    def function(x, count, axis, flag=False, mode="a", limit=0.0):
        for _ in range(count):
            x = x + 1
        if limit > 1:
            x = x * limit
        return x.sum(axis) * (2 if flag else 3) + len(mode) + len([*x])

    jitted = fuser.jit(function)
    for rows, count, axis, keywords in [
        (2, 1, 0, {}),
        (3, 1, 0, {}),
        (3, 2, 0, {}),
        (3, 2, 1, {}),
        (3, 2, None, {"flag": True}),
        (3, 2, None, {"flag": False}),
        (3, 2, None, {"mode": "abc"}),
        (3, 2, None, {"limit": 0.5}),
        (3, 2, None, {"limit": 2.0}),
        (3, 2, None, {"limit": 3.0}),
    ]:
        check(function, random(rows, 4), count, axis, jitted=jitted, **keywords)
    assert len(jitted._executables) == 9


def test_an_error_of_python_arithmetic_is_raised_by_a_warm_call():
    jitted = fuser.jit(lambda x, dt: x * sqrt(dt))
    jitted(X, 1.0)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        jitted(X, -1.0)


class Base:
    def rate(self):
        return self.base_rate * SCALE


class Optimizer(Base):
    def __init__(self):
        self.weights, self.steps, self.base_rate, self.log = X.copy(), 0, 0.1, {}

    @property
    def decay(self):
        return 1 - 0.9**self.steps

    def rate(self):
        return super().rate() / self.decay

    def step(self, gradient):
        self.steps += 1
        self.weights -= self.rate() * gradient
        self.log["last"] = gradient * 2
        return self

    fused_step = fuser.jit(step)


def test_a_method_reads_and_assigns_attributes():
    ours, theirs = Optimizer(), Optimizer()
    for number in range(5):
        ours.base_rate = theirs.base_rate = number / 10
        assert ours.fused_step(X) is ours
        theirs.step(X)
        assert_same(vars(ours), vars(theirs))
    assert len(Optimizer.fused_step._executables) == 2


def test_assignments_to_outer_variables_happen_in_each_call(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    total, history = np.zeros(4), []

    @fuser.jit
    def function(x):
        global CALLS
        nonlocal total
        CALLS += 1
        total = total + x
        history.append(x.sum())

    for _ in range(4):
        function(X)
    assert_same((CALLS, total, history), (4, X + X + X + X, [X.sum()] * 4))


def test_structured_arguments_and_results():
    Point = collections.namedtuple("Point", "x y")

    def function(point, pair, action, extra):
        return Point(action(point.y), [pair.total(), None]), {"a": extra["a"][0] * 2, "b": "text"}

    jitted = fuser.jit(function)
    for factor in (1.0, 2.0):
        args = Point(X, X + 1), Pair(X, factor), lambda x, c=factor: x * c * factor, {"a": (X,)}  # noqa: B023
        assert_same(jitted(*args), function(*args))
    made = fuser.jit(lambda x: Pair(x + 1, 2))(X)
    assert_same((made.first, made.second), (X + 1, 2))


def test_other_threads_keep_plain_numpy():
    seen, stop = set(), threading.Event()

    def watch():
        while not stop.is_set():
            seen.add(type(np.zeros(2)))

    def function(x):
        for _ in range(100):
            x = x + np.zeros(len(x))
        return x

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        check(function, X)
    finally:
        stop.set()
        thread.join()
    assert seen == {np.ndarray}


def swallowing(x):
    try:
        return x if x[0] > 0 else -x
    except Exception:
        return x


def ambiguous(x):
    x.reshape(2, 2).T.reshape(-1)[0] = 1


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
        (swallowing, "np.where"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: np.nonzero(x), "depends on the contents"),
        (lambda x: np.zeros(x.argmax()), "depends on the contents"),
        (lambda x: np.fft.fft(x), "does not support `fft`"),
        (lambda x: np.take(x, [0], mode="wrap"), "'mode'"),
        (lambda x: int(x[0]), "NumPy scalar"),
        (lambda x: x if float(x[0]) > 0 else -x, "np.where"),
        (lambda x: (x[x > 0] + x[x > 1]).sum(), "np.where"),
        (lambda x: (x[x > 0] + x).sum(), "np.where"),
        (lambda x: np.cumsum(x[x > 0]), "np.where"),
        (lambda x: np.concatenate([x[x > 0], x]), "np.where"),
        (lambda x: x[x > 0].max(), "`initial`"),
        (lambda x: len(x[x > 0]), r"mask.sum\(\)"),
        (lambda x: np.bincount(x.astype(int)), "`minlength`"),
        (lambda x: print(x), "FUSER_DISABLE_JIT"),
        (lambda x: x + np.random.rand(4), "pass the numbers in"),
        (lambda x: x + np.random.default_rng().normal(), "pass the numbers in"),
        (lambda x: x + RNG.normal(size=4), "pass the numbers in"),
        (lambda x: x + python_random.random(), "pass the numbers in"),
        (lambda x: x + randn(4), "pass the numbers in"),
        (lambda x: x + scipy.stats.norm.rvs(), "only once"),
        (lambda x: x + scipy.stats.norm(0, 1).rvs(), "only once"),
        (lambda x: x + scipy.stats.ortho_group.rvs(4), "only once"),
        (lambda x: x + time.time(), "only once"),
        (lambda x: x + np.ma.masked_array([1, 2, 3, 4]), "masked"),
        (ambiguous, r"\.copy\(\)"),
    ],
)
def test_refusals_name_the_line_and_change_nothing(body, advice):
    @fuser.jit
    def function(x):
        x += 1
        return body(x)

    x = X.copy()
    with pytest.raises(fuser.FuserError, match=advice) as caught:
        function(x)
    lines = {line for _, _, line in body.__code__.co_lines()}
    assert any(str(caught.value).startswith(f"{__file__}:{line}:") for line in lines)
    assert_same(x, X)


def test_a_masked_argument_is_refused_by_a_warm_function():
    jitted = check(lambda x: x + 1, X)
    with pytest.raises(fuser.FuserError, match="masked"):
        jitted(np.ma.masked_array(X))


def test_a_loop_past_the_budget_is_refused(monkeypatch):
    monkeypatch.setattr("fuser.frontends.jit.trace.MAX_OPS", 1000)

    @fuser.jit
    def function(x):
        for _ in range(10**9):
            x = x * 0.5 + 1

    with pytest.raises(fuser.FuserError, match="Decorate the loop's body"):
        function(X)


def test_disabling_runs_plain_numpy(monkeypatch):
    monkeypatch.setenv("FUSER_DISABLE_JIT", "1")
    assert_same(fuser.jit(lambda x: x[x > 0])(X), X[X > 0])
