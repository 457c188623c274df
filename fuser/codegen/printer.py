"""Print placed statements as lines. A `Dialect` spells types, primitives and memory accesses."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from fuser.codegen.names import Names
from fuser.codegen.syntax import COLUMNS, Code, call, comment, infix, listed
from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.graphs import postorder
from fuser.kernel.expressions import (
    Apply,
    Const,
    Element,
    Expr,
    Function,
    Load,
    Memory,
    Prim,
    Symbol,
    Variable,
)
from fuser.kernel.primitives import const, splat
from fuser.kernel.statements import (
    Assign,
    Break,
    Comment,
    Declare,
    Effect,
    Fail,
    Forever,
    If,
    Let,
    Loop,
    Origin,
    PerTurn,
    Poll,
    Prefetch,
    Runs,
    Statement,
    Steady,
    Store,
    Transpose,
)

Show = Callable[[Expr | Memory], Code]
_NAMED = (Symbol, Variable, Memory)
_INDENT = "    "
_MAX_UNROLL = 16
# The longest array that one chain of assignments fills.
_MAX_CHAIN = 4


class Dialect(Protocol):
    """A target's spellings. `show` prints an operand, or names a memory."""

    reserved: re.Pattern[str]
    # Whether its compiler unrolls every innermost loop unless it is told not to.
    unrolls_unasked: bool

    def type_name(self, dtype: DataType, lanes: int) -> str: ...
    def function_name(self, function: Function) -> str: ...
    def constant(self, value: Const) -> Code: ...
    def primitive(self, value: Prim, show: Show) -> Code: ...
    def load(self, value: Load, show: Show) -> Code: ...
    def effect(self, statement: Store | Prefetch | Transpose | Effect, show: Show) -> str: ...
    def stop(self, statement: Fail | Poll, show: Show) -> str: ...
    def scratch(self, memory: Memory, name: str, offset: Code) -> str: ...
    def unroll(self, trips: int) -> str: ...


@dataclass(frozen=True, eq=False)
class Verbatim(Expr):
    """A value that is already text, so that a dialect can build on it with primitives."""

    code: Code


class Line(NamedTuple):
    text: str
    # The numbers of the tensors that the line computes.
    tensors: tuple[int, ...]


class Rendered(NamedTuple):
    text: str
    # For each line that computes tensors, counted from 1, the numbers of those tensors.
    tensors: dict[int, tuple[int, ...]]
    # The lines of each routine, from its comment on.
    spans: dict[str, range]
    # The name of each routine and its number of lines.
    functions: tuple[tuple[str, int], ...] = ()

    def with_routine(self, name: str, source: str, body: Sequence[Line]) -> Rendered:
        text = f"{self.text}\n{source}\n"
        span = range(self.text.count("\n") + 2, text.count("\n") + 1)
        first = text.count("\n", 0, text.rindex("\n".join(line.text for line in body))) + 1
        tensors = {n: line.tensors for n, line in enumerate(body, first) if line.tensors}
        functions = (*self.functions, (name, len(body)))
        return Rendered(text, self.tensors | tensors, self.spans | {name: span}, functions)


