"""What a user has said about a fusion's loops. None of it changes a value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from fuser.ir.domains import IterDomain, Merge, Split

if TYPE_CHECKING:
    from fuser.scheduling.language.calls import Script

GRID = ("grid_z", "grid_y", "grid_x")
BLOCK = ("block_z", "block_y", "block_x")

# inlined  wherever it is read, and its loops count only if it needs memory after all
# free     in its own loops, which its readers may share
# apart    in a kernel that none of its readers is in
# kept     once for each row, if a later pass reads it
# tile     once for each turn of the loops that it shares
# shared   as a row or a tile, which the threads of a block share
Place = Literal["inlined", "free", "apart", "kept", "tile", "shared"]


class Leaf(NamedTuple):
    axis: IterDomain
    # The name of a `ParallelType`.
    kind: str
    # For messages: the call that made it so, and what that calls it.
    call: str
    label: str


@dataclass(frozen=True, eq=False)
class TensorLoops:
    """The loops of the tensor with this name. `root` stands for its axes, reduced ones too."""

    tensor: int
    root: tuple[IterDomain, ...]
    transforms: tuple[Split | Merge, ...]
    # The outer parts of the splits whose factor is that part's extent.
    counted: frozenset[IterDomain]
    # None if only its place was given.
    leaves: tuple[Leaf, ...] | None
    # The first loop of the partial sums that `rfactor` asked for.
    block: IterDomain | None
    place: Place
    # How many of its loops it shares with its readers, or 0 if that is not fixed.
    shares: int
    # For messages: its name, and the call that placed it.
    label: str
    call: str


@dataclass(frozen=True, eq=False)
class Directions:
    tensors: tuple[TensorLoops, ...] = ()
    # By the number of their kernel.
    scripts: Mapping[int, Script] = field(default_factory=dict)
    # Whether every kernel is to run on one thread, in plain loops.
    is_plain: bool = False
