"""A compiled variant of a fusion, as plain data: all that the runtime needs to run a call.

A call evaluates `program` into registers, one for each instruction. If the arguments match
`parameters` and every guard holds, the plan serves the call: the checks run, and then the steps.
A register that depends on a variable is evaluated when a step needs it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fuser.dtypes import DataType

Register = int


class Instruction(NamedTuple):
    """A register holds an int64 (booleans are 0 and 1) or a double. No instruction traps.

    Leaves, whose operands are literals:
        int(value), float(value), size(argument, axis), stride(argument, axis),
        int_argument(argument), float_argument(argument), imag_argument(argument),
        overlap(argument, argument), misalignment(argument) (its address modulo 16)
    Variables, which steps set:
        int_variable(name), float_variable(name)
    On integers, which wrap, and give 0 for a zero divisor:
        add sub mul minimum maximum; div mod (truncating); floor_divide remainder; ceildiv;
        eq ne lt le; and or xor (bitwise); shift_left shift_right; pow
    On doubles:
        fadd fsub fmul fdiv fpow feq flt fle; fsqrt ffloor fceil; fround32 (to float32 and back)
    Others:
        where(condition, a, b), to_float(a), to_int(a) (truncating, saturating, 0 for NaN)
    """

    op: str
    operands: tuple[int | float, ...]


@dataclass(frozen=True)
class Parameter:
    """A tensor of this dtype and rank or, with `rank` None, a number that converts to `dtype`."""

    dtype: DataType
    rank: int | None
    written: bool = False


@dataclass(frozen=True)
class SizeCheck:
    """Raise `InputError(message.format(*values))` unless `condition` is non-zero.

    It may also be a step.
    """

    condition: Register
    message: str
    values: tuple[Register, ...]


@dataclass(frozen=True)
class Buffer:
    """An array that steps use or the call returns. Strides and `offset` count elements.

    argument:  the tensor argument at position `source`; shape and strides are left empty.
    result:    new memory, dense in some order of its axes, that outlives the call.
    temporary: the same, but needed only from its first use in a step to its last. If all of those
               are in one loop, each turn may find other values in it.
    view:      the memory of the earlier buffer `source`, which is no view, from `offset` on.
    """

    kind: Literal["argument", "result", "temporary", "view"]
    dtype: DataType
    shape: tuple[Register, ...] = ()
    strides: tuple[Register, ...] = ()
    source: int = -1
    offset: Register = -1


class Operand(NamedTuple):
    """The address of a buffer, the contents of a register, or the call's `Watch` (see plan.h)."""

    kind: Literal["buffer", "register", "watch"]
    number: int


@dataclass(frozen=True)
class Reach:
    """Band n of a launch's tasks touches the bytes [start, stop) + n * step of an operand."""

    operand: int
    is_written: bool
    start: Register
    stop: Register
    step: Register


@dataclass(frozen=True)
class Launch:
    """Run one function of `sources[source]`, if `when` is non-zero and there are tasks.

    On a CPU the function is
        int32_t function(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch)
    with `union fuser_argument { void *pointer; int64_t integer; double real; }`. It runs tasks
    [begin, end), and any division of [0, tasks) among threads gives the same bits. `scratch` is
    `scratch` bytes, aligned to 64 and private to the thread. `work` estimates the whole launch in
    picoseconds on one core. A positive return `k` raises `InputError(failures[k - 1])`, formatted
    with the values that the function left in the watch.

    With `reaches`, which cover all that it touches, it may wait and run beside the launches after
    it. Its tasks then come in bands of `band_tasks`.

    On a GPU `tasks` counts blocks, `block` is their shape and `scratch` their shared memory. With a
    `cluster`, that many neighbouring blocks run together, and `tasks` is a multiple of it.
    """

    source: int
    function: str
    operands: tuple[Operand, ...]
    when: Register
    tasks: Register
    work: Register
    scratch: Register
    failures: tuple[str, ...] = ()
    block: tuple[Register, ...] = ()
    cluster: Register | None = None
    band_tasks: Register = -1
    reaches: tuple[Reach, ...] = ()


@dataclass(frozen=True)
class Array:
    """An operand or a result of a call. A number has a dtype alone."""

    dtype: DataType
    shape: tuple[Register, ...] = ()
    strides: tuple[Register, ...] = ()
    # If it has no gaps or repeats, its axes from the outermost in memory to the innermost.
    order: tuple[int, ...] | None = None
    # The axes whose size is fixed at 1, so that their place in the order means nothing.
    units: tuple[int, ...] = ()


@dataclass(frozen=True)
class LibraryCall:
    """Call the Python function registered under `name` and `key`. It fills the buffers `results`.

    Binding chooses the key, or finds source for the call and puts a `Launch` in its place.
    """

    name: str
    attributes: tuple[tuple[str, object], ...]
    operands: tuple[Operand, ...]
    results: tuple[int, ...]
    # Each operand, and then each result.
    arrays: tuple[Array, ...] = ()
    names: tuple[str, ...] = ()
    # The user's line.
    where: str = ""
    key: str | None = None


@dataclass(frozen=True)
class Assign:
    """Read all the values, and then set the variables."""

    variables: tuple[Register, ...]
    values: tuple[Register, ...]


@dataclass(frozen=True)
class Jump:
    """Go on at another step, unless the register is non-zero. Jumps nest, as loops do."""

    step: int
    unless: Register


@dataclass(frozen=True)
class Fetch:
    """Set a variable to the first element of a buffer. On a GPU this waits for the stream."""

    variable: Register
    buffer: int


@dataclass(frozen=True)
class Swap:
    """Two temporaries trade their memory."""

    first: int
    second: int


Step = Launch | LibraryCall | Assign | Jump | Fetch | Swap | SizeCheck


@dataclass(frozen=True)
class Source:
    """A translation unit. Sources with one `key` differ only in comments and local names."""

    key: str
    text: str
    # The op whose handler gave the text, if fuser did not write it.
    custom_op: str = ""
    # The C functions that can be compiled apart from each other, each with its number of lines.
    functions: tuple[tuple[str, int], ...] = ()

    @property
    def function_names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.functions)


@dataclass(frozen=True)
class Plan:
    parameters: tuple[Parameter, ...]
    program: tuple[Instruction, ...]
    guards: tuple[Register, ...]
    checks: tuple[SizeCheck, ...]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    # The buffers to return. One that is listed twice is returned as one object.
    results: tuple[int, ...]
    sources: tuple[Source, ...]
