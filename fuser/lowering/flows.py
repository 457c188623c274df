"""Lower a loop of the user's, with all that is inside it, to one routine."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.analysis.algebra import Algebra, Atom, Index, Var
from fuser.analysis.ranges import Ranges
from fuser.dtypes import DataType
from fuser.ir import scalars
from fuser.ir.flow import Exit, Require
from fuser.ir.indexing import checked_position
from fuser.ir.scalars import ONE, ZERO, Scalar
from fuser.ir.sizes import known, product
from fuser.kernel import statements as st
from fuser.kernel.expressions import Address, Expr, Prim, Symbol, Variable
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
from fuser.lowering.frame import INDEX, Frame, recast
from fuser.lowering.points import Point, Runs, Span, Vector
from fuser.lowering.routines import Lowered, finish, statements_of, walk_of_one_thread
from fuser.lowering.values import choose, load, origin_of, part_offsets, store
from fuser.ops.values import Value, from_parts, parts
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


class _Place(NamedTuple):
    """Where a statement stands. In lanes, `mask` says which of them are on."""

    point: Point
    mask: Expr = TRUE


def lower_loop(kernel: KernelLoop, schedule: LoopSchedule, storage: Storage) -> Lowered:
    return _Lowering(kernel, schedule, storage).routine()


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
        point, memory = at.point, self._frame.memory(location.allocation)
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
                some = (
                    Prim(DataType.Bool, 1, "any", (goes_on,), None)
                    if goes_on.lanes > 1
                    else goes_on
                )
                statements.append(st.If(negate(some), (st.Break(),)))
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
                return [self._require(step)]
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

    def _require(self, step: Require) -> Statement:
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
        return st.If(self._refusal(check.condition), (fail,))

    def _refusal(self, condition: Scalar) -> Expr:
        """An index that is in range takes one comparison, even if it might count from the end."""
        if not (found := checked_position(condition)):
            return negate(self._real(condition))
        position, size, index = found

        def is_outside(value: Expr) -> Expr:
            return le(*(convert(each, DataType.UInt64) for each in (self._real(size), value)))

        if index is not position:
            given = self._real(index)
            is_rare = is_outside(given) if self._is_gpu else prim("unlikely", is_outside(given))
            # Where this differs from the position, the check fails.
            self._frame.bind(
                position, wrapped := select(is_rare, add(self._real(size), given), given)
            )
            self._frame.name(wrapped, "at")
        return is_outside(self._real(position))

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
        declared = (st.Declare(variable, const(0, variable.dtype)) for variable in variables)
        if not step.then and not variables:
            return [st.If(negate(condition), arms[1])]
        return [*declared, st.If(condition, arms[0], arms[1]), st.Steady(variables)]

    # Loops

    def _repeat(self, loop: Repeat, at: _Place) -> list[Statement]:
        frame, statements = self._frame, list[Statement]()
        carried = [self._variables(each.inner, at) for each in loop.carried]
        variables = tuple(variable for each in carried for variable in each)
        for each, own in zip(loop.carried, carried, strict=True):
            statements += map(st.Declare, own, parts(self._value(each.initial)))
            frame.bind(each.inner, from_parts(own))
            frame.bind(each.final, from_parts(own))

        def turn(inside: _Place) -> tuple[Statement, ...]:
            with frame.scope():
                body = [st.Steady(variables), *self._steps(loop.body, inside)]
                values = [self._value(each.next) for each in loop.carried]
            if self._mask is not inside.mask:
                pairs = zip(values, map(from_parts, carried), strict=True)
                values = [choose(self._mask, *pair) for pair in pairs]
            body += self._poll(loop, inside)
            following = [part for value in values for part in parts(value)]
            for number, part in enumerate(following):
                if isinstance(part, Variable) and part in variables[:number]:
                    following[number] = before = Symbol(part.dtype, part.lanes, f"old_{part.name}")
                    body.append(st.Let(before, part))
            if variables:
                body.append(st.Assign(variables, tuple(following)))
            return tuple(body)

        if loop.counter is None:
            statements.append(st.Forever(turn(at)))
        elif self._is_gpu and loop in self._schedule.parallel:
            statements += self._over_threads(loop, at, turn)
        else:
            statements += self._counted(loop, at, turn)
        return [*statements, st.Steady(variables)]

    def _poll(self, loop: Repeat, at: _Place) -> list[Statement]:
        """The executor looks out between tasks, and a loop around a short one will do so."""
        inside = list(steps.walk(loop.body))
        rows = [elements_of(step) for step in inside if isinstance(step, Segment)]
        long = [self._kernel.most(row) or ONE for row in rows if known(row) is None]
        is_innermost = not any(isinstance(step, Repeat) for step in inside)
        turns = known(turns_of(loop)) if loop.counter else None
        is_short = is_innermost and not long and turns is not None and turns <= _FEW_TURNS
        if is_short or loop in self._schedule.parallel or not self._may_poll:
            return []
        self._is_watched = True
        work = const(1, INDEX)
        for elements in () if self._is_gpu else dict.fromkeys(long):
            work = add(self._frame.extent(elements, "row_size"), work)
        return [st.Poll(work)]

    def _enter(self, loop: Repeat, at: _Place) -> tuple[Symbol, Var, _Place]:
        assert loop.counter is not None
        taken = {symbol.name for _, symbol in at.point.bound.values()}
        free = (name for name in _COUNTERS if name not in taken)
        index = Symbol(INDEX, 1, self._called.get(loop.counter) or next(free, "i"))
        self._frame.bind(loop.counter, recast(index, DataType.Int))
        variable = Var(self._polynomial(loop.stop))
        self._counters[self._polynomial(loop.counter).atom] = variable
        return index, variable, at._replace(point=at.point.binding(variable, index, index))

    def _counted(
        self, loop: Repeat, at: _Place, turn: Callable[[_Place], tuple[Statement, ...]]
    ) -> list[Statement]:
        frame, (index, variable, inside) = self._frame, self._enter(loop, at)
        start, stop = (recast(self._real(end), INDEX) for end in (loop.start, loop.stop))
        if loop in self._schedule.parallel:
            start, stop = (end if loop.start is ZERO else add(start, end) for end in self._tasks)
        if loop not in self._schedule.in_lanes:
            return [st.Loop(index, start, stop, const(1, INDEX), turn(inside), holds_loads=True)]

        lanes = self._schedule.lanes
        span = Span(variable, start, stop, Index.of(1), loop.stop, loop.stop, frozenset())

        def in_lanes(count: Expr | None) -> st.Loop:
            assert loop.counter is not None
            vector = Vector(span, lanes, Runs(variable, allowed=False), count)
            with frame.scope():
                frame.bind(
                    loop.counter, add(recast(index, DataType.Int), lane(DataType.Int, lanes))
                )
                body = turn(_Place(replace(inside.point, vector=vector)))
            return st.Loop(index, start, stop, const(lanes, INDEX), body, holds_loads=True)

        left = sub(stop, index)
        # Beside a loop of its own, a turn's masks cost little.
        if any(isinstance(step, Repeat) for step in steps.walk(loop.body)):
            return [in_lanes(prim("min", left, const(lanes, INDEX)))]
        return [
            replace(in_lanes(None), reach=lanes),
            replace(in_lanes(left), start=None, once=True),
        ]

    def _over_threads(
        self, loop: Repeat, at: _Place, turn: Callable[[_Place], tuple[Statement, ...]]
    ) -> list[Statement]:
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
        body = (st.Let(index, first), *turn(inside))
        if loop is not parallel[0]:
            return list(body)
        threads = frame.extent(product(map(turns_of, parallel)), "threads")
        return [st.Let(self._block, block), st.If(lt(thread, threads), body, holds_loads=True)]
