"""Every primitive, as a scalar and at both vector widths, against NumPy."""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from machines import Call, at, every_machine, index, load, routine, size

from fuser.dtypes import DataType
from fuser.kernel.expressions import Memory, Prim, Symbol
from fuser.kernel.primitives import add, const, convert, extract, lane, lt, prim, select, splat
from fuser.kernel.statements import Loop, Store

Bool, Int32, UInt32 = DataType.Bool, DataType.Int32, DataType.UInt32
Int, UInt64, Float, Double = DataType.Int, DataType.UInt64, DataType.Float, DataType.Double
TYPES = (Bool, Int32, UInt32, Int, UInt64, Float, Double)
COUNT = 2048

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype):
    if dtype is Bool:
        return [False, True]
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        near = [0, 1, 2, 7, -1, -7, 127, 128, -129, 255, 40000, 2**24 + 1, 2**31, 2**53 + 1]
        near += [2**62 + 2**38 + 1, limits.min, limits.min + 1, limits.max]
        return [value for value in near if limits.min <= value <= limits.max]
    limits = np.finfo(dtype.numpy)
    sizes = [0, 0.3, 0.5, 0.7, 1, 1.5, 2.5, 2049, 65519, 65520, 2**-25, 3 * 2**-25, 1 + 2**-8]
    sizes += [2**23 - 0.5, 2**31, 2**52 - 0.5, 2**63, limits.max, limits.smallest_subnormal]
    return [sign * float(value) for value in [*sizes, math.inf, math.nan] for sign in (1, -1)]


