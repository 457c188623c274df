"""Whether a candidate's results are the default's, but for the order of sums."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fuser.analysis.layout import view_chain
from fuser.dtypes import DataType
from fuser.ir import nodes
from fuser.ir.nodes import Fusion, TensorView

# What another order of a sum may change, as a part of an element's size plus a typical one's.
_TOLERANCES = {
    DataType.Double: 2.0**-42,
    DataType.Float: 2.0**-15,
    DataType.Half: 2.0**-10,
    DataType.BFloat16: 2.0**-7,
    DataType.Float8_e4m3fn: 2.0**-3,
    DataType.Float8_e5m2: 2.0**-2,
}
# Where sums cancel or decide a choice, it may change as much as this many nudges of the inputs do.
_NUDGES = 4
_AT_ONCE = 1 << 16


class Unclear(Exception):
    """Results differ, and nothing can tell whether rounding is the cause."""


class Expected:
    """`nudged` gives the default's results on slightly different inputs, or raises `Unclear`."""

    def __init__(
        self, fusion: Fusion, results: Sequence[Any], nudged: Callable[[], Sequence[Any]]
    ) -> None:
        self._results = [np.array(each, order="C") for each in results]
        outputs = dict(_outputs(fusion))
        self._names, self._tolerances = list(outputs), list(outputs.values())
        self._nudged = nudged

    @functools.cached_property
    def _spreads(self) -> list[tuple[float, int]]:
        return [*map(_distance, self._nudged(), self._results)]

    def difference(self, results: Sequence[Any]) -> str | None:
        """Words for the first one that no order of a sum explains."""
        with np.errstate(all="ignore"):
            # Nudging runs the fusion again, which may overwrite these.
            suspects = [
                (number, where, _distance(got, want))
                for number, (got, want) in enumerate(zip(results, self._results, strict=True))
                if (where := _first_difference(got, want, self._tolerances[number]))
            ]
            for number, where, distance in suspects:
                if self._tolerances[number] is None or any(
                    ours > _NUDGES * theirs
                    for ours, theirs in zip(distance, self._spreads[number], strict=True)
                ):
                    return f"{self._names[number]} {where}"
        return None


def _outputs(fusion: Fusion) -> Iterator[tuple[str, float | None]]:
    """Each one's name and tolerance. It has none if no sum of floats lies behind it."""
    found: dict[TensorView, float | None] = {}
    for tensor in fusion.tensors():
        before = [each for operand in tensor.producers if (each := found[operand]) is not None]
        own = _TOLERANCES.get(tensor.dtype.real, 0.0)
        found[tensor] = max([own, *before]) if before or _depends_on_order(tensor) else None
    # A loop hands values back, and a branch may turn on any.
    anywhere = max((each for each in found.values() if each is not None), default=None)

    def tolerance(*tensors: TensorView) -> float | None:
        own = [each for tensor in tensors if (each := found[tensor]) is not None]
        return anywhere if fusion.flow else max(own, default=None)

    for number, result in enumerate(fusion.results):
        yield f"result {number}", tolerance(result.tensor)
    bases = [(view_chain(write.target)[0], write.tensor) for write in fusion.writes]
    for position, value in enumerate(fusion.inputs):
        if any(base is value for base, _ in bases):
            # Another argument may be the same memory.
            yield f"argument {position}", tolerance(*(tensor for _, tensor in bases))


def _depends_on_order(tensor: TensorView) -> bool:
    match tensor.op:
        case nodes.Reduce(name=name) | nodes.Scan(name=name) | nodes.Call(name=name):
            return tensor.dtype.real.is_float and name in ("sum", "prod", "matmul", "linear")
        case nodes.Scatter(accumulate=adds):
            return tensor.dtype.real.is_float and adds
    return False


def _pieces(got: Any, want: Any) -> Iterator[tuple[int, Any, Any]]:
    """Those whose bits differ, each with its start. They stay in the caches."""
    ours, theirs = np.ascontiguousarray(got).reshape(-1), want.reshape(-1)
    bits = f"u{min(want.itemsize, 8)}"
    for start in range(0, theirs.size, _AT_ONCE):
        a, b = ours[start : start + _AT_ONCE], theirs[start : start + _AT_ONCE]
        if not np.array_equal(a.view(bits), b.view(bits)):
            is_narrow = want.itemsize < 4 and want.dtype.kind not in "iu"
            yield (
                (start, a.astype(np.float32), b.astype(np.float32)) if is_narrow else (start, a, b)
            )


def _first_difference(got: Any, want: Any, tolerance: float | None) -> str | None:
    for start, a, b in _pieces(got, want):
        wrong = (a != b) & ((a == a) | (b == b))
        if tolerance and want.dtype.kind not in "biu":
            sizes = np.where(np.isfinite(b), abs(b), 0)
            wrong &= ~(abs(a - b) <= tolerance * (sizes + sizes.mean(dtype=np.float64)))
        if wrong.any():
            at = int(wrong.argmax())
            index = [*map(int, np.unravel_index(start + at, want.shape))]
            return f"has {a[at]} at {index}, where the default has {b[at]}"
    return None


def _distance(got: Any, want: Any) -> tuple[float, int]:
    """The norm of the finite differences, and the count of the others."""
    norm, others = 0.0, 0
    for _, a, b in _pieces(got, want):
        if want.dtype.kind in "biu":
            others += int(np.count_nonzero(a != b))
            continue
        gaps = abs(a - b).astype(np.float64)[(a != b) & ((a == a) | (b == b))]
        finite = gaps[np.isfinite(gaps)]
        norm = math.hypot(norm, np.hypot.reduce(finite, initial=0))
        others += gaps.size - finite.size
    return norm, others
