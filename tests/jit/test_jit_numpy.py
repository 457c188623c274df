"""NumPy's functions and operators, one at a time. The reference evaluator runs most of them."""

import itertools
import math
import operator

import numpy as np
import pytest
import scipy.special

import fuser
from fuser.frontends.jit.rules.ufuncs import _FORMULAS
from tests.jit.against_numpy import assert_same, check, interpreted, random

EXPRESSIONS = """
x + v; x - 1; 2 / x; x // 0.3; x % 0.7; -x; abs(x); x**2; x**3; abs(x)**0.5; x**-1; 2**x; x**n
i // 3; i % n; i / 2; i << 2; ~i; i & 5; i**2; divmod(i, 7); i * s; f * s; f * np.float64(2); f + n
f * np.sqrt(s); f * math.sqrt(s); f * np.float32(s); np.float32(x); np.int8(n) * i; i > 1000
i == 2**70; i.astype(np.uint8) > -1; i.astype(np.uint64) < i.astype(np.int64); (x > 0) & (v < 0)
(x > 0) + (x < 1); np.add(x, 1, dtype=np.float32); s * np.ones(3); x + [1, 2, 3, 4]; x.sum()
x.sum(0); x.sum(axis=(0, 1), keepdims=True); i.sum(-1); (x > 0).sum(); x.prod(1); x.sum(where=x > 0)
x.sum(initial=2); x.mean(); i.mean(0); f.mean(1, keepdims=True); x.var(0, ddof=1); x.std()
np.std(t, (0, 2)); x.max(); x.min(1); x.max(0, initial=0); x.argmax(); t.argmin(1)
x.argmax(1, keepdims=True); (x > 0).any(0); x.all(); x.cumsum(); i.cumsum(1); x.cumprod(0)
x.sum(n - 2); np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True); np.linalg.norm(v, 1)
np.linalg.norm(v, 3); np.linalg.norm(x, np.inf); np.linalg.norm(x, 1)
np.linalg.norm(t, "fro", (0, 2)); np.ptp(x, 0); np.add.reduce(x); np.maximum.accumulate(x, 1)
np.average(x, 1, v); np.count_nonzero(x > 0, 1); np.nanmean(np.log(x), 1); np.nansum(np.log(x))
np.sort(x); np.mean(x, where=v > 0); np.where(x > 0, x, 0); np.where(i, f, 1.5)
np.where(x > 0, 1, 2.0); np.clip(x, -1, s); i.clip(0, 999); np.clip(x, None, v); np.round(x, 1)
i.round(-1); np.select([x > 1, x > 0], [x, v], -1); np.sinc(x); np.nan_to_num(np.log(x))
np.isclose(x, v); np.polyval([1, 2, 3], x); x.astype(int); x.astype(bool); (x + 1j * v).real
np.abs(x * 1j + 1); np.angle(x + 1j); (x * 1j).conj().imag; (x * 1j).var(); scipy.special.erf(x)
scipy.special.expit(f); scipy.special.ndtr(x); x[0]; x[-1, 2]; x[1:, ::-1]; x[::2, 1:-1]
x[..., None]; x[None, :, None, 0]; x[n - 1]; x[:n]; x[5:]; x[0, 0, ...]; x[...]; v[::n]; v[::-n]
x[k]; x[:, k]; x[k, k]; x[k[:, None], k]; t[k, :, k]; t[:, k, 0]; t[0, :, k]; x[[0, 2]]; x[[]]
v[v.argmax()]; x[np.arange(x.shape[0]), k]; t[k, ..., None, k]; np.take(x, k, 1)
np.take_along_axis(x, k[:, None], 1); x.T; t.transpose(1, 2, 0); t.swapaxes(0, 1)
np.moveaxis(t, 0, -1); t.mT; x.reshape(-1); x.ravel(); x.reshape(2, -1)
x.reshape(x.shape[1], x.shape[0]); x.T.reshape(-1); x.flatten(); x[:1].squeeze()
np.expand_dims(x, (0, 2)); np.atleast_2d(v); v.reshape(-1, 1); np.concatenate([x, i])
np.concatenate((x, x), None); np.stack([x, x], -1); np.hstack([v, s]); np.vstack([x, v])
np.column_stack([v, v]); np.dstack([x, x]); np.append(v, 1); np.split(x, 2, 1); np.array_split(v, 3)
np.split(v, [1, n]); np.stack([v * c for c in range(20)]); np.array([v[0], s]); np.pad(x, 1)
np.pad(x, ((0, n), (1, 0)), constant_values=s); np.pad(x, 2, "edge")
np.pad(v, 1, constant_values=(1, 2)); np.roll(x, 1); np.roll(x, -n, 1); np.roll(x, (1, 9), (0, 1))
np.flip(x); np.flip(t, 1); np.diff(x); np.diff(x, 2, 0); np.diff(v, prepend=0); np.triu(x)
np.tril(x, -1); np.triu(v, 1); np.repeat(x, n, 0); np.tile(v, (2, n)); np.diag(v, 1); np.trace(x)
np.diag(x, 1) + 0; np.broadcast_to(v, (n, 4)); np.meshgrid(v, k); np.copy(x); x.copy()
np.asarray(x); np.array(x); np.ascontiguousarray(x.T); x * 1.0; np.outer(v, k)
np.subtract.outer(x, v); x @ v; x @ x.T; v @ v; np.dot(t, v); np.dot(x, t.mT); np.inner(x, x)
np.vdot(x, x); np.cross(x[:, :3], v[1:]); np.tensordot(t, x); np.einsum("ij,kj", x, x)
np.einsum("...j,j->...", t, v); np.zeros((n, 3)); np.ones(x.shape, int); np.full((2, n), s)
np.zeros_like(i); np.full_like(x, s, np.float32); np.eye(n); np.eye(3, n, 1); np.identity(n)
np.arange(n); np.arange(1, n + 5, 2); np.arange(0, s, 0.1); np.arange(n, dtype="f4")
np.arange(n, -9); np.linspace(0, s, n + 3); np.linspace(0, 1, 5, False); np.linspace(v, 1, 3)
np.linspace(0, 1, 1); np.asarray(s); x.shape; x.size; len(x); x.ndim; x / len(x); np.prod(x.shape)
max(n, 3); min(v[1], v[0], v[2]); int(s * 10); float(n); round(s); s**n; n / 2; math.exp(v[0]) * x
isinstance(x, np.ndarray); isinstance(s, float); np.isscalar(s); type(n) is int
x.dtype == np.float64; x.dtype.type is np.float64; np.finfo(f.dtype).eps; sum(x); [*zip(v, v)]
x[x > 0].sum(); x[k > 0].mean(0); np.std(x[x < 0] * s, ddof=1); (x[x > 0] + f[x > 0]).prod()
x[k > 0, 1:].max(1).sum(); np.max(x[x > 9], initial=0); np.where(v[v > 0] > 1, 1, 0).any()
t[x[:, :1] * k > 0].var(0); float(f.min()); f * float(x[0, 0]); f / (2 * -float(x.max()) + s)
f * math.sqrt(abs(x[0, 0])); f.max().item(); max(float(v[0]), 0.5) * f; float(v[0]) * f[0, 0]
isinstance(float(v[0]), float); np.where(f > 0, f, float(v[0])); np.nanstd(np.log(x + 1), 1)
np.nanvar(np.log(f + 1)); np.nanmax(np.log(x), 0); np.nanmin(i); np.nanprod(np.log(x))
np.nancumsum(np.log(x), 1); np.var(x, 0, where=x > 0); np.gradient(x); np.gradient(f, s, axis=0)
np.gradient(i, 2, 0.5, edge_order=2); np.gradient(v, np.cumsum(abs(v)), edge_order=2)
np.trapezoid(x); np.trapezoid(x, v); np.trapezoid(f, dx=s, axis=0); np.convolve(v, [1, 2, 3])
np.convolve(v, x[0], "same"); np.convolve(k, x.ravel(), "valid"); np.correlate(x.ravel(), v, "same")
np.correlate(v * 1j, x.ravel(), "same"); np.correlate(k, v, "full")
np.lib.stride_tricks.sliding_window_view(x, (2, n)).sum(-1); np.searchsorted(np.sort(v), x)
np.searchsorted([-1, 0, 2, 2, np.nan], np.append(k, np.nan), "right"); np.sort(v).searchsorted(s)
np.digitize(i, [-9, 0, 9]); np.digitize(k, [2, 0, -1], True); np.interp(x, np.sort(v), v)
np.interp(k, [-1, 0, 1], [3, np.inf, 5], right=s); np.interp(s, np.sort(v), v * 1j, 0)
np.histogram(x, 5); np.histogram(f, n, (-1, s)); np.histogram(i, [-20, 0, 9], density=True)
np.histogram(k, 3, (-1, 2), weights=x[:, 0]); np.histogram(x * 0); scipy.special.softmax(f, 1)
scipy.special.log_softmax(x); scipy.special.logsumexp(x, 0); scipy.special.logsumexp(i)
scipy.special.xlogy(k[:, None], abs(i)); np.einsum("ii", t[..., 0]); np.vecdot(x * 1j, v)
np.kron(x, v); np.linalg.vector_norm(t, axis=(0, 2), ord=1); np.rot90(x, n + 1); np.r_[v, 0, k]
np.r_[f[0], s]; np.c_[x, k]; np.indices(x.shape); np.logspace(0, s, n + 1)
np.unravel_index(t.argmax(), t.shape); np.fix(x); np.einsum("abc,db->dca", t, x.T)
np.einsum("ij,jk", x, i[:1]); np.sort(t, 0); np.sort(i, None); np.c_[t, t]
np.trapezoid(t, dx=v, axis=0); np.trapezoid(t, x, axis=-2); np.trapezoid(x, k, axis=0)
np.nanvar(np.log(x), 1, ddof=2); np.nanstd(f, 0, None, None, 3); np.nancumsum([v, v])
(float(v[0]) < 9) + (float(v[1]) < 9); float(v[0]) > 0; f * (2.0 * (float(v[0]) < 9))
i * -(math.exp(v[0]) > 0); (float(v[0]) < 9) & (s > 0); np.zeros(3, device="cpu")
np.ones(3, like=x); x.__array_namespace__().sum(x); hasattr(x.std(), "__len__")
np.argsort(v, stable=True); np.add(s, 1, out=x[0, 0, ...]); x[v.argmax() % 3]; v[(n * n) % 1]
np.allclose(x, x); int(x[0, 0]); round(v[0]); math.floor(v[1]); round(v[0], 1)
"""
# NumPy does a part of each of these, for some sizes at least.
PARTLY_IN_PYTHON = """
np.argsort(v); v[np.array([True, False, True, False])]; x.reshape(4, 3, order="F")
np.pad(x, 2, "wrap"); np.pad(x, (1, 2), "reflect"); np.pad(v, 9, "symmetric"); np.hanning(n + 3) * s
np.linalg.inv(np.eye(n) * 2); v[np.arange(len(v)) % 2 == 0]; v[np.arange(len(v)) > 0].max()
np.piecewise(x, [x < 0, x > 1], [np.negative, 7, lambda y: y * s]); np.median(x); np.median(i, 0)
np.median(np.log(t + 1.9), (0, 2), keepdims=True); np.percentile(f, 30 * s, 1)
np.quantile(x, [0, 0.4, 1], 0, keepdims=True); np.percentile(i, [25, 75]); np.cov(x)
np.cov(v, v**2); np.cov(f, rowvar=False, ddof=0); np.corrcoef(x); np.convolve(t.ravel(), t.ravel())
np.bincount(k + 1, minlength=n + 3); np.bincount(k + 1, x[:, 0], 4); np.bincount(np.arange(n))
np.einsum("iij->ji", t) + 0; np.r_[0:3]; np.piecewise(v, [(v > 0) * 1], [1, 2])
np.piecewise(v, np.array([v > 0, v < -1]), [1, 2])
np.quantile(np.arange(n + 4), 0.3, method="nearest"); np.histogram(np.arange(n + 4), "auto")
np.interp(np.arange(n), [0, 1], [1, 2], period=3); np.median(np.arange(n + 4) > 1)
np.unravel_index(np.arange(n), (2, 3), order="F"); np.logspace(0, 1, n, axis=0)
np.logspace(0, s, 2, base=[2, 3]); np.vecdot(np.ones(n), np.ones(n), keepdims=True)
scipy.special.logsumexp(np.arange(n), b=np.ones(n)); np.std(x, mean=x.mean(keepdims=True))
round(float(v[0]), 2); np.ascontiguousarray(x[:, :4]); np.ascontiguousarray(x[:, :2])
np.sum(abs(x) / 2, out=np.zeros((), int)); np.median(v[:0])
np.lib.stride_tricks.sliding_window_view(v, 1).flags.writeable; np.take(v, [7], mode="wrap")
x.tolist(); np.nonzero(x > 0); x[x > 0]; np.fft.fft(v); np.unique(k); f"{x[0, 0]:.2f}"
"""
NAMES = "x, v, t, i, f, k, n, s"


