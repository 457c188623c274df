"""Turn the DAG of a routine's values into `Let` statements and short trees.

Before:  for i: for j: T1[i * n + j] = exp(T0[i * n + j]) * sqrt(s)
After:   a = sqrt(s)
         for i: b = i * n
                for j: c = b + j; T1[c] = exp(T0[c]) * a

A first walk finds the block of each value and counts its uses. Only then is it known which values
need a name, so the walk leaves closures that build the statements afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.graphs import postorder
from fuser.kernel.abreast import run_abreast
from fuser.kernel.expressions import (
    Address,
    Apply,
    Const,
    Element,
    Expr,
    Function,
    Load,
    Memory,
    Prim,
    Space,
    Symbol,
    Variable,
)
from fuser.kernel.primitives import prim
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
    Poll,
    Prefetch,
    Routine,
    Runs,
    Statement,
    Steady,
    Store,
    Transpose,
)

# Estimated widths in characters: the most for the values on a line that is indented once, for one
# indent, for a loop's bound and for a name.
_LINE_WIDTH = 76
_INDENT_WIDTH = 4
_BOUND_WIDTH = 12
_NAME_WIDTH = 3
_INFIX = frozenset({"add", "sub", "mul", "div", "neg", "eq", "ne", "lt", "le"}).union(
    {"and", "or", "xor", "not", "shl", "shr", "extract"}
)
_COSTLY = frozenset({"div", "mod", "floor_div", "ceil_div", "gcd", "sqrt", "libm", "check_index"})


def place(routine: Routine, is_call: Callable[[Prim], bool] = lambda _: False) -> Routine:
    """Bind shared and invariant values. A symbol with no name is left for the printer to number.

    The result's `origins` are keyed by the new trees. Its scratch offsets may use the body's
    first `Let`s. `is_call` picks out arithmetic that the target spells as a call, which is longer.
    """
    symbols = [p for p in routine.parameters if isinstance(p, Symbol)]
    placer = _Placer([*symbols, routine.begin, routine.end], routine.origins, routine.names)
    offsets = [placer.need_line([offset])[0] for _, offset in routine.scratch]
    placer.walk(routine.body)
    body = placer.finish(is_call)
    scratch = tuple((m, o.placed) for (m, _), o in zip(routine.scratch, offsets, strict=True))
    return replace(routine, scratch=scratch, body=body, origins=placer.placed_origins, names={})


def place_function(
    function: Function, is_call: Callable[[Prim], bool] = lambda _: False
) -> tuple[tuple[Statement, ...], Expr]:
    """Give the statements of a function's body, and the value that it returns.

    A body `select(scalar, rare, common)` becomes a branch if `rare` has costly work of its own.
    """
    placer = _Placer(function.parameters, {}, dict(function.names))
    body = function.body
    if isinstance(body, Prim) and body.op == "select" and body.operands[0].lanes == 1:
        condition, rare, common = body.operands
        shared = set(postorder([condition, common], lambda expr: expr.children))
        own = [e for e in postorder([rare], lambda expr: expr.children) if e not in shared]
        if own and (body.lanes > 1 or any(map(_is_costly, own))):
            body = Variable(body.dtype, body.lanes, "result")
            branch = If(prim("unlikely", condition), (Assign((body,), (rare,)),))
            placer.walk([Declare(body, common), branch])
    (result,) = placer.need_line([body])
    return placer.finish(is_call), result.placed


@dataclass(eq=False)
class _Block:
    depth: int = 0
    loops: int = 0
    # The depth of the innermost `If` branch that this is or lies in.
    branch: int = 0
    writes: frozenset[Memory] = frozenset()
    # The depth that no load or check may leave.
    holds_loads: int = 0
    items: list[_Value | Callable[[], Statement]] = field(default_factory=list)
    values: list[_Value] = field(default_factory=list)

    @property
    def room(self) -> int:
        return _LINE_WIDTH - _INDENT_WIDTH * self.depth

    def statements(self) -> tuple[Statement, ...]:
        statements: list[Statement] = []
        for built in (item.let if isinstance(item, _Value) else item() for item in self.items):
            if isinstance(built, Loop) and built.abreast:
                statements += run_abreast(built)
            elif built is not None and not isinstance(built, Steady):
                statements.append(built)
        return tuple(statements)


@dataclass(eq=False)
class _Value:
    """One evaluation of an expression."""

    expr: Expr
    block: _Block
    placed: Expr
    operands: Sequence[_Value] = ()
    # The variables and the changing memory that it depends on.
    reads: frozenset[Variable | Memory] = frozenset()
    # Valid for one statement only.
    fleeting: bool = False
    uses: int = 0
    hoisted: bool = False
    bound: bool = False
    width: int = _NAME_WIDTH
    # What to call it if it is no tensor and has no name of its own.
    role: str = ""
    let: Let | None = None


class _Placer:
    def __init__(
        self, symbols: Iterable[Symbol], origins: Mapping[Expr, Origin], names: Mapping[Expr, str]
    ) -> None:
        self.origins = origins
        self.names = names
        self.placed_origins: dict[Expr, Origin] = {}
        self.open = [_Block()]
        self.known: dict[Expr, _Value] = {}
        self.values: list[_Value] = []
        self.fleeting: list[_Value] = []
        self.readers: dict[Variable | Memory, list[_Value]] = {}
        # The values that share each line, and the width that they have.
        self.lines: list[tuple[Sequence[_Value], int]] = []
        for symbol in symbols:
            self.define(symbol)

    def walk(self, body: Sequence[Statement]) -> None:
        for is_store, run in groupby(body, lambda statement: isinstance(statement, Store)):
            if is_store:
                self.stores([store for store in run if isinstance(store, Store)])
                continue
            for statement in run:
                self.open[-1].items.append(self.statement(statement))
                self.forget(self.fleeting)

    def statement(self, s: Statement) -> Callable[[], Statement]:
        match s:
            case Let():
                (value,) = self.need_line([s.value])
                self.define(s.symbol)
                return lambda: replace(s, value=value.placed)
            case Declare(value=Expr() as initial):
                (value,) = self.need_line([initial])
                return lambda: replace(s, value=value.placed)
            case Assign():
                return self.assign(s)
            case Prefetch():
                (value,) = self.need_line([s.offset])
                return lambda: replace(s, offset=value.placed)
            case Transpose():
                parts = self.need_line(s.sizes, beside=24)
                self.overwrite([s.target])
                return lambda: Transpose(s.tile, s.array, s.stored, *[p.placed for p in parts])
            case Effect():
                return self.effect(s)
            case Loop():
                start = None
                if s.start is not None:
                    start = self.need_bound(s.start, f"{s.index.name}_start")
                stop = self.need_bound(s.stop, f"{s.index.name}_stop")
                step = self.need_bound(s.step, f"{s.index.name}_step")
                body = self.nest(s.body, [s.index], s.holds_loads)
                return lambda: replace(
                    s,
                    start=None if start is None else start.placed,
                    stop=stop.placed,
                    step=step.placed,
                    body=body.statements(),
                )
            case Runs():
                first = self.need_bound(s.start, f"{s.index.name}_start")
                stop = self.need_bound(s.stop, f"{s.index.name}_stop")
                body = self.nest(s.body, [s.index])
                return lambda: Runs(s.index, first.placed, stop.placed, s.end, body.statements())
            case If():
                (value,) = self.need_line([s.condition])
                then, otherwise = self.nest(s.then, None, s.holds_loads), self.nest(s.otherwise)
                return lambda: If(value.placed, then.statements(), otherwise.statements())
            case Forever():
                body = self.nest(s.body, [], holds_loads=True)
                return lambda: Forever(body.statements())
            case Fail():
                parts = self.need_line(s.values, beside=24)
                return lambda: Fail(s.code, tuple(part.placed for part in parts))
            case Poll():
                (value,) = self.need_line([s.steps], beside=56)
                return lambda: Poll(value.placed)
            case Steady():
                for variable in s.variables:
                    self.define(variable)
                    self.known[variable].reads = frozenset([variable])
        assert isinstance(s, Declare | Break | Steady | Comment)
        return lambda: s

    def assign(self, s: Assign) -> Callable[[], Statement]:
        """Name what an earlier target would change, so that the targets can be set in turn."""
        changed: set[Variable] = set()
        rows = []
        for target, value in zip(s.targets, s.values, strict=True):
            row = self.need_line([value, *target.children[1:]])
            for part in row:
                part.bound |= not changed.isdisjoint(part.reads)
            changed.add(target.array if isinstance(target, Element) else target)
            rows.append(row)

        def build() -> Statement:
            targets = tuple(
                Element(t.dtype, t.lanes, t.array, row[1].placed) if isinstance(t, Element) else t
                for t, row in zip(s.targets, rows, strict=True)
            )
            return Assign(targets, tuple(row[0].placed for row in rows), s.origin)

        return build

    def effect(self, s: Effect) -> Callable[[], Statement]:
        places = [part for address in s.addresses for part in address.children]
        parts = self.need_line([*places, *s.values], beside=7 * len(places))
        for address in s.addresses:
            self.cast_roles(address)
        self.overwrite(address.memory for address in s.addresses[:1])

        def build() -> Statement:
            placed = (part.placed for part in parts)
            addresses = tuple(_address(address, placed) for address in s.addresses)
            return replace(s, addresses=addresses, values=tuple(placed))

        return build

    def stores(self, run: Sequence[Store]) -> None:
        builders = [self.store(run[0])]
        first = len(self.values)
        builders += [self.store(store) for store in run[1:]]
        written = {store.address.memory for store in run}
        # Written in place, these loads would come after a store that may change them.
        for value in self.values[first:]:
            if isinstance(value.expr, Load):
                value.bound |= value.expr.address.memory in written
        self.open[-1].items += builders
        self.forget(self.fleeting)
        self.overwrite(written)

    def store(self, s: Store) -> Callable[[], Statement]:
        # Only whole vectors of adjacent lanes can bypass the caches.
        stride = s.address.stride
        is_whole = isinstance(stride, Const) and stride.value == 1 and s.address.count is None
        stream = [s.stream] if s.stream is not None and is_whole else []
        parts = [*stream, *s.address.children]
        value, *rest = self.need_line([s.value, *parts], beside=7 * len(parts))
        self.cast_roles(s.address)
        if stream:
            rest[0].role = "stream"

        def build() -> Statement:
            placed = (part.placed for part in rest)
            condition = next(placed) if stream else None
            return Store(_address(s.address, placed), value.placed, s.origin, condition)

        return build

    def nest(
        self,
        body: Sequence[Statement],
        indices: Sequence[Symbol] | None = None,
        holds_loads: bool = False,
    ) -> _Block:
        """Walk the body of a loop or, with no `indices`, a branch."""
        self.forget(self.fleeting)
        outer = self.open[-1]
        depth, writes = outer.depth + 1, frozenset(_writes(body))
        held = (
            depth if holds_loads or (indices is None and outer.holds_loads) else outer.holds_loads
        )
        if indices is None:
            self.open.append(_Block(depth, outer.loops, depth, writes, held))
        else:
            self.open.append(_Block(depth, outer.loops + 1, outer.branch, writes, held))
            self.overwrite(writes)
        for index in indices or ():
            self.define(index)
        self.walk(body)
        block = self.open.pop()
        self.forget(block.values)
        return block

    def define(self, symbol: Symbol | Variable) -> None:
        self.known[symbol] = _Value(symbol, self.open[-1], symbol, width=len(symbol.name))
        self.open[-1].values.append(self.known[symbol])

    def forget(self, values: list[_Value]) -> None:
        for value in values:
            if self.known.get(value.expr) is value:
                del self.known[value.expr]
        values.clear()

    def overwrite(self, memories: Iterable[Memory]) -> None:
        for memory in memories:
            self.forget(self.readers.get(memory, []))

    def cast_roles(self, address: Address) -> None:
        terms = [(self.known[address.offset], "offset")]
        if address.count is not None:
            terms.append((self.known[address.count], "count"))
        for value, role in terms:
            if not value.role:
                value.role = role
                if role == "offset" and isinstance(value.expr, Prim) and value.expr.op == "add":
                    terms += [(term, role) for term in value.operands]

    def need_bound(self, expr: Expr, role: str) -> _Value:
        """A loop's header is evaluated again and again, so it holds only what is short and pure."""
        (value,) = self.need_line([expr], beside=self.open[-1].room - _BOUND_WIDTH)
        value.role = role
        value.bound |= bool(value.reads) or isinstance(expr, Load)
        return value

    def need_line(self, roots: Sequence[Expr], beside: int = 0) -> list[_Value]:
        """Use values on one line, where more text than usual is `beside` them."""
        for expr in postorder(roots, lambda e: () if e in self.known else e.children):
            if expr not in self.known:
                self.evaluate(expr)
        values = [self.use(root, self.open[-1]) for root in roots]
        self.lines.append((values, self.open[-1].room - beside))
        return values

    def use(self, expr: Expr, block: _Block) -> _Value:
        value = self.known[expr]
        value.uses += 1
        value.hoisted |= value.block.loops < block.loops
        return value

    def depth_of(self, expr: Expr) -> int:
        if expr not in self.known:
            raise InternalError(f"a kernel uses {expr} outside its scope")
        return self.known[expr].block.depth

    def evaluate(self, expr: Expr) -> None:
        here = self.open[-1]
        depth = self.depth_of(expr) if isinstance(expr, Symbol) else 0
        reads: frozenset[Variable | Memory] = frozenset()
        fleeting = False
        for child in expr.children:
            operand = self.known[child]
            depth = max(depth, operand.block.depth)
            reads = reads | operand.reads if reads else operand.reads
            fleeting |= operand.fleeting
        if isinstance(expr, Variable):
            reads, fleeting = frozenset([expr]), True
        elif isinstance(expr, Load):
            memory = expr.address.memory
            depth = max([depth, *map(self.depth_of, expr.within)])
            fleeting |= memory.volatile
            if memory.volatile or memory.space is Space.SCRATCH:
                reads |= {memory}
                depth = max([depth, *(b.depth for b in self.open if memory in b.writes)])
        is_check = isinstance(expr, Prim) and expr.op == "check_index"
        if is_check or isinstance(expr, Load):
            depth = max(depth, here.holds_loads)
        # Leaving a branch gains nothing unless it also leaves a loop.
        if _is_costly(expr) or self.open[depth].loops == self.open[here.branch].loops:
            depth = max(depth, here.branch if expr.children else 0)

        block = here if fleeting else self.open[depth]
        operands = [self.use(child, block) for child in expr.children]
        value = self.known[expr] = _Value(expr, block, expr, operands, reads, fleeting)
        # A check must run even where only one side of a `select` uses its index.
        value.bound = is_check
        if isinstance(expr, Load):
            self.cast_roles(expr.address)
        elif expr.dtype is DataType.Bool and expr.lanes > 1:
            value.role = "mask"
        self.values.append(value)
        block.items.append(value)
        if fleeting:
            self.fleeting.append(value)
        else:
            block.values.append(value)
            for source in reads:
                self.readers.setdefault(source, []).append(value)

    def finish(self, is_call: Callable[[Prim], bool]) -> tuple[Statement, ...]:
        for value in reversed(self.values):
            if not value.operands:
                continue
            if value.expr in self.names:
                value.bound = True
            elif value.uses > 1 or value.hoisted:
                if _is_free(value.expr):
                    value.operands[0].hoisted = True
                else:
                    value.bound = True
        for value in self.values:
            own = _own_width(value.expr, is_call)
            value.width = own + _fit(value.operands, value.block.room - own)
        for values, width in self.lines:
            _fit(values, width)
        for value in self.values:
            self.build(value)
        return self.open[0].statements()

    def build(self, value: _Value) -> None:
        expr = value.expr
        value.placed = _rebuild(expr, [operand.placed for operand in value.operands])
        origin = self.origins.get(expr) if value.operands else None
        if origin is not None:
            self.placed_origins[value.placed] = origin
        if value.bound:
            name = self.names.get(expr, value.role if origin is None else f"t{origin.tensor}")
            value.let = Let(Symbol(expr.dtype, expr.lanes, name), value.placed, origin)
            value.placed = value.let.symbol


