"""The bodies of helpers that are one instruction.

x86 has builtins that need no header. NEON's differ from one compiler to the next, and its header
is slow to compile, so there an instruction is inline assembly.
"""

from __future__ import annotations

from fuser.codegen.c.types import Types
from fuser.codegen.definitions import fill
from fuser.codegen.syntax import listed, literal
from fuser.dtypes import DataType
from fuser.kernel.expressions import Prim, Symbol
from fuser.ops.formats import FORMATS

# The immediates of x86's rounding instructions, with bit 3 set so as to raise no exception.
_ROUNDING = {"rint": 8, "floor": 9, "ceil": 10, "trunc": 11}
# AVX-512's operand for "round as usual".
_USUAL = 4
_NEON = {"sqrt": "fsqrt", "rint": "frintn", "floor": "frintm", "ceil": "frintp", "trunc": "frintz"}


def x86(name: str, *arguments: object) -> str:
    return f"__builtin_ia32_{name}({listed(arguments)})"


def width(size: int) -> str:
    """How the name of an x86 builtin gives its vectors' size."""
    return "" if size <= 16 else str(8 * size)


def mask_bits(types: Types, mask: str, lanes: int) -> str:
    """On x86, an integer with a bit for each lane of a mask."""
    narrow = types.register == 4 * lanes
    if types.isa == "avx512":
        vector = types.builtin(4 if narrow else 8, 64)
        return x86("cvtd2mask512" if narrow else "cvtq2mask512", f"({vector}){mask}")
    vector = types.name(DataType.Float if narrow else DataType.Double, lanes)
    return x86(f"movmskp{'s' if narrow else 'd'}{width(types.register)}", f"({vector}){mask}")


def instruction(value: Prim, types: Types) -> str | None:
    """The body of a helper for `value`, whose operands are that helper's parameters."""
    names = [operand.name for operand in value.operands if isinstance(operand, Symbol)]
    if value.detail is DataType.Half and value.op != "narrow":
        return None if types.isa == "sse2" else _half(value, types, names[0])
    if value.lanes == 1 and value.op != "any":
        return None
    if types.isa == "neon":
        return _neon(value, types, names)
    choices = _x86_float(value, types, names) if value.dtype.is_float else {}
    choices = choices or _x86_other(value, types, names)
    if len(choices) > 1:
        return fill("c/choice.j2", choices=list(choices.items()))
    return f"return {choices['']};" if choices else None


def _x86_float(value: Prim, types: Types, names: list[str]) -> dict[str, str]:
    """Spellings, each under the preprocessor condition that it needs. The last has none."""
    op, size = value.op, types.size(value.dtype, value.lanes)
    if size < 16:
        return {}
    kind = "ps" if value.dtype is DataType.Float else "pd"
    sized = kind + width(size)
    # Newer versions of Clang replace some x86 builtins with these.
    portable = {
        f"__has_builtin(__builtin_elementwise_{op})": f"__builtin_elementwise_{op}({listed(names)})"
    }
    if op in ("min", "max", "sqrt"):
        choices = portable if op == "sqrt" else {}
        if size < 64:
            return choices | {"": x86(op + sized, *names)}
        return choices | {
            "defined(__clang__)": x86(op + sized, *names, _USUAL),
            "": x86(f"{op}{sized}_mask", *names, names[0], -1, _USUAL),
        }
    if types.isa == "sse2":
        return {}
    if op == "fma":
        if size < 64:
            return portable | {"": x86(f"vfmadd{sized}", *names)}
        return {"": x86(f"vfmadd{sized}_mask", *names, -1, _USUAL)}
    if op in _ROUNDING:
        if size < 64:
            return {"": x86(f"round{sized}", *names, _ROUNDING[op])}
        return {"": x86(f"rndscale{kind}_mask", *names, _ROUNDING[op], *names, -1, _USUAL)}
    if op == "ldexp" and types.isa == "avx512":
        rounding = [_USUAL] if size == 64 else []
        form = FORMATS[value.dtype]
        n = f"{names[1]} - {literal(form.rounder + 2 * form.bias, value.dtype)}"
        return {"": x86(f"scalef{sized}_mask", names[0], n, names[0], -1, *rounding)}
    return {}


