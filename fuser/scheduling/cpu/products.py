"""CPU schedules for segments that hold a contraction.

A task takes a band of a few vectors along one side. It packs the operand that varies along the
band, and takes the other side a few rows at a time, so that a tile of results stays in registers.
Each step leaves its values in a tile of scratch, with the band innermost, for the next to read.
"""

from __future__ import annotations

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.contractions import Factor
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Scalar
from fuser.ir.sizes import any_of, compute
from fuser.scheduling.choices import adds_floats, make_tasks, reduce_in_blocks, take_turns
from fuser.scheduling.cpu import presets
from fuser.scheduling.cpu.factors import Reading, cost_of_lanes, reading
from fuser.scheduling.cpu.trees import TreeSketch
from fuser.scheduling.language.tree import operands_of
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Nest
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Kind
from fuser.segmentation.products import band_axis
from fuser.segmentation.recomputation import RECOMPUTE_COST, cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu


def in_bands(segment: Segment, storage: Storage, cpu: Cpu, assume: Assumptions) -> TreeSketch:
    sketch = TreeSketch(segment, storage, cpu)
    sketch.plan("bands")
    bands = _Bands(sketch, assume, presets.REGISTER_VECTORS * cpu.registers // 32)
    if segment.group.kind is Kind.ROWS:
        bands.of_rows()
    else:
        bands.of_results(*segment.group.products)
    return sketch


class _Bands:
    def __init__(self, sketch: TreeSketch, assume: Assumptions, vectors: int) -> None:
        self._s, self._assume, self._vectors = sketch, assume, vectors
        self._segment, self._group = sketch.segment, sketch.group
        self._rows = presets.REGISTER_ROWS
        self._in_tiles: set[TensorView] = set()

    def of_results(self, anchor: Anchor) -> None:
        """One contraction, and the pointwise ops that finish it."""
        s, (side, other) = self._s, self._sides(anchor)
        along, across = s.axes[anchor][side], s.axes[anchor][other]
        while self._vectors > 1 and self._holds(
            compute("le", along.extent, self._vectors // 2 * s.schedule.lanes), anchor, "slim"
        ):
            self._vectors, self._rows = self._vectors // 2, presets.SLIM_ROWS
        batch = [root for root in s.outer.leaves if root not in (along, across)]
        bands, self._band = s.split(along, self._vectors * s.schedule.lanes, "band")
        chunks, rows = s.split(across, presets.PRODUCT_CHUNK, "chunk")
        make_tasks(s, *batch, bands, chunks)
        self._contract(None, anchor, side, other, rows, rows)
        nest = self._in_blocks(None, rows, min(map(self._turns, self._segment.anchors)))
        for each in self._segment.anchors:
            self._store(each, nest)

    def of_rows(self) -> None:
        """Lanes run across the rows of a band, through each contraction and each pass."""
        s, place = self._s, band_axis(self._group)
        assert place is not None
        others = [*s.outer.leaves]
        bands, self._band = s.split(others.pop(place), self._vectors * s.schedule.lanes, "band")
        make_tasks(s, *others, bands)
        for anchor in self._segment.anchors:
            side, inner = self._group.outer[anchor][place], self._group.inner(anchor)
            row = s.axes[anchor][inner[0]] if inner else None
            if row and anchor.is_product:
                chunks = self._nest(None, row)
                _, rows = s.split(row, presets.ROW_CHUNK, "chunk")
                self._contract(chunks, anchor, side, inner[0], rows, row)
                if anchor.tensor in self._segment.outputs:
                    self._store(anchor, self._in_blocks(None, row))
            elif row and anchor.reduced:
                self._reduce(anchor, side, row)
            else:
                self._compute(anchor, row)

    def _sides(self, anchor: Anchor) -> tuple[int, int]:
        """That of the lanes, and the other."""
        assert anchor.terms
        sides, lanes = anchor.terms.sides, self._s.schedule.lanes
        first, second = (
            cost_of_lanes(anchor, self._readings(anchor), each, lanes * self._vectors, lanes)
            for each in (sides, sides[::-1])
        )
        keeps = self._holds(compute("le", first, second), anchor, "quicker along its columns")
        return sides if keeps else sides[::-1]

    def _contract(
        self,
        parent: Nest | None,
        anchor: Anchor,
        side: int,
        other: int,
        rows: IterDomain,
        kept_by: IterDomain,
    ) -> None:
        """Leave the results for these rows of the other side in a tile."""
        assert anchor.terms
        s, tensor, depth = self._s, anchor.tensor, anchor.terms.depth
        axes = s.axes[anchor]
        parent = self._nest(parent, axes[depth])
        _, steps = s.split(axes[depth], presets.PRODUCT_STEPS, "layer")
        is_narrow = any_of(
            compute("le", axes[side].extent, self._band.extent),
            compute("le", axes[other].extent, 2 * self._rows),
        )
        is_thin = compute("le", axes[other].extent, presets.PRODUCT_BLOCK)
        across, along = list[Factor](), list[Factor]()
        for factor, is_load, contiguous, is_ours in self._readings(anchor):
            if {side, depth} <= {*factor.axes}:
                is_near = is_load and side in contiguous
                if not (is_near and (is_ours or self._holds(is_narrow, anchor, "narrow"))):
                    nest = self._in_blocks(parent, steps)
                    s.cache(factor.tensor, nest, [steps, self._band], reader=tensor)
            elif {other, depth} <= {*factor.axes}:
                if is_load and (depth in contiguous or self._holds(is_thin, anchor, "thin")):
                    continue
                is_across = other in contiguous and depth not in contiguous
                (across if is_across else along).append(factor)

        if across:
            parent = self._nest(parent, rows)
            _, rows = s.split(rows, presets.PRODUCT_BLOCK)
        for factor in across:
            s.cache(
                factor.tensor, self._in_lanes(parent, steps, rows), [steps, rows], reader=tensor
            )
        tiles = self._nest(parent, rows)
        _, rows = s.split(rows, self._rows, "tile")
        for factor in along:
            s.cache(factor.tensor, self._in_lanes(tiles, rows, steps), [rows, steps], reader=tensor)
        sums = self._nest(self._in_lanes(tiles, self._band, turns=self._vectors), steps, rows)
        s.unroll(rows)
        s.compute(tensor, sums, [kept_by, self._band])
        self._in_tiles.add(tensor)

    def _reduce(self, anchor: Anchor, side: int, row: IterDomain) -> None:
        s, tensor = self._s, anchor.tensor
        (operand,) = self._readings(anchor)
        if side not in operand.contiguous:
            nest = self._in_blocks(None, row)
            s.cache(operand.factor.tensor, nest, [row, self._band], reader=tensor)
        vectors = self._in_lanes(None, self._band, turns=self._turns(anchor))
        s.compute(tensor, nest := self._nest(vectors, row))
        if adds_floats(nest):
            reduce_in_blocks(s, row, presets.BLOCK_STEPS)
        after = self._nest(vectors)
        if any(read.tensor is tensor for each in self._segment.anchors for read in each.reads):
            s.cache(tensor, after, [self._band])
            self._in_tiles.add(tensor)
        self._store(anchor, after)

    def _compute(self, anchor: Anchor, row: IterDomain | None) -> None:
        """A pointwise row is left to its readers if it is a few ops on tiles."""
        tensor = anchor.tensor
        reads = [r for each in self._segment.anchors for r in each.reads if r.tensor is tensor]
        is_cheap = sum(map(cost_of, anchor.ops)) <= RECOMPUTE_COST // 2
        is_cheap &= self._in_tiles >= {read.tensor for read in anchor.reads}
        is_kept = bool(reads) and not (row and is_cheap)
        if not is_kept and tensor not in self._segment.outputs:
            return
        if row:
            nest = self._in_blocks(None, row, self._turns(anchor))
        else:
            nest = self._in_lanes(None, self._band)
        if is_kept:
            self._s.cache(tensor, nest, [*filter(None, [row]), self._band])
            self._in_tiles.add(tensor)
        self._store(anchor, nest)

    def _nest(self, parent: Nest | None, *axes: IterDomain) -> Nest:
        self._s.nest(axes, parent)
        return self._s.nests[-1]

    def _in_lanes(self, parent: Nest | None, *axes: IterDomain, turns: int = 1) -> Nest:
        nest = self._nest(parent, *axes)
        take_turns(self._s, self._s.vectorize(axes[-1], masked=turns > 1)[0], turns)
        return nest

    def _in_blocks(self, parent: Nest | None, axis: IterDomain, turns: int = 1) -> Nest:
        """Over an axis and the band, in blocks through which arrays can be transposed."""
        nest = self._in_lanes(parent, axis, self._band, turns=turns)
        self._s.parallelize(self._s.split(axis, presets.TRANSPOSED_ROWS)[1], Parallel.TILE)
        return nest

    def _store(self, anchor: Anchor, nest: Nest) -> None:
        if anchor.tensor in self._segment.outputs:
            self._s.store(anchor.tensor, nest)

    def _turns(self, anchor: Anchor) -> int:
        return self._vectors if sum(map(cost_of, anchor.ops)) < presets.LONG_COST else 1

    def _readings(self, anchor: Anchor) -> list[Reading]:
        stops = {*self._segment.inputs, *self._in_tiles}
        return [
            reading(each, stops, self._segment, self._s.storage) for each in operands_of(anchor)
        ]

    def _holds(self, condition: Scalar, anchor: Anchor, quality: str) -> bool:
        return self._assume.holds(condition, f"the contraction at {anchor.tensor.where}", quality)
