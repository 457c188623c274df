"""The statements of a kernel.

Lowering leaves their values as a DAG. Code generation binds each shared or invariant value with
a `Let` in the outermost block that can hold it, which leaves plain trees to print.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fuser.errors import SourceLine
from fuser.kernel.expressions import Address, Element, Expr, Memory, Symbol, Variable

# The side of the square that a CPU transposes in registers.
TRANSPOSE_BYTES = 16


@dataclass(frozen=True)
class Origin:
    """The tensor that a value or statement computes, and the user's line that made it."""

    tensor: int
    where: SourceLine


@dataclass(frozen=True)
class Failure:
    """What to tell the user of a `check_index` or a `Fail`. `message` formats its values."""

    where: SourceLine
    message: str

    def __str__(self) -> str:
        return f"{self.where.as_format()}: {self.message}"


@dataclass(frozen=True)
class Let:
    symbol: Symbol
    value: Expr
    origin: Origin | None = None


@dataclass(frozen=True)
class Declare:
    """Bring a variable into scope, with `value` in each lane and element. An array may lack one."""

    variable: Variable
    value: Expr | None = None


@dataclass(frozen=True)
class PerTurn:
    """Make a local that is defined later an array, of which a loop over `turn` uses one element."""

    local: Symbol | Variable
    turn: Symbol
    turns: Expr


@dataclass(frozen=True)
class Assign:
    """Evaluate all the values, then set all the targets."""

    targets: tuple[Variable | Element, ...]
    values: tuple[Expr, ...]
    origin: Origin | None = None


@dataclass(frozen=True)
class Store:
    """Narrow `value` to the memory's type and write it, lowest lane first.

    The access has the value's lanes. A run of adjacent stores evaluates all its values first.
    With a `stream` condition that holds, the store may bypass the caches. Such a store may take
    a whole array of vectors, which it writes one after another.
    """

    address: Address
    value: Expr
    origin: Origin | None = None
    stream: Expr | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint that `memory[offset]` will be read. The offset may be out of range."""

    memory: Memory
    offset: Expr


@dataclass(frozen=True)
class Transpose:
    """tile[i * pitch + j] = array[offset + i + j * stride], for i < rows and j < columns; or, if
    it is `stored`, the other way.

    The tile has room for `TRANSPOSE_BYTES` of rows, even if fewer are in use. Both have one dtype,
    but for a GPU's tile, which has the compute type and is never stored.
    """

    tile: Memory
    array: Memory
    stored: bool
    pitch: Expr
    offset: Expr
    stride: Expr
    rows: Expr
    columns: Expr

    @property
    def target(self) -> Memory:
        return self.array if self.stored else self.tile

    @property
    def sizes(self) -> tuple[Expr, ...]:
        return self.pitch, self.offset, self.stride, self.rows, self.columns


@dataclass(frozen=True)
class Effect:
    """What only a GPU does to memory. It changes that of its first address.

    fetch                  start to copy `lanes` elements to scratch, from the second address
    await                  wait until this thread's fetches have landed
    barrier                wait for the block's other threads
    atomic_add atomic_max  combine the one value, a UInt64, with the element at the address
    """

    op: str
    addresses: tuple[Address, ...] = ()
    values: tuple[Expr, ...] = ()
    lanes: int = 1


@dataclass(frozen=True)
class Loop:
    """for (index = start; index <= stop - reach; index += step)

    A `reach` above 1 stops short of a partial vector. With no `start`, the loop goes on from where
    the previous loop of the block, over the same index, stopped. `once` says that it runs at most
    one time, and `unroll` that its constant trip count should be unrolled. `copies` asks the
    compiler to unroll any other trip count by that factor. `abreast` says that the turns of an
    unrolled loop are independent, so that they may share the loops inside it.
    """

    index: Symbol
    start: Expr | None
    stop: Expr
    step: Expr
    body: tuple[Statement, ...]
    reach: int = 1
    once: bool = False
    unroll: bool = False
    copies: int = 1
    abreast: bool = False
    # The user wrote it, so its loads may be valid only after the checks inside it.
    holds_loads: bool = False


@dataclass(frozen=True)
class Forever:
    """A loop of the user's that only a `Break` ends."""

    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Steady:
    """These keep their values until an `Assign` at the end of this block, or else to its end."""

    variables: tuple[Variable, ...]


@dataclass(frozen=True)
class Fail:
    """End the routine, with Int values for the message. With no `code`, only if a `check_index`
    has refused an index."""

    code: int | None = None
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Poll:
    """Count this many steps of work. Now and then, end the routine if the call has been stopped."""

    steps: Expr


@dataclass(frozen=True)
class Runs:
    """for (index = start; index < stop; index = end), where `Let` in the body defines `end`."""

    index: Symbol
    start: Expr
    stop: Expr
    end: Symbol
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    condition: Expr
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()
    # As for a `Loop`.
    holds_loads: bool = False


@dataclass(frozen=True)
class Break:
    """Leave the innermost loop."""


@dataclass(frozen=True)
class Comment:
    """Plain text, which may hold anything that a user typed."""

    text: str


Statement = (
    Let
    | Declare
    | PerTurn
    | Assign
    | Store
    | Prefetch
    | Transpose
    | Effect
    | Loop
    | Forever
    | Runs
    | If
    | Break
    | Steady
    | Fail
    | Poll
    | Comment
)


@dataclass(frozen=True)
class Routine:
    """One function to launch. It runs the tasks from `begin` up to `end`.

    Scalar parameters arrive as int64 or double, and are converted to their symbol's type.
    """

    name: str
    parameters: tuple[Memory | Symbol, ...]
    begin: Symbol
    end: Symbol
    # Each scratch array, with its offset in bytes, and each local one, with its length.
    scratch: tuple[tuple[Memory, Expr], ...]
    body: tuple[Statement, ...]
    comment: str = ""
    origins: Mapping[Expr, Origin] = field(default_factory=dict)
    # Names for values that are not tensors, such as a derived extent. These always get a `Let`.
    names: Mapping[Expr, str] = field(default_factory=dict)
    # On a GPU, the most threads that a block has. Its tasks are its grid.
    max_threads: int = 1
    # On a GPU, the arrays in which each vector is aligned, and has all its lanes or none.
    aligned: frozenset[Memory] = frozenset()
    # Code k of a `check_index` stands for failure k - 1.
    failures: tuple[Failure, ...] = ()
    # Whether it takes the call's watch after its parameters. On a CPU, a `Fail` needs that too.
    is_watched: bool = False


@dataclass(frozen=True)
class Kernel:
    """The routines of one segment: its stages, and its variants for different sizes.

    Every vector in a routine has the same number of lanes.
    """

    description: tuple[str, ...]
    routines: tuple[Routine, ...]
    # 32 only under a guard that every Index fits.
    index_bits: int = 64
