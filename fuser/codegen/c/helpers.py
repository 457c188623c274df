"""The small functions that a C kernel calls, each written when it is first needed."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Hashable, Mapping

from fuser.codegen.c.expansions import any_lane, bitcast, by_halves, expand, half
from fuser.codegen.c.instructions import instruction
from fuser.codegen.c.types import Types
from fuser.codegen.definitions import Definitions, fill
from fuser.codegen.placement import place_function
from fuser.codegen.printer import Dialect, Printer, Verbatim
from fuser.codegen.syntax import COLUMNS, Code, call, comment, listed, suffix, wrapped
from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.kernel.expressions import Expr, Function, Prim, Symbol
from fuser.kernel.primitives import both, const, extract, lt, negate, select, splat

_PARAMETERS = {
    "select": ("mask", "a", "b"),
    "select_if": ("x", "y", "a", "b"),
    "any": ("mask",),
    "first_lanes": ("count",),
    "ldexp": ("x", "shifted"),
    "join": ("lo", "hi"),
    "check_index": ("index", "size", "active"),
}
# For signed and for unsigned integers. C's own operators trap on x / 0 and on MIN / -1.
_DIVISIONS = {
    "div": ("b == 0 ? 0 : b == -1 ? -a : a / b", "b == 0 ? 0 : a / b"),
    "mod": ("b == 0 || b == -1 ? 0 : a % b", "b == 0 ? 0 : a % b"),
    "floor_div": ("b == 0 ? 0 : a / b - (a % b < 0)", "b == 0 ? 0 : a / b"),
    "ceil_div": ("b == 0 ? 0 : a / b + (a % b > 0)", "b == 0 ? 0 : a / b + (a % b > 0)"),
}


def verbatim(text: str | Code, dtype: DataType, lanes: int = 1) -> Expr:
    return Verbatim(dtype, lanes, text if isinstance(text, Code) else Code(text))


def braces(type_name: str, items: list[str]) -> str:
    """A compound literal, for a `return` statement."""
    return f"({type_name}){{{wrapped(items, COLUMNS - 28)}}}"


class Helpers:
    def __init__(self, dialect: Dialect, types: Types, definitions: Definitions) -> None:
        self._dialect = dialect
        self._types = types
        self._definitions = definitions
        self.text = Printer(dialect, ()).show

    def define(
        self,
        name: str,
        result: str,
        parameters: Mapping[str, str],
        body: Callable[[], str],
        note: str = "",
        key: Hashable = None,
        *,
        inline: bool = True,
    ) -> str:
        """`parameters` maps each name to its type. Gives the name to call."""

        def write(unique: str) -> str:
            return self._lay_out(unique, result, parameters, body(), note, inline)

        return self._definitions.helper(name, write, key)

    def function(self, function: Function) -> str:
        typed = function.parameters[0] if function.parameters else function.body
        name = f"{function.name}_{suffix(typed.dtype, typed.lanes)}"
        return self._definitions.helper(name, lambda n: self._print(n, function), function)

    def primitive(self, value: Prim) -> str:
        """The helper for a primitive whose operands have all the lanes that they need."""
        signature = (value.op, value.detail if value.op != "check_index" else None)
        return self._definitions.helper(_name(value), lambda n: self._write(n, value), signature)

    def swap(self, value: Expr, distance: int) -> str:
        """The helper that gives lane k of a vector to lane k ^ distance."""
        lanes, vector = value.lanes, self._types.of(value)
        verb = "reverse" if distance == lanes - 1 > 1 else f"swap{distance}"
        picks = listed(k ^ distance for k in range(lanes))
        body = f"return __builtin_shufflevector(x, x, {picks});"
        return self.define(
            f"{verb}_{suffix(value.dtype, lanes)}", vector, {"x": vector}, lambda: body
        )

    def _lay_out(
        self,
        name: str,
        result: str,
        parameters: Mapping[str, str],
        body: str,
        note: str,
        inline: bool = True,
    ) -> str:
        self._definitions.declare("#define INLINE static inline __attribute__((always_inline))")
        head = f"{'INLINE' if inline else 'static'} {result} {name}"
        declared = [f"{c}{'' if c.endswith('*') else ' '}{n}" for n, c in parameters.items()]
        return fill(
            "c/helper.j2",
            comments=[comment(line) for line in textwrap.wrap(note, 96)],
            head=head,
            parameters=wrapped(declared, COLUMNS - len(f"{head}() {{")) or "void",
            body="\n".join(s if s.startswith("#") else f"    {s}" for s in body.split("\n")),
        )

    def _print(self, name: str, function: Function, prelude: str = "") -> str:
        statements, result = place_function(function, self._types.has_pair)
        printer = Printer(self._dialect, function.parameters)
        printer.block(statements, result=result)
        lines = [f"(void){printer.names[p]};" for p in function.parameters if p not in printer.used]
        lines += [line.text.removeprefix("    ") for line in printer.lines]
        parameters = {printer.names[p]: self._types.of(p) for p in function.parameters}
        result_type = self._types.of(result)
        return self._lay_out(
            name, result_type, parameters, prelude + "\n".join(lines), function.comment
        )

    def _write(self, name: str, use: Prim) -> str:
        """Prefer an instruction, then other primitives, and last a loop over the lanes."""
        types = self._types
        names = _PARAMETERS.get(use.op, "x" if len(use.operands) == 1 else "abc")
        symbols = tuple(Symbol(o.dtype, o.lanes, n) for o, n in zip(use.operands, names))  # noqa: B905
        value = Prim(use.dtype, use.lanes, use.op, symbols, use.detail)
        parameters = {symbol.name: types.of(symbol) for symbol in symbols}
        operands = [verbatim(symbol.name, symbol.dtype, symbol.lanes) for symbol in symbols]
        if value.op == "check_index":
            parameters |= {"code": "int32_t", "failure": "int32_t *"}
            return self._lay_out(name, types.of(value), parameters, self._check(*operands), "")
        has_pair = types.has_pair(value)
        body = None if has_pair else instruction(value, types) or self._plain(value, operands)
        prelude = ""
        if value.op == "select" and value.dtype.is_float and not has_pair:
            registers = {"neon": "w", "avx512": "v"}.get(types.isa, "x")
            if registers != "w" and value.lanes > 1 and types.size(value.dtype, value.lanes) < 16:
                registers = "m"  # x86 has no register for half a vector
            prelude = fill("c/hidden_arm.j2", registers=registers) + "\n"
        if body is None:
            expansion = by_halves(value) if has_pair else expand(value, types)
            if expansion is not None:
                return self._print(name, Function(name, symbols, *expansion), prelude)
            body = self._each_lane(value, operands)
        return self._lay_out(name, types.of(value), parameters, prelude + body, "")

    def _plain(self, value: Prim, operands: list[Expr]) -> str | None:
        """Bodies that need C's own syntax."""
        op, lanes, result = value.op, value.lanes, self._types.of(value)
        x = operands[0]
        if op == "splat":
            if value.dtype is DataType.Bool:
                bits = 8 * min(4, self._types.mask_lane(lanes).itemsize)
                return f"return ({result}){{0}} - (int{bits}_t)x;"
            return f"return {braces(result, ['x'] * lanes)};"
        if op == "select" and lanes == 1:
            return "return mask ? a : b;"
        if op == "bitcast":
            return f"return (union {{ {self._types.of(x)} from; {result} to; }}){{x}}.to;"
        if op in _DIVISIONS and lanes == 1:
            signed, unsigned = _DIVISIONS[op]
            return f"return {unsigned if value.dtype.is_unsigned else signed};"
        if op == "gcd" and lanes == 1:
            return fill("gcd.j2", type=result)
        if op == "shl" and lanes == 1:
            return f"return ({result})((uint64_t)a << b);"
        if op in ("truncate", "convert") and expand(value, self._types) is None:
            if value.dtype.itemsize <= x.dtype.itemsize:
                return f"return __builtin_convertvector(x, {result});"
            # Unlike __builtin_convertvector, this is one instruction under GCC.
            return f"return {braces(result, [f'x[{k}]' for k in range(lanes)])};"
        has_instruction = self._types.isa != "sse2"
        if op != "narrow" and value.detail is DataType.Half and has_instruction:
            padded = f"({self._types.name(x.dtype, 4)}){{{'x' if lanes == 1 else 'x[0], x[1]'}}}"
            four = Prim(value.dtype, 4, op, (verbatim(padded, x.dtype, 4),), value.detail)
            if lanes == 1:
                return f"return {self.text(extract(four, 0))};"
            wide = f"const {self._types.of(four)} four = {self.text(four)};"
            return f"{wide}\nreturn ({result}){{four[0], four[1]}};"
        return None

    def _each_lane(self, value: Prim, operands: list[Expr]) -> str:
        if value.lanes == 1:
            raise InternalError(f"C has no primitive {value.op} on {value.dtype!r}")
        scalars = [verbatim(f"{self.text(operand)}[k]", operand.dtype) for operand in operands]
        detail = None if value.detail == "each" else value.detail
        lane = self.text(Prim(value.dtype, 1, value.op, tuple(scalars), detail))
        return fill("c/each_lane.j2", type=self._types.of(value), lanes=value.lanes, value=lane)

    def _check(self, index: Expr, size: Expr, active: Expr) -> str:
        if self._types.is_pair(index.dtype, index.lanes):
            checked = []
            for which in ("low", "high"):
                parts = tuple(half(operand, which) for operand in (index, size, active))
                name = self.primitive(Prim(index.dtype, parts[0].lanes, "check_index", parts, None))
                checked.append(call(name, *map(self.text, parts), "code", "failure").text)
            return f"return {braces(self._types.of(index), checked)};"
        inside = verbatim("inside", DataType.Bool, index.lanes)
        failed = both(active, negate(inside))
        return fill(
            "c/check_index.j2",
            mask=self._types.of(inside),
            inside=self.text(lt(bitcast(index, DataType.UInt64), bitcast(size, DataType.UInt64))),
            failed=self.text(any_lane(failed) if failed.lanes > 1 else failed),
            result=self.text(select(inside, index, splat(const(0, index.dtype), index.lanes))),
        )


def _name(value: Prim) -> str:
    """As in min_f32x8, i32_from_f32x8 or ceil_div."""
    op, detail = value.op, value.detail
    if op in ("floor_div", "ceil_div"):
        return op
    if op == "first_lanes":
        return f"first_of_{value.lanes}"
    if op in ("splat", "lane", "join", "check_index"):
        return f"{op}_{suffix(value.dtype, value.lanes)}"
    source = value.operands[-1]
    given = suffix(
        detail if op == "decode" and isinstance(detail, DataType) else source.dtype, source.lanes
    )
    wanted = suffix(detail if op != "decode" and isinstance(detail, DataType) else value.dtype, 1)
    if op in ("convert", "decode", "encode"):
        return f"{wanted}_from_{given}"
    if op in ("truncate", "pack", "narrow", "bitcast"):
        return f"{op}_to_{wanted}_{given}" if op != "bitcast" else f"{wanted}_bits_{given}"
    if detail == "each" or op in ("select_if", "zip"):
        return f"{op}_{detail}_{given}"
    return f"{detail if op == 'libm' else op}_{given}"
