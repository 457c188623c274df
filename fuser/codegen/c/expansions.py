"""Primitives that an instruction set lacks, written with those that it has.

Each rule takes a primitive whose operands are a helper's parameters. Rules may use primitives that
only the C dialect knows:

    low high join    the halves of a vector, and a vector from its halves
    encode decode    a value to the bits of the memory type `detail`, and back
    pack             part number `detail` of each integer lane, as a narrower integer
    select_if        (x, y, a, b): a where the comparison `detail` of x and y holds, else b
    zip              half number `detail` of the four lanes of a and of b, taken in turn
    fmin fmax        on NEON, the instructions of those names
    first_lanes      a mask of the lanes below a count
    truncate         a float in range to an integer
    div mod          with the `detail` "each": one lane at a time
    eq ne lt le      with an integer result: -1 in each lane where it holds
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuser.codegen.c.types import Types, integer
from fuser.dtypes import DataType
from fuser.kernel.expressions import Expr, Prim
from fuser.kernel.primitives import (
    COMPARISONS,
    Operand,
    add,
    both,
    const,
    convert,
    div,
    eq,
    fma,
    lane,
    le,
    lt,
    mul,
    ne,
    neg,
    prim,
    select,
    splat,
    sub,
)
from fuser.ops.formats import FORMATS

_ROUNDER, _ROUNDER_BITS = FORMATS[DataType.Double].rounder, 0x4338 << 48


class Expansion(NamedTuple):
    body: Expr
    comment: str = ""
    names: tuple[tuple[Expr, str], ...] = ()


def _named(body: Expr, comment: str = "", /, **names: Expr) -> Expansion:
    return Expansion(body, comment, tuple((value, name) for name, value in names.items()))


def _operator(op: str) -> Callable[[Operand, Operand], Expr]:
    return lambda a, b: prim(op, a, b)


bit_and, bit_or, bit_xor, shl, shr = map(_operator, ("and", "or", "xor", "shl", "shr"))


def bitcast(value: Expr, dtype: DataType) -> Expr:
    """The same bits, in as many lanes as they fill. A mask keeps its lanes."""
    if value.dtype is dtype:
        return value
    is_mask = DataType.Bool in (value.dtype, dtype)
    lanes = value.lanes if is_mask else value.lanes * value.dtype.itemsize // dtype.itemsize
    return Prim(dtype, lanes, "bitcast", (value,), None)


def bits(value: Expr) -> Expr:
    return bitcast(value, integer(value.dtype.itemsize, signed=False))


def half(value: Expr, which: str) -> Expr:
    if value.lanes == 1:
        return value
    return Prim(value.dtype, value.lanes // 2, which, (value,), None)


def join(low: Expr, high: Expr) -> Expr:
    return Prim(low.dtype, 2 * low.lanes, "join", (low, high), None)


def shuffle(a: Expr, b: Expr, picks: Sequence[int]) -> Expr:
    return Prim(a.dtype, len(picks), "shuffle", (a, b), tuple(picks))


def alternate(a: Expr, b: Expr, first: int, types: Types) -> Expr:
    """The even lanes of `a`, then every other lane of `b` from `first`."""
    lanes = a.lanes
    picks = [*range(0, lanes, 2), *range(lanes + first, 2 * lanes, 2)]
    if types.isa != "avx2" or a.dtype.itemsize * lanes < 32:
        return shuffle(a, b, picks)
    # Two cheap shuffles, where a compiler would take three slow ones.
    size, real = lanes // 4, DataType.Float if lanes == 8 else DataType.Double
    within = [pick for k in (0, 2, 1, 3) for pick in picks[k * size : (k + 1) * size]]
    quarters = bitcast(shuffle(bitcast(a, real), bitcast(b, real), within), DataType.Double)
    return bitcast(shuffle(quarters, quarters, (0, 2, 1, 3)), a.dtype)


def first_lanes(count: Expr, lanes: int) -> Expr:
    return Prim(DataType.Bool, lanes, "first_lanes", (count,), None)


def any_lane(mask: Expr) -> Expr:
    return Prim(DataType.Bool, 1, "any", (mask,), None)


def by_halves(value: Prim) -> Expansion:
    """For a primitive that takes or gives a pair of registers."""
    lanes = value.lanes // 2
    if value.op == "lane":
        low = lane(value.dtype, lanes)
        return Expansion(join(low, add(low, lanes)))
    if value.op == "shuffle":
        assert isinstance(value.detail, tuple)
        parts = [half(operand, which) for operand in value.operands for which in ("low", "high")]
        low, high = _pick(parts, value.detail[:lanes]), _pick(parts, value.detail[lanes:])
    else:
        low, high = (
            Prim(
                value.dtype,
                lanes,
                value.op,
                tuple(half(o, w) for o in value.operands),
                value.detail,
            )
            for w in ("low", "high")
        )
    return Expansion(join(low, high))


def _pick(parts: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """Shuffle the lanes of four vectors."""
    lanes = len(picks)
    sources = sorted({pick // lanes for pick in picks})
    if len(sources) <= 2:
        within = [sources.index(pick // lanes) * lanes + pick % lanes for pick in picks]
        return shuffle(parts[sources[0]], parts[sources[-1]], within)
    within = [pick % (2 * lanes) for pick in picks]
    first, second = shuffle(parts[0], parts[1], within), shuffle(parts[2], parts[3], within)
    return shuffle(first, second, [k + lanes * (p >= 2 * lanes) for k, p in enumerate(picks)])


def expand(value: Prim, types: Types) -> Expansion | None:
    rule = _RULES.get(value.op)
    return rule(value, types) if rule else None


def _compare(value: Prim, types: Types) -> Expansion:
    a, b = value.operands
    if value.lanes == 1 or types.size(a.dtype, a.lanes) == types.register:
        return Expansion(value)
    narrow = prim(value.op, a, b, dtype=DataType.Int32)
    return Expansion(bitcast(convert(narrow, DataType.Int), DataType.Bool))


def _select(value: Prim, types: Types) -> Expansion:
    mask, a, b = value.operands
    dtype = integer(types.size(a.dtype, a.lanes) // a.lanes, signed=True)
    mask = convert(bitcast(mask, types.mask_lane(mask.lanes)), dtype)
    then, otherwise = (
        bit_and(mask, bitcast(a, dtype)),
        bit_and(prim("not", mask), bitcast(b, dtype)),
    )
    return Expansion(bitcast(bit_or(then, otherwise), a.dtype))


def _select_if(value: Prim, types: Types) -> Expansion:
    x, y, a, b = value.operands
    assert isinstance(value.detail, str)
    return Expansion(select(prim(value.detail, x, y, dtype=DataType.Bool), a, b))


def _zip(value: Prim, types: Types) -> Expansion:
    a, b = value.operands
    even, odd = (shuffle(a, b, (k, k + 4, k + 2, k + 6)) for k in (0, 1))
    picks = (2, 3, 6, 7) if value.detail else (0, 1, 4, 5)
    return _named(shuffle(even, odd, picks), even=even, odd=odd)


def _extreme(value: Prim, types: Types) -> Expansion:
    a, b = value.operands
    return Expansion(select(lt(a, b) if value.op == "min" else lt(b, a), a, b))


def _abs(value: Prim, types: Types) -> Expansion:
    (x,) = value.operands
    if not x.dtype.is_float:
        return Expansion(select(lt(x, 0), neg(x), x))
    return Expansion(bitcast(bit_and(bits(x), _sign_bit(x) - 1), x.dtype))


def _sign_bit(value: Expr) -> int:
    return 1 << 8 * value.dtype.itemsize - 1


def _round(value: Prim, types: Types) -> Expansion:
    (x,) = value.operands
    whole = 2.0 ** FORMATS[x.dtype].fraction_bits
    size = prim("abs", x)
    if value.op == "rint":
        result = select(lt(size, whole), sub(add(size, whole), whole), size)
    elif value.op == "trunc":
        result = prim("floor", size)
    else:
        near = prim("rint", x)
        if value.op == "floor":
            result = select(lt(x, near), sub(near, 1), near)
        else:
            result = select(lt(near, x), add(near, 1), near)
    sign = bit_and(bits(x), _sign_bit(x))
    return _named(bitcast(bit_or(bits(result), sign), x.dtype), size=size, sign=sign, whole=result)


def _ldexp(value: Prim, types: Types) -> Expansion:
    x, shifted = value.operands
    halved = shr(bits(shifted), 1)
    first, second = (
        bitcast(shl(exponent, FORMATS[x.dtype].fraction_bits), x.dtype)
        for exponent in (halved, sub(bits(shifted), halved))
    )
    comment = "x * 2^n in two steps, since 2^n may be out of range. Only the second rounds."
    return _named(mul(mul(x, first), second), comment, half=halved, first=first, second=second)


def _mul_low(value: Prim, types: Types) -> Expansion:
    return Expansion(mul(*(bit_and(operand, 0xFFFFFFFF) for operand in value.operands)))


def _divide(value: Prim, types: Types) -> Expansion | None:
    """Integers, which no instruction set divides in vectors."""
    a, b = value.operands
    if value.detail == "each" or types.register == 16:
        return None
    comment = "In double, where rounding never changes the whole part of such a ratio."
    if value.dtype.itemsize == 4:
        ratio = div(convert(a, DataType.Double), convert(b, DataType.Double))
        quotient = convert(ratio, value.dtype)
        result = quotient if value.op == "div" else sub(a, mul(quotient, b))
        return _named(select(eq(b, 0), 0, result), comment, ratio=ratio)
    top, bottom = (sub(bitcast(add(x, _ROUNDER_BITS), DataType.Double), _ROUNDER) for x in (a, b))
    quotient = prim("trunc", div(top, bottom))
    whole = quotient if value.op == "div" else fma(neg(quotient), bottom, top)
    result = sub(bitcast(add(whole, _ROUNDER), value.dtype), _ROUNDER_BITS)
    sizes = bit_or(a, b) if value.dtype.is_unsigned else bit_or(add(a, 1 << 50), add(b, 1 << 50))
    huge = ne(shr(bits(sizes), 51), 0)
    each = prim(value.op, a, b, detail="each")
    body = select(any_lane(huge), each, select(eq(b, 0), 0, result))
    return _named(body, comment, top=top, bottom=bottom, whole=whole, huge=huge)


def _truncate(value: Prim, types: Types) -> Expansion | None:
    (x,) = value.operands
    if types.isa != "avx2" or x.dtype is not DataType.Double or value.dtype.itemsize != 8:
        return None
    whole = prim("trunc", x)
    high = fma(whole, 2.0**-32, _ROUNDER)
    low = add(fma(sub(high, _ROUNDER), -(2.0**32), whole), _ROUNDER)
    body = bitcast(add(shl(bits(high), 32), sub(bits(low), _ROUNDER_BITS)), value.dtype)
    comment = "Each half comes out in the low bits of a double."
    return _named(body, comment, whole=whole, high=high, low=low)


def goes_through_double(value: Prim, types: Types) -> bool:
    """Only AVX-512 converts vectors of int64 to float. For NEON, Clang does it wrongly, and it
    makes such vectors of scalars too."""
    source = value.operands[0].dtype
    if not (value.dtype is DataType.Float and source.is_integer and source.itemsize == 8):
        return False
    return types.isa == "neon" or (value.lanes > 1 and types.isa != "avx512")


def _convert(value: Prim, types: Types) -> Expansion | None:
    (x,) = value.operands
    if x.dtype.is_float and value.dtype.is_integer:
        if x.dtype.itemsize < value.dtype.itemsize and x.lanes > 1:
            return Expansion(convert(convert(x, DataType.Double), value.dtype))
        limit = 2.0 ** (8 * value.dtype.itemsize - 1)
        if value.dtype.is_unsigned:
            safe = select(both(le(0, x), lt(x, 2 * limit)), x, 0)
        else:
            safe = select(lt(prim("abs", x), limit), x, -limit)
        comment = "Out of range, where C's cast is undefined, this gives the lowest integer."
        return _named(prim("truncate", safe, dtype=value.dtype), comment, safe=safe)
    if x.dtype.itemsize == 1 and x.lanes == 4 and types.register == 16:
        doubled = bitcast(splat(bitcast(x, DataType.UInt32), 4), x.dtype)
        for dtype in (DataType.UInt16, integer(4, signed=not x.dtype.is_unsigned)):
            picks = [k // 2 + doubled.lanes * (k % 2) for k in range(doubled.lanes)]
            doubled = bitcast(shuffle(doubled, doubled, picks), dtype)
        return Expansion(bitcast(shr(doubled, 24), value.dtype), "Each byte fills a lane first.")
    if goes_through_double(value, types):
        shifted = bits(x) if x.dtype.is_unsigned else add(bits(x), 1 << 53)
        fits = eq(shr(shifted, 53 if x.dtype.is_unsigned else 54), 0)
        odd = shl(shr(bit_or(bits(x), add(bit_and(bits(x), 2047), 2047)), 11), 11)
        exact = convert(select(fits, x, bitcast(odd, x.dtype)), DataType.Double)
        comment = "Rounding to odd first keeps the way through a double from rounding twice."
        return _named(convert(exact, value.dtype), comment, fits=fits, odd=odd, exact=exact)
    if value.dtype is DataType.Double and x.dtype.itemsize == 8 and types.isa in ("avx2", "sse2"):
        sign = 0 if x.dtype.is_unsigned else 1 << 31
        low = bitcast(bit_or(bit_and(bits(x), 0xFFFFFFFF), 0x433 << 52), value.dtype)
        high = bitcast(bit_xor(shr(bits(x), 32), 0x453 << 52 | sign), value.dtype)
        comment = "Each half goes into the fraction of a double, and only their sum rounds."
        body = add(sub(high, 2.0**84 + 2.0**52 + (sign << 32)), low)
        return _named(body, comment, low=low, high=high)
    return None


def _round_to_bfloat16(x: Expr) -> Expr:
    """Float's bits, with the nearest bfloat16 in the upper half. A NaN becomes all ones."""
    rounded = add(add(bits(x), 0x7FFF), bit_and(shr(bits(x), 16), 1))
    if x.lanes == 1:
        return select(ne(x, x), 0xFFFFFFFF, rounded)
    return bit_or(rounded, bits(prim("ne", x, x, dtype=DataType.Int32)))