@functools.cache
def operands(dtype):
    """Every pair of edge values, then random ones. `small` suits a shift or an exponent."""
    random = np.random.default_rng(0)
    if dtype is Bool:
        values = random.random((4, COUNT)) < 0.5
    elif dtype.is_float:
        values = random.normal(size=(4, COUNT)) * 2.0 ** random.integers(-26, 34, (4, COUNT))
        values = values.astype(dtype.numpy)
        limits = np.finfo(dtype.numpy)
        values[3] = random.integers(2 * limits.minexp, 2 * limits.maxexp - 1, COUNT)
        values[0, -64:] *= limits.smallest_normal
        values[3, -256:] = limits.minexp - random.integers(0, limits.nmant + 2, 256)
    else:
        values = np.frombuffer(random.bytes(4 * COUNT * dtype.itemsize), dtype.numpy)
        values = values.reshape(4, COUNT).copy()
        values[3] %= 8 * dtype.itemsize
        values[1] >>= values[3]
    pairs = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype.numpy)
    values[:2, : len(pairs)] = pairs.T
    if dtype is Float:  # NaNs that rounding must not carry out of, or truncate to infinity
        values[0, -3:] = np.array([0xFFFFFFFF, 0x7FFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    return values


def exactly(function, *arrays):
    """Apply a function of Python's integers, and wrap the result."""
    results = [function(*map(int, row)) % 2**64 for row in zip(*arrays, strict=True)]
    return np.array(results, np.uint64).astype(arrays[0].dtype)


def quotient(a, b):
    return int(Fraction(a, b)) if b else 0


def rest(a, b):
    return b and a - b * quotient(a, b)


@functools.cache
def fused(dtype):
    """a * b + c rounded once, through a double that is rounded to odd where a float follows."""
    a, b, c, _ = operands(dtype)
    result = (a.astype(np.longdouble) * b + c).astype(a.dtype)
    for k in np.flatnonzero(np.isfinite(result)):
        exact = Fraction(float(a[k])) * Fraction(float(b[k])) + Fraction(float(c[k]))
        near = float(exact)
        if dtype is Float and near != exact and not np.float64(near).view(np.int64) & 1:
            near = math.nextafter(near, math.inf if exact > near else -math.inf)
        result[k] = near
    return result


def to_integer(x, dtype):
    """NumPy's cast, and where it is specified."""
    limits = np.iinfo(dtype.numpy)
    return x.astype(dtype.numpy), np.array([limits.min <= v <= limits.max for v in x.tolist()])


def cases(dtype, lanes, isa, a, b, c, small, first):
    """Yield (name, value, expected[, where it is specified]). `first` is `b`'s first element."""
    x, y, z, _ = operands(dtype)
    tests = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
    for op, function in tests.items():
        yield op, prim(op, a, b, dtype=Bool), function(x, y)
        yield f"{op} itself", prim(op, a, a, dtype=Bool), function(x, x)
        yield f"{op} 0", prim(op, a, 0, dtype=Bool), function(x, x.dtype.type(0))
        yield f"{op} scalar", prim(op, first, a, dtype=Bool), function(y[0], x)
    yield "select", select(lt(a, b), c, a), np.where(x < y, z, x)
    yield "select once", select(prim("le", c, a, dtype=Bool), b, c), np.where(z <= x, y, z)
    yield "select scalar", select(lt(first, 1), first, a), np.where(y[0] < 1, y[0], x)
    yield "min", prim("min", a, b), np.where(x < y, x, y)
    yield "max", prim("max", a, b), np.where(x > y, x, y)
    for number, edge in enumerate(edges(dtype) if lanes == 1 else edges(dtype)[-2:]):
        expected = np.full(COUNT, edge, dtype.numpy)
        yield f"constant {number}", splat(const(edge, dtype), lanes), expected
    for other in TYPES:
        if dtype.is_float and other.is_integer:
            yield f"to {other}", convert(a, other), *to_integer(x, other)
        else:
            yield f"to {other}", convert(a, other), x.astype(other.numpy)
        if other.itemsize == dtype.itemsize and other is not dtype:
            yield f"bits {other}", prim("bitcast", a, dtype=other), x.view(other.numpy)
    if not dtype.is_float:
        yield "and", prim("and", a, prim("or", b, c)), x & (y | z)
        yield "or", prim("or", a, prim("and", b, first)), x | (y & y[0])
        yield "xor", prim("xor", prim("not", a), b), ~x ^ y
    if lanes > 1:
        yield from lane_cases(dtype, lanes, a, b)
    if dtype is Bool:
        return
    yield "add", add(a, add(b, -3)), x + (y - x.dtype.type(3))
    yield "sub", prim("sub", first, prim("sub", a, b)), y[0] - (x - y)
    yield "mul", prim("mul", a, add(b, c)), x * (y + z)
    yield "neg", prim("neg", prim("neg", prim("neg", a))), -x
    if dtype.is_float:
        yield from float_cases(dtype, isa, a, b, c, small)
    else:
        yield from integer_cases(dtype, a, b, small)


def lane_cases(dtype, lanes, a, b):
    x, y = (values.reshape(-1, lanes) for values in operands(dtype)[:2])
    for number in (0, lanes - 1):
        yield f"extract {number}", splat(extract(a, number), lanes), x[:, number].repeat(lanes)
    mixed = np.random.default_rng(1).integers(0, 2 * lanes, lanes).tolist()
    zipped = [k // 2 + lanes * (k % 2) for k in range(2 * lanes)]
    moves = [range(lanes - 1, -1, -1), range(1, lanes + 1), zipped[:lanes], zipped[lanes:]]
    for picks in (mixed, *moves):
        value = Prim(dtype, lanes, "shuffle", (a, b), tuple(picks))
        yield f"shuffle {picks}", value, np.hstack([x, y])[:, list(picks)].ravel()
    some = Prim(Bool, 1, "any", (prim("eq", a, b, dtype=Bool),), None)
    yield "any", splat(some, lanes), (x == y).any(1).repeat(lanes)
    if dtype.is_integer:
        yield "lane", lane(dtype, lanes), (np.arange(COUNT) % lanes).astype(dtype.numpy)


def float_cases(dtype, isa, a, b, c, small):
    x, y, z, n = operands(dtype)
    yield "div", prim("div", a, b), x / y
    yield "fma", prim("fma", a, b, c), x * y + z if isa == "sse2" else fused(dtype)
    for op in ("abs", "sqrt", "floor", "ceil", "trunc", "rint"):
        yield op, prim(op, a), getattr(np, op)(x)
    limits = np.finfo(x.dtype)
    shifted = add(small, 1.5 * 2**limits.nmant + 2 * (limits.maxexp - 1))
    near_one = add(prim("min", prim("abs", c), 1.5), 0.5)
    scaled = np.ldexp(np.minimum(abs(z), 1.5) + 0.5, n.astype(np.int32))
    yield "ldexp", prim("ldexp", near_one, shifted), scaled
    for bound in (0, 1.5):
        yield f"at most {bound}", prim("min", bound, a), np.where(bound < x, bound, x)
        yield f"at least {bound}", prim("max", bound, a), np.where(bound > x, bound, x)
    yield "fmod", prim("libm", a, b, detail="fmod"), np.fmod(x, y)
    if dtype is Float:
        for memory in (DataType.Half, DataType.BFloat16):
            expected = x.astype(memory.numpy).astype(x.dtype)
            yield f"narrow {memory}", prim("narrow", a, detail=memory), expected


def integer_cases(dtype, a, b, small):
    x, y, _, n = operands(dtype)
    yield "div", prim("div", a, b), exactly(quotient, x, y)
    yield "mod", prim("mod", a, b), exactly(rest, x, y)
    # Vectors of small numbers take a path of their own.
    short, shorter = (prim("shr", a, 13), prim("shr", b, 13)), (x >> 13, y >> 13)
    yield "div short", prim("div", *short), exactly(quotient, *shorter)
    yield "mod short", prim("mod", *short), exactly(rest, *shorter)
    yield "div 7", prim("div", a, 7), exactly(lambda p: quotient(p, 7), x)
    yield "mod 0", prim("mod", a, 0), np.zeros_like(x)
    yield "shl", prim("shl", a, small), x << n
    yield "shr", prim("shr", a, small), x >> n
    yield "shl constant", prim("shl", 3, small), x.dtype.type(3) << n
    yield "shr 5", prim("shr", a, 5), x >> 5
    big = prim("mul", select(lt(a, b), const(2**30, dtype), 5), 8)
    yield "small constants", big, np.where(x < y, 2**33, 40).astype(dtype.numpy)
    if dtype.is_unsigned:
        yield "gcd", prim("gcd", a, b), np.gcd(x, y)
    if dtype is UInt64:
        yield "mul_low", prim("mul_low", a, b), x % 2**32 * (y % 2**32)
    if dtype is Int32:
        for memory in (DataType.Int8, DataType.UInt8, DataType.Int16, DataType.UInt16):
            expected = x.astype(memory.numpy).astype(x.dtype)
            yield f"narrow {memory}", prim("narrow", a, detail=memory), expected


def same(actual, expected):
    """Equal to the bit, but for which NaN."""
    if actual.dtype.kind != "f":
        return actual == expected
    equal = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    return equal | (np.isnan(actual) & np.isnan(expected))


@every_machine
def test_primitives_match_numpy_in_every_width(machine):
    routines, calls, checks = [], [], []
    for dtype, lanes in itertools.product(TYPES, (1, *machine.widths)):
        source, j = Memory("source", dtype), size("j")
        values = [load(source, add(j, k * COUNT), lanes) for k in range(4)]
        found = list(cases(dtype, lanes, machine.isa, *values, load(source, index(COUNT))))
        targets = [Memory("out", value.dtype, written=True) for _, value, *_ in found]
        stores = [Store(at(t, j, lanes), case[1]) for t, case in zip(targets, found, strict=True)]
        loop = Loop(j, index(0), index(COUNT), index(lanes), tuple(stores))
        routines.append(routine(f"{dtype.value}_by_{lanes}", [source, *targets], [loop]))
        results = [np.zeros(COUNT, target.dtype.numpy) for target in targets]
        calls.append(Call(routines[-1].name, [operands(dtype).copy(), *results]))
        checks += [(dtype, lanes, *pair) for pair in zip(results, found, strict=True)]
    machine.run(routines, calls)

    scalar, wrong = {}, []
    for dtype, lanes, result, (name, _, expected, *specified) in checks:
        assert result.dtype == expected.dtype, name
        right = same(result, expected)
        if specified:  # elsewhere any value will do, if it is the same in a scalar and a vector
            right = np.where(
                specified[0], right, result == scalar.setdefault((dtype, name), result)
            )
        for k in np.flatnonzero(~right)[:1]:
            wrong.append(
                f"{dtype} x{lanes} {name}{operands(dtype)[:, k]}: {result[k]}, {expected[k]}"
            )
    assert not wrong, "\n".join(wrong)


@every_machine
def test_index_division_and_checks(machine):
    a, b, out = size("a"), size("b"), Memory("out", Int, written=True)
    stores = [
        Store(at(out, index(k)), prim(op, a, b)) for k, op in enumerate(["floor_div", "ceil_div"])
    ]
    routines = [routine("divide", [out, a, b], stores)]
    pairs = list(itertools.product([-(2**63), -7, -6, 0, 6, 7, 2**63 - 1], [0, 1, 3, 2**40]))
    calls = [Call("divide", [np.zeros(2, np.int64), *pair]) for pair in pairs]

    indices, active, limit = Memory("indices", Int), Memory("active", Bool), Symbol(Int, 1, "limit")
    expected = []
    for lanes in (1, *machine.widths):
        value = prim(
            "check_index", load(indices, index(0), lanes), limit, load(active, index(0), lanes),
            dtype=Int, detail=3,
        )  # fmt: skip
        body = [Store(at(out, index(0), lanes), value)]
        routines.append(routine(f"check{lanes}", [out, indices, active, limit], body))
        for last, is_active in itertools.product([-(2**63), -1, 0, 19, 20, 2**32], [False, True]):
            given = np.append(np.arange(1, lanes), last)
            mask = np.append(np.ones(lanes - 1, bool), is_active)
            calls.append(Call(f"check{lanes}", [np.ones(lanes, np.int64), given, mask, 20]))
            inside = 0 <= last < 20
            expected.append((3 * (is_active and not inside), [*given[:-1], last * inside]))

    results = [
        (code, call.arguments[0].tolist())
        for code, call in zip(machine.run(routines, calls), calls, strict=True)
    ]
    divisions = [(0, [p // q, -(-p // q)] if q else [0, 0]) for p, q in pairs]
    assert results == divisions + expected
