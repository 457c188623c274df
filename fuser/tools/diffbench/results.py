"""Compare what the two sides computed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fuser.arguments import TensorInfo
from fuser.tools.common import words
from fuser.tools.common.arrays import DTYPES
from fuser.tools.diffbench.records import Record
from fuser.tools.diffbench.values import Store, Value, argument_of

IDENTICAL, CLOSE, DIFFERENT, NOT_COMPARED = (
    "same bits",
    "within tolerance",
    "different",
    "not compared",
)
# For the half types that is one unit in the last place. The others allow for a sum's order.
TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-13}
TOLERANCES |= {"float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}


@dataclass(frozen=True)
class ResultChange:
    verdict: str
    detail: str = ""


def signature(inputs: list[Value]) -> list[object]:
    """What decides whether one side can take the other's inputs."""
    return [a if isinstance(a, TensorInfo) else type(a) for a in map(argument_of, inputs)]


def compare_results(
    base: Record, head: Record, store: Store, tolerance: float | None
) -> ResultChange:
    if base.outputs is None or head.outputs is None:
        return ResultChange(NOT_COMPARED)
    if not _same_values(base.inputs, head.inputs, store):
        return ResultChange(NOT_COMPARED, "The two sides have different inputs.")
    if len(base.outputs) != len(head.outputs):
        outputs = words.count(len(base.outputs), "output")
        return ResultChange(DIFFERENT, f"Base has {outputs}, and head has {len(head.outputs)}.")
    changes = [
        _compare(f"Output {number}", old, new, store, tolerance)
        for number, (old, new) in enumerate(zip(base.outputs, head.outputs, strict=True))
    ]
    order = (IDENTICAL, CLOSE, DIFFERENT)
    return max(changes, key=lambda c: order.index(c.verdict), default=ResultChange(IDENTICAL))


def _same_values(base: list[Value], head: list[Value], store: Store) -> bool:
    def same(old: Value, new: Value) -> bool:
        if "number" in old or "number" in new:
            return repr(old) == repr(new)  # NaN is itself
        if (old["dtype"], old["shape"]) != (new["dtype"], new["shape"]):
            return False
        if old["strides"] == new["strides"] or not (store.has(old) and store.has(new)):
            return old == new
        return bool(store.load(old).tobytes() == store.load(new).tobytes())

    return len(base) == len(head) and all(map(same, base, head))


def _compare(
    name: str, old: Value, new: Value, store: Store, tolerance: float | None
) -> ResultChange:
    if old == new:
        return ResultChange(IDENTICAL)
    if (old["dtype"], old["shape"]) != (new["dtype"], new["shape"]):
        was, now = (words.argument(argument_of(value)) for value in (old, new))
        return ResultChange(DIFFERENT, f"{name} was {was}, and is {now}.")
    before, after, dtype = store.load(old), store.load(new), DTYPES[old["dtype"]]
    if dtype.real.is_float:
        wide = np.complex128 if dtype.is_complex else np.float64
        limit = TOLERANCES[dtype.real.value] if tolerance is None else tolerance
        with np.errstate(all="ignore"):
            before, after = before.astype(wide), after.astype(wide)
            # An element near zero may be what is left of a sum of typical ones.
            sizes = np.abs(before[np.isfinite(before) & (before != 0)])
            typical = float(np.median(sizes)) if sizes.size else 0.0
            wrong = ~np.isclose(after, before, limit, limit * typical, equal_nan=True)
            if not wrong.any():
                largest = np.abs(after - before)[np.isfinite(before)].max(initial=0)
                return ResultChange(CLOSE, f"{name} moved by at most {largest:.2g}.")
    else:
        wrong = before != after
    first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return ResultChange(
        DIFFERENT,
        f"{name} differs in {np.sum(wrong):,} of {words.count(wrong.size, 'element')}. "
        f"At {list(first)} it was {before[first]}, and is {after[first]}.",
    )