def _narrow(value: Prim, types: Types) -> Expansion:
    memory = value.detail
    assert isinstance(memory, DataType)
    x = convert(value.operands[0], memory.compute)
    spare = 32 - 8 * memory.itemsize
    if memory is DataType.BFloat16:
        x = bitcast(bit_and(_round_to_bfloat16(x), 0xFFFF0000), x.dtype)
    elif memory is DataType.Half:
        encoded = prim("encode", x, dtype=DataType.UInt16, detail=memory)
        x = prim("decode", encoded, dtype=x.dtype, detail=memory)
    elif memory is not memory.compute:
        x = bit_and(x, 0xFFFFFFFF >> spare) if memory.is_unsigned else shr(shl(x, spare), spare)
    return Expansion(convert(x, value.dtype))


def _encode(value: Prim, types: Types) -> Expansion:
    (x,) = value.operands
    if value.detail is DataType.BFloat16:
        rounded = _round_to_bfloat16(x)
        body = prim("pack", rounded, dtype=DataType.UInt16, detail=1)
        return _named(body, "Round to nearest even. A NaN becomes all ones.", rounded=rounded)
    size = bits(prim("abs", x))
    odd = bit_and(shr(size, 13), 1)
    normal = shr(add(sub(size, (112 << 23) - 0xFFF), odd), 13)
    subnormal = sub(bits(add(prim("abs", x), 0.5)), 126 << 23)
    huge = select(ne(x, x), const(0x7E00, size.dtype), 0x7C00)
    finite = select(lt(prim("abs", x), 2.0**-14), subnormal, normal)
    result = select(lt(prim("abs", x), 65536), finite, huge)
    body = convert(bit_or(result, bit_and(shr(bits(x), 16), 0x8000)), DataType.UInt16)
    comment = "Round to nearest even. Adding 0.5 rounds a subnormal in place."
    return _named(body, comment, size=size, normal=normal, subnormal=subnormal, huge=huge)


