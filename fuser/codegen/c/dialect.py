"""How C spells a kernel's values: with an operator where it has one, else with a helper."""

from __future__ import annotations

import re

from fuser.codegen.c.expansions import bitcast, first_lanes, goes_through_double, half
from fuser.codegen.c.helpers import Helpers
from fuser.codegen.c.memory import Accesses, pointer
from fuser.codegen.c.transposes import transpose
from fuser.codegen.c.types import Types, storage
from fuser.codegen.definitions import Definitions, fill
from fuser.codegen.printer import Show
from fuser.codegen.syntax import (
    OPERATORS,
    Code,
    call,
    cast,
    constant,
    infix,
    listed,
    plus,
    postfix,
    prefix,
    ternary,
)
from fuser.dtypes import DataType
from fuser.kernel.expressions import Apply, Const, Expr, Function, Load, Memory, Prim, Space
from fuser.kernel.primitives import COMPARISONS, add, const, extract, mul, ne, prim, select, splat
from fuser.kernel.statements import Effect, Fail, Poll, Prefetch, Store, Transpose
from fuser.targets import Cpu

_KEYWORDS = (
    "alignas alignof asm auto bool break case char const constexpr continue default do double else "
    "enum extern false float for goto if inline int linux long nullptr register restrict return "
    "short signed sizeof static struct switch true typedef typeof union unix unsigned void "
    "volatile while INFINITY INLINE NAN failure scratch floor_div ceil_div read_bytes read_channel "
    "watch fuel fail is_stopped STOPPED fuser_watch"
)
# Besides the keywords: the names of types, of helpers and of <stdint.h>'s macros.
_RESERVED = re.compile(
    _KEYWORDS.replace(" ", "|")
    + r"|\w+_(t|MIN|MAX|WIDTH)|(mask|first_of_)\d+|\w+x\d+(_\d+)?|\w+_(b?[fiu]\d\d?|bool)(_\d+)?"
)
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
# These keep the lanes that their operands have.
_UNSPLATTED = ("splat", "any", "first_lanes", "low", "high", "join")


