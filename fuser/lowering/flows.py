"""Lower a loop of the user's, with all that is inside it, to one routine."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.analysis.algebra import Algebra, Atom, Index, Var
from fuser.analysis.ranges import Ranges
from fuser.dtypes import DataType
from fuser.ir import scalars
from fuser.ir.flow import Exit, Require
from fuser.ir.lookups import checked_position
from fuser.ir.scalars import ZERO, Scalar, Size
from fuser.ir.sizes import known, product
from fuser.kernel import statements as st
from fuser.kernel.expressions import Address, Apply, Expr, Prim, Symbol, Variable
from fuser.kernel.primitives import (
    TRUE,
    add,
    both,
    const,
    convert,
    div,
    lane,
    le,
    lt,
    mul,
    negate,
    prim,
    select,
    sub,
)
from fuser.kernel.statements import Origin, Statement
from fuser.lowering.accumulators import lanes_function
from fuser.lowering.frame import INDEX, Frame, recast
from fuser.lowering.points import Point, RunCuts, Span, VectorTurn
from fuser.lowering.routines import Lowered, finish, statements_of, walk_of_one_thread
from fuser.lowering.values import choose, load, origin_of, part_offsets, store
from fuser.ops.reducers import REDUCERS
from fuser.ops.values import Value, from_parts, parts
from fuser.scheduling.choices import at_most
from fuser.scheduling.loops import LoopSchedule, elements_of, turns_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Location, Storage
from fuser.sequencing import steps
from fuser.sequencing.steps import Alias, Choose, Fetch, KernelLoop, Put, Repeat, Step

_COUNTERS = "ijklmn"
# No macro has such a name, and no name that a kernel numbers.
_PLAIN_NAME = re.compile(r"(?![tis]\d|c\d|tv\d)[a-z][a-z0-9_]{0,23}")
# On a CPU, a larger array would not stay in registers anyway.
_MOST_LOCAL = 64
# Those of `Watch` in plan.h.
_MOST_VALUES = 4
_FEW_TURNS = 512
_TURNS_OF_RUN = 16384
# The elements that a row is taken to have if the data decide.
_GUESSED_ROW = 4096

# The variables of each value that a loop carries.
_Carried = Sequence[tuple[Variable, ...]]


class _Place(NamedTuple):
    """Where a statement stands. In lanes, `mask` says which of them are on."""

    point: Point
    mask: Expr = TRUE


def lower_loop(kernel: KernelLoop, schedule: LoopSchedule, storage: Storage) -> Lowered:
    return _Lowering(kernel, schedule, storage).routine()


def _long_rows(loop: Repeat) -> list[Scalar]:
    rows = (elements_of(step) for step in steps.walk(loop.body) if isinstance(step, Segment))
    return [row for row in rows if not at_most(row, _MOST_LOCAL)]


def _is_plain(loop: Repeat) -> bool:
    """Whether each turn is short."""
    has_loop = any(isinstance(step, Repeat) for step in steps.walk(loop.body))
    return not has_loop and not _long_rows(loop)


def _folding(
    folds: Sequence[str], totals: Sequence[Variable], wide: Sequence[Variable]
) -> tuple[list[Statement], list[Statement]]:
    """The statements that start each lane's result, and those that join them to the totals."""
    before, after = list[Statement](), list[Statement]()
    for name, total, own in zip(folds, totals, wide, strict=True):
        reducer, dtype = REDUCERS[name], total.dtype
        joined = Apply(dtype, 1, lanes_function(name, dtype, own.lanes), (own,))
        before.append(st.Declare(own, *reducer.identity(dtype)))
        after.append(st.Assign((total,), reducer.combine((total,), (joined,), dtype)))
    return before, after