def _decode(value: Prim, types: Types) -> Expansion:
    wide = convert(value.operands[0], DataType.UInt32)
    if value.detail is DataType.BFloat16:
        return Expansion(bitcast(shl(wide, 16), DataType.Float))
    size = shl(bit_and(wide, 0x7FFF), 13)
    subnormal = bits(sub(bitcast(add(size, 113 << 23), DataType.Float), 2.0**-14))
    normal = add(size, select(lt(size, 31 << 23), const(112 << 23, size.dtype), 224 << 23))
    result = bit_or(select(lt(size, 1 << 23), subnormal, normal), shl(bit_and(wide, 0x8000), 16))
    return _named(bitcast(result, DataType.Float), size=size, subnormal=subnormal, normal=normal)


def _pack(value: Prim, types: Types) -> Expansion:
    (x,) = value.operands
    part, size = value.detail, value.dtype.itemsize
    assert isinstance(part, int)
    if types.isa != "avx2" or value.lanes not in (4, 8):
        return Expansion(
            prim("truncate", shr(x, 8 * size * part) if part else x, dtype=value.dtype)
        )
    ratio = x.dtype.itemsize // size
    pieces = bitcast(x, value.dtype)
    picks = range(part, pieces.lanes, ratio)
    if size == 4 or x.lanes == 4:
        return Expansion(shuffle(pieces, pieces, picks))
    # Within each 128-bit half first, since AVX2 moves nothing under 32 bits across them.
    packed = shuffle(pieces, pieces, [*picks[:4]] * ratio + [*picks[4:]] * ratio)
    groups = bitcast(packed, integer(4 * size, signed=False))
    body = bitcast(shuffle(groups, groups, (0, ratio)), value.dtype)
    return _named(body, pieces=pieces, halves=groups)


