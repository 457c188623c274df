"""Groups of anchors that one kernel computes, and the rules for joining two of them.

A group has outer axes that all its anchors share; what is left of an anchor's space is inner.
A reduction keeps exactly the outer axes, so it runs once for each point of them.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from fuser.analysis.assumptions import Assumptions
from fuser.ir.nodes import Call, Scan, Scatter, TensorView
from fuser.ir.sizes import all_of, compute, known, product
from fuser.segmentation.anchors import Anchor, Read
from fuser.segmentation.recomputation import cost_of, is_barrier, is_long_cat

# A cut in pointwise work may send many values through memory, and one at a reduction sends few.
MAX_KERNEL_OPS = 1024
MAX_OPS_OF_REDUCTIONS = 256
# Past those, cost counts too: a C compiler's time grows faster than the code of one loop.
MAX_COST_OF_LONG_KERNEL = 4096
# A reduction of everything is one row for one task, if it is known to be no longer than this.
MAX_LONE_ROW = 32768
# Rows this few and this long are cut at each reduction, so that threads can share a row.
FEW_LONG_ROWS = 4
LONG_ROW = 65536


class Kind(enum.Enum):
    POINTWISE = "pointwise"
    # Reductions along memory, whose results the rest of the row may use.
    ROWS = "row reduction"
    # Reductions across rows or of everything. They end in a second stage.
    COLUMNS = "two-stage reduction"
    SCAN = "scan"
    SCATTER = "scatter"
    # Stands for one pointwise kernel for each piece, until the segments are in order.
    CAT = "cat of many pieces"
    CALL = "library call"


class Refusal(Exception):
    """Why two groups cannot be one kernel, in plain words."""


class LaterPass(Refusal):
    """One needs whole columns of the other, so a kernel for both would pass over them twice."""


@dataclass(eq=False)
class Group:
    kind: Kind
    # For each anchor, the axis of its space that each outer axis is.
    outer: dict[Anchor, tuple[int, ...]]
    # Column reductions that accumulate beside the rows. Their reduced axes are the outer axes.
    beside: dict[Anchor, tuple[int, ...]] = field(default_factory=dict)
    # The groups that finish those.
    finishers: list[Group] = field(default_factory=list)

    @property
    def anchors(self) -> list[Anchor]:
        return [*self.outer, *(anchor for group in self.finishers for anchor in group.outer)]

    @property
    def products(self) -> list[Anchor]:
        return [anchor for anchor in self.anchors if anchor.is_product]

    @property
    def rank(self) -> int:
        return len(next(iter(self.outer.values())))

    def inner(self, anchor: Anchor) -> tuple[int, ...]:
        outer = self.outer[anchor] if anchor in self.outer else self.beside[anchor]
        return tuple(axis for axis in anchor.order if axis not in outer)


def alone(anchor: Anchor) -> Group:
    op, order = anchor.tensor.op, anchor.order
    if isinstance(op, Call | Scatter):
        return Group(Kind.CALL if isinstance(op, Call) else Kind.SCATTER, {anchor: order})
    if is_long_cat(anchor.tensor):
        return Group(Kind.CAT, {anchor: order})
    if isinstance(op, Scan) and op.dim in order:
        return Group(Kind.SCAN, {anchor: tuple(axis for axis in order if axis != op.dim)})
    if not anchor.reduced:
        return Group(Kind.POINTWISE, {anchor: order})
    kept = tuple(axis for axis in order if axis not in anchor.reduced)
    length = known(product(axis.extent for axis in anchor.space))
    one_short_row = length is not None and length <= MAX_LONE_ROW
    along_memory = (kept or one_short_row) and order[-1] in anchor.reduced
    return Group(Kind.ROWS if along_memory else Kind.COLUMNS, {anchor: kept})


def paired_by(read: Read, producer: Anchor) -> dict[int, int]:
    """The axis of the reader's space that each axis of the producer's space is."""
    return {producer.axis_of(n): axis for n, axis in enumerate(read.axes) if axis is not None}


def join(
    first: Group,
    second: Group,
    ours: Anchor,
    theirs: Anchor,
    pairs: Mapping[int, int],
    one_pass: bool,
    assume: Assumptions,
) -> Group:
    """One group for both, given which axes of `ours` (in `first`) are which of `theirs`."""
    for group in (first, second):
        if group.kind in (Kind.CALL, Kind.SCATTER, Kind.CAT):
            raise Refusal(f"a {group.kind.value} runs on its own")
    most = MAX_KERNEL_OPS if Kind.POINTWISE in (first.kind, second.kind) else MAX_OPS_OF_REDUCTIONS
    ops = [op for anchor in first.anchors + second.anchors for op in anchor.ops]
    if len(ops) > most:
        raise Refusal(f"such a kernel holds at most {most} ops")
    if len(ops) > MAX_OPS_OF_REDUCTIONS and sum(map(cost_of, ops)) > MAX_COST_OF_LONG_KERNEL:
        raise Refusal("one kernel of so many costly ops would be slow to compile")
    if _precedence(first, ours) < _precedence(second, theirs):
        first, second, ours, theirs = second, first, theirs, ours
        pairs = {b: a for a, b in pairs.items()}

    if ours not in first.outer:
        group = _join_finisher(first, second, ours, theirs, pairs)
    elif theirs not in second.outer:
        raise Refusal("each already finishes a column reduction of its own")
    else:
        shared = [pairs.get(axis) for axis in first.outer[ours]]
        if first.kind is Kind.ROWS and second.kind is Kind.COLUMNS:
            group = _join_beside(first, second, theirs, shared)
        else:
            group = _join_outer(first, second, theirs, shared)
    _check_reads(group)
    _check_passes(group, one_pass, assume)
    return group


def _precedence(group: Group, anchor: Anchor) -> int:
    """The group that ranks higher keeps its outer axes."""
    if anchor not in group.outer:
        return 3
    return {Kind.POINTWISE: 0, Kind.ROWS: 2}.get(group.kind, 1)


def _join_outer(first: Group, second: Group, theirs: Anchor, shared: list[int | None]) -> Group:
    if second.kind not in (first.kind, Kind.POINTWISE):
        raise Refusal(f"a {first.kind.value} and a {second.kind.value} need different loops")
    own = second.outer[theirs]
    may_shrink = second.kind is Kind.POINTWISE and first.kind is not Kind.POINTWISE
    if len(set(shared) & set(own)) != len(shared) or (len(shared) < len(own) and not may_shrink):
        raise Refusal("they have no outer axes in common that would serve both")
    picks = [own.index(axis) for axis in shared if axis is not None]

    def reordered(axes: Mapping[Anchor, tuple[int, ...]]) -> dict[Anchor, tuple[int, ...]]:
        return {anchor: tuple(outer[pick] for pick in picks) for anchor, outer in axes.items()}

    group = Group(
        first.kind,
        first.outer | reordered(second.outer),
        first.beside | reordered(second.beside),
        first.finishers + second.finishers,
    )
    for anchor in second.outer if group.kind is Kind.ROWS else ():
        if group.inner(anchor) and anchor.order[-1] in group.outer[anchor]:
            raise Refusal(f"the rows of the reduction run across the memory of {anchor.tensor}")
    if group.kind in (Kind.COLUMNS, Kind.SCAN):
        shapes = {tuple(a.space[axis].extent for axis in group.inner(a)) for a in group.outer}
        if len(shapes - {()}) > 1:
            raise Refusal(f"a {group.kind.value} has one inner loop nest, and they need two")
    return group


def _join_beside(rows: Group, columns: Group, theirs: Anchor, shared: list[int | None]) -> Group:
    """Accumulate a column reduction while walking the rows, as a norm's backward does."""
    reduced = columns.inner(theirs)
    if not columns.rank or len(shared) != len(reduced) or set(shared) != set(reduced):
        raise Refusal("the second reduction does not run down the rows of the first")
    picks = [reduced.index(axis) for axis in shared if axis is not None]
    outer, beside, finish = dict(rows.outer), dict(rows.beside), {}
    for anchor, kept in columns.outer.items():
        inner = columns.inner(anchor)
        if inner:
            (beside if anchor.reduced else outer)[anchor] = tuple(inner[pick] for pick in picks)
        if anchor.reduced or not inner:
            finish[anchor] = kept
    return Group(Kind.ROWS, outer, beside, [*rows.finishers, Group(Kind.COLUMNS, finish)])


