"""CPython's bytecode, as a few kinds of instruction. Most are a call of a plain function.

The stack is laid out as CPython's own, so that CPython can take over at any instruction.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import inspect
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from fuser.frontends.jit.cpython import operations

VERSION = sys.version_info[:2]
IS_KNOWN = sys.implementation.name == "cpython" and VERSION <= (3, 15)
# From 3.15 a loop has an index beside its iterator, which is NULL for a true iterator.
ITERATOR_WIDTH = 2 if VERSION >= (3, 15) else 1


class _Null:
    def __repr__(self) -> str:
        return "NULL"


# An unbound variable, or an empty place on the stack.
NULL = _Null()

Call = tuple[Any, Sequence[Any], dict[str, Any]]


class Kind(enum.Enum):
    NOTHING = enum.auto()
    CONSTANT = enum.auto()
    LOAD = enum.auto()
    TAKE = enum.auto()  # loads a variable, bound or not, and unbinds it
    STORE = enum.auto()
    DELETE = enum.auto()
    MAKE_CELL = enum.auto()
    LOAD_CELL = enum.auto()
    STORE_CELL = enum.auto()
    LOAD_GLOBAL = enum.auto()
    STORE_GLOBAL = enum.auto()
    POP = enum.auto()
    COPY = enum.auto()
    SWAP = enum.auto()
    MAKE_FUNCTION = enum.auto()
    EQUIP_FUNCTION = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()  # jumps if the call's result is `argument`
    NEXT = enum.auto()
    YIELD = enum.auto()
    RETURN = enum.auto()
    RAISE = enum.auto()
    OTHER = enum.auto()  # only CPython can run it


def _one(result: Any) -> Sequence[Any]:
    return (result,)


def _none(result: Any) -> Sequence[Any]:
    return ()


def _as_callable(result: Any) -> Sequence[Any]:
    return (result, NULL) if VERSION >= (3, 13) else (NULL, result)


def as_iterator(result: Any) -> Sequence[Any]:
    return (result, NULL)[:ITERATOR_WIDTH]


@dataclasses.dataclass(eq=False)
class Instruction:
    kind: Kind
    argument: Any = None
    # What to call, given the stack; how many items then go; and what the result puts there.
    call: Callable[[Sequence[Any]], Call] = lambda stack: (None, (), {})
    pops: int = 0
    pushes: Callable[[Any], Sequence[Any]] = _one
    # How many of `pops` a jump leaves on the stack.
    keeps: int = 0
    # Places in the list of instructions.
    target: int | None = None
    handler: int | None = None
    # In bytes. It is None for the later parts of one of CPython's instructions.
    offset: int | None = None
    line: int = 0


def _apply(
    function: Any, pops: int, *fixed: Any, pushes: Callable[[Any], Sequence[Any]] = _one
) -> Instruction:
    def call(stack: Sequence[Any]) -> Call:
        return function, (*stack[len(stack) - pops :], *fixed), {}

    return Instruction(Kind.CALL, None, call, pops, pushes)


def _pick(function: Any, depths: Sequence[int], pops: int, *fixed: Any) -> Instruction:
    """A call for its effect, on the items at these depths."""

    def call(stack: Sequence[Any]) -> Call:
        return function, (*[stack[-depth] for depth in depths], *fixed), {}

    return Instruction(Kind.CALL, None, call, pops, _none)


def _callee(first: Any, second: Any) -> tuple[Any, tuple[Any, ...]]:
    if first is NULL or second is NULL:
        return second if first is NULL else first, ()
    return first, (second,)


def _call(count: int, names: tuple[str, ...], on_top: int) -> Instruction:
    pops, positional = count + 2 + on_top, count - len(names)

    def call(stack: Sequence[Any]) -> Call:
        first, second, *values = stack[-pops:]
        function, bound = _callee(first, second)
        keywords = dict(zip(names, values[positional:], strict=False))
        return function, (*bound, *values[:positional]), keywords

    return Instruction(Kind.CALL, None, call, pops)


def _call_spread(has_keywords: bool) -> Instruction:
    def call(stack: Sequence[Any]) -> Call:
        first, second, args, *rest = stack[-3 - has_keywords :]
        keywords = [each for each in rest if each is not NULL]
        return operations.call_spread, (_callee(first, second)[0], args, *keywords), {}

    return Instruction(Kind.CALL, None, call, 3 + has_keywords)


def _branch(test: Any, fixed: tuple[Any, ...], jumps_if: bool, keeps: int = 0) -> Instruction:
    return dataclasses.replace(
        _apply(test, 1, *fixed), kind=Kind.BRANCH, argument=jumps_if, keeps=keeps
    )


_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift"},
    ">>": "rshift",
}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_SYMBOLS = {
    symbol: getattr(operator, f"__{name}__")
    for symbol, name in (
        _ARITHMETIC
        | {f"{symbol}=": f"i{name}" for symbol, name in _ARITHMETIC.items()}
        | _COMPARISONS
        | {"[]": "getitem"}
    ).items()
}
_CONSTANTS = {"LOAD_ASSERTION_ERROR": AssertionError, "PUSH_NULL": NULL, "RETURN_GENERATOR": None}
_CALLS: dict[str, tuple[Any, int]] = {
    "BINARY_SUBSCR": (operator.getitem, 2),
    "BINARY_SLICE": (operations.get_slice, 3),
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_POSITIVE": (operator.pos, 1),
    "INTRINSIC_UNARY_POSITIVE": (operator.pos, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "UNARY_NOT": (operator.not_, 1),
    "TO_BOOL": (bool, 1),
    "LIST_TO_TUPLE": (tuple, 1),
    "INTRINSIC_LIST_TO_TUPLE": (tuple, 1),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
}
_BUILDERS = {
    "BUILD_TUPLE": operations.make_tuple,
    "BUILD_LIST": operations.make_list,
    "BUILD_SET": operations.make_set,
    "BUILD_STRING": operations.make_string,
    "BUILD_SLICE": slice,
}
_ADDERS: dict[str, Any] = {
    "LIST_APPEND": list.append,
    "LIST_EXTEND": list.extend,
    "SET_ADD": set.add,
    "SET_UPDATE": set.update,
    "DICT_UPDATE": operations.update_dict,
    "DICT_MERGE": operations.merge_keywords,
}
_BY_NUMBER = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), Kind.LOAD),
    **{"LOAD_CLOSURE": Kind.LOAD, "LOAD_FAST_AND_CLEAR": Kind.TAKE, "STORE_FAST": Kind.STORE},
    **{"DELETE_FAST": Kind.DELETE, "MAKE_CELL": Kind.MAKE_CELL, "LOAD_DEREF": Kind.LOAD_CELL},
    **{"STORE_DEREF": Kind.STORE_CELL, "COPY": Kind.COPY, "SWAP": Kind.SWAP},
    **{"MAKE_FUNCTION": Kind.MAKE_FUNCTION, "SET_FUNCTION_ATTRIBUTE": Kind.EQUIP_FUNCTION},
    **{"POP_TOP": Kind.POP, "RETURN_VALUE": Kind.RETURN, "YIELD_VALUE": Kind.YIELD},
    **dict.fromkeys(("RAISE_VARARGS", "RERAISE"), Kind.RAISE),
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), Kind.JUMP),
    **dict.fromkeys(("NOP", "RESUME", "COPY_FREE_VARS", "NOT_TAKEN", "END_FOR"), Kind.NOTHING),
}
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")
_CONVERSIONS = (None, str, repr, ascii)


def _translate(
    raw: dis.Instruction, names: tuple[str, ...], previous: dis.Instruction
) -> list[Instruction]:
    name, number, value = raw.opname, raw.arg or 0, raw.argval
    name = raw.argrepr if name == "CALL_INTRINSIC_1" else name
    if name in _BY_NUMBER:
        return [Instruction(_BY_NUMBER[name], number)]
    if name in _CONSTANTS:
        return [Instruction(Kind.CONSTANT, _CONSTANTS[name])]
    if name in _CALLS:
        return [_apply(*_CALLS[name])]
    if name in _BUILDERS:
        return [_apply(_BUILDERS[name], number)]
    if name in _ADDERS:
        return [_pick(_ADDERS[name], (number + 1, 1), 1)]
    if name.count("_FAST") == 2:
        kinds = (Kind.STORE if "STORE" in part else Kind.LOAD for part in name.split("_FAST"))
        return [*map(Instruction, kinds, divmod(number, 16))]
    if name.startswith("POP_JUMP"):
        if name.endswith("NONE"):
            return [_branch(operator.is_, (None,), "NOT" not in name)]
        return [_branch(bool, (), name.endswith("TRUE"))]
    match name:
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return [Instruction(Kind.CONSTANT, value)]
        case "LOAD_COMMON_CONSTANT":
            return [Instruction(Kind.CONSTANT, vars(dis)["_common_constants"][number])]
        case "RETURN_CONST":
            return [Instruction(Kind.CONSTANT, value), Instruction(Kind.RETURN)]
        case "LOAD_GLOBAL":
            return [Instruction(Kind.LOAD_GLOBAL, value, pushes=(_one, _as_callable)[number & 1])]
        case "STORE_GLOBAL":
            return [Instruction(Kind.STORE_GLOBAL, value)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            is_method = name == "LOAD_METHOD" or (VERSION >= (3, 12) and number & 1)
            return [_apply(getattr, 1, value, pushes=_as_callable if is_method else _one)]
        case "LOAD_SUPER_ATTR":
            pushes = (_one, _as_callable)[number & 1]
            return [_apply(operations.get_inherited, 3, value, pushes=pushes)]
        case "LOAD_SPECIAL" if raw.argrepr in ("__enter__", "__exit__"):
            return [_apply(operations.get_special, 1, raw.argrepr, pushes=_as_callable)]
        case "BEFORE_WITH":
            return [_apply(operations.enter, 1, pushes=tuple)]
        case "STORE_ATTR":
            return [_pick(operations.set_attribute, (1, 2), 2, value)]
        case "DELETE_ATTR":
            return [_pick(delattr, (1,), 1, value)]
        case "STORE_SUBSCR":
            return [_pick(operator.setitem, (2, 1, 3), 3)]
        case "DELETE_SUBSCR":
            return [_pick(operator.delitem, (2, 1), 2)]
        case "STORE_SLICE":
            return [_pick(operations.set_slice, (3, 2, 1, 4), 4)]
        case "MAP_ADD":
            return [_pick(operator.setitem, (number + 2, 2, 1), 2)]
        case "BINARY_OP":
            return [_apply(_SYMBOLS[raw.argrepr], 2)]
        case "COMPARE_OP" if raw.argrepr.startswith("bool"):
            return [_apply(operations.holds, 2, _SYMBOLS[value])]
        case "COMPARE_OP":
            return [_apply(_SYMBOLS[value], 2)]
        case "IS_OP":
            return [_apply(operator.is_not if number else operator.is_, 2)]
        case "CONTAINS_OP":
            return [_apply(operations.is_in, 2, not number)]
        case "BUILD_MAP":
            return [_apply(operations.make_dict, 2 * number)]
        case "BUILD_CONST_KEY_MAP":
            return [_apply(operations.make_keyed_dict, number + 1)]
        case "UNPACK_SEQUENCE" | "UNPACK_EX":
            counts = (number, None) if name == "UNPACK_SEQUENCE" else (number & 255, number >> 8)
            return [_apply(operations.unpack, 1, *counts, pushes=lambda items: items[::-1])]
        case "FORMAT_VALUE":
            return [_apply(operations.format_value, 1 + (number >> 2), _CONVERSIONS[number & 3])]
        case "CONVERT_VALUE":
            return [_apply(_CONVERSIONS[number], 1)]
        case "CALL":
            return [_call(number, names, 0)]
        case "CALL_KW" if previous.opname == "LOAD_CONST":
            return [_call(number, previous.argval, 1)]
        case "CALL_FUNCTION_EX":
            return [_call_spread(VERSION >= (3, 14) or bool(number & 1))]
        case "IMPORT_NAME" if previous.argval is None or type(previous.argval) is tuple:
            is_lazy = VERSION >= (3, 15) and number & 1
            return [
                Instruction(Kind.OTHER) if is_lazy else _apply(operations.load_module, 2, value)
            ]
        case "IMPORT_FROM":
            return [dataclasses.replace(_apply(operations.import_from, 1, value), pops=0)]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [_branch(bool, (), "TRUE" in name, keeps=1)]
        case "GET_ITER" if not number:
            return [_apply(operations.iterate, 1, pushes=as_iterator)]
        case "POP_ITER":
            return [Instruction(Kind.POP) for _ in range(ITERATOR_WIDTH)]
        case "FOR_ITER":
            return [Instruction(Kind.NEXT, None, _pick(next, (ITERATOR_WIDTH,), 0, NULL).call)]
    return [Instruction(Kind.OTHER)]


def decode(code: types.CodeType) -> list[Instruction]:
    raws = list(dis.get_instructions(code))
    instructions: list[Instruction] = []
    places: dict[int, int] = {}
    start, names, previous, line = None, (), raws[0], code.co_firstlineno
    for number, raw in enumerate(raws):
        start = raw.offset if start is None else start
        places[raw.offset] = len(instructions)
        names = code.co_consts[raw.arg or 0] if raw.opname == "KW_NAMES" else names
        if raw.opname in _PREFIXES:
            continue
        parts = _translate(raw, names, previous)
        line = (raw.positions and raw.positions.lineno) or line
        for part in parts:
            part.line = line
        parts[0].offset, start, names, previous = start, None, (), raw
        if raw.opcode in dis.hasjrel:
            parts[0].target = raw.argval
        if raw.opname == "FOR_ITER" and VERSION >= (3, 12):
            # An iterator that has run out is popped, and the instructions that tidy up are skipped.
            tidying = 2 if VERSION >= (3, 13) else 1
            parts[0].target = [r.offset for r in raws[number:] if r.offset >= raw.argval][tidying]
        instructions += parts
    for instruction in instructions:
        if instruction.target is not None:
            instruction.target = places[instruction.target]
    for entry in handlers(code):
        for instruction in instructions[places[entry.start] : places.get(entry.end)]:
            instruction.handler = places[entry.target]
    return instructions


def handlers(code: types.CodeType) -> list[Any]:
    """Each has a `start`, an `end` and a `target` in bytes, a `depth` and a `lasti`."""
    return list(vars(dis.Bytecode(code))["exception_entries"])


def variable_names(code: types.CodeType) -> tuple[str, ...]:
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return (*code.co_varnames, *cells, *code.co_freevars)


def is_generator(code: types.CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def has_handlers(code: types.CodeType) -> bool:
    return any(each.opname == "PUSH_EXC_INFO" for each in dis.get_instructions(code))


_LOOK_AT_VARIABLES = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint"})
LOOK_AT_FRAMES = frozenset({"_getframe", "currentframe", "set_trace", "f_locals"})
# numexpr and pandas have functions of these names, which look up a formula's names in their caller.
TAKE_FORMULAS = frozenset({"evaluate", "query", "eval"})


def reads_callers_frame(function: Any) -> bool:
    is_python = type(function) in (types.FunctionType, types.MethodType)
    return is_python and getattr(function, "__name__", None) in TAKE_FORMULAS


def obstacle(code: types.CodeType) -> str | None:
    """Why only CPython can run this code."""
    if not IS_KNOWN:
        return f"this version of fuser cannot read the bytecode of Python {sys.version.split()[0]}"
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return "it is asynchronous"
    found = {*LOOK_AT_FRAMES.intersection(code.co_names)}
    if not _LOOK_AT_VARIABLES.isdisjoint(code.co_names):
        loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
        found |= _LOOK_AT_VARIABLES.intersection(each.argval for each in loads)
    return f"`{min(found)}` may look at its variables" if found else None