def _half_mask(value: Prim, types: Types) -> Expansion:
    (mask,) = value.operands
    if types.isa == "avx2":
        widened = convert(half(bitcast(mask, DataType.Int32), value.op), DataType.Int)
        return Expansion(bitcast(widened, DataType.Bool))
    first = 0 if value.op == "low" else value.lanes
    doubled = shuffle(mask, mask, [first + k // 2 for k in range(mask.lanes)])
    return Expansion(Prim(DataType.Bool, value.lanes, "bitcast", (doubled,), None))


def _join(value: Prim, types: Types) -> Expansion:
    low, high = value.operands
    if value.dtype is not DataType.Bool:
        return Expansion(shuffle(low, high, range(value.lanes)))
    low, high = (Prim(DataType.Float, value.lanes, "bitcast", (m,), None) for m in (low, high))
    return Expansion(
        Prim(DataType.Bool, value.lanes, "bitcast", (alternate(low, high, 0, types),), None)
    )


def _first_lanes(value: Prim, types: Types) -> Expansion:
    dtype = types.mask_lane(value.lanes)
    count = splat(convert(value.operands[0], dtype), value.lanes)
    return Expansion(lt(lane(dtype, value.lanes), count), "A mask of the first `count` lanes.")


_RULES: dict[str, Callable[[Prim, Types], Expansion | None]] = {
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), _round),
    **dict.fromkeys(("low", "high"), _half_mask),
    **dict.fromkeys(("div", "mod"), _divide),
    "select": _select,
    "select_if": _select_if,
    "zip": _zip,
    "abs": _abs,
    "ldexp": _ldexp,
    "mul_low": _mul_low,
    "truncate": _truncate,
    "convert": _convert,
    "narrow": _narrow,
    "encode": _encode,
    "decode": _decode,
    "pack": _pack,
    "join": _join,
    "first_lanes": _first_lanes,
}
