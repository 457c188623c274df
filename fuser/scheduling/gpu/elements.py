"""Pointwise segments on a GPU: vectors over a grid, or tiles where an input is transposed."""

from __future__ import annotations

from fuser.ir.scalars import apply
from fuser.scheduling.choices import make_tasks, transposed_axis
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.mapper import Mapper
from fuser.scheduling.gpu.shapes import variants
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.loop_domain import Parallel


def schedule_elements(mapper: Mapper, name: str) -> list[GpuSketch]:
    plain = _over_vectors(mapper, name)
    tiled = mapper.plan(f"{name}_tiled")
    accesses, leaves = mapper.survey(tiled), tiled.outer.leaves
    if not leaves[1:] or not (transposed := transposed_axis(leaves[:-1], leaves[-1], accesses)):
        if leaves:
            plain.launch(aligned=True)
        return [plain]
    *others, last = (leaf for leaf in leaves if leaf is not transposed)
    row_tiles, rows = tiled.split(transposed, presets.TILE, "row_tile")
    tiles, columns = tiled.split(last, presets.TILE, "column_tile")
    make_tasks(tiled, *others, row_tiles, tiles)
    tiled.parallelize(rows, Parallel.TILE)
    tiled.parallelize(tiled.vectorize(columns, 4)[0], Parallel.THREAD_X)
    # Most of a narrow tile's threads would idle.
    narrowest = apply("minimum", transposed.extent, last.extent)
    return variants(apply("le", presets.TILE // 4, narrowest), [tiled], [plain])


def _over_vectors(mapper: Mapper, name: str) -> GpuSketch:
    sketch = mapper.plan(name)
    accesses, outer = mapper.survey(sketch), sketch.outer
    if outer.leaves:
        nest, wanted = sketch.nests[0], presets.ELEMENT_BYTES_AHEAD
        turns = mapper.turns_ahead(sketch, accesses, nest, outer.leaves[-1], wanted)
        vectors = mapper.vectorize(sketch, outer, mapper.lead(sketch, accesses, nest))
        mapper.over_grid(sketch, vectors, turns)
    return sketch
