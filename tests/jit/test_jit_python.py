"""What runs in Python, between pieces that compile."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import pathlib
import random as python_random
import subprocess
import sys
import traceback
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.interpolate
import scipy.stats

import fuser
from tests.jit.against_numpy import assert_same, check, in_python, interpreted, random
from tests.jit.generated.trials import trial
from tests.jit.generated.writing import Writer

X = random(6)
LARGE = random(100_000)


@pytest.fixture(autouse=True)
def _without_compiling(request):
    with contextlib.nullcontext() if "compiled" in request.node.name else interpreted():
        yield


def pieces(jitted):
    return len(jitted.tracer.program.executables)


@dataclasses.dataclass
class Settings:
    rate: float


class Mode(enum.Enum):
    FAST = 2


@pytest.mark.parametrize(
    "middle",
    [
        lambda y: np.fft.irfft(np.fft.rfft(y)),
        lambda y: np.linalg.solve(np.eye(6) * 2, y),
        lambda y: y + np.random.rand(6) + python_random.random() + scipy.stats.norm.rvs(),
        lambda y: y[y > 0],
        lambda y: np.unique(y.round()),
        lambda y: np.array(y.tolist()),
        lambda y: y * dataclasses.replace(Settings(1.0), rate=Mode.FAST.value).rate,
        lambda y: np.ma.masked_less(y, 0).filled(0),
        lambda y: (y.astype("m8[s]") + np.datetime64("2020")).astype(float),
        lambda y: np.rec.fromarrays([y, -y], names="a,b")["b"],
        lambda y: y * len(f"{pathlib.PurePath('/a/b')}{y[0]:.2f}"),
        np.errstate(all="ignore")(np.sinc),
    ],
)
def test_the_code_around_any_call_still_fuses(middle):
    def function(x):
        return np.tanh(middle(x * 2 + 1)) * 3

    outcomes = []
    for each in (function, jitted := fuser.jit(function)):
        np.random.seed(1)
        python_random.seed(1)
        outcomes.append([each(X), each(X), np.random.rand()])
    assert_same(*outcomes)
    assert pieces(jitted) >= 2


@pytest.mark.parametrize("library", ["pandas", "xarray"])
def test_labelled_arrays(library):
    module = pytest.importorskip(library)
    labelled = module.Series(X, index=[*"abcdef"]) if library == "pandas" else module.DataArray(X)

    def function(series):
        values = (series * 2).to_numpy()
        return np.exp(series) + (values * values + 1)

    jitted = fuser.jit(function)
    assert jitted(labelled).equals(function(labelled))
    assert pieces(jitted) == 1


def test_subclasses_and_operands_that_opt_out():
    class Unit:
        __array_ufunc__ = None

        def __rmul__(self, other):
            return "metres", other

    jitted = check(lambda x, y: x * y + 1, X, X)
    assert jitted(np.ma.masked_less(X, 0), X).mask.tolist() == (X < 0).tolist()
    assert_same(fuser.jit(lambda x: (x + 1) * Unit())(X), ("metres", X + 1))


def test_effects_happen_in_each_call_and_in_order(capsys, tmp_path):
    tickets, path = itertools.count(), tmp_path / "gain"

    @fuser.jit
    def function(x):
        x += next(tickets)
        print(x[0])
        with path.open() as file:
            return x * float(file.read()) + 1

    x = np.zeros(2)
    for gain in range(3):
        path.write_text(str(gain))
        assert_same(function(x), x * gain + 1)
    assert capsys.readouterr().out == "0.0\n1.0\n3.0\n"


def test_errstate_is_honoured_inside_and_around():
    def function(x):
        try:
            with np.errstate(over="raise"):
                return np.exp(1000 * x)
        except FloatingPointError:
            return x * 2 + 1

    check(function, X, whole=False)
    jitted = check(lambda x: np.exp(1000 * x), -abs(X))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        jitted(abs(X))


def test_an_error_or_a_warning_of_a_call_points_to_the_users_line():
    def function(x):
        warnings.warn("careful", stacklevel=1)
        return np.linalg.inv(x * 0 + 1)

    with pytest.warns(UserWarning) as caught, pytest.raises(np.linalg.LinAlgError) as error:
        fuser.jit(function)(np.ones((2, 2)))
    first = function.__code__.co_firstlineno
    assert (caught[0].filename, caught[0].lineno) == (__file__, first + 1)
    lines = [frame.lineno for frame in traceback.extract_tb(error.tb) if frame.name == "function"]
    assert lines == [first + 2]


@pytest.mark.parametrize("level", [2, 3, 1000])
def test_a_warning_can_point_to_a_caller(level):
    def inner(x):
        warnings.warn("careful", stacklevel=level)
        return np.exp(x) + 1

    def outer(x):
        return inner(np.sin(x) * 2)

    jitted, places = fuser.jit(outer), []
    for function in outer, jitted, jitted:
        with pytest.warns(UserWarning) as caught:
            function(random(100_000))
        places.append((caught[0].filename, caught[0].lineno))
    assert places == places[:1] * 3


def noisy_walk(x, steps):
    for _ in range(steps):
        x = x * 0.5 + np.random.default_rng(0).normal()
    return x


def test_a_loop_that_stays_in_python_warns_once_and_its_body_fuses():
    jitted, first = fuser.jit(noisy_walk), noisy_walk.__code__.co_firstlineno
    message = (
        rf":{first + 1}: this loop stays in Python: at .*:{first + 2}, `default_rng`.* Call it"
    )
    with pytest.warns(fuser.SlowLoopWarning, match=message) as caught:
        for steps in (70, 80):
            check(noisy_walk, X, steps, jitted=jitted, whole=False)
    assert len(caught) == 1
    with pytest.raises(fuser.FuserError, match=message):
        fuser.jit(strict=True)(noisy_walk)(X, 70)


def test_a_loop_of_light_turns_goes_back_to_python_in_mid_call():
    def function(x, log):
        total = 0
        for k in range(20_000):
            log.append(k)
            total += k
        return x + total

    with pytest.warns(fuser.SlowLoopWarning, match="Fill an array"):
        jitted = check(function, X, [], whole=False)
    assert sum(point._served() for point in jitted.tracer.program._points.values()) < 2000


def test_a_function_that_would_be_traced_each_time_stops_being_traced():
    jitted = fuser.jit(lambda x, name: x * 2 + len(name))
    for count in range(100):
        assert_same(jitted(X, "x" * count), X * 2 + count)
    assert pieces(jitted) < 30


def test_growing_state_costs_no_trace():
    history, curve = [], scipy.interpolate.interp1d([0, 100], [0, 1])

    @fuser.jit
    def function(x, t):
        history.append((x * x).sum())
        return x * curve(t) + len(history)

    for t in range(40):
        assert_same(function(LARGE, t / 2), LARGE * curve(t / 2) + t + 1)
    assert pieces(function) <= 3


def test_no_array_is_kept_for_each_size():
    jitted = fuser.jit(lambda x: x * np.hanning(len(x)) + 1)
    jitted(LARGE)
    tracemalloc.start()
    for size in range(99_960, 100_000):
        jitted(LARGE[:size])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < LARGE.nbytes


def test_a_callee_that_cannot_be_inlined_is_compiled_by_itself():
    def callee(x):
        return np.sort(x * 2 + 1, kind="heapsort").tolist()

    assert pieces(check(lambda x: callee(x)[0], X, whole=False)) == 1


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def squares(x):
    yield from x * x


def looks_at_itself(x):
    y = x + 1  # noqa: F841
    return eval("y * 2")


def matches(x):
    match x.shape:
        case (n,):
            return x * n


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * fibonacci(15),
        lambda x: [*squares(x)],
        looks_at_itself,
        matches,
        functools.partial(np.clip, a_min=0, a_max=1),
        np.negative,
        lambda x: sorted({float(v) for v in x}, key=lambda v: -v * x[0]),
        lambda x: (lambda *a, b=2, **k: (a, b, k))(*x[:2], **{"c": x + 1}),
    ],
)
def test_any_python(function):
    check(function, X, whole=False)


def test_a_generator_function_and_a_closure_that_is_returned():
    assert_same([*fuser.jit(squares)(X)], [*X * X])

    def scaler(x):
        y = x * 2 + 1

        def scaled(factor: float = 2):
            return y * factor

        return scaled

    made = fuser.jit(scaler)(X)
    assert_same(made(), scaler(X)())
    assert (made.__name__, made.__annotations__) == ("scaled", {"factor": float})


def test_a_numba_function_in_a_closure():
    double = pytest.importorskip("numba").njit(lambda x: x * 2)
    check(lambda x: double(x + 1) - 1, X, whole=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.einsum("ij,jk,kl->il", a, a, a, optimize=True),
        lambda a, b: np.interp(b, np.sort(b), b),
        lambda a, b: np.sin(b[b > 1.9]).sum(),
        lambda a, b: np.argsort(b),
    ],
)
def test_numpy_keeps_what_it_does_better(function):
    assert in_python(check(function, random(9, 9), random(200), whole=False))


def test_a_long_convolution_compiles():
    check(lambda a, b: np.convolve(a, b), random(200), random(81))


def test_compiled_first_calls_from_many_threads():
    code = """if True:
        import concurrent.futures, time, numpy as np, fuser
        @fuser.jit
        def function(x, n):
            for _ in range(n):
                x = x * 0.5 + 1
            return np.fft.fft(x).real * 2 + n
        def call(n):
            time.sleep(0.005 * n)
            return np.allclose(function(np.ones(8), n), function.__wrapped__(np.ones(8), n))
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            assert all(pool.map(call, range(1, 17)))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("seed", range(60))
def test_generated_function(seed):
    trial(Writer(seed).function(), seed, compiled=False)


@pytest.mark.parametrize("seed", range(100, 106))
def test_generated_function_compiled(seed):
    trial(Writer(seed).function(), seed, compiled=True)