def _join_finisher(
    rows: Group, second: Group, ours: Anchor, theirs: Anchor, pairs: Mapping[int, int]
) -> Group:
    finisher = next(group for group in rows.finishers if ours in group.outer)
    if second.kind is not Kind.POINTWISE or second.rank != finisher.rank:
        raise Refusal(f"{ours.tensor} is complete only after every row has been read")
    joined = _join_outer(finisher, second, theirs, [pairs.get(a) for a in finisher.outer[ours]])
    finishers = [joined if group is finisher else group for group in rows.finishers]
    return Group(rows.kind, rows.outer, rows.beside, finishers)


def _check_reads(group: Group) -> None:
    """Each read within the group must find its value in the same turn of the outer loops."""
    homes: dict[TensorView, tuple[Anchor, Group]] = {
        anchor.tensor: (anchor, home) for home in (group, *group.finishers) for anchor in home.outer
    }
    for reader, home in homes.values():
        walker = group if reader in group.beside else home
        outer = group.beside.get(reader, home.outer[reader])
        for read in reader.reads:
            if read.tensor in homes:
                producer, its_home = homes[read.tensor]
                if is_barrier(producer.tensor):
                    raise Refusal(f"segment_set asks for a cut at {read.tensor}")
                if its_home is not walker:
                    raise Refusal(f"{reader.tensor} and {read.tensor} belong to different stages")
                _check_read(walker, reader, outer, read, producer)