class _Lowering:
    def __init__(self, kernel: KernelLoop, schedule: LoopSchedule, storage: Storage) -> None:
        self._kernel, self._schedule, self._storage = kernel, schedule, storage
        written = steps.written_by(kernel.steps, storage)
        self._frame = Frame(written, written, {})
        self._is_gpu = bool(schedule.block)
        for allocation, length in kernel.private.items():
            self._frame.keep_private(allocation, length, math.inf if self._is_gpu else _MOST_LOCAL)
        self._tasks = Symbol(INDEX, 1, "begin"), Symbol(INDEX, 1, "end")
        self._block = Symbol(INDEX, 1, "block")
        self._origins: dict[Expr, Origin] = {}
        # A GPU's kernel is waited for, and so can be stopped, only if it may never end.
        loops = [step for step in steps.walk(kernel.steps) if isinstance(step, Repeat)]
        self._may_poll = not self._is_gpu or any(loop.counter is None for loop in loops)
        self._is_watched = False
        named = (pair for loop in loops for pair in loop.names.items())
        self._called = {scalar: name for scalar, name in named if _PLAIN_NAME.fullmatch(name)}
        # The lanes that reached the end of the last body.
        self._mask = TRUE
        self._polynomial, self._counters = Ranges(()).polynomial, dict[Atom | None, Var]()

    def routine(self) -> Lowered:
        schedule, lane_type = self._schedule, DataType.Int32
        point = Point(
            self._frame, Algebra(), DataType.Int if schedule.lane_bytes == 8 else lane_type
        )
        body = self._steps(self._kernel.steps, _Place(point))
        lowered = finish(
            schedule.name, body, self._frame, self._tasks, self._origins, self._is_watched
        )
        threads = known(product(schedule.block)) or 1
        return replace(lowered, routine=replace(lowered.routine, max_threads=threads))

    # Values

    def _value(self, scalar: Scalar) -> Value:
        value = self._frame.value(scalar)
        for node in scalars.walk([scalar]):
            if (tensor := self._kernel.tensors.get(node)) is not None:
                found = self._frame.value(node)
                if isinstance(found, Expr) and found.children:
                    self._origins.setdefault(found, origin_of(tensor))
        return value

    def _real(self, scalar: Scalar) -> Expr:
        (value,) = parts(self._value(scalar))
        return value

    def _names(self, scalar: Scalar) -> list[str]:
        tensor = self._kernel.tensors.get(scalar)
        name = self._called.get(scalar) or (f"t{tensor.name}" if tensor else "value")
        return [f"{name}_real", f"{name}_imag"] if scalar.dtype.is_complex else [name]

    def _variables(self, scalar: Scalar, at: _Place) -> tuple[Variable, ...]:
        dtype = scalar.dtype.real.compute
        return tuple(Variable(dtype, at.point.lanes, name) for name in self._names(scalar))

    def _addresses(self, location: Location, at: _Place) -> list[Address]:
        # A new point, since one remembers values that may have gone out of scope.
        point, memory = replace(at.point), self._frame.memory(location.allocation)
        offset = self._polynomial(location.layout.offset)
        offset = offset.replacing(lambda atom: Index.of(self._counters.get(atom, atom)))
        offsets = part_offsets(offset, location.allocation.dtype)
        return [point.address(memory, each, at.mask) for each in offsets]

    # Statements

    def _steps(self, body: Sequence[Step], at: _Place) -> list[Statement]:
        statements: list[Statement] = []
        for step in body:
            if isinstance(step, Exit):
                goes_on = both(at.mask, self._real(step.goes_on))
                if at.point.vector:
                    goes_on = both(at.point.active, goes_on)
                    self._frame.name(goes_on, "goes_on")
                    at = at._replace(mask=goes_on)
                statements.append(st.If(negate(_any(goes_on)), (st.Break(),)))
            else:
                # Stores that touched would count as one, and read before either writes.
                statements += (*self._step(step, at), st.Steady(()))
        self._mask = at.mask
        return statements

    def _step(self, step: Step, at: _Place) -> list[Statement]:
        frame = self._frame
        match step:
            case Fetch(variable, location, tensor):
                loads = [load(at.point, address) for address in self._addresses(location, at)]
                names = zip(loads, self._names(variable), strict=True)
                symbols = [Symbol(each.dtype, each.lanes, name) for each, name in names]
                frame.bind(variable, from_parts(symbols))
                return [
                    st.Let(*pair, origin_of(tensor)) for pair in zip(symbols, loads, strict=True)
                ]
            case Put(location, value, tensor):
                pairs = zip(self._addresses(location, at), parts(self._value(value)), strict=True)
                return [store(at.point, *pair, origin_of(tensor)) for pair in pairs]
            case Alias(variable, value):
                frame.bind(variable, self._value(value))
                return []
            case Require():
                return self._require(step, at)
            case Repeat():
                return self._repeat(step, at)
            case Choose():
                return self._choose(step, at)
        assert isinstance(step, Segment)
        failures, statements = frame.checks, []
        for schedule in self._schedule.rows[step]:
            # What is an extent here may be negative elsewhere.
            point = replace(at.point, algebra=Algebra())
            walk = walk_of_one_thread(schedule, step, self._storage, point, self._tasks)
            walk.sources.origins = self._origins
            statements += statements_of(schedule, walk)
        if frame.checks > failures and not self._is_gpu:
            self._is_watched = True
            statements.append(st.Fail())
        return statements

    def _require(self, step: Require, at: _Place) -> list[Statement]:
        check, where = step.check, step.where
        message = check.message.removeprefix(f"{where.as_format()}: ")
        shown = [] if self._is_gpu else check.values[:_MOST_VALUES]
        values = tuple(
            self._real(each) if each.dtype is DataType.Int else const(0, DataType.Int)
            for each in shown
        )
        for number, value in enumerate(check.values):
            if number >= _MOST_VALUES or value.dtype is not DataType.Int:
                message = message.replace(f"{{{number}}}", "?")
        self._is_watched |= not self._is_gpu
        fail = st.Fail(self._frame.failure(st.Failure(where, message)), values)
        if at.point.vector:
            return [
                st.If(_any(both(at.point.active, negate(self._real(check.condition)))), (fail,))
            ]
        return self._refusal(check.condition, fail)

    def _refusal(self, condition: Scalar, fail: Statement) -> list[Statement]:
        """An index that is in range takes one comparison, even if it might count from the end."""
        if not (found := checked_position(condition)):
            return [st.If(negate(self._real(condition)), (fail,))]
        position, size, index = found
        is_extent = isinstance(size, Size) or (known(size) or 0) > 0
        limit = self._real(size) if is_extent else prim("max", self._real(size), 0)

        def is_outside(value: Expr) -> Expr:
            return le(*(convert(each, DataType.UInt64) for each in (limit, value)))

        given = self._real(index)
        if index is position:
            return [st.If(is_outside(given), (fail,))]
        is_rare = is_outside(given) if self._is_gpu else prim("unlikely", is_outside(given))
        # Where this differs from the position, the check fails.
        self._frame.bind(position, wrapped := Variable(DataType.Int, 1, "at"))
        from_end = add(limit, given)
        rare = (st.If(is_outside(from_end), (fail,)), st.Assign((wrapped,), (from_end,)))
        return [st.Declare(wrapped, given), st.If(is_rare, rare), st.Steady((wrapped,))]

    def _choose(self, step: Choose, at: _Place) -> list[Statement]:
        frame, condition = self._frame, self._real(step.condition)
        if condition.lanes > 1:
            statements = self._steps(step.then, at._replace(mask=both(at.mask, condition)))
            statements += self._steps(
                step.otherwise, at._replace(mask=both(at.mask, negate(condition)))
            )
            for final, then, otherwise in step.chosen:
                frame.bind(final, choose(condition, self._value(then), self._value(otherwise)))
            return statements
        results = [self._variables(each.final, at) for each in step.chosen]
        variables = tuple(variable for each in results for variable in each)
        arms = []
        for side, body in enumerate(steps.bodies(step), 1):
            with frame.scope():
                arm = self._steps(body, at)
                values = tuple(p for each in step.chosen for p in parts(self._value(each[side])))
            arms.append((*arm, *([st.Assign(variables, values)] if values else ())))
        for each, result in zip(step.chosen, results, strict=True):
            frame.bind(each.final, from_parts(result))
        zeros = tuple(const(0, variable.dtype) for variable in variables)
        declared = map(st.Declare, variables, zeros)
        if arms[1] == (st.Assign(variables, zeros),):
            arms[1] = ()
        if not step.then and not variables:
            return [st.If(negate(condition), arms[1])]
        return [*declared, st.If(condition, arms[0], arms[1]), st.Steady(variables)]

    # Loops

    def _repeat(self, loop: Repeat, at: _Place) -> list[Statement]:
        statements = list[Statement]()
        carried = [self._variables(each.inner, at) for each in loop.carried]
        for each, own in zip(loop.carried, carried, strict=True):
            statements += map(st.Declare, own, parts(self._value(each.initial)))
            self._frame.bind(each.final, from_parts(own))
        if loop.counter is None:
            statements.append(st.Forever(self._turn(loop, carried, at)))
        elif self._is_gpu and loop in self._schedule.parallel:
            statements += self._over_threads(loop, at)
        else:
            statements += self._counted(loop, carried, at)
        return [*statements, st.Steady(sum(carried, ()))]

    def _turn(self, loop: Repeat, carried: _Carried, at: _Place) -> tuple[Statement, ...]:
        variables = sum(carried, ())
        with self._frame.scope():
            for each, own in zip(loop.carried, carried, strict=True):
                self._frame.bind(each.inner, from_parts(own))
            body = [st.Steady(variables), *self._steps(loop.body, at)]
            values = [self._value(each.next) for each in loop.carried]
        if self._mask is not at.mask:
            pairs = zip(values, map(from_parts, carried), strict=True)
            values = [choose(self._mask, *pair) for pair in pairs]
        body += () if self._goes_in_runs(loop) else self._poll(loop, const(1, INDEX))
        following = [part for value in values for part in parts(value)]
        for number, part in enumerate(following):
            if isinstance(part, Variable) and part in variables[:number]:
                following[number] = before = Symbol(part.dtype, part.lanes, f"old_{part.name}")
                body.append(st.Let(before, part))
        if variables:
            body.append(st.Assign(variables, tuple(following)))
        return tuple(body)

    def _is_polled(self, loop: Repeat) -> bool:
        """The executor looks out between tasks, and a loop around a short one will do so."""
        turns = known(turns_of(loop)) if loop.counter else None
        is_short = turns is not None and turns <= _FEW_TURNS and _is_plain(loop)
        return self._may_poll and not is_short and loop not in self._schedule.parallel

    def _goes_in_runs(self, loop: Repeat) -> bool:
        """A poll in each short turn would take as long as the turn, so it follows a run of them."""
        is_counted = loop.counter is not None and not self._is_gpu
        return is_counted and _is_plain(loop) and self._is_polled(loop)

    def _poll(self, loop: Repeat, turns: Expr) -> list[Statement]:
        if not self._is_polled(loop):
            return []
        self._is_watched = True
        for elements in () if self._is_gpu else dict.fromkeys(_long_rows(loop)):
            most = self._kernel.most(elements) or scalars.integer(_GUESSED_ROW)
            turns = add(self._frame.extent(most, "row_size"), turns)
        return [st.Poll(turns)]

    def _enter(self, loop: Repeat, at: _Place) -> tuple[Symbol, Var, _Place]:
        assert loop.counter is not None
        taken = {symbol.name for _, symbol in at.point.bound.values()}
        free = (name for name in _COUNTERS if name not in taken)
        index = Symbol(INDEX, 1, self._called.get(loop.counter) or next(free, "i"))
        self._frame.bind(loop.counter, recast(index, DataType.Int))
        variable = Var(self._polynomial(loop.stop))
        self._counters[self._polynomial(loop.counter).atom] = variable
        return index, variable, at._replace(point=at.point.binding(variable, index, index))

    def _counted(self, loop: Repeat, carried: _Carried, at: _Place) -> list[Statement]:
        start, stop = (recast(self._real(end), INDEX) for end in (loop.start, loop.stop))
        if loop in self._schedule.parallel:
            start, stop = self._share(loop, start, stop)
        if not self._goes_in_runs(loop):
            return self._turns(loop, carried, at, start, stop)
        run, end = Symbol(INDEX, 1, "run"), Symbol(INDEX, 1, "run_end")
        # With no sign, the distance is right even if it wraps.
        is_long = lt(
            const(_TURNS_OF_RUN, DataType.UInt64), convert(sub(stop, run), DataType.UInt64)
        )
        self._frame.name(turns := sub(end, run), "turns")
        body = (
            st.Let(end, select(is_long, add(run, _TURNS_OF_RUN), stop)),
            *self._turns(loop, carried, at, run, end),
            *self._poll(loop, turns),
        )
        return [st.Runs(run, start, stop, end, body)]

    def _share(self, loop: Repeat, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        """The turns of this thread's tasks. In lanes, a task is a vector of turns."""
        is_vector = loop in self._schedule.in_lanes
        ends = (mul(task, self._schedule.lanes) if is_vector else task for task in self._tasks)
        first, last = (end if loop.start is ZERO else add(start, end) for end in ends)
        return first, prim("min", last, stop) if is_vector else last

    def _turns(
        self, loop: Repeat, carried: _Carried, at: _Place, start: Expr, stop: Expr
    ) -> list[Statement]:
        frame, (index, variable, inside) = self._frame, self._enter(loop, at)

        def one_by_one(first: Expr | None) -> st.Loop:
            body = self._turn(loop, carried, inside)
            return st.Loop(index, first, stop, const(1, INDEX), body, holds_loads=True)

        if loop not in self._schedule.in_lanes:
            return [one_by_one(start)]

        lanes, (has_scalar_tail, folds) = self._schedule.lanes, self._schedule.in_lanes[loop]
        span = Span(variable, start, stop, Index.of(1), loop.stop, loop.stop, frozenset())
        wide = [(Variable(own.dtype, lanes, f"{own.name}_lanes"),) for (own,) in carried]

        def in_lanes(count: Expr | None) -> st.Loop:
            assert loop.counter is not None
            vector = VectorTurn(span, lanes, RunCuts(variable, allowed=False), count)
            with frame.scope():
                frame.bind(
                    loop.counter, add(recast(index, DataType.Int), lane(DataType.Int, lanes))
                )
                body = self._turn(loop, wide, _Place(replace(inside.point, vector=vector)))
            return st.Loop(index, start, stop, const(lanes, INDEX), body, holds_loads=True)

        if has_scalar_tail:
            before, after = _folding(folds, sum(carried, ()), sum(wide, ()))
            return [*before, replace(in_lanes(None), reach=lanes), *after, one_by_one(None)]
        left = sub(stop, index)
        # Beside a loop of its own, a turn's masks cost little.
        if any(isinstance(step, Repeat) for step in steps.walk(loop.body)):
            return [in_lanes(prim("min", left, const(lanes, INDEX)))]
        return [
            replace(in_lanes(None), reach=lanes),
            replace(in_lanes(left), start=None, once=True),
        ]

    def _over_threads(self, loop: Repeat, at: _Place) -> list[Statement]:
        frame, parallel = self._frame, self._schedule.parallel
        block, own = (Prim(INDEX, 1, "builtin", (), f"{name}Idx.x") for name in ("block", "thread"))
        # As an Index first, since the product may need 64 bits.
        thread = add(mul(self._block, frame.index(self._schedule.block[0])), own)
        frame.name(thread, "thread")
        value, later = thread, parallel[parallel.index(loop) + 1 :]
        if later:
            value = div(value, frame.extent(product(map(turns_of, later)), "inner_turns"))
        if loop is not parallel[0]:
            value = prim("mod", value, frame.extent(turns_of(loop), "turns"))
        index, _, inside = self._enter(loop, at)
        first = value if loop.start is ZERO else add(frame.index(loop.start), value)
        body = (st.Let(index, first), *self._turn(loop, [], inside))
        if loop is not parallel[0]:
            return list(body)
        threads = frame.extent(product(map(turns_of, parallel)), "threads")
        return [st.Let(self._block, block), st.If(lt(thread, threads), body, holds_loads=True)]


def _any(mask: Expr) -> Expr:
    return Prim(DataType.Bool, 1, "any", (mask,), None) if mask.lanes > 1 else mask
