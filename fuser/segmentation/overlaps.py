"""Arguments that share memory. A plan is specialised on whether those that it writes to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuser.analysis.layout import view_chain
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.nodes import Fusion, Guard, Input, TensorView
from fuser.ir.scalars import FALSE, Overlap, apply, fold

# Each call tests this many pairs of arguments at most. Past it, they are taken to overlap.
MAX_OVERLAP_TESTS = 4096


def may_overlap(
    written: Iterable[TensorView], others: Iterable[TensorView], evaluate: Evaluate, other: str
) -> tuple[bool, list[Guard]]:
    """Whether a written argument overlaps a different one of `others`, and the guard on that."""
    ours, theirs = (
        [t.op.position for t in side if isinstance(t.op, Input)] for side in (written, others)
    )
    if len(ours) * len(theirs) > MAX_OVERLAP_TESTS:
        return True, []
    pairs = dict.fromkeys((min(a, b), max(a, b)) for a in ours for b in theirs if a != b)
    if not pairs or evaluate is None:
        return bool(pairs), []
    overlap = fold("logical_or", (Overlap(FALSE.dtype, *pair) for pair in pairs), FALSE)
    if evaluate(overlap):
        return True, [Guard(overlap, f"a written argument overlaps {other}")]
    return False, [Guard(apply("logical_not", overlap), f"no written argument overlaps {other}")]


def protect_views(fusion: Fusion, evaluate: Evaluate) -> tuple[Fusion, list[Guard]]:
    """Return copies in place of views, where a write would change what those show."""
    written = [view_chain(write.target)[0] for write in fusion.writes]
    viewed = [view_chain(result.tensor)[0] for result in fusion.results if result.may_view]
    overlaps, guards = may_overlap(written, viewed, evaluate, "one that a result views")
    if overlaps:
        fusion = replace(fusion, results=tuple(replace(r, may_view=False) for r in fusion.results))
    return fusion, guards
