"""Every form of access, for every memory type. Arrays end at pages that fault."""

import itertools

import numpy as np
import pytest
from machines import Call, at, every_machine, index, load, routine, size

from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Load, Memory, Symbol
from fuser.kernel.primitives import mul
from fuser.kernel.statements import Loop, Prefetch, Store, Transpose

TYPES = [
    t
    for t in DataType
    if t not in (DataType.Index, DataType.Null) and not t.is_complex and not t.is_float8
]
# One type of each size, for the forms that only move bytes.
SIZES = [DataType.Int8, DataType.BFloat16, DataType.Float, DataType.Double]
STRIDES = {"adjacent": 1, "reversed": -1, "even": 2, "strided": -3, "still": 0, "indexed": None}


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def numbers(dtype, count, random):
    if dtype is DataType.Bool:
        return random.choice(np.array([0, 1, 2, 128, 255], np.uint8), count)
    if dtype.is_float:
        return random.normal(size=count).astype(dtype.numpy)
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype.numpy).copy()


def access(name, dtype, lanes, layout, part):
    """A routine that loads with this form into `seen`, and stores `given` with it."""
    source, target = Memory("source", dtype), Memory("target", dtype, written=True)
    seen, given = Memory("seen", dtype.compute, written=True), Memory("given", dtype.compute)
    offsets, mask = Memory("offsets", DataType.Int), Memory("mask", DataType.Bool)
    start, stride, count = size("start"), size("stride"), size("count")
    flag = Symbol(DataType.Bool, 1, "flag")
    if layout == "indexed":
        where = (load(offsets, index(0), lanes), None)
    elif layout == "still":
        where = (start, None)
    else:
        where = (start, stride if layout == "strided" else index(STRIDES[layout]))
    guards = {"guard": flag} | dict.fromkeys(("mask", "both"), load(mask, index(0), lanes))
    where += (count if part in ("count", "both") else None, guards.get(part))
    body = [
        Store(at(seen, index(0), lanes), Load(dtype.compute, lanes, Address(source, *where), ())),
        Store(Address(target, *where), load(given, index(0), lanes)),
    ]
    parameters = [source, target, seen, given, offsets, mask, start, stride, count, flag]
    return routine(name, parameters, body)


def trials(name, dtype, lanes, layout, part, random):
    """Yield calls, each with what `target` and `seen` should hold after it."""
    for count in range(1, lanes + 1) if part != "whole" else [lanes]:
        mask = random.random(lanes) < (0.6 if count < lanes else 1)
        flag = count % 2
        active = np.ones(lanes, bool)
        if part in ("count", "both"):
            active[count:] = False
        active &= mask if part in ("mask", "both") else bool(flag) if part == "guard" else True
        stride = STRIDES[layout]
        places = random.integers(0, 9, lanes) if stride is None else np.arange(lanes) * stride
        # The arrays reach from the lowest active lane to the highest, and no further.
        places -= places[active].min() if active.any() else 0
        length = places[active].max() + 1 if active.any() else 0
        source, target = numbers(dtype, length, random), numbers(dtype, length, random)
        given = numbers(dtype.compute, lanes, random).astype(dtype.compute.numpy)
        seen, stored = np.zeros(lanes, dtype.compute.numpy), target.copy()
        seen[active] = source[places[active]]
        for k in np.flatnonzero(active):
            stored[places[k]] = given[k : k + 1].astype(dtype.numpy)[0]
        arrays = [source, target, np.ones_like(seen), given, np.where(active, places, 2**40), mask]
        yield Call(name, [*arrays, int(places[0]), stride or 0, count, flag]), stored, seen


@every_machine
def test_accesses_touch_only_their_lanes(machine):
    random = np.random.default_rng(0)
    forms = {
        *itertools.product(TYPES, ["adjacent"], ["count"]),
        *itertools.product(SIZES, ["adjacent"], ("whole", "both")),
        *itertools.product([DataType.BFloat16, DataType.Double], STRIDES, ("whole", "count")),
        *itertools.product([DataType.Float], STRIDES, ["mask"]),
        (DataType.Int, "indexed", "both"),
        (DataType.Bool, "adjacent", "guard"),
    }
    routines, checks = [], []
    for (dtype, layout, part), lanes in itertools.product(sorted(forms, key=str), machine.widths):
        name = f"{dtype.value}_{layout}_{part}_{lanes}"
        routines.append(access(name, dtype, lanes, layout, part))
        checks += trials(name, dtype, lanes, layout, part, random)
    for dtype, part in itertools.product(TYPES, ("whole", "guard")):
        name = f"{dtype.value}_{part}"
        routines.append(access(name, dtype, 1, "adjacent", part))
        checks += trials(name, dtype, 1, "adjacent", part, random)
    machine.run(routines, [call for call, _, _ in checks])
    for call, stored, seen in checks:
        assert call.arguments[1].tobytes() == stored.tobytes(), call
        assert call.arguments[2].tobytes() == seen.tobytes(), call


