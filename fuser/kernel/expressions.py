"""Values inside a kernel: a DAG of primitives on scalars and vectors.

Values have a compute type (Bool, Int32, UInt32, Int, UInt64, Index, Float or Double) and a lane
count, 1 for a scalar. Narrower types exist only in memory, and in a CPU's narrow lanes. A primitive
may mix scalars with vectors; the scalars then stand for every lane. All but `Symbol` and `Variable`
are interned, so pass fields by position, or use the functions in `primitives`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fuser.dtypes import DataType
from fuser.graphs import Interned


class Space(enum.Enum):
    GLOBAL = "global"
    # Private to a thread, with a size known at the launch. Shared memory on a GPU.
    SCRATCH = "scratch"
    # Private to a thread on either target, and of a small, fixed size.
    LOCAL = "local"


@dataclass(frozen=True, eq=False)
class Memory:
    """An array in memory. A complex tensor is an array of its parts, of twice the length."""

    name: str
    dtype: DataType
    space: Space = Space.GLOBAL
    written: bool = False
    # Read and written again and again, as an accumulator is: its loads stay where they are.
    volatile: bool = False


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DataType
    lanes: int

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Const(Expr, metaclass=Interned):
    value: bool | int | float


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    """An immutable name: a parameter, a loop index or a `Let`. `name` need not be unique."""

    name: str


@dataclass(frozen=True, eq=False)
class Variable(Expr):
    """A mutable local. With a `length`, an array of them, which `Element` reads."""

    name: str
    length: int | None = None


@dataclass(frozen=True, eq=False)
class Element(Expr, metaclass=Interned):
    array: Variable
    index: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.array, self.index)


@dataclass(frozen=True, eq=False)
class Prim(Expr, metaclass=Interned):
    """A primitive. Operands have one dtype unless noted. None traps, on any lane.

    add sub mul neg       IEEE on floats; wrapping on integers
    div                   IEEE on floats; on integers truncating, x / 0 = 0, MIN / -1 = MIN
    mod                   integers; the remainder of `div`, x % 0 = 0
    floor_div ceil_div    Index scalars with a divisor >= 0; 0 for a zero divisor
    fma                   a * b + c, rounded once if the target has the instruction, else twice
    min max               `a < b ? a : b` and `a > b ? a : b`, so a NaN on either side gives b
    abs sqrt floor ceil trunc rint    floats; rint rounds ties to even
    eq ne lt le           give Bool; also defined on Bool
    and or xor not        bitwise on integers, logical on Bool
    shl shr               by 0 <= b < width; shr is arithmetic on signed types
    mul_low               UInt64: the product of the operands' low halves
    select                (Bool, a, b)
    convert               to `dtype`, as a C cast. Float to integer truncates, and gives some
                          value when out of range. To Bool is `!= 0`; from Bool, 0 or 1.
    bitcast               to `dtype`, of the same width
    narrow                round or wrap to the memory type `detail`, and widen again
    ldexp                 (x, shifted): x * 2^n, rounded once, for |x| in [1/2, 2] and a whole n
                          within twice the exponent's bias. The float `shifted` is
                          n + 2 * bias + 1.5 * 2^fraction_bits, so its low bits are n + 2 * bias.
    gcd                   UInt32 and UInt64; gcd(x, 0) = x
    libm                  the C function `detail` (its double name) on each lane
    splat                 a scalar in every lane
    lane                  no operands: 0, 1, 2, ... in an integer vector
    extract               lane number `detail` of a vector, as a scalar
    shuffle               (a, b): lane k is lane `detail[k]` of a followed by b
    any                   whether some lane of a Bool vector is set, as a scalar
    check_index           (index, size, active) with Int index and size: the index where it is in
                          [0, size), else 0. An active lane outside makes the launch fail with
                          code `detail`.

    On a GPU only:
    builtin               no operands: the Index that CUDA calls `detail`, such as threadIdx.x, or
                          cluster_index, cluster_count or cluster_rank
    ex2 rcp               Float: 2^x within 2 ULP and 1 / x within 1, with subnormals taken as 0
    across_row            one part of the states of a row's threads (x), joined; see `Join`
    across_cluster        the same, for a row that the blocks of a cluster may share
    before_in_row         the same, of the threads before this one
    down_column           the same, of a column's threads (y); only the first gets the result
    along_x along_y across_block   the same, for each of those threads of a block in lockstep
    """

    op: str
    operands: tuple[Expr, ...]
    detail: DataType | str | int | tuple[int, ...] | Join | None

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Function:
    """A pure helper, such as `exp`, that is printed once for each signature."""

    name: str
    parameters: tuple[Symbol, ...]
    body: Expr
    comment: str
    # Names for values of the body. Others are inlined or numbered.
    names: tuple[tuple[Expr, str], ...] = ()


@dataclass(frozen=True)
class Join:
    """How threads join their states, whose parts are the operands, and which part is wanted.

    The threads must all get there together, so a `Let` binds the result. They exchange each part
    through 8 bytes a lane (a warp, along a row) at the start of the scratch memory.
    """

    name: str
    # For each part, a scalar function of all the parts of two states.
    functions: tuple[Function, ...]
    identity: tuple[Expr, ...]
    part: int


@dataclass(frozen=True, eq=False)
class Apply(Expr, metaclass=Interned):
    function: Function
    operands: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Address(metaclass=Interned):
    """Where the lanes of an access lie, in elements. No alignment is promised.

    A scalar `offset` with no `stride` is one element; with one, lane k is at offset + k * stride.
    A vector `offset` (of Int) gives each lane its own place. Only the first `count` lanes are
    touched (0 < count <= lanes), and only where `guard`, a Bool scalar or vector, holds. On a GPU
    `count` may be 0 or less.
    """

    memory: Memory
    offset: Expr
    stride: Expr | None
    count: Expr | None
    guard: Expr | None

    @property
    def children(self) -> tuple[Expr, ...]:
        parts = (self.offset, self.stride, self.count, self.guard)
        return tuple(part for part in parts if part is not None)


@dataclass(frozen=True, eq=False)
class Load(Expr, metaclass=Interned):
    """Read and widen to the compute type, unless `dtype` is narrower. Untouched lanes are zero.

    The load is valid only inside the loops over `within`, so it is never hoisted out of them.
    """

    address: Address
    within: tuple[Symbol, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.address.children
