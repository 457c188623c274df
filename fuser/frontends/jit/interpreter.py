"""Interprets bytecode on stand-ins. What it has no model for, it refuses: nothing is assumed.

Places are taken in an order in which each follows all that lead to it. So `break`, `continue`,
`return`, `and` and `or` need no cases of their own: each leaves a place pending, under a condition.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fuser.errors import DefinitionError
from fuser.frontends.jit import calls
from fuser.frontends.jit.arrays import MOST_UNROLLED, Array
from fuser.frontends.jit.branches import fork, negated
from fuser.frontends.jit.control_flow import RETURNED
from fuser.frontends.jit.cpython import instructions
from fuser.frontends.jit.cpython.instructions import ITERATOR_WIDTH, NULL, Instruction, Kind
from fuser.frontends.jit.frames import Frame, Target
from fuser.frontends.jit.loops import compile_loop
from fuser.frontends.jit.models import consumers, containers, objects
from fuser.frontends.jit.numbers import example
from fuser.frontends.jit.trace import Refusal, Trace, refuse
from fuser.frontends.jit.values import Box, Closure, Cursor, Generator, Unknown
from fuser.ir.scalars import TRUE
from fuser.runtime.process import interruptions

# A loop of so few turns, whatever the call, fuses as straight-line code.
_MOST_FUSED_TURNS = 8
# A variable may need these to reach the form that it then keeps.
_MOST_PEELED = 2
_MOST_TURNS, _MOST_INSTRUCTIONS, _DEEPEST, _MOST_RECURSION = 4096, 60_000, 24, 8
# What a rule or a model raises where Python would, or where it was given what it cannot take.
FAILURES = (
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AttributeError,
    DefinitionError,
    RecursionError,
    Warning,
)
_FUNCTION_PARTS = {
    1: "__defaults__",
    2: "__kwdefaults__",
    4: "__annotations__",
    8: "__closure__",
    16: "__annotate__",
}


class Stop(Exception):
    """The trace has come to the step at which Python takes over."""


class Interpreter:
    def __init__(self, trace: Trace, stop: int | None) -> None:
        self._trace, self._stop = trace, stop
        trace.call = functools.partial(calls.call, self._run_callee)
        self._frames: list[Frame] = []
        self._turns = self._instructions = 0
        # The first step that gave a kernel anything to do.
        self.first_work: int | None = None

    def run(self, frame: Frame) -> None:
        """Up to the frame's end, to the head of a loop that it began in, or to the stop."""
        self._frames.append(frame)
        with contextlib.suppress(Stop):
            if frame.start in frame.graph.ends:
                self._step(frame, frame.start)
            self._advance(frame, frame.start)

    def _run_callee(self, code: types.CodeType, space: dict[str, Any], variables: list[Any]) -> Any:
        if obstacle := instructions.obstacle(code):
            sees_callers = not instructions.LOOK_AT_FRAMES.isdisjoint(code.co_names)
            refuse(
                f"`{code.co_name}` runs in Python, since {obstacle}", 0 if sees_callers else None
            )
        frame = Frame(code, space, variables)
        if not instructions.is_generator(code):
            return self._finish(frame)

        if instructions.has_handlers(code):
            refuse(f"only Python knows when the generator `{code.co_name}` is closed")

        def run(consume: Callable[[Any], None]) -> None:
            frame.consume = consume
            self._finish(frame)

        return Generator(run)

    def _finish(self, frame: Frame) -> Any:
        frames, line = self._frames, self._trace.b.line
        if len(frames) > _DEEPEST or sum(f.raw is frame.raw for f in frames) > _MOST_RECURSION:
            refuse(f"calls of `{frame.raw.co_name}` nest too deeply. Write a loop")
        frames.append(frame)
        try:
            self._advance(frame, frame.start)
        finally:
            frames.pop()
        self._trace.b.line = line
        return frame.state.variables[-1]

    def _count_step(self) -> None:
        trace = self._trace
        if len(self._frames) == 1 and not trace.regions:
            if self.first_work is None and trace.work:
                self.first_work = trace.step
            if trace.step + 1 == self._stop:
                raise Stop
            trace.step += 1

    def _advance(self, frame: Frame, gate: int) -> None:
        """Go on from each pending place that lies behind `gate`, within this turn of the loop."""
        graph = frame.graph
        while True:
            targets = frame.state.targets
            doomed = [place for place in targets if place in graph.doomed]
            if doomed and len(doomed) < len(targets):
                for place in doomed:
                    self._trace.b.require(negated(targets[place].condition), "the function raises.")
                frame.state.keep([place for place in targets if place not in doomed])
                continue
            ready = [p for p in targets if self._is_ready(frame, p) and graph.is_behind(p, gate)]
            if not ready:
                return
            place = min(ready, key=graph.rank.__getitem__)
            if len(targets) > 1:
                if place in graph.loops and self._compile_skippable(frame, place):
                    continue
                self._only_if(frame, place, functools.partial(self._advance, frame, place))
            elif place in graph.loops:
                self._loop(frame, place)
            else:
                self._step(frame, place)

    def _compile_skippable(self, frame: Frame, head: int) -> bool:
        """A `while` of scalars needs no branch around it, which would cost it its lanes."""
        targets = frame.state.targets
        is_while = frame.code.instructions[head].kind is not Kind.NEXT
        is_level = len({target.height for target in targets.values()}) == 1
        if not (is_while and is_level and targets.keys() <= {head, *frame.graph.exits[head]}):
            return False
        self._count_step()
        self._locate(frame, head)
        try:
            compile_loop(frame, head, functools.partial(self._turn, frame, head), False)
        except Refusal:
            return False
        return True

    def _is_ready(self, frame: Frame, place: int) -> bool:
        if place in frame.waiting:
            return False
        if frame.head is not None:
            return place != frame.head and place in frame.graph.loops[frame.head]
        return place != RETURNED and place not in frame.graph.ends

    def _only_if(self, frame: Frame, place: int, run: Callable[[], None]) -> None:
        self._count_step()
        others = [other for other in frame.state.targets if other != place]

        def then() -> None:
            frame.state.keep([place])
            run()

        fork(frame, frame.state.targets[place].condition, then, lambda: frame.state.keep(others))

    def _loop(self, frame: Frame, head: int) -> None:
        is_for = frame.code.instructions[head].kind is Kind.NEXT
        slot, turn = len(frame.state.stack) - ITERATOR_WIDTH, 0
        step = self._trace.step + (len(self._frames) == 1 and not self._trace.regions)
        while head in frame.state.targets:
            go_on = functools.partial(self._go_round, frame, head, turn, step)
            go_on() if len(frame.state.targets) == 1 else self._only_if(frame, head, go_on)
            turn += 1
        # A `break` has yet to pop it. Python can take over with None there, unless it may go on.
        stack = frame.state.stack
        is_left = is_for and slot < len(stack) and type(stack[slot]) is Cursor
        if is_left and not frame.code.handler_leads_to(head):
            stack[slot] = None

    def _go_round(self, frame: Frame, head: int, turn: int, step: int) -> None:
        """Compile the turns that are left, or else interpret one. `step` is the loop's first."""
        count, is_entered = None, True
        self._locate(frame, head)
        is_compiled = turn <= _MOST_PEELED
        if frame.code.instructions[head].kind is Kind.NEXT:
            cursor = frame.state.stack[-ITERATOR_WIDTH]
            is_compiled = type(cursor) is Cursor and cursor.items.is_computable
            count = cursor.items.count() if is_compiled else 0
            is_entered = type(count) is not Array
            is_compiled &= turn <= _MOST_PEELED and not (
                type(count) is int and count <= _MOST_FUSED_TURNS
            )
            is_compiled = is_compiled and (not is_entered or bool(count > cursor.position))
        if (
            is_compiled
            and not is_entered
            and self._trace.is_standalone
            and _needs_a_turn(frame, head)
        ):
            self._trace.b.require(containers.truth(count).loose(), "this loop must have a turn.")
            is_entered = True
        if is_compiled:
            self._count_step()
            try:
                compile_loop(frame, head, functools.partial(self._turn, frame, head), is_entered)
                return
            except Refusal as refusal:
                is_short = type(count) is not Array and (
                    count is None or example(count) <= MOST_UNROLLED
                )
                if not (is_short or (is_entered and turn < _MOST_PEELED)) or refusal.is_error:
                    refusal.step = step if refusal.step is None else min(step, refusal.step)
                    raise
        self._turns += 1
        if self._turns > _MOST_TURNS or turn > MOST_UNROLLED:
            refuse(
                f"Python needs values from over {MOST_UNROLLED} turns. Keep them in arrays", step
            )
        with self._in_loop(frame, head):
            try:
                self._step(frame, head)
                self._advance(frame, head)
            except Refusal as refusal:
                refusal.step = step if refusal.step is None else min(step, refusal.step)
                raise

    def _turn(self, frame: Frame, head: int, item: Any) -> None:
        with self._in_loop(frame, head):
            if frame.code.instructions[head].kind is Kind.NEXT:
                frame.state.stack.append(item)
                frame.state.go(frame.code.successors(head)[1])
            else:
                self._step(frame, head)
            self._advance(frame, head)

    @contextlib.contextmanager
    def _in_loop(self, frame: Frame, head: int) -> Iterator[None]:
        outer, frame.head = frame.head, head
        try:
            yield
        finally:
            frame.head = outer

    def _locate(self, frame: Frame, place: int) -> None:
        if frame.raw.co_filename != consumers.__file__:
            self._trace.b.line = frame.line(place)

    def _step(self, frame: Frame, place: int) -> None:
        self._count_step()
        self._instructions += bool(self._trace.regions)
        if self._instructions > _MOST_INSTRUCTIONS and self._trace.regions:
            refuse("its variables change their types too often. Start them with their last")
        self._locate(frame, place)
        instruction, state = frame.code.instructions[place], frame.state
        try:
            if instruction.kind is Kind.BRANCH:
                self._branch(frame, place, instruction)
            elif instruction.kind is Kind.NEXT:
                self._next(frame, place)
            elif instruction.kind is Kind.RETURN:
                state.variables[-1], state.stack = state.stack[-1], []
                state.go(RETURNED)
            else:
                self._perform(frame, instruction)
                state.go(*frame.code.successors(place))
        except FAILURES as error:
            if interruptions.is_interruption(error):
                raise
            raise Refusal(f"this raises {type(error).__name__}: {error}", is_error=True) from None

    def _branch(self, frame: Frame, place: int, instruction: Instruction) -> None:
        function, args, _ = instruction.call(frame.state.stack)
        holds = containers.condition(args[0]) if function is bool else objects.is_same(*args)
        jump, following = frame.code.successors(place)
        height = len(frame.state.stack) - 1
        ways = [(jump, height + instruction.keeps), (following, height)]
        (then, high), (otherwise, low) = ways if instruction.argument else ways[::-1]
        if isinstance(holds, bool) or then == otherwise:
            frame.state.targets = {
                then if holds else otherwise: Target(TRUE, high if holds else low)
            }
            frame.state.keep([*frame.state.targets])
            return
        frame.state.targets = {then: Target(holds, high), otherwise: Target(negated(holds), low)}
        frame.state.keep([then, otherwise])
        graph, waiting, ways_on = frame.graph, frame.waiting, (then, otherwise)
        entered = {
            h for h in graph.tested(instruction.line, ways_on) if place not in graph.loops[h]
        }
        frame.waiting = waiting | entered
        arms = [p for p in ways_on if graph.is_only_way(place, p) and self._is_ready(frame, p)]

        def arm(start: int) -> None:
            frame.state.keep([start])
            if start in arms:
                self._advance(frame, start)

        try:
            if arms and graph.doomed.isdisjoint(ways_on):
                self._count_step()
                fork(frame, holds, lambda: arm(then), lambda: arm(otherwise))
        finally:
            frame.waiting = waiting

    def _next(self, frame: Frame, place: int) -> None:
        stack, (end, body) = frame.state.stack, frame.code.successors(place)
        cursor = stack[-ITERATOR_WIDTH]
        if type(cursor) is not Cursor:
            cause = "only Python can give its items. Loop over a range or an array"
            raise Refusal(cause, is_secondary=True)
        if containers.condition_now(cursor.items.count() > cursor.position):
            stack[-ITERATOR_WIDTH] = Cursor(cursor.items, cursor.position + 1)
            stack.append(cursor.items.item(cursor.position))
            frame.state.go(body)
        else:
            del stack[-ITERATOR_WIDTH:]
            frame.state.go(end)

    def _perform(self, frame: Frame, instruction: Instruction) -> None:
        outside, argument = self._trace.outside, instruction.argument
        variables, stack = frame.state.variables, frame.state.stack
        match instruction.kind:
            case Kind.CALL:
                result = self._call(frame, *instruction.call(stack))
                stack[len(stack) - instruction.pops :] = instruction.pushes(result)
            case Kind.CONSTANT:
                stack.append(argument)
            case Kind.LOAD:
                stack.append(_bound(variables[argument]))
            case Kind.TAKE:
                stack.append(variables[argument])
                variables[argument] = NULL
            case Kind.STORE:
                variables[argument] = stack.pop()
            case Kind.DELETE:
                _bound(variables[argument])
                variables[argument] = NULL
            case Kind.MAKE_CELL:
                variables[argument] = Box(variables[argument])
            case Kind.LOAD_CELL:
                stack.append(self._contents(variables[argument]))
            case Kind.STORE_CELL if type(variables[argument]) is Box:
                variables[argument].set(stack.pop())
            case Kind.STORE_CELL:
                cell = variables[argument]
                read = functools.partial(outside.contents, cell)
                outside.assign(setattr, cell, "cell_contents", stack.pop(), read)
            case Kind.LOAD_GLOBAL:
                value = outside.variable(frame.globals, argument)
                if value is NULL and frame.globals.get("__builtins__", builtins) in (
                    builtins,
                    vars(builtins),
                ):
                    value = outside.variable(vars(builtins), argument)
                stack += instruction.pushes(_bound(value))
            case Kind.STORE_GLOBAL:
                read = functools.partial(outside.variable, frame.globals, argument)
                outside.assign(
                    dict.__setitem__, outside.constant(frame.globals), argument, stack.pop(), read
                )
            case Kind.POP:
                stack.pop()
            case Kind.COPY:
                stack.append(stack[-argument])
            case Kind.SWAP:
                stack[-1], stack[-argument] = stack[-argument], stack[-1]
            case Kind.MAKE_FUNCTION:
                closure = Closure(stack.pop(), frame.globals)
                for bit, name in reversed(_FUNCTION_PARTS.items()):
                    closure.parts |= {name: stack.pop()} if argument & bit else {}
                stack.append(closure)
            case Kind.EQUIP_FUNCTION if type(stack[-1]) is Closure:
                stack[-1].parts[_FUNCTION_PARTS[argument]] = stack[-2]
                del stack[-2]
            case Kind.YIELD:
                frame.consume(stack.pop())
                stack.append(None)
            case Kind.RAISE:
                refuse("this raises an exception")
            case _:
                refuse("only Python can run this statement")

    def _contents(self, cell: Any) -> Any:
        return _bound(cell.value if type(cell) is Box else self._trace.outside.contents(cell))

    def _call(
        self, frame: Frame, function: Any, args: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        if not args and "__class__" in frame.raw.co_freevars and objects.known(function) is super:
            variables, names = frame.state.variables, frame.code.names
            owner = (
                self._contents(variables[0]) if names[0] in frame.raw.co_cellvars else variables[0]
            )
            args = self._contents(variables[names.index("__class__")]), owner
        return self._trace.call(function, args, keywords)


def _needs_a_turn(frame: Frame, head: int) -> bool:
    """Whether a variable that only the loop binds may be read after it."""
    read = frame.live([head]) & frame.code.bound_in(frame.graph.loops[head])
    return any(value is NULL and read >> n & 1 for n, value in enumerate(frame.state.variables))


def _bound(value: Any) -> Any:
    if type(value) is Unknown:
        value.refuse()
    return refuse("a name is not defined") if value is NULL else value
