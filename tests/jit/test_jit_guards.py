"""No stale answers, and no lost writes."""

import collections
import dataclasses
import functools
import threading
import types
from math import sqrt

import numpy as np
import pytest
from numpy import float32, zeros

import fuser
from tests.jit.against_numpy import assert_same, check, in_python, interpreted, random

X = random(4)
SCALE, TABLE, OPTIONS, CALLS = 2.0, np.ones(4), {"shift": [1, 2]}, 0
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
    jitted = check(reads_everything, X, whole=False)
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
        check(reads_everything, X, jitted=jitted, whole=False)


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


def test_a_number_that_keeps_changing_becomes_a_run_time_value():
    rate = 0.0
    jitted = fuser.jit(lambda x: x * rate)
    for rate in (0.0, -0.0, 1.5, 2.5, 3.5):
        assert jitted(X).tobytes() == (X * rate).tobytes()
    assert len(jitted.tracer.program.executables) == 2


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
        (3, 5, None, {"limit": 3.0}),
    ]:
        check(function, random(rows, 4), count, axis, jitted=jitted, **keywords)
    assert len(jitted.tracer.program.executables) == 8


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
    assert len(Optimizer.fused_step.tracer.program.executables) == 1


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


def test_identity():
    missing = object()
    jitted = fuser.jit(lambda x, y, o: (x if y is x else -x) * (2 if o is missing else 3))
    for y, o, factor in [(X, missing, 2), (X + 0, missing, -2), (X, object(), 3), (X[:], None, -3)]:
        assert_same(jitted(X, y, o), X * factor)
    assert not in_python(jitted)


def test_each_step_of_a_lookup_is_guarded():
    class Layer:
        def act(self, x):
            return x + 1

    jitted, first, second = fuser.jit(lambda layer, x: layer.act(x) * 2), Layer(), Layer()
    second.act = np.negative
    assert_same([jitted(first, X), jitted(second, X)], [(X + 1) * 2, -X * 2])
    Layer.act = property(lambda self: np.square)
    assert_same([jitted(first, X), jitted(second, X)], [X * X * 2] * 2)
    assert not in_python(jitted)


def test_state_behind_a_cache_or_a_library_object():
    options, curve = functools.cache(lambda: {"rate": 1.0}), np.poly1d([1, 2, 3])
    jitted = fuser.jit(lambda x: x * options()["rate"] + curve(1))
    assert_same(jitted(X), X + 6)
    options()["rate"], curve[2] = 2.0, 5
    assert_same(jitted(X), X * 2 + 10)


def test_two_names_for_one_object_see_each_others_assignments():
    def function(first, second, fields):
        first.value = first.value + 1
        fields["value"] *= 2
        return second.value

    jitted = fuser.jit(function)
    for places in (0, 1, 2), (0, 0, 1), (0, 1, 1), (0, 0, 0), (0, 1, 2):
        outcomes = []
        for each in (jitted, function):
            objects = [types.SimpleNamespace(value=X + n) for n in range(3)]
            first, second, third = (objects[n] for n in places)
            outcomes.append((each(first, second, vars(third)), [o.value for o in objects]))
        assert_same(*outcomes)


def test_writes_through_operators_and_to_classes():
    class Total:
        def __init__(self):
            self.values = np.zeros(4)

        def __iadd__(self, other):
            self.values += other
            return self

    @fuser.jit
    def function(total, x):
        total += x
        Total.last = x * 2

    function(total := Total(), X)
    assert_same([total.values, Total.last], [X, X * 2])


def test_disabling_runs_plain_numpy(monkeypatch):
    monkeypatch.setenv("FUSER_DISABLE_JIT", "1")
    jitted = fuser.jit(lambda x: x * 2 + 1)
    assert_same(jitted(X), X * 2 + 1)
    assert not jitted.tracer.program.executables
