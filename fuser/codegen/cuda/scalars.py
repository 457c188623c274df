"""How CUDA spells each primitive on scalars. Vectors apply these to one lane after another."""

from __future__ import annotations

from collections.abc import Callable

from fuser.codegen.cuda.unit import Unit
from fuser.codegen.definitions import fill
from fuser.codegen.printer import Show
from fuser.codegen.syntax import (
    OPERATORS,
    Code,
    call,
    cast,
    constant,
    infix,
    prefix,
    suffix,
    ternary,
)
from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.kernel.expressions import Const, Prim

_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_FLOAT_FUNCTIONS = ("fma", "abs", "sqrt", "floor", "ceil", "trunc", "rint", "libm")
_BODIES = {
    "min": "return a < b ? a : b;",
    "max": "return a > b ? a : b;",
    "floor_div": "return b == 0 ? 0 : a / b - (a % b < 0);",
    "ceil_div": "return b == 0 ? 0 : a / b + (a % b > 0);",
}
_OF_CLUSTER = {
    "cluster_index": "blockIdx.x >> (31 - __clz(cluster_size()))",
    "cluster_count": "gridDim.x >> (31 - __clz(cluster_size()))",
    "cluster_rank": "blockIdx.x & (cluster_size() - 1)",
}


def wraps(value: Prim) -> bool:
    """Whether this is arithmetic on data whose overflow C++ leaves undefined."""
    signed = value.dtype in (DataType.Int32, DataType.Int)
    return signed and value.op in ("add", "sub", "mul", "neg", "shl")


def _within_width(amount: Code, dtype: DataType) -> Code:
    """A lane whose result is not selected may shift by any amount."""
    return infix(amount, "&", Code(str(8 * dtype.itemsize - 1)))


