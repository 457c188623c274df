"""Corners of Python and NumPy in which a compiler is apt to guess."""

import collections
import fractions
import gc
import inspect
import math
import re
import types
import weakref

import numpy as np
import pytest

import fuser
from tests.jit.against_numpy import assert_same, check, in_python, interpreted, random

pytestmark = pytest.mark.filterwarnings("ignore::fuser.SlowLoopWarning", "ignore::RuntimeWarning")

State = collections.namedtuple("State", "u t")
SCOPE = {"np": np, "math": math, "fractions": fractions, "State": State}
ARGUMENTS = random(3, 4), np.array([1, 2, -1], np.float32), np.array([1, 100, -3], np.int8)


class Odd(tuple):
    def __contains__(self, item):
        return True


def function_of(text):
    scope = SCOPE | {"Odd": Odd}
    exec("def function(x, f, i):\n    " + text.replace("\n", "\n    "), scope)
    return scope["function"]


COMPILED = [
    "s = 1\nfor v in f:\n    if v > 2: s = v\nreturn s / 3",
    "y = np.zeros(3)\nfor k in range(len(f)): y[k] = max(f[k], 1.5) * 1e30 * 1e30\nreturn y",
    "m = 1e30\nfor v in f: m = min(m, v)\nreturn m, max(f[2], 0.1)",
    "m = -np.inf\nfor v in i:\n    if v > m: m = v\nreturn m",
    "s = 1\nfor _ in x: s = (1103515245 * s + 12345) % 2**31\nreturn s",
    "s = State(x, 0.0)\nfor _ in x: s = State(s.u * 0.5, s.t + 0.25)\nreturn tuple(s)",
    "w = 0\nfor k in range(len(x)): w += (3, 5, 7)[k % 3] + math.gcd(k, 4)\nreturn w",
    "x.conj()[...] = 9",
    "y = np.sort(x.T)\ny.T.reshape(-1)[0] = 99\nreturn y",
    "return x[x > 0].max(), i[i > 0].min()",
    "return np.float_power(x * 0 - np.inf, 0.5)",
    "return sum([1e100, 1.0, -1e100])",
    "return math.floor(i[1] + np.int64(5)), math.ceil(f[0]), math.trunc(x[0, 0]), round(f[1])",
    "for k in range(len(x)):\n    with np.errstate(all='ignore'): x[k] /= 0",
]
PARTLY_IN_PYTHON = [
    "y = x.T * 1\nfor _ in x: y = np.ascontiguousarray(y) * 2\ny.reshape(-1)[0] = 99\nreturn y",
    "y = x[:, :3] * 1\nfor _ in x: y = y.T + 1\ny.ravel()[1] = 99\nreturn y",
    "y = x * 1\nif x[0, 0] > 9: y = np.asfortranarray(y)\ny.ravel()[1] = 99\nreturn y",
    "y = (x * 2 + 1)[:, 1:]\nprint(end='')\ny.ravel()[0] = 99\nreturn y.sum()",
    "y = x[:, i % 4] * 2\ny.reshape(-1)[0] = 99\nreturn y",
    "y = np.zeros(4) + x[0]\nv = y[1:]\nv += 1\nreturn v.base",
    "y = x[0] * 2 + 1\ny.resize(6)\nreturn y",
    "try: return np.ones(10**14) * x[0, 0] + 1\nexcept MemoryError: return 0",
    "seen = []\nlist(zip(map(seen.append, [1, 2, 3]), [1, 2]))\nreturn seen",
    "def g():\n    try: yield False\n    finally: x[0] = 9\nreturn all(g())",
    "d = {}\nif x[0, 0] > 9: d['a'] = 1\nd['b'], d['a'] = 2, 3\nreturn d",
    "try: int('a')\nexcept ValueError as e: return str(e), type(e) is ValueError",
    "return 5 in Odd((1, 2)), np.isscalar(fractions.Fraction(1))",
    "return int(i[0] + np.int64(2**53)) > 2.0**53",
    "return math.floor(i[0] + np.int64(2**53)), math.ceil(i[0] - np.int64(2**60))",
]


@pytest.mark.parametrize("text", COMPILED + PARTLY_IN_PYTHON)
def test_it_gives_pythons_answer(text):
    check(function_of(text), *ARGUMENTS, compiled="MemoryError" in text, whole=text in COMPILED)


@pytest.mark.parametrize(
    "text",
    [
        *("np.max(i, initial=1000)", "np.sum(x, dtype='i1', initial=300)", "x.fill(x)"),
        *("np.pad(i, 1, constant_values=(300, 1.5))", "np.array([x[0, 0] * np.nan, 1], 'i1')"),
        *("np.sum(f, where=x[:, :3] > 0)", "np.take(x, [0], 0, x)", "np.sort(x, kind='bad')"),
        *("np.zeros(3, order='K')", "np.clip(x, 1, 2, min=0)", "x[x > 9].max()"),
    ],
)
def test_it_raises_what_numpy_does(text):
    with pytest.raises((ValueError, OverflowError)) as theirs:
        function_of(text)(*ARGUMENTS)
    with pytest.raises(theirs.type), interpreted():
        fuser.jit(function_of(text))(*ARGUMENTS)


