"""Compare what the two sides computed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fuser.arguments import TensorInfo
from fuser.tools.common import words
from fuser.tools.common.arrays import DTYPES, Array
from fuser.tools.diffbench.records import Record
from fuser.tools.diffbench.values import Value, ValueFolder, argument_of, sample_of

IDENTICAL, CLOSE, DIFFERENT, NOT_COMPARED = (
    "same bits",
    "within tolerance",
    "different",
    "not compared",
)
# For the half types that is one unit in the last place. The others allow for a sum's order.
TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-13}
TOLERANCES |= {"float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}
_NOISE_MARGIN = 4
_ENOUGH_FOR_A_MEDIAN = 1 << 20


@dataclass(frozen=True)
class ResultChange:
    verdict: str
    detail: str = ""
    # How many were compared, and the routines that none of them runs.
    calls: int = 1
    unreached: tuple[str, ...] = ()


class Noise(NamedTuple):
    """One side's outputs for a call, for nudged copies of its inputs, and for the largest call."""

    plain: list[Value]
    nudged: list[list[Value]]
    largest: list[Value]


def worse(first: ResultChange, second: ResultChange) -> ResultChange:
    order = (IDENTICAL, CLOSE, DIFFERENT)
    chosen = max(first, second, key=lambda change: order.index(change.verdict))
    return replace(chosen, calls=first.calls + second.calls)


def signature(inputs: list[Value]) -> list[object]:
    """What decides whether one side can take the other's inputs."""
    return [a if isinstance(a, TensorInfo) else type(a) for a in map(argument_of, inputs)]


def compare_results(
    base: Record, head: Record, store: ValueFolder, tolerance: float | None
) -> ResultChange:
    if base.outputs is None or head.outputs is None:
        return ResultChange(NOT_COMPARED, calls=0)
    if not _same_values(base.inputs, head.inputs, store):
        return ResultChange(NOT_COMPARED, "The two sides have different inputs.", calls=0)
    return compare_outputs(base.outputs, head.outputs, store, tolerance)


def compare_outputs(
    base: list[Value],
    head: list[Value],
    store: ValueFolder,
    tolerance: float | None,
    noise: Noise | None = None,
) -> ResultChange:
    if len(base) != len(head):
        outputs = words.count(len(base), "output")
        return ResultChange(DIFFERENT, f"Base has {outputs}, and head has {len(head)}.")
    change = ResultChange(IDENTICAL)
    for number, (old, new) in enumerate(zip(base, head, strict=True)):
        if change.verdict != DIFFERENT:
            change = worse(change, _compare(number, old, new, store, tolerance, noise))
    return replace(change, calls=1)


def _same_values(base: list[Value], head: list[Value], store: ValueFolder) -> bool:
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
    number: int,
    old: Value,
    new: Value,
    store: ValueFolder,
    tolerance: float | None,
    noise: Noise | None,
) -> ResultChange:
    name, dtype = f"Output {number}", DTYPES[old["dtype"]]
    if (old["dtype"], old["shape"]) != (new["dtype"], new["shape"]):
        was, now = (words.argument(argument_of(value)) for value in (old, new))
        return ResultChange(DIFFERENT, f"{name} was {was}, and is {now}.")
    if old["sha256"] == new["sha256"]:
        return ResultChange(IDENTICAL)
    is_whole = store.has(old) and store.has(new)
    name = name if is_whole else f"The snapshot's sample of output {number}"

    def load(value: Value) -> Array:
        array: Array = store.load(value if store.has(value) else value["sample"])
        array = array if is_whole or not store.has(value) else sample_of(array)
        return _widened(array) if dtype.real.is_float else array

    with np.errstate(all="ignore"):
        before, after = load(old), load(new)
        wrong = before != after
        if dtype.real.is_float:
            limit = TOLERANCES[dtype.real.value] if tolerance is None else tolerance
            # An element near zero may be what is left of a sum of typical ones.
            typical = _typical(before)
            wrong = ~np.isclose(after, before, limit, limit * typical, equal_nan=True)
            if noise and wrong.any():
                plain, moved = load(noise.plain[number]), np.zeros(before.shape)
                for other in (each[number] for each in noise.nudged):
                    if other["shape"] == old["shape"]:
                        moved = np.fmax(moved, np.abs(load(other) - plain))
                # Garbage is noisy too, so half the digits must agree all the same.
                usual = _typical(_widened(store.load(noise.largest[number])))
                most = math.sqrt(limit) * (np.abs(before) + max(typical, usual))
                distance = np.abs(after - before)
                wrong &= ~(
                    np.isfinite(distance) & (distance <= np.fmin(_NOISE_MARGIN * moved, most))
                )
            if not wrong.any():
                largest = np.abs(after - before)[np.isfinite(before)].max(initial=0)
                how = f"moved by at most {largest:.2g}" if largest else "has other zeros or NaNs"
                return ResultChange(CLOSE, f"{name} {how}.")
    if not wrong.any():
        return ResultChange(DIFFERENT, f"Output {number} has other bytes.")
    first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return ResultChange(
        DIFFERENT,
        f"{name} differs in {np.sum(wrong):,} of {words.count(wrong.size, 'element')}. "
        f"At {list(first)} it was {before[first]}, and is {after[first]}.",
    )


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _typical(array: Array) -> float:
    array = array.reshape(-1)[:: array.size // _ENOUGH_FOR_A_MEDIAN * 2 + 1]
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0
