"""Estimate what would limit a CUDA function on an H100, from its machine code and its launch."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.plan import Launch, Plan
from fuser.targets import Gpu
from fuser.tools.inspection.contents import Estimate
from fuser.tools.inspection.estimates.sass import WORD, Function
from fuser.tools.inspection.estimates.threads import ARRAY_BITS, WARP, Array, Threads

# An H100 issues 10 instructions for each byte that it can move. A kernel should use two thirds.
MOST_INSTRUCTIONS_PER_BYTE = 20 / 3
# What a multiprocessor must have asked for, to hide the memory's latency.
FEWEST_BYTES_IN_FLIGHT = 32 << 10

# What one multiprocessor holds. Each of its four schedulers has a quarter of the registers.
_WARPS, _BLOCKS, _REGISTERS = 64, 32, 65536
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10
# Where the driver puts these among a launch's constants.
_BLOCK_SHAPE, _GRID_SHAPE, _HAS_CLUSTER, _CLUSTER_SIZE, _PARAMETERS = 0, 0xC, 0x140, 0x188, 0x210
_SAMPLED_BLOCKS = 7
# An array that is this many times smaller than the largest is taken to stay in a cache.
_CACHED_RATIO = 16


class Compiled(NamedTuple):
    function: Function
    ptx: str
    registers: int
    shared_bytes: int


def estimate(
    code: Compiled,
    launch: Launch,
    plan: Plan,
    values: Sequence[Any],
    arguments: Sequence[Argument],
) -> Estimate | None:
    """`values` are the plan's registers. None for a launch that moves nothing."""
    function, ptx, registers, shared_bytes = code
    blocks, (x, y) = values[launch.tasks], [*(values[r] for r in launch.block), 1][:2]
    cluster = 1 if launch.cluster is None else values[launch.cluster]
    if blocks <= 0:
        return None
    arrays, parameters = _operands(launch, plan, values, arguments)
    constants = _parameter_words(ptx, launch.function, parameters)
    constants |= {_BLOCK_SHAPE + 4 * n: size for n, size in enumerate((x, y, 1))}
    constants |= {_GRID_SHAPE + 4 * n: size for n, size in enumerate((blocks, 1, 1))}
    constants |= {_HAS_CLUSTER: int(cluster > 1), _CLUSTER_SIZE: cluster}

    warps, count = -(-x * y // WARP), min(blocks, _SAMPLED_BLOCKS)
    block = np.repeat((2 * np.arange(count) + 1) * blocks // (2 * count), warps * WARP)
    thread = np.tile(np.arange(warps * WARP), count)
    special = {"SR_TID.X": thread % x, "SR_TID.Y": thread // x, "SR_LANEID": thread % WARP}
    special |= {"SR_CTAID.X": block, "SR_CgaCtaId": block % cluster}
    threads = Threads(function, special, constants, arrays, thread < x * y)
    threads.run()

    # An element counts once, however often a cache gives it again.
    scale, sizes = blocks / count, [*(array.bytes for array in arrays), math.inf]
    moved = sum(np.minimum(each * scale, sizes).sum() for each in (threads.loaded, threads.stored))
    if not moved:
        return None
    fitting = min(
        _BLOCKS,
        min(_WARPS, 4 * (_REGISTERS // 4 // (WARP * -(-registers // 8) * 8))) // warps,
        _SHARED_BYTES // (shared_bytes + _RESERVED_BYTES),
    )
    resident = warps * WARP * min(fitting, blocks / Gpu().multiprocessors)
    per_byte = threads.instructions * scale / moved
    in_flight = resident * threads.bytes_asked_at_once
    return Estimate(
        round(float(per_byte), 2),
        round(resident),
        round(in_flight),
        _limiter(per_byte, resident, in_flight),
        round(moved),
        round(threads.streamed_wide / max(1, threads.streamed), 3),
    )


def _limiter(per_byte: float, resident: float, in_flight: float) -> str:
    """A function that loads nothing has no latency to hide."""
    latency = "bytes in flight" if resident >= _WARPS * WARP / 2 else "resident threads"
    margins = {
        "memory": 1.0,
        "instructions": MOST_INSTRUCTIONS_PER_BYTE / per_byte,
        latency: in_flight / FEWEST_BYTES_IN_FLIGHT or math.inf,
    }
    return min(margins, key=margins.__getitem__)


def _operands(
    launch: Launch, plan: Plan, values: Sequence[Any], arguments: Sequence[Argument]
) -> tuple[list[Array], list[int | None]]:
    """The launch's arrays, and each parameter that is an address or an integer."""
    found: list[tuple[int, bool]] = []
    parameters: list[int | None] = []
    for kind, number in launch.operands:
        if kind == "register":
            parameters.append(None if isinstance(values[number], float) else int(values[number]))
            continue
        buffer, start = plan.buffers[number], 0
        if buffer.kind == "view":
            start, buffer = (
                values[buffer.offset] * buffer.dtype.itemsize,
                plan.buffers[buffer.source],
            )
        count = math.prod(values[size] for size in buffer.shape)
        if buffer.kind == "argument":
            info = arguments[buffer.source]
            assert isinstance(info, TensorInfo)
            count = math.prod(n for n, s in zip(info.shape, info.strides, strict=True) if s)
            start += (info.address or 0) % 16
        found.append((count * buffer.dtype.itemsize, buffer.dtype.is_integer))
        parameters.append((len(found) << ARRAY_BITS) + start)
    largest = max((size for size, _ in found), default=0)
    return [Array(*each, each[0] * _CACHED_RATIO >= largest) for each in found], parameters


def _parameter_words(ptx: str, function: str, parameters: Sequence[int | None]) -> dict[int, int]:
    declared = ptx.partition(f".entry {function}(")[2].partition(")")[0]
    words: dict[int, int] = {}
    offset = _PARAMETERS
    for bits, value in zip(re.findall(r"\.param \.\D(\d+)", declared), parameters, strict=False):
        size = int(bits) // 8
        offset += -offset % size
        if value is not None:
            words |= {offset + n: value >> 8 * n & WORD for n in range(0, size, 4)}
        offset += size
    return words