class Scalars:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def constant(self, value: Const) -> Code:
        code = constant(value.value, value.dtype, self._define_special)
        if code.text in ("INT32_MIN", "INT64_MIN"):
            largest = "0x7fffffff" if "32" in code.text else "0x7fffffffffffffffll"
            self._macro(code.text, f"(-{largest} - 1)")
        return code

    def _define_special(self, name: str) -> None:
        self._macro(name, f"__int_as_float({'0x7fc00000' if name == 'NAN' else '0x7f800000'})")

    def primitive(self, value: Prim, show: Show) -> Code:
        op, dtype = value.op, value.dtype
        if op == "builtin":
            return self._builtin(str(value.detail))
        if op in ("convert", "bitcast", "narrow"):
            return self._conversion(value, show(value.operands[0]))
        codes = [show(operand) for operand in value.operands]
        if op in ("splat", "any"):
            return codes[0]
        if op == "select":
            return ternary(*codes)
        if op in ("ex2", "rcp"):
            body = fill("cuda/approximate.j2", op=op)
            return call(self._unit.define(f"{op}_f32", "float", {"x": "float"}, body), *codes)
        if op == "unlikely":
            return call("__builtin_expect", codes[0], 0)
        if op == "mul_low":
            a, b = (cast("uint32_t", code) for code in codes)
            return infix(cast("uint64_t", a), "*", b)
        if op in _FLOAT_FUNCTIONS and dtype.is_float:
            name = {"abs": "fabs", "libm": value.detail}.get(op, op)
            return call(f"{name}{'f' if dtype is DataType.Float else ''}", *codes)
        return self._operator(value, codes) or call(self._helper(value), *codes)

    def decode(self, bits: Code, dtype: DataType) -> Code:
        """An element of memory, in its compute type."""
        if dtype is DataType.Bool:
            return infix(bits, "!=", Code("0"))
        if dtype is DataType.Half:
            self._libdevice("float __nv_half2float(unsigned short)")
            return call("__nv_half2float", bits)
        if dtype is DataType.BFloat16:
            body = "return __int_as_float((uint32_t)x << 16);"
            parameters = {"x": self._unit.name(dtype)}
            return call(self._unit.define("f32_from_bf16", "float", parameters, body), bits)
        return bits

    def encode(self, value: Code, dtype: DataType) -> Code:
        """A value as memory holds it. Floats round to nearest, and integers wrap."""
        if dtype is DataType.Half:
            self._libdevice("unsigned short __nv_float2half_rn(float)")
            return call("__nv_float2half_rn", value)
        if dtype is DataType.BFloat16:
            return cast(self._unit.name(dtype), self.pair(value, Code("0"), dtype))
        return value if dtype.compute is dtype else cast(self._unit.name(dtype), value)

    def pair(self, low: Code, high: Code, dtype: DataType) -> Code:
        """Two floats, rounded to a 16-bit type, in one word."""
        if dtype is DataType.Half:
            self._libdevice("unsigned short __nv_float2half_rn(float)")
        form = suffix(dtype, 1)
        parameters, body = {"low": "float", "high": "float"}, fill("cuda/pair.j2", format=form)
        return call(self._unit.define(f"pair_{form}", "uint32_t", parameters, body), low, high)

    def _builtin(self, name: str) -> Code:
        if name not in _OF_CLUSTER:
            return Code(name)
        note = "A power of two."
        self._unit.define("cluster_size", "unsigned", {}, fill("cuda/cluster_size.j2"), note)
        return call(self._unit.define(name, "unsigned", {}, f"return {_OF_CLUSTER[name]};"))

    def _macro(self, name: str, text: str) -> None:
        """One that nvcc's headers may have defined."""
        self._unit.definitions.declare(f"#ifndef {name}\n#define {name} {text}\n#endif")

    def _libdevice(self, prototype: str) -> None:
        self._unit.definitions.declare(f'extern "C" __device__ {prototype};')

    def _conversion(self, value: Prim, x: Code) -> Code:
        source, dtype = value.operands[0].dtype, value.dtype
        if value.op == "narrow":
            assert isinstance(value.detail, DataType)
            if value.detail is DataType.BFloat16:
                return call("__int_as_float", self.pair(Code("0"), x, value.detail))
            return self.decode(self.encode(x, value.detail), value.detail)
        if value.op == "bitcast" and dtype.is_float != source.is_float:
            single = dtype.itemsize == 4
            if dtype.is_float:
                return call("__int_as_float" if single else "__longlong_as_double", x)
            x = call("__float_as_int" if single else "__double_as_longlong", x)
            if not dtype.is_unsigned:
                return x
        if dtype is DataType.Bool:
            return infix(x, "!=", Code("0"))
        return cast(self._unit.name(dtype), x)

    def _operator(self, value: Prim, codes: list[Code]) -> Code | None:
        op, first, last = value.op, value.operands[0], value.operands[-1]
        if wraps(value):
            return None
        if op in ("neg", "not"):
            return prefix(
                {"neg": "-", "not": "!" if first.dtype is DataType.Bool else "~"}[op], *codes
            )
        if op not in OPERATORS:
            return None
        # An Index is divided only by the extent of a loop that is running.
        is_safe = first.dtype is DataType.Index or (isinstance(last, Const) and last.value > 0)
        if op in ("div", "mod") and first.dtype.is_integer and not is_safe:
            return None
        left, right = codes
        if op in ("shl", "shr") and not isinstance(last, Const):
            right = _within_width(right, first.dtype)
        if op == "shr" and first.dtype is DataType.Int and isinstance(first, Const | Prim):
            left = cast("int64_t", left)  # a small constant, or a choice of two, is an int
        symbol = _LOGICAL.get(op) if first.dtype is DataType.Bool else None
        return infix(left, symbol or OPERATORS[op], right)

    def _helper(self, value: Prim) -> str:
        op, dtype, unit = value.op, value.dtype, self._unit
        kind = unit.name(dtype)
        names = ("x", "shifted") if op == "ldexp" else "abc"[: len(value.operands)]
        name = op if dtype is DataType.Index else f"{op}_{suffix(dtype, 1)}"
        name = {"min": "lesser", "max": "greater"}.get(name, name)
        return unit.define(name, kind, dict.fromkeys(names, kind), _body(value, kind))


def _body(value: Prim, kind: str) -> str | Callable[[], str]:
    op, dtype = value.op, value.dtype
    unsigned = f"u{kind}"
    if op in _BODIES:
        return _BODIES[op]
    if wraps(value):
        if op == "neg":
            return f"return -({unsigned})a;"
        right = f"({_within_width(Code('b'), dtype)})" if op == "shl" else "b"
        return f"return ({unsigned})a {OPERATORS[op]} {right};"
    if op in ("div", "mod") and dtype.is_unsigned:
        return f"return b == 0 ? 0 : a {OPERATORS[op]} b;"
    if op == "div":
        return f"return b == 0 ? 0 : b == -1 ? ({kind})-({unsigned})a : a / b;"
    if op == "mod":
        return "return b == 0 || b == -1 ? 0 : a % b;"
    if op == "gcd":
        return lambda: fill("gcd.j2", type=kind)
    if op == "ldexp":
        return lambda: fill("cuda/ldexp.j2", single=dtype is DataType.Float)
    raise InternalError(f"CUDA has no primitive {op} on {dtype!r}")