def arguments(rows=3, columns=4, n=2, s=0.75):
    x, i, f = (random(rows, columns, dtype=dtype) for dtype in ("f8", "i2", "f4"))
    k = np.resize([2, -1, 0], rows)
    return x, random(columns), random(rows, rows, columns), i, f, k, n, s


def check_with_other_sizes(function, whole=True):
    """A second call finds any size or number that the first trace took for granted."""
    jitted = check(function, *arguments(), compiled=False, whole=whole)
    for others in (5, 6, 1, 1.5), (3, 4, 3, 0.25), (4, 1, 1, 0.5):
        try:
            with np.errstate(all="ignore"):
                function(*arguments(*others))
        except (ValueError, IndexError, ZeroDivisionError) as error:
            with pytest.raises(type(error)), interpreted():
                jitted(*arguments(*others))
            whole = False
        else:
            check(function, *arguments(*others), compiled=False, jitted=jitted, whole=whole)


def function_of(text):
    return eval(
        f"lambda {NAMES}: {text}", {"np": np, "math": math, "scipy": scipy, "operator": operator}
    )


@pytest.mark.parametrize("text", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_expression(text):
    check_with_other_sizes(function_of(text))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("text", PARTLY_IN_PYTHON.strip().replace("\n", "; ").split("; "))
def test_expression_that_python_has_a_part_in(text):
    check_with_other_sizes(function_of(text), whole=False)


STATEMENTS = """
x += v | x[0] = v | x[:, 1] = s | x[-1, n] = 7 | x[1:, 1:-1] *= 2 | x[::2, ::-1] = v
v[1:] = v[:-1] | v[::-1] += v | v[n::-2] = 1 | v[1::n] = 5 | x[9:] = 1 | x[x > 0] = 0
x[:, v > 0] = s | x[k > 0] = v | x[k] = v | x[k, k] = s | t[k, :, k] = 1 | x[:, [0, 2]] += 1
np.add.at(v, k % 2, 1.0) | x.T[1] = 3 | x.reshape(-1)[5:7] = 0 | x[None][0, 1] = v | i[:] = x
x.fill(s) | np.multiply(x, 2, out=x) | np.exp(v, out=x[1]) | np.add(x, 1, out=x, where=x > 0)
np.sum(x, 0, out=v) | np.fill_diagonal(x, 0) | y = x[1]; x += 1; v[:] = y
y = x[1, 1]; x += 1; v[:] = y | x[0], x[1] = x[1], x[0] | f += x
x[0] = 1; x[1] = 2; x[2] = x[0] + x[1] | x[0] = 1; x[:, 0] = 2; x[0, 1:] += x[1, :-1]
x[:] = v[None, None] | x[n] = 1; x[2] += 1; x[-1] *= 3 | x += 1; x[0] = 0
y = v.sum(); z = y; y += 1; v[0] = z
y = np.zeros((n, 4)); y[0] = v; y[1, 1:] = y[0, :-1]; x[:2] = y
y = np.array([0.0, 1]); y[0] = s; v[:2] = y | y = x.T.reshape(-1); v[0] = y[1]
np.copyto(x, 0, where=x < 0) | a, b = np.split(v, 2); a -= b
x[x > 0] = x[x > 0] ** 2 | m = x < 0; x[m] += f[m] * 2 | x[k > 0, 1:] *= v[1:]
y = x[x > 0].copy(); m = x > 0; x += 1; y *= 2; x[m] = np.sqrt(y)
x[k < 1, 0] = np.sum(x[k < 1], 1)
y = float(v[0]); y += 1; f *= y
y = x[x[:, 0].argmax()]; y += 1 | y = x[:, v.argmax()]; x *= 2; v[0] = y[0] | x[k[0]] += 1
y = t[k[0], :, k[2]]; y[1:] = 0; t += 1; y[0] *= 2 | x[k[0]], x[k[2]] = x[k[2]], x[k[0]]
y = x[k[0]].copy(); x[k[0]] = x[0]; x[0] = y | y = x[np.asarray(k[0])]; y += 1
y = t[np.unravel_index(n, t.shape[:2])]; y -= v
"""
STATEMENTS_IN_PYTHON = [
    "x[x > 0] = x[x > 0] ** -1.5",
    "m = np.arange(len(v)) > 0; v[m] = v[m][::-1]",
    "np.fill_diagonal(x, np.arange(9.0).reshape(3, 3))",
    "z = x * 1j; z.real = v; x += z.real + z.imag",
    "y = np.ascontiguousarray(x[:, :4]); y += 1",
    "y = x.T.reshape(-1); y[0] = 7",
]


@pytest.mark.parametrize(
    "text", [*STATEMENTS.strip().replace("\n", " | ").split(" | "), *STATEMENTS_IN_PYTHON]
)
def test_statement(text):
    scope = {"np": np}
    exec(f"def function({NAMES}):\n    {text}\n    return x + 1, v + 1, t + 1", scope)
    check_with_other_sizes(scope["function"], whole=text not in STATEMENTS_IN_PYTHON)


DTYPES = ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"]


@pytest.mark.parametrize("ufunc", list(_FORMULAS), ids=lambda ufunc: ufunc.__name__)
def test_every_ufunc_has_numpys_dtypes_and_values(ufunc):
    samples = [np.array([1, 0, 3, 2]).astype(dtype) for dtype in DTYPES]
    jitted = fuser.jit(lambda *operands: ufunc(*operands))
    others = [(samples[1][::-1],), (samples[7][::-1],), (2,), (1.5,)] if ufunc.nin == 2 else [()]
    for first, rest in itertools.product(samples, others):
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(first, *rest)
        except TypeError:
            with pytest.raises(TypeError):
                jitted(first, *rest)
            continue
        if first.dtype.kind == "c" or (ufunc is np.reciprocal and first.dtype.kind != "f"):
            continue  # NumPy orders complex numbers, and leaves 1 / 0 of integers to the CPU
        with interpreted():
            assert_same(jitted(first, *rest), expected, f"{first.dtype}, {rest}")


@pytest.mark.parametrize(
    "text",
    [
        "x.T + 1",
        "x.T + x.T.copy()",
        "t.transpose(1, 2, 0) * v[:, None]",
        "t.T.sum(1)",
        "np.copy(x.T)",
    ],
)
def test_results_have_numpys_layout(text):
    function = function_of(text)
    with interpreted():
        assert fuser.jit(function)(*arguments()).strides == function(*arguments()).strides


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("i.astype(np.uint8) + 300", OverflowError),
        ("np.add(i, 0.5, out=i)", TypeError),
        ("x[0, 0, 0]", IndexError),
        ("x[v]", IndexError),
        ("x.sum(2)", np.exceptions.AxisError),
        ("i ** -n", ValueError),
        ("x / (s / (n - 2))", ZeroDivisionError),
        ("x[3]", fuser.FuserError),
        ("x[k + 1, k]", fuser.FuserError),
        ("x[k, k + 2]", fuser.FuserError),
        ("x[:0].max()", fuser.FuserError),
        ("x + x.T", fuser.FuserError),
        ("v[:1] @ v", fuser.FuserError),
        ("(x[k + 9], 1)[1]", fuser.FuserError),
        ("i ** -abs(i)", ValueError),
        ("math.log(-abs(v[0]))", ValueError),
        ("math.exp(1e4 + v[0])", OverflowError),
        ("1 / float(v[0] * 0)", ZeroDivisionError),
        ("int(v[0] * np.nan)", ValueError),
        ("np.histogram(v * np.nan, 3)", ValueError),
        ("np.histogram(v, v * v - v)", ValueError),
        ("np.take(v, v)", TypeError),
        ("np.average(v, weights=v * 0)", ZeroDivisionError),
        ("operator.setitem(i, (0, 0), math.nan)", ValueError),
        ("operator.setitem(i, (0, 0), v[0] * np.nan)", ValueError),
        ("operator.setitem(i, (0, 0), k[0] * 99999)", OverflowError),
    ],
)
def test_what_numpy_rejects_is_an_error(text, error):
    with pytest.raises(
        (OverflowError, TypeError, IndexError, ValueError, ZeroDivisionError)
    ) as theirs:
        function_of(text)(*arguments())
    with pytest.raises(error) as ours, interpreted():
        fuser.jit(function_of(text))(*arguments())
    assert isinstance(ours.value, theirs.type)
    assert str(theirs.value) in str(ours.value)