class Printer:
    """Prints the body of one function into `lines`."""

    def __init__(
        self,
        dialect: Dialect,
        parameters: Iterable[Symbol | Memory],
        origins: Mapping[Expr, Origin] | None = None,
    ) -> None:
        self.dialect = dialect
        self.names = Names(dialect.reserved)
        self.lines: list[Line] = []
        # The symbols, variables and memories that the text so far reads.
        self.used: set[Expr | Memory] = set()
        self._origins = origins or {}
        self._depth = 1
        # The origins of what has been shown since the last line, and whether each is a load's.
        self._shown: list[tuple[Origin, bool]] = []
        self._cited: list[SourceLine] = []
        self._in_tail = False
        self._run_ends: set[Symbol] = set()
        # A loop that another goes on from has a counter declared outside it. These are the counters
        # between two such loops, by index, and those that are free to use again, by name.
        self._paused: dict[Symbol, Symbol] = {}
        self._idle: dict[str, Symbol] = {}
        # The locals that are arrays, and the index that picks the element.
        self._turns: dict[Expr | Memory, Symbol] = {}
        for parameter in parameters:
            self.names.declare(parameter, parameter.name)

    def show(self, value: Expr | Memory) -> Code:
        if isinstance(value, _NAMED):
            self.used.add(value)
            return Code(self._name(value))
        match value:
            case Const() if value.lanes > 1:
                code = self.show(splat(const(value.value, value.dtype), value.lanes))
            case Const():
                code = self.dialect.constant(value)
            case Verbatim():
                code = value.code
            case Element():
                code = Code(f"{self.show(value.array)}[{self.show(value.index)}]")
            case Load():
                code = self.dialect.load(value, self.show)
            case Apply():
                pairs = zip(value.operands, value.function.parameters, strict=True)
                operands = [self.show(splat(operand, p.lanes)) for operand, p in pairs]
                code = call(self.dialect.function_name(value.function), *operands)
            case _:
                assert isinstance(value, Prim)
                code = self.dialect.primitive(value, self.show)
        if value in self._origins:
            self._shown.append((self._origins[value], isinstance(value, Load)))
        return code

    def line(self, text: str, origin: Origin | None = None) -> None:
        """Add a line, which cites the user's lines that the one before did not."""
        shown = self._shown + ([(origin, False)] if origin else [])
        self._shown = []
        indent = _INDENT * self._depth
        # A load's origin is where an input was defined, which says little.
        places = list(dict.fromkeys(o.where for o, is_load in shown if not is_load))
        if not self._in_tail and any(place not in self._cited for place in places):
            self._cited = places
            citation = comment(_citation(places))
            if len(f"{indent}{text}  {citation}") <= COLUMNS:
                text += f"  {citation}"
            else:
                self.lines.append(Line(indent + citation, ()))
        self.lines.append(Line(indent + text, tuple(sorted({o.tensor for o, _ in shown}))))

    def block(
        self,
        body: Sequence[Statement],
        scratch: Sequence[tuple[Memory, Expr]] = (),
        result: Expr | None = None,
    ) -> None:
        """Print statements, then return `result`. Scratch arrays come as soon as their offsets."""
        continued = _continued_loops(body)
        waiting = list(scratch)
        declared: list[Symbol | Variable | Memory] = []
        for position, statement in enumerate(body):
            while waiting and self._in_scope(waiting[0][1]):
                memory, offset = waiting.pop(0)
                declared.append(memory)
                name = self.names.declare(memory, memory.name)
                self.line(self.dialect.scratch(memory, name, self.show(offset)))
            match statement:
                case PerTurn(local, turn, turns):
                    length = isinstance(local, Variable) and local.length
                    sizes = f"[{self.show(turns)}]" + (f"[{length}]" if length else "")
                    self.line(f"{self._local(local)}{sizes};")
                    self._turns[local] = turn
                    declared.append(local)
                case Let(local, value) | Declare(local, Expr() as value) if local in self._turns:
                    origin = statement.origin if isinstance(statement, Let) else None
                    code = self.show(splat(value, local.lanes))
                    self.line(f"{self._name(local)} = {code};", origin)
                case Let():
                    self._let(statement)
                    declared.append(statement.symbol)
                case Declare():
                    self._declare(statement)
                    declared.append(statement.variable)
                case Assign():
                    self._assign(statement)
                case Loop():
                    self._loop(statement, position in continued)
                case Forever():
                    self.line("for (;;) {")
                    self._nested(statement.body)
                    self.line("}")
                case Fail() | Poll():
                    if text := self.dialect.stop(statement, self.show):
                        self.line(text)
                case Runs():
                    self._runs(statement)
                case If():
                    self._if(statement)
                case Break():
                    self.line("break;")
                case Comment():
                    self.line(comment(statement.text))
                case _:
                    assert not isinstance(statement, Steady)
                    origin = statement.origin if isinstance(statement, Store) else None
                    self.line(self.dialect.effect(statement, self.show), origin)
        returned = None if result is None else self.show(result)
        for each in declared:
            self._turns.pop(each, None)
            if each not in self.used and each not in self._run_ends:
                self.line(f"(void){self.names[each]};")
        if returned is not None:
            self.line(f"return {returned};")

    def _in_scope(self, value: Expr) -> bool:
        parts = postorder([value], lambda part: part.children)
        return all(part in self.names for part in parts if isinstance(part, Symbol))

    def _nested(self, body: Sequence[Statement]) -> None:
        self._depth += 1
        with self.names.scope():
            self.block(body)
        self._depth -= 1

    def _name(self, local: Expr | Memory) -> str:
        turn = self._turns.get(local)
        return self.names[local] + (f"[{self.show(turn)}]" if turn else "")

    def _local(self, local: Symbol | Variable) -> str:
        """Declare a name, and give it with its type."""
        self.used.discard(local)
        name = self.names.declare(local, local.name)
        return f"{self.dialect.type_name(local.dtype, local.lanes)} {name}"

    def _let(self, let: Let) -> None:
        value = self.show(splat(let.value, let.symbol.lanes))
        origin = None if let.value in self._origins else let.origin
        if let.symbol in self._run_ends:
            self.line(f"{self.names[let.symbol]} = {value};", origin)
        else:
            self.line(f"const {self._local(let.symbol)} = {value};", origin)

    def _declare(self, statement: Declare) -> None:
        variable, length = statement.variable, statement.variable.length
        if length is None:
            assert statement.value is not None
            value = self.show(splat(statement.value, variable.lanes))
            self.line(f"{self._local(variable)} = {value};")
            return
        self.line(f"{self._local(variable)}[{length}];")
        if statement.value is None:
            return
        if length <= _MAX_CHAIN:
            chain = "".join(f"{self.names[variable]}[{k}] = " for k in range(length))
            self.line(f"{chain}{self.show(splat(statement.value, variable.lanes))};")
            return
        index = Symbol(DataType.Index, 1, "k")
        fill = Assign(
            (Element(variable.dtype, variable.lanes, variable, index),), (statement.value,)
        )
        start, stop, step = (const(number, DataType.Index) for number in (0, length, 1))
        self._loop(Loop(index, start, stop, step, (fill,), unroll=length <= _MAX_UNROLL), False)

    def _assign(self, statement: Assign) -> None:
        for target, value in zip(statement.targets, statement.values, strict=True):
            if isinstance(target, Element):
                name = f"{self._name(target.array)}[{self.show(target.index)}]"
            else:
                name = self._name(target)
            variable = target.array if isinstance(target, Element) else target
            was_used = variable in self.used
            code = self.show(splat(value, target.lanes))
            if not was_used:  # to a compiler, updating a variable is no use of it
                self.used.discard(variable)
            updates = isinstance(value, Prim) and value.op in ("add", "mul")
            if updates and value.children[0] is target and code.operator in ("+", "*"):
                change = self.show(value.children[1])
                self.line(f"{name} {code.operator}= {change};", statement.origin)
            elif value is not variable:
                self.line(f"{name} = {code};", statement.origin)

    def _loop(self, loop: Loop, continued: bool) -> None:
        """`continued` says that a later loop goes on from this one's index."""
        start = None if loop.start is None else self.show(loop.start)
        counter = self._paused.pop(loop.index, None) or self._idle.pop(loop.index.name, None)
        if counter not in self.names:
            counter = replace(loop.index) if continued else None
            if counter is not None:
                self.line(f"{self._local(counter)} = {start};")
                start = None
        was_in_tail = self._in_tail
        self._in_tail |= loop.start is None
        with self.names.scope():
            if counter is None:
                first = f"{self._local(loop.index)} = {start}"
            else:
                self.names.lend(counter, loop.index)
                first = "" if start is None else f"{self.names[counter]} = {start}"
            index, stop = self.show(loop.index), self.show(loop.stop)
            if loop.reach == 1:
                test = infix(index, "<", stop)
            else:
                # With the sum on the index's side, a compiler that wraps cannot count the turns.
                test = infix(index, "<=", infix(stop, "-", Code(str(loop.reach))))
            step = self.show(loop.step).text
            advance = f"{index}++" if step == "1" else f"{index} += {step}"
            if loop.once and not first:
                self.line(f"if ({test}) {{")
                self._nested(loop.body)
                if continued:
                    self.line(f"{_INDENT}{advance};")
            else:
                if loop.unroll or loop.copies > 1 or self._is_rolled(loop):
                    self.line(self.dialect.unroll(_trips(loop) if loop.unroll else loop.copies))
                self.line(f"for ({first}; {test}; {advance}) {{")
                self._nested(loop.body)
            self.line("}")
        self._in_tail = was_in_tail
        if counter is not None and continued:
            self._paused[loop.index] = counter
        elif counter is not None:
            self._idle[loop.index.name] = counter

    def _is_rolled(self, loop: Loop) -> bool:
        inner = (s for s in loop.body if isinstance(s, Loop | Runs | Forever))
        return self.dialect.unrolls_unasked and not any(inner)

    def _runs(self, runs: Runs) -> None:
        with self.names.scope():
            start, stop = self.show(runs.start), self.show(runs.stop)
            first = f"{self._local(runs.index)} = {start}"
            index, end = self.show(runs.index), self.names.declare(runs.end, runs.end.name)
            self._run_ends.add(runs.end)
            self.line(f"for ({first}, {end}; {infix(index, '<', stop)}; {index} = {end}) {{")
            self._nested(runs.body)
            self.line("}")

    def _if(self, branch: If) -> None:
        keyword = "if"
        while True:
            self.line(f"{keyword} ({self.show(branch.condition)}) {{")
            self._nested(branch.then)
            rest = branch.otherwise
            if len(rest) != 1 or not isinstance(rest[0], If):
                break
            keyword, branch = "} else if", rest[0]
        if rest:
            self.line("} else {")
            self._nested(rest)
        self.line("}")


def _continued_loops(body: Sequence[Statement]) -> set[int]:
    """The positions of the loops that a later one goes on from."""
    latest: dict[Symbol, int] = {}
    continued = set()
    for position, statement in enumerate(body):
        if isinstance(statement, Loop):
            if statement.start is None:
                continued.add(latest[statement.index])
            latest[statement.index] = position
    return continued


def _trips(loop: Loop) -> int:
    start, stop, step = loop.start, loop.stop, loop.step
    if isinstance(start, Const) and isinstance(stop, Const) and isinstance(step, Const):
        last = int(stop.value) - loop.reach
        return max(1, len(range(int(start.value), last + 1, int(step.value))))
    return _MAX_UNROLL


def _citation(places: Sequence[SourceLine]) -> str:
    """As in `model.py:12, 14`."""
    files: dict[str, list[int]] = {}
    for place in places:
        files.setdefault(os.path.basename(place.path), []).append(place.line)
    return "; ".join(f"{name}:{listed(sorted(lines))}" for name, lines in files.items())