@pytest.mark.parametrize(
    "text",
    [
        *("x[:] = x", "x[1] = x[1]", "y = np.broadcast_to(f * 2, (2, 3))\ny[...] = y"),
        *("return math.trunc(f[0])", "return math.trunc(i[0])", "return round(f[0] > 0)"),
        "e = np.errstate(all='ignore')\nwith e: y = x + 1\nwith e: return y",
        "e = np.errstate(all='ignore')\nfor _ in x:\n    with e: f = f + 1\nreturn f",
    ],
)
def test_it_raises_even_where_the_result_would_be_clear(text):
    arguments = np.broadcast_to(ARGUMENTS[0], (3, 4)), *ARGUMENTS[1:]
    with pytest.raises((ValueError, TypeError)) as theirs:
        function_of(text)(*arguments)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        fuser.jit(function_of(text))(*arguments)


@pytest.mark.parametrize("copy", ["x[:]", "tuple(x)", "x + ()", "x * 1", "x[1:]", "(*x,)"])
@pytest.mark.parametrize("given", [(1, 2), ("a", None), ()])
def test_a_tuple_may_be_its_own_copy(copy, given):
    function = function_of(f"return {copy} is x, {copy}")
    ours, theirs = (each(given, 0, 0) for each in (fuser.jit(function), function))
    assert ours == theirs and (ours[1] is given) == (theirs[1] is given)


def test_the_order_of_a_strided_argument_is_guarded():
    def function(x):
        y = x * 2
        y.reshape(-1)[0] = 99
        return y

    jitted, a = fuser.jit(function), random(4, 6)
    with interpreted():
        for x in a[:, ::2], a.T[::2]:
            assert_same(jitted(x), function(x))


def test_a_loop_writes_through_attributes_items_and_cells():
    def function(body, fields, steps):
        while body.t < steps:
            body.u += 1
            fields["u"] *= 0.5
            body.t += 0.5

    ours, theirs = ((types.SimpleNamespace(u=random(4), t=0.0), {"u": random(4)}) for _ in "ab")
    with interpreted():
        (jitted := fuser.jit(function, strict=True))(*ours, 50)
    function(*theirs, 50)
    assert_same([vars(ours[0]), ours[1]], [vars(theirs[0]), theirs[1]])
    assert not in_python(jitted)


def test_objects_die_when_they_would_without_jit(tmp_path):
    @fuser.jit
    def function(x, path):
        open(path, "w").write(str(len(np.fft.fft(x * 2 + 1))))  # noqa: SIM115
        return path.read_text()

    x = random(5)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with interpreted(), pytest.warns(ResourceWarning):
            assert function(x, tmp_path / "text") == "5"
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_strictness_lasts_and_passes_the_functions_own_handlers():
    def helper(x):
        for _ in range(100):
            x = np.fft.ifft(x)
        return x

    @fuser.jit(strict=True)
    def function(x):
        try:
            return helper(x)
        except Exception:
            return x

    for _ in range(30):
        with pytest.raises(fuser.FuserError, match="stays in Python"):
            function(random(4))


def test_calls_that_lose_time_go_to_python_but_for_a_few_retrials():
    jitted = fuser.jit(lambda body: np.fft.fft(body.u * 2 + 1) * 3 + 1)
    with interpreted():
        jitted(types.SimpleNamespace(u=np.ones(4)))
        points = jitted.tracer.program._points.values()
        before = sum(point._served() for point in points)
        for _ in range(100):
            jitted(types.SimpleNamespace(u=np.ones(4)))
    assert 0 < sum(point._served() for point in points) - before < 20


def test_the_wrapper_passes_for_the_function():
    async def waits(x):
        return x

    waits.unit = "metres"
    assert inspect.iscoroutinefunction(fuser.jit(waits))
    assert fuser.jit(waits).unit == "metres"


def chosen_by_a_branch(a, row, whole):
    if a[0] < 100:
        a = row[::-1]
    whole[1, 1] = 50
    return a + 0


def carried_by_a_loop(a, row, whole):
    total = a * 0
    for turn in range(len(a)):
        total = total + a
        whole[1, 1] = turn + 20
        a = row
    return total


@pytest.mark.parametrize("function", [chosen_by_a_branch, carried_by_a_loop])
def test_array_that_may_be_an_argument_sees_a_write_to_another_that_overlaps_it(function):
    jitted = fuser.jit(function)
    for overlaps in False, True:
        results = []
        for each in jitted, function:
            whole = random(3, 4)
            results.append(each(np.ones(4), whole[1] if overlaps else np.ones(4), whole))
        assert_same(*results)


def maybe_rebound(b, d, flags):
    if flags[0] > 5:
        b = b * 3
    d += 2
    b = b * 2 + 1
    return b


def rebound_in_a_loop(b, d, flags):
    for _ in range(int(flags[0])):
        b = b * 3
    d += 2
    b = b * 2 + 1
    return b


def maybe_a_view(b, d, flags):
    b = b[:, ::2].reshape(-1)
    d += 2
    b = b * 2 + 1
    return b


def aliased_inside(_, __, flags):
    b = d = np.ones(4)
    if flags[1] > -9:
        if flags[0] > 5:
            b = flags * 3
        d += 2
    b = b.copy() % 8
    return b, d


@pytest.mark.parametrize(
    "function", [maybe_rebound, rebound_in_a_loop, maybe_a_view, aliased_inside]
)
def test_what_may_be_an_argument_sees_a_write_even_if_it_is_dropped_afterwards(function):
    x = random(3, 4)
    check(function, x, x, np.zeros(4), whole=False)