@every_machine
def test_bytes_at_every_small_stride(machine):
    random, routines, checks = np.random.default_rng(0), [], []
    for lanes in machine.widths:
        routines.append(access(f"bytes{lanes}", DataType.UInt8, lanes, "strided", "whole"))
        for stride in range(1, 8):
            source = numbers(DataType.UInt8, (lanes - 1) * stride + 1, random)
            arrays = [source, source.copy(), *np.zeros((2, lanes), np.int32), source, source]
            checks.append((Call(routines[-1].name, [*arrays, 0, stride, 0, 0]), source[::stride]))
    machine.run(routines, [call for call, _ in checks])
    for call, expected in checks:
        assert call.arguments[2].tolist() == expected.tolist(), call


def copy(name, source_type, target_type, lanes, streams=False):
    source, target = Memory("source", source_type), Memory("target", target_type, written=True)
    j, n, large = size("j"), size("n"), Symbol(DataType.Bool, 1, "large")
    store = Store(at(target, j, lanes), load(source, j, lanes), stream=large if streams else None)
    loop = Loop(j, index(0), n, index(lanes), (Prefetch(source, mul(j, 4096)), store))
    return routine(name, [source, target, n, large], [loop])


@every_machine
def test_every_half_precision_number_and_every_tie(machine):
    routines, checks = [], []
    for dtype, lanes in itertools.product([DataType.Half, DataType.BFloat16], (1, *machine.widths)):
        every = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        exact = every.astype(np.float32)
        ties = ((exact.astype(float) + np.roll(exact, 1)) / 2).astype(np.float32)
        near = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        for source, types in ((every, (dtype, DataType.Float)), (near, (DataType.Float, dtype))):
            routines.append(copy(f"copy{len(routines)}", *types, lanes))
            target = np.zeros(len(source), types[1].numpy)
            call = Call(routines[-1].name, [source.copy(), target, len(source), 0])
            checks.append((call, source.astype(target.dtype)))
    machine.run(routines, [call for call, _ in checks])
    for call, expected in checks:
        actual, number = call.arguments[1], ~np.isnan(expected)
        assert actual[number].tobytes() == expected[number].tobytes(), call.name
        assert np.isnan(actual[~number]).all(), call.name


@every_machine
def test_streaming_stores_at_any_alignment(machine):
    random = np.random.default_rng(0)
    routines, calls = [], []
    for dtype, lanes in itertools.product(SIZES, machine.widths):
        routines.append(copy(f"copy{len(routines)}", dtype, dtype, lanes, streams=True))
        for offset, large in itertools.product((0, 1), (0, 1)):
            target = (np.zeros(128, dtype.numpy), offset)
            calls.append(Call(routines[-1].name, [numbers(dtype, 64, random), target, 64, large]))
    machine.run(routines, calls)
    for source, (target, offset), _, _ in (call.arguments for call in calls):
        assert target.tobytes() == np.pad(source, (offset, 64 - offset)).tobytes()


@every_machine
@pytest.mark.parametrize("stored", [False, True])
def test_transposes_with_ragged_edges(machine, stored):
    random, pitch = np.random.default_rng(0), 70
    shapes = [(0, 40), (1, 1), (32, 64), (35, 64), (32, 67), (19, 37), (17, 2)]
    shapes += [(rows, columns) for rows in (1, 2, 3, 4, 8) for columns in (33, 64)]
    routines, checks = [], []
    for dtype in SIZES:
        array, tile = Memory("p", dtype, written=stored), Memory("t", dtype, written=not stored)
        sizes = [size(name) for name in ("pitch", "offset", "stride", "rows", "columns")]
        body = [Transpose(tile, array, stored, *sizes)]
        routines.append(routine(f"turn_{dtype.value}", [array, tile, *sizes], body))
        for (rows, columns), sign, gap in itertools.product(shapes, (1, -1), (0, 1)):
            lines = numbers(dtype, (rows + gap) * columns, random).reshape(columns, rows + gap)
            turned = numbers(dtype, max(rows, 16) * pitch, random).reshape(-1, pitch)
            offset = 0 if sign > 0 else lines.size - rows - gap
            arguments = [lines, turned, pitch, offset, sign * (rows + gap), rows, columns]
            # A load may spoil the tile's spare rows; a store spoils nothing.
            result = lines if stored else turned[:rows]
            expected = result.copy()
            if stored:
                expected[::sign, :rows] = turned[:rows, :columns].T
            else:
                expected[:, :columns] = lines[::sign, :rows].T
            checks.append((Call(routines[-1].name, arguments), result, expected))
    machine.run(routines, [call for call, _, _ in checks])
    for call, result, expected in checks:
        assert result.tobytes() == expected.tobytes(), call