def _writes(body: Sequence[Statement]) -> Iterator[Memory]:
    for statement in body:
        match statement:
            case Store():
                yield statement.address.memory
            case Transpose():
                yield statement.target
            case Effect():
                yield from (address.memory for address in statement.addresses[:1])
            case Loop() | Runs() | Forever():
                yield from _writes(statement.body)
            case If():
                yield from _writes(statement.then + statement.otherwise)


def _is_costly(expr: Expr) -> bool:
    return isinstance(expr, Apply | Load) or (isinstance(expr, Prim) and expr.op in _COSTLY)


def _is_free(expr: Expr) -> bool:
    """Whether this only gives its operand another type, so that the operand takes the name."""
    if not isinstance(expr, Prim):
        return False
    types = {expr.dtype, expr.operands[0].dtype}
    return expr.op == "splat" or (expr.op == "convert" and types == {DataType.Int, DataType.Index})


def _own_width(expr: Expr, is_call: Callable[[Prim], bool]) -> int:
    """About how many characters a node takes, without its operands."""
    match expr:
        case Const():
            return len(f"{expr.value:.8g}") + 2 * expr.dtype.is_float
        case Variable():
            return len(expr.name)
        case Load():
            return 4 if expr.lanes == 1 else 2 + 7 * len(expr.children)
        case Prim() if expr.op in _INFIX and not is_call(expr):
            return 3
        case Prim() if expr.op in ("convert", "bitcast") and not is_call(expr):
            return 0 if _is_free(expr) else 8
        case Prim() if expr.op == "select" and expr.operands[0].lanes == 1:
            return 6
        case Prim() if expr.op == "shuffle":
            return 20 + 3 * expr.lanes
        case Prim() | Apply():
            name = expr.op if isinstance(expr, Prim) else expr.function.name
            splats = sum(operand.lanes < expr.lanes for operand in expr.operands)
            return len(name) + 6 + 2 * len(expr.operands) + 13 * splats
    return 2


def _fit(values: Sequence[_Value], room: int) -> int:
    """Name the widest of `values` until they fit in `room`, and give their width."""

    def total() -> int:
        return sum(_NAME_WIDTH if value.bound else value.width for value in values)

    if total() > room:
        for value in sorted(values, key=lambda value: -value.width):
            if value.operands and value.width > 2 * _NAME_WIDTH and total() > room:
                value.bound = True
    return total()


def _address(old: Address, parts: Iterator[Expr]) -> Address:
    offset = next(parts)
    rest = [None if part is None else next(parts) for part in (old.stride, old.count, old.guard)]
    return Address(old.memory, offset, *rest)


def _rebuild(expr: Expr, children: Sequence[Expr]) -> Expr:
    match expr:
        case Prim():
            return Prim(expr.dtype, expr.lanes, expr.op, tuple(children), expr.detail)
        case Apply():
            return Apply(expr.dtype, expr.lanes, expr.function, tuple(children))
        case Element():
            return Element(expr.dtype, expr.lanes, expr.array, children[1])
        case Load():
            return Load(expr.dtype, expr.lanes, _address(expr.address, iter(children)), expr.within)
    return expr
