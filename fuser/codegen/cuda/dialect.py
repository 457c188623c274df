"""How CUDA spells a kernel's values. A vector op is a helper that maps the scalar op over lanes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from fuser.codegen.cuda.functions import library_name, own_body, scalar_form
from fuser.codegen.cuda.memory import Accesses
from fuser.codegen.cuda.scalars import Scalars
from fuser.codegen.cuda.unit import Unit
from fuser.codegen.definitions import fill
from fuser.codegen.placement import place_function
from fuser.codegen.printer import Printer, Show, Verbatim
from fuser.codegen.syntax import (
    OPERATORS,
    Code,
    call,
    cast,
    infix,
    listed,
    postfix,
    prefix,
    string,
    suffix,
    ternary,
)
from fuser.dtypes import DataType
from fuser.kernel.expressions import Apply, Const, Expr, Function, Join, Load, Memory, Prim, Space
from fuser.kernel.primitives import splat
from fuser.kernel.statements import Effect, Fail, Failure, Poll, Prefetch, Routine, Store, Transpose

_WORDS = (
    "alignas alignof and asm auto bitand bitor bool break case catch char class compl const "
    "constexpr continue default delete do double else enum explicit export extern false float for "
    "friend goto if inline int linux long mutable namespace new not nullptr operator or private "
    "protected public register requires return short signed sizeof static struct switch template "
    "this throw true try typedef typeid typename union unix unsigned using virtual void volatile "
    "while xor INFINITY INLINE LANE NAN Vec blockDim blockIdx gridDim threadIdx warpSize "
    "scratch shuffle lesser greater floor_div ceil_div row_mask check_index(_\\d+)? await_fetches "
    "stop fuel is_stopped fail(_\\d+)? "
    "cluster_(index|count|rank|size) atomic(Add|Max) (exp|log|tanh)f "
    "(fma|fabs|sqrt|floor|ceil|trunc|rint|fmod|pow|nextafter|lgamma|cbrt|erfc?|sin|cos|tan|hypot)f?"
)
# Besides those words: the names of types and of helpers.
_RESERVED = re.compile(
    _WORDS.replace(" ", "|") + r"|\w+_(t|MIN)|\w+x\d+(_\d+)?|\w+_(b?[fiu]\d\d?|bool)(_\d+)?"
)
_JOIN_NOTES = {
    "across_row": "The {} over a row's threads, for each of them.",
    "across_cluster": "The {} over a row's threads in all the blocks of a cluster.",
    "before_in_row": "The {} over the threads before this one in its row.",
    "down_column": "The {} over a column's threads, for the first of them.",
}
# These suit a block of any shape, all of whose threads get there.
_ANY_JOIN_NOTES = {
    "along_x": "The {} over the threads along x, for each of them.",
    "along_y": "The {} over the threads along y, for each of them.",
    "across_block": "The {} over the block's threads, for each of them.",
}


def _verbatim(text: str, dtype: DataType) -> Expr:
    return Verbatim(dtype, 1, Code(text))


def _unsplatted(value: Expr) -> Expr:
    return value.operands[0] if isinstance(value, Prim) and value.op == "splat" else value


class Cuda:
    reserved = _RESERVED
    unrolls_unasked = True

    def __init__(self, index_bits: int) -> None:
        self.unit = Unit(index_bits)
        self._failures: Sequence[Failure] = ()
        self._scalars = Scalars(self.unit)
        self._accesses = Accesses(self.unit, self._scalars)
        self._text = Printer(self, ()).show

    def enter(self, routine: Routine) -> None:
        """What follows is printed for this routine."""
        self._failures, self._accesses.aligned = routine.failures, routine.aligned

    def type_name(self, dtype: DataType, lanes: int) -> str:
        return self.unit.name(dtype, lanes)

    def unroll(self, trips: int) -> str:
        return "#pragma unroll" if trips > 1 else "#pragma unroll 1"

    def scratch(self, memory: Memory, name: str, offset: Code) -> str:
        element = self.unit.stored(memory.dtype)
        if memory.space is Space.LOCAL:
            return f"{element} {name}[{offset}];"
        self.unit.use_scratch()
        start = Code("scratch") if offset.text == "0" else infix(Code("scratch"), "+", offset)
        return f"{element} *const {name} = {cast(f'{element} *', start)};"

    def stop(self, statement: Fail | Poll, show: Show) -> str:
        if isinstance(statement, Poll):
            parameters = {"stop": "const volatile int *", "fuel": "int &"}
            body = "return --fuel < 0 && (fuel = 65536, stop && *stop);"
            note = "Reads the host's flag, which is slow, once in 65,536 turns."
            name = self.unit.define("is_stopped", "bool", parameters, body, note)
            return f"if ({name}(stop, fuel)) return;"
        # An index that is refused has stopped the device already.
        return "" if statement.code is None else f"return {self._fail(statement.code)}();"

    def _fail(self, code: int) -> str:
        """Each of the user's checks has a helper of its own, which holds its message."""
        failure = self._failures[code - 1]
        message = string(failure.message.format(*"_" * failure.message.count("{")))
        file = string(os.path.basename(failure.where.path))
        self.unit.definitions.declare(fill("cuda/assertfail.j2"))
        body = f'__assertfail({message}, {file}, {failure.where.line}, "fuser", 1);'
        return self.unit.define("fail", "void", {}, body, key=body)

    def constant(self, value: Const) -> Code:
        return self._scalars.constant(value)

    def load(self, value: Load, show: Show) -> Code:
        return self._accesses.load(value, show)

    def effect(self, statement: Store | Prefetch | Transpose | Effect, show: Show) -> str:
        if isinstance(statement, Store):
            return self._accesses.store(statement, show)
        if isinstance(statement, Effect):
            return self._accesses.effect(statement, show)
        assert isinstance(statement, Transpose)
        return self._accesses.transpose(statement, show)

    def function_name(self, function: Function) -> str:
        typed = function.parameters[0] if function.parameters else function.body
        name = f"{function.name}_{suffix(typed.dtype, typed.lanes)}"
        scalar = scalar_form(function)
        if scalar is None or typed.lanes == 1:
            return self._print(name, scalar or function)
        parameters = dict(zip("abcdefgh", function.parameters, strict=False))
        lane = Apply(scalar.body.dtype, 1, scalar, _lanes_of(parameters))
        result = self.unit.name(lane.dtype, typed.lanes)
        return self._lift(name, result, parameters, lane, key=scalar)

    def primitive(self, value: Prim, show: Show) -> Code:
        op, operands, unit = value.op, value.operands, self.unit
        if op == "extract":
            return postfix(show(operands[0]), f"[{value.detail}]")
        if op == "check_index":
            return self._check(value, show)
        if isinstance(value.detail, Join):
            return call(self._join(op, value.detail, value.lanes), *map(show, operands))
        if value.lanes == 1:
            return self._scalars.primitive(value, show)
        if op == "lane":
            return Code(f"{unit.of(value)}{{{listed(range(value.lanes))}}}")
        if op == "shuffle":
            assert isinstance(value.detail, tuple)
            a, b = (show(splat(operand, value.lanes)) for operand in operands)
            unit.of(value)
            unit.definitions.helper("shuffle", lambda _: fill("cuda/shuffle.j2"))
            return call(f"shuffle<{listed(value.detail)}>", a, b)
        first = operands[0]
        if op == "splat" and isinstance(first, Const) and str(first.value) in ("0", "0.0", "False"):
            return Code(f"{unit.of(value)}{{}}")
        if op == "select" and first.lanes == 1:
            return ternary(show(first), *(show(splat(o, value.lanes)) for o in operands[1:]))
        if op == "convert" and first.dtype.compute is not first.dtype:
            dtype = DataType.Bool if value.dtype is DataType.Bool else first.dtype
            return self._accesses.widen(show(first), dtype, value.lanes)
        if op == "div" and value.dtype is DataType.Float and operands[1].lanes == 1:
            return self._divide(value, show)
        return self._on_each_lane(value, show)

    def _divide(self, value: Prim, show: Show) -> Code:
        kind = self.unit.of(value)
        body = fill("cuda/divide.j2", type=kind, lanes=value.lanes)
        note = "IEEE's quotients from one reciprocal, each corrected by its exact remainder."
        self.unit.define("operator/", kind, {"a": kind, "b": "float"}, body, note)
        return infix(show(value.operands[0]), "/", show(value.operands[1]))

    def _on_each_lane(self, value: Prim, show: Show) -> Code:
        op, operands = value.op, tuple(map(_unsplatted, value.operands))
        # The printer may turn `a = a * b` into `a *= b`, which needs the overload for `b` as it is.
        if op in OPERATORS or all(operand.lanes == 1 for operand in operands):
            operands = value.operands
        parameters = dict(zip("abcdefgh", operands, strict=False))
        lane = Prim(value.dtype, 1, op, _lanes_of(parameters), value.detail)
        symbol = {"neg": "-", "not": "~", **OPERATORS}.get(op)
        symbol = "!" if symbol == "~" and value.dtype is DataType.Bool else symbol
        name = f"operator{symbol}" if symbol else _name(value)
        name = self._lift(name, self.unit.of(value), parameters, lane, key=value.detail)
        codes = [show(operand) for operand in operands]
        if symbol is None:
            return call(name, *codes)
        return prefix(symbol, *codes) if len(codes) == 1 else infix(codes[0], symbol, codes[1])

    def _lift(
        self, name: str, result: str, parameters: Mapping[str, Expr], lane: Expr, key: object
    ) -> str:
        types = {name: self.unit.of(value) for name, value in parameters.items()}
        return self.unit.define(
            name, result, types, lambda: f"RETURN_LANES({result}, {self._text(lane)});", key=key
        )

    def _print(self, name: str, function: Function) -> str:
        if known := library_name(function):
            return known
        printer = Printer(self, function.parameters)
        parameters = {printer.names[p]: self.unit.of(p) for p in function.parameters}

        def body() -> str:
            statements, result = place_function(function)
            printer.block(statements, result=result)
            return "\n".join(line.text.removeprefix("    ") for line in printer.lines)

        result = self.unit.of(function.body)
        text = own_body(function) or body
        return self.unit.define(name, result, parameters, text, function.comment, function)

    def _check(self, value: Prim, show: Show) -> Code:
        assert isinstance(value.detail, int)
        body = fill("cuda/check_index.j2", fail=self._fail(value.detail))
        scalars = {"index": "int64_t", "size": "int64_t", "active": "bool"}
        name = self.unit.define("check_index", "int64_t", scalars, body, key=body)
        if value.lanes > 1:
            parameters = dict(zip(scalars, value.operands, strict=True))
            lane = Verbatim(value.dtype, 1, call(name, *map(self._text, _lanes_of(parameters))))
            name = self._lift(name, self.unit.of(value), parameters, lane, key=None)
        return call(name, *map(show, value.operands))

    def _join(self, op: str, join: Join, lanes: int) -> str:
        """Only the states of columns are vectors."""
        unit, identity = self.unit, join.identity
        names = ["x"] if len(identity) == 1 else [f"x{n}" for n in range(len(identity))]
        parameters = {n: unit.name(p.dtype, lanes) for n, p in zip(names, identity, strict=True)}

        def body() -> str:
            unit.use_scratch()
            if op != "down_column" and op in _JOIN_NOTES:
                note = "The threads of this warp that share a row, and so take the same branches."
                unit.define("row_mask", "unsigned", {}, fill("cuda/row_mask.j2"), note)
            parts = [
                {"x": name, "type": parameters[name], "identity": self._text(part)}
                for name, part in zip(names, identity, strict=True)
            ]
            step = self._join_step(join, names)
            template = "cuda/join.j2" if op in _JOIN_NOTES else "cuda/join_any.j2"
            return fill(
                template, op=op, name=step, lanes=lanes, parts=parts, result=names[join.part]
            )

        name = f"{join.name}_{op}_{suffix(identity[0].dtype, lanes)}"
        note = (_JOIN_NOTES | _ANY_JOIN_NOTES)[op].format(join.name)
        return unit.define(name, parameters[names[join.part]], parameters, body, note, join)

    def _join_step(self, join: Join, names: Sequence[str]) -> str:
        """A helper that joins the state `y` into `x`."""
        others = [name.replace("x", "y") for name in names]
        kinds = [self.unit.of(part) for part in join.identity]
        parameters = {x: f"{kind} &" for x, kind in zip(names, kinds, strict=True)}
        parameters |= dict(zip(others, kinds, strict=True))
        operands = tuple(map(_verbatim, parameters, [part.dtype for part in join.identity * 2]))
        *firsts, last = (self._text(Apply(f.body.dtype, 1, f, operands)) for f in join.functions)
        lines = [f"const auto new_{x} = {v};" for x, v in zip(names, firsts, strict=False)]
        lines += [f"{names[-1]} = {last};", *(f"{x} = new_{x};" for x in names[:-1])]
        name = f"{join.name}_into_{suffix(join.identity[0].dtype, 1)}"
        return self.unit.define(name, "void", parameters, "\n".join(lines), key=join.functions)


def _lanes_of(parameters: Mapping[str, Expr]) -> tuple[Expr, ...]:
    """Lane k of each parameter."""
    return tuple(
        _verbatim(f"{name}[k]" if value.lanes > 1 else name, value.dtype)
        for name, value in parameters.items()
    )


def _name(value: Prim) -> str:
    """As in sqrt_f32x4 or to_i32x4."""
    op, detail = value.op, value.detail
    if isinstance(detail, DataType):
        op = f"round_to_{suffix(detail, 1)}"
    elif isinstance(detail, str):
        op = detail
    return f"{ {'convert': 'to', 'bitcast': 'as'}.get(op, op) }_{suffix(value.dtype, value.lanes)}"