class C:
    reserved = _RESERVED
    unrolls_unasked = False

    def __init__(self, cpu: Cpu) -> None:
        self.definitions = Definitions()
        self.types = Types(cpu, self.definitions)
        self.helpers = Helpers(self, self.types, self.definitions)
        self.accesses = Accesses(self.types, self.helpers)
        # Whether an index check, and a poll, have been printed since these were last cleared.
        self.checked = self.polled = False

    def type_name(self, dtype: DataType, lanes: int) -> str:
        return self.types.name(dtype, lanes)

    def function_name(self, function: Function) -> str:
        return self.helpers.function(function)

    def unroll(self, trips: int) -> str:
        return f"#pragma GCC unroll {trips}"

    def scratch(self, memory: Memory, name: str, offset: Code) -> str:
        element = self.types.name(storage(memory.dtype))
        if memory.space is Space.LOCAL:
            return f"{element} {name}[{offset}];"
        start = Code("scratch") if offset.text == "0" else infix(Code("scratch"), "+", offset)
        return f"{element} *const {name} = {cast(f'{element} *', start)};"

    def stop(self, statement: Fail | Poll, show: Show) -> str:
        self.definitions.declare(fill("c/watch.j2"))
        if isinstance(statement, Poll):
            self.polled = True
            name = self.definitions.helper("is_stopped", lambda _: fill("c/is_stopped.j2"))
            return f"if ({name}(watch, &fuel, {show(statement.steps)})) return STOPPED;"
        name = self.definitions.helper("fail", lambda _: fill("c/fail.j2"))
        values = listed([*map(show, statement.values), 0, 0, 0, 0][:4])
        if statement.code is None:
            return f"if (failure) return {name}(watch, failure, {values});" * self.checked
        return f"return {name}(watch, {statement.code}, {values});"

    def load(self, value: Load, show: Show) -> Code:
        return self.accesses.load(value, show)

    def effect(self, statement: Store | Prefetch | Transpose | Effect, show: Show) -> str:
        assert not isinstance(statement, Effect)
        if isinstance(statement, Store):
            return self.accesses.store(statement, show)
        if isinstance(statement, Transpose):
            return transpose(statement, show, self.types, self.helpers)
        return f"__builtin_prefetch({pointer(statement.memory, statement.offset, show)});"

    def constant(self, value: Const) -> Code:
        code = constant(value.value, value.dtype, self._define_special)
        # A vector's lanes are long, and Clang will not narrow a long long to that.
        return Code(code.text.replace("ll", "l"), code.operator)

    def _define_special(self, name: str) -> None:
        builtin = 'nanf("")' if name == "NAN" else "inff()"
        self.definitions.declare(f"#define {name} __builtin_{builtin}")

    def primitive(self, value: Prim, show: Show) -> Code:
        simpler = self._simpler(value)
        if simpler is not None:
            return show(simpler)
        code = self._rearrange(value, show)
        if code is None and not self.types.has_pair(value):
            code = self._operator(value, show) or self._builtin(value, show)
        if code is not None:
            return code
        operands = value.operands
        if value.op not in _UNSPLATTED:
            operands = tuple(splat(operand, value.lanes) for operand in operands)
        name = self.helpers.primitive(
            Prim(value.dtype, value.lanes, value.op, operands, value.detail)
        )
        if value.op == "check_index":
            self.checked = True
            return call(name, *map(show, operands), value.detail, "&failure")
        return call(name, *map(show, operands))

    def _is_pair(self, value: Expr) -> bool:
        return self.types.is_pair(value.dtype, value.lanes)

    def _simpler(self, value: Prim) -> Expr | None:
        """The same value as another primitive, or as none."""
        dtype, lanes, types = value.dtype, value.lanes, self.types
        match value.op, value.operands:
            case ("convert" | "bitcast" | "splat" | "any" | "extract", (x,)) if (
                x.lanes == lanes and types.of(x) == types.of(value)
            ):
                return x
            case "convert", (x,) if dtype is DataType.Bool:
                return ne(x, 0)
            case "convert", (x,) if lanes > 1 and x.dtype is DataType.Bool:
                return select(x, const(1, dtype), 0)
            case "convert", (x,) if lanes > 1 and dtype.is_integer and x.dtype.is_integer:
                if dtype.itemsize == x.dtype.itemsize:
                    return bitcast(x, dtype)
                if dtype.itemsize < x.dtype.itemsize and not self._is_pair(x):
                    return prim("pack", x, dtype=dtype, detail=0)
            case "bitcast", (Prim(op="bitcast") as x,):
                return Prim(dtype, lanes, "bitcast", x.operands, None)
            case "select", (mask, Const(value=-1), Const(value=0)) if mask.lanes > 1:
                if dtype is types.mask_lane(lanes):
                    return bitcast(mask, dtype)
            case "select", (Prim(op="eq" | "ne" | "lt" | "le") as test, a, b):
                # The halves of a pair need not join their masks, only to part them again.
                if self._is_pair(value) and test.lanes > 1 and test.operands[0].dtype is dtype:
                    return Prim(dtype, lanes, "select_if", (*test.operands, a, b), test.op)
            case "shuffle", (a, b) if types.isa == "avx2" and dtype.itemsize == 8:
                if value.detail in ((0, 4, 1, 5), (2, 6, 3, 7)) and a.lanes == b.lanes == 4:
                    return prim("zip", a, b, detail=int(value.detail != (0, 4, 1, 5)))
            case "lt", (Prim(op="lane") as x, Prim(op="convert", lanes=1, operands=(count,))):
                if x.dtype is types.mask_lane(lanes) and count.dtype is DataType.Index:
                    return first_lanes(count, lanes)
            case "extract", (x,) if self._is_pair(x) and isinstance(value.detail, int):
                upper, number = divmod(value.detail, x.lanes // 2)
                return extract(half(x, "high" if upper else "low"), number)
            case "fma", (a, b, c) if types.isa == "sse2" or not dtype.is_float:
                return add(mul(a, b), c)
            case "add", (x, Const(value=number)) if -(2**31) < number < 0:
                return Prim(dtype, lanes, "sub", (x, const(-number, dtype)), None)
            case "min" | "max", (Const(value=bound), _) if types.isa == "neon" and dtype.is_float:
                # NEON's own keep a NaN on either side and order the zeros, which is then the same.
                if lanes > 1 and abs(bound) > 0:
                    return Prim(dtype, lanes, f"f{value.op}", value.operands, None)
            case "min" | "max", (a, b) if dtype is DataType.Bool:
                return prim("and" if value.op == "min" else "or", a, b)
        return None

    def _rearrange(self, value: Prim, show: Show) -> Code | None:
        """Primitives that only move lanes about, where they need no helper."""
        op, operands = value.op, value.operands
        if op == "select" and operands[0].lanes == 1 and not _may_pass_for_extreme(value):
            then, otherwise = (splat(operand, value.lanes) for operand in operands[1:])
            typed = self._typed(then, show) if isinstance(otherwise, Const) else show(then)
            return ternary(show(operands[0]), typed, show(otherwise))
        if op == "extract":
            lane = postfix(show(operands[0]), f"[{value.detail}]")
            return infix(lane, "!=", Code("0")) if value.dtype is DataType.Bool else lane
        if op in ("low", "high") and self._is_pair(operands[0]):
            return postfix(show(operands[0]), ".lo" if op == "low" else ".hi")
        if op in ("low", "high") and value.dtype is not DataType.Bool:
            first = 0 if op == "low" else value.lanes
            whole = show(operands[0])
            return call("__builtin_shufflevector", whole, whole, *range(first, first + value.lanes))
        if op == "join" and self._is_pair(value):
            return Code(f"({self.types.of(value)}){{{listed(map(show, operands))}}}")
        if self._is_pair(value):
            return None
        if op == "lane":
            return Code(f"({self.types.of(value)}){{{listed(range(value.lanes))}}}")
        if op == "shuffle":
            assert isinstance(value.detail, tuple)
            if operands[0] is operands[1] and operands[0].lanes == value.lanes:
                distance = value.detail[0]
                if value.detail == tuple(k ^ distance for k in range(value.lanes)):
                    return call(self.helpers.swap(value, distance), show(operands[0]))
            lanes = max(operand.lanes for operand in operands)
            a, b = (show(splat(o, value.lanes if lanes == 1 else lanes)) for o in operands)
            return call("__builtin_shufflevector", a, b, *value.detail)
        return None

    def _typed(self, value: Expr, show: Show) -> Code:
        """Print a value so that it has its own type in C, even if it is a small constant."""
        code = show(value)
        is_bare = value.dtype.itemsize == 8 and re.fullmatch(r"-?(\d+|0x[\da-f]+)", code.text)
        return Code(code.text + "l", code.operator) if is_bare else code

    def _operator(self, value: Prim, show: Show) -> Code | None:
        op, operands = value.op, value.operands
        is_scalar = value.lanes == 1
        if op == "neg":
            return prefix("-", self._typed(operands[0], show))
        if op == "not":
            is_logical = is_scalar and value.dtype is DataType.Bool
            return prefix("!" if is_logical else "~", self._typed(operands[0], show))
        if op not in OPERATORS:
            return None
        a, b = operands
        symbol = OPERATORS[op]
        if a.dtype is DataType.Bool:
            a, b = splat(a, value.lanes), splat(b, value.lanes)
            if is_scalar and op in ("and", "or", "xor"):
                symbol = "!=" if op == "xor" else 2 * symbol
            elif not is_scalar and op in ("lt", "le"):
                a, b = b, a  # true is -1
        if op in ("div", "mod") and not a.dtype.is_float:
            if not (isinstance(b, Const) and b.value > 0):
                return None
        elif op in COMPARISONS and value.dtype is DataType.Bool:
            if not is_scalar and self.types.size(a.dtype, value.lanes) < self.types.register:
                return None
            if _is_foregone(a, b):
                return None
        elif op in ("shl", "shr"):
            a = splat(a, value.lanes)
            if op == "shl" and isinstance(a, Const) and not a.dtype.is_unsigned:
                return None
            if isinstance(b, Const):
                return infix(self._typed(a, show), symbol, Code(str(b.value)))
        needs_type = op in ("shl", "shr") or isinstance(b, Const)
        left, right = self._typed(a, show) if needs_type else show(a), show(b)
        if op == "add" and a.dtype is DataType.Index and not isinstance(a, Const):
            return plus(left, right)
        if op in COMPARISONS and left.text.startswith("!"):
            left = Code(f"({left})")
        return infix(left, symbol, right)

    def _builtin(self, value: Prim, show: Show) -> Code | None:
        """Casts, and the compiler's own functions on scalars."""
        op, x = value.op, value.operands[0]
        if op == "bitcast" and (value.lanes > 1 or (value.dtype.is_integer and x.dtype.is_integer)):
            return cast(self.types.of(value), show(x))
        if value.lanes > 1 or (op == "convert" and goes_through_double(value, self.types)):
            return None
        if op == "truncate" or (op == "convert" and (value.dtype.is_float or not x.dtype.is_float)):
            return cast(self.types.of(value), show(x))
        if op == "unlikely":
            return call("__builtin_expect", show(x), 0)
        rounds = op in _ROUNDINGS and self.types.isa != "sse2"
        if value.dtype.is_float and (rounds or op in ("fma", "sqrt", "abs", "libm")):
            name = {"abs": "fabs", "libm": value.detail}.get(op, op)
            single = "f" if value.dtype is DataType.Float else ""
            return call(f"__builtin_{name}{single}", *map(show, value.operands))
        return None


def _may_pass_for_extreme(choice: Prim) -> bool:
    """Whether Clang might take a scalar select for a maximum, which its helper prevents."""

    def behind(value: Expr) -> Expr:
        while isinstance(value, Prim) and value.op in ("convert", "not"):
            value = value.operands[0]
        return value

    # An arm that is also compared has two uses, and so a name.
    test, *arms = map(behind, choice.operands)
    if (
        choice.lanes > 1
        or not choice.dtype.is_float
        or any(isinstance(a, Prim | Apply | Load) for a in arms)
    ):
        return False
    return not isinstance(test, Prim) or (
        test.op in ("lt", "le") and test.operands[0].dtype.is_float
    )


def _is_foregone(a: Expr, b: Expr) -> bool:
    """Whether a compiler might warn that comparing these always gives one answer."""
    if a.dtype.is_float:
        return False
    limits = [v.value for v in (a, b) if isinstance(v, Const)]
    return (
        a is b
        or (bool(limits) and a.dtype is DataType.Bool)
        or (a.dtype.is_unsigned and 0 in limits)
    )