def _check_read(
    group: Group, reader: Anchor, outer: tuple[int, ...], read: Read, producer: Anchor
) -> None:
    pairs = paired_by(read, producer)
    if tuple(pairs.get(axis) for axis in group.outer[producer]) != outer:
        raise Refusal(f"{reader.tensor} needs {read.tensor} from other turns of the outer loop")
    inner = group.inner(producer)
    # Beside a contraction, a row that is read out of step is kept whole.
    if inner and not producer.reduced and not read.plain and not group.products:
        raise Refusal(f"{read.tensor} would be computed again for each place that it is read from")
    if group.kind is Kind.SCAN and inner and not group.inner(reader):
        raise Refusal(f"{read.tensor} exists only while the scan passes")


def _check_passes(group: Group, one_pass: bool, assume: Assumptions) -> None:
    """Refuse a second pass over the inner axes where the first needs two stages."""
    for home in (group, *group.finishers):
        results = {a.tensor for a in home.outer if a.reduced or not home.inner(a)}
        later = (r.tensor for a in home.outer if home.inner(a) for r in a.reads)
        if (result := next((tensor for tensor in later if tensor in results), None)) is None:
            continue
        if home.kind is Kind.ROWS and not group.finishers and _has_few_long_rows(home, assume):
            raise Refusal(f"threads share the few long rows behind {result}")
        if home.kind is Kind.COLUMNS:
            reason = f"{result} is complete only after every row has been read"
            if home is not group or not group.rank:
                raise Refusal(reason)
            if one_pass:
                raise LaterPass(reason)


def _has_few_long_rows(group: Group, assume: Assumptions) -> bool:
    lead = next(anchor for anchor in group.outer if anchor.reduced)
    rows = product(lead.space[axis].extent for axis in group.outer[lead])
    width = product(lead.space[axis].extent for axis in lead.reduced)
    holds = all_of(compute("le", rows, FEW_LONG_ROWS), compute("le", LONG_ROW, width))
    return assume.holds(holds, f"the reduction at {lead.tensor.where}", "of a few long rows")