def _x86_other(value: Prim, types: Types, names: list[str]) -> dict[str, str]:
    source, size = value.operands[0], types.size(value.dtype, value.lanes)
    if value.op == "any":
        return {"": f"{mask_bits(types, names[0], source.lanes)} != 0"}
    if value.op == "select" and types.isa == "avx2" and size == 32 and value.lanes <= 8:
        real = DataType.Float if value.lanes == 8 else DataType.Double
        to_real = f"({types.name(real, value.lanes)})"
        mask, a, b = names
        name = "blendvps256" if value.lanes == 8 else "blendvpd256"
        if value.dtype is real:
            return {"": x86(name, b, a, to_real + mask)}
        return {"": f"({types.of(value)})" + x86(name, to_real + b, to_real + a, to_real + mask)}
    if value.op == "mul_low":
        a, b = (f"({types.builtin(4, size)}){name}" for name in names)
        result = f"({types.of(value)})"
        if size < 64:
            return {"": result + x86(f"pmuludq{8 * size}", a, b)}
        return {
            "defined(__clang__)": result + x86("pmuludq512", a, b),
            "": result + x86("pmuludq512_mask", a, b, f"({types.builtin(8, size)}){{0}}", -1),
        }
    if value.op == "truncate" and (source.dtype.itemsize, value.dtype.itemsize, size) == (4, 1, 16):
        operands = f"({types.builtin(4, 64)}){names[0]}", f"({types.builtin(1, 16)}){{0}}"
        return {"": f"({types.of(value)})" + x86("pmovdb512_mask", *operands, -1)}
    to_int32 = (value.op, source.dtype, value.dtype) == ("convert", DataType.Float, DataType.Int32)
    if to_int32 and size == 64:
        return {"": x86("cvttps2dq512_mask", *names, f"({types.of(value)}){{0}}", -1, _USUAL)}
    if to_int32 and size >= 16:
        return {"": x86(f"cvttps2dq{width(size)}", *names)}
    return {}


def _neon(value: Prim, types: Types, names: list[str]) -> str | None:
    shape = f".{value.lanes}{'s' if value.dtype.itemsize == 4 else 'd'}"
    if value.op == "any":
        halves = f"(({types.name(DataType.UInt64, 2)}){names[0]})"
        return f"return ({halves}[0] | {halves}[1]) != 0;"
    if value.op == "fma":
        a, b, c = names
        text = f"fmla %0{shape}, %1{shape}, %2{shape}"
        return f'__asm__("{text}" : "+w"({c}) : "w"({a}), "w"({b}));\nreturn {c};'
    if (value.op, value.operands[0].dtype, value.dtype) == (
        "convert",
        DataType.Float,
        DataType.Double,
    ):
        return _assembly("fcvtl %0.2d, %1.2s", types.of(value), names[0])
    if value.op == "mul_low":
        a, b = (f"__builtin_convertvector({n}, {types.name(DataType.UInt32, 2)})" for n in names)
        return _assembly("umull %0.2d, %1.2s, %2.2s", types.of(value), a, b)
    if value.op in ("fmin", "fmax"):
        return _assembly(f"{value.op} %0{shape}, %1{shape}, %2{shape}", types.of(value), *names)
    if (value.op, value.dtype.itemsize, value.lanes) == ("truncate", 1, 4):
        narrow = "xtn %0.4h, %1.4s; xtn %0.8b, %0.8h"
        return _assembly(narrow, types.of(value), *names)
    if value.op in _NEON:
        return _assembly(f"{_NEON[value.op]} %0{shape}, %1{shape}", types.of(value), names[0])
    return None


def _assembly(text: str, result: str, *operands: str, registers: str = "w") -> str:
    inputs = listed(f'"{registers}"({operand})' for operand in operands)
    return fill("c/assembly.j2", text=text, result=result, inputs=inputs, registers=registers)


def _half(value: Prim, types: Types, x: str) -> str | None:
    """Conversions to and from float16, which take at least four lanes."""
    lanes, decoding = value.lanes, value.op == "decode"
    if lanes < 4:
        return None
    if types.isa == "neon":
        text = "fcvtl %0.4s, %1.4h" if decoding else "fcvtn %0.4h, %1.4s"
        return _assembly(text, types.of(value), x)
    shorts = types.name(DataType.Int16, max(lanes, 8))
    masked = "_mask" if lanes == 16 else ""
    if decoding:
        source = f"({shorts}){x}" if lanes > 4 else f"({shorts}){{{x}[0], {x}[1], {x}[2], {x}[3]}}"
        if not masked:  # newer versions of Clang have no builtin for this
            return _assembly("vcvtph2ps %1, %0", types.of(value), source, registers="x")
        zeros = f"({types.of(value)}){{0}}"
        return f"return {x86('vcvtph2ps512_mask', source, zeros, -1, _USUAL)};"
    rest = [f"({shorts}){{0}}", -1] if masked else []
    result = x86(f"vcvtps2ph{width(4 * lanes)}{masked}", x, 0, *rest)
    if lanes == 4:
        result = f"__builtin_shufflevector({result}, ({shorts}){{0}}, 0, 1, 2, 3)"
    return f"return ({types.of(value)}){result};"
