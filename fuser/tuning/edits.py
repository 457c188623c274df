"""The neighbours of a script. Many are illegal, which `replay` finds out cheaply."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fuser.ir.domains import Split
from fuser.ir.scalars import Number, Scalar
from fuser.scheduling.language.calls import Axis, Call, Script
from fuser.scheduling.nesting import can_be_kept
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.segments import Segment
from fuser.targets import Cpu, Target

# The turns that are taken at once. The C compiler's time grows with them.
_MOST_TURNS = 16
# Below this, a factor also goes up and down by one.
_SMALL_FACTOR = 16
_MOST_TILE_VECTORS = 6
_THREADS = ("thread_x", "thread_y")


class Edit(NamedTuple):
    # It stays the same while other edits change the script, so that a search can learn from it.
    name: str
    script: Script
    # Those of a low rank are tried first.
    rank: int
    # Whether it owes nothing to the edits before it.
    is_fresh: bool = False


def edits_of(
    schedules: Sequence[Schedule],
    segment: Segment,
    target: Target,
    evaluate: Callable[[Scalar], Number],
) -> list[Edit]:
    """The arguments of the schedules' calls are numbers."""
    script = _Script(schedules, evaluate)
    own = script.for_cpu(target) if isinstance(target, Cpu) else script.for_gpu(segment)
    return [*own, *script.factors(), *script.unrolling(), *script.others(segment)]


class _Script:
    def __init__(self, schedules: Sequence[Schedule], evaluate: Callable[[Scalar], Number]) -> None:
        self.calls = tuple(call for schedule in schedules for call in schedule.calls)
        # For each call, its launch.
        self._owners = [schedule for schedule in schedules for _ in schedule.calls]
        self._extents = {
            (schedule, split.source.name): int(evaluate(split.source.extent).real)
            for schedule in schedules
            for domain in (schedule.outer, *(nest.domain for nest in schedule.every_nest))
            for split in domain.transforms
            if isinstance(split, Split)
        }

    def _find(self, primitive: str, near: int | None = None, **wanted: object) -> list[int]:
        """The places of such calls: anywhere, or in the launch of the call at `near`."""
        return [
            n
            for n, call in enumerate(self.calls)
            if call.primitive == primitive
            and (near is None or self._owners[n] is self._owners[near])
            and all(call.arguments.get(name) == value for name, value in wanted.items())
        ]

    def _edit(self, rank: int, at: int, name: str, calls: Mapping[int, Iterable[Call]]) -> Edit:
        """With `calls` in the places of those that have their numbers."""
        pieces = (calls.get(n, [call]) for n, call in enumerate(self.calls))
        return Edit(f"{self._owners[at].name}: {name}", tuple(itertools.chain(*pieces)), rank)

    def _set(self, places: Iterable[int], **arguments: object) -> dict[int, list[Call]]:
        return {n: [self.calls[n].changed(**arguments)] for n in places}

    def _append(self, near: int, call: Call) -> dict[int, list[Call]]:
        last = max(n for n, owner in enumerate(self._owners) if owner is self._owners[near])
        return {last: [self.calls[last], call]}

    def _get(self, n: int, name: str, default: int = 0) -> int:
        return int(self.calls[n].arguments.get(name) or default)

    def _axis(self, n: int) -> Axis:
        axis: Axis = self.calls[n].arguments["axis"]
        return axis

    def _splits_into(self, primitive: str, near: int | None, **wanted: object) -> list[int]:
        """The splits whose inner part such a call takes."""
        return [
            n
            for n in self._find("split", near)
            if self._find(primitive, n, axis=self.calls[n].results[1], **wanted)
        ]

    def factors(self) -> Iterator[Edit]:
        """Splits that look alike often have to stay so, as the chunks of two passes do."""
        alike: dict[tuple[str, int], list[int]] = {}
        threads = [n for k in _THREADS for n in self._splits_into("parallelize", None, parallel=k)]
        for n in self._find("split"):
            if n not in threads:
                label = self.calls[n].arguments.get("label", "block")
                alike.setdefault((label, self._get(n, "factor")), []).append(n)
        for (label, factor), places in alike.items():
            for group in (places, *([n] for n in places if places[1:])):
                name = f"{label} of {', '.join(str(self._axis(n)) for n in group)}"
                extent = max(self._extents[self._owners[n], self._axis(n).number] for n in group)
                most = _MOST_TURNS if {*group} & {*self._splits_into("unroll", None)} else math.inf
                for rank, how, new in _scalings(factor, extent):
                    if 1 <= new <= most and min(new, extent) != min(factor, extent):
                        changed = self._set(group, factor=new)
                        rank += 2 * (group is not places)
                        yield self._edit(rank, group[0], f"{name} {how}", changed)

    def unrolling(self) -> Iterator[Edit]:
        for n in self._find("unroll"):
            turns = self._get(n, "turns")
            for how, new in (("× 2", 2 * turns), ("/ 2", turns // 2)):
                if 1 <= new <= _MOST_TURNS:
                    name = f"turns of {self._axis(n)} {how}"
                    yield self._edit(2, n, name, self._set([n], turns=new))
        for n in self._find("vectorize"):
            vectors = self.calls[n].results[0]
            if not self._find("unroll", n, axis=vectors):
                unrolled = [self.calls[n], Call("unroll", {"axis": vectors, "turns": 2})]
                yield self._edit(3, n, f"unroll {vectors}", {n: unrolled})

    def others(self, segment: Segment) -> Iterator[Edit]:
        for n in self._find("prefetch"):
            yield self._edit(1, n, f"no prefetch of {self.calls[n].arguments['tensor']}", {n: []})
        rows = [str(a.tensor) for a in segment.group.outer if can_be_kept(a, segment.group)]
        for n, row in itertools.product(self._find("plan"), rows):
            kept = self.calls[n].arguments.get("keep", ())
            new = tuple(each for each in rows if (each in kept) != (each == row))
            name = f"{'compute again' if row in kept else 'keep'} {row}"
            yield self._edit(2, n, name, self._set([n], keep=new))
        for n in self._find("merge"):
            axes = self.calls[n].arguments["axes"]
            if axes[1:] and self._find("parallelize", n, axis=self.calls[n].results[0]):
                places = [n, *self._find("reorder", n, axes=axes)]
                swapped = self._set(places, axes=(*axes[:-2], axes[-1], axes[-2]))
                yield self._edit(2, n, "tasks in the other order", swapped)

    def for_cpu(self, cpu: Cpu) -> Iterator[Edit]:
        for plan in self._find("plan"):
            if places := self._find("launch", plan):
                streams = not self._get(places[0], "stream")
                name = f"stores {'bypass' if streams else 'go through'} the caches"
                yield self._edit(1, plan, name, self._set(places, stream=streams))
            else:
                added = self._append(plan, Call("launch", {"stream": True}))
                yield self._edit(2, plan, "stores bypass the caches", added)
        for n in self._find("vectorize"):
            masked = not self._get(n, "masked")
            name = f"{'a' if masked else 'no'} masked loop for the end of {self._axis(n)}"
            yield self._edit(4, n, name, self._set([n], masked=masked))
        yield from self._register_tiles(cpu)

    def _register_tiles(self, cpu: Cpu) -> Iterator[Edit]:
        """A band's vectors are all taken at once, and share the registers with unrolled rows."""
        for band in self._splits_into("vectorize", None):
            lanes, inner = self._owners[band].lanes, self.calls[band].results[1]
            vectors = [self.calls[n].results[0] for n in self._find("vectorize", band, axis=inner)]
            now = self._get(band, "factor") // lanes
            turns = [n for a in vectors for n in self._find("unroll", band, axis=a, turns=now)]
            rows = self._splits_into("unroll", band, turns=None)
            for count in range(1, _MOST_TILE_VECTORS + 1) if turns and rows else ():
                # A turn also holds a vector of one operand for each, and an element of the other.
                most = min((cpu.registers - count - 1) // count, _MOST_TURNS)
                for height in dict.fromkeys([most - most % 2, most] if most > 1 else []):
                    calls = self._set([band], factor=count * lanes) | self._set(turns, turns=count)
                    name = f"a tile of {height} rows by {count} vectors"
                    rank = (0 if 1 < count <= 4 else 2) + height % 2
                    yield self._edit(rank, band, name, calls | self._set(rows, factor=height))

    def _threads(self, near: int, kind: str) -> list[int]:
        """The splits that give a block its threads, either one each or a vector each."""
        vectors = [
            self._axis(n)
            for n in self._find("vectorize", near)
            if self._find("parallelize", n, axis=self.calls[n].results[0], parallel=kind)
        ]
        tiles = [n for n in self._find("split", near) if self.calls[n].results[1] in vectors]
        return [*self._splits_into("parallelize", near, parallel=kind), *tiles]

    def for_gpu(self, segment: Segment) -> Iterator[Edit]:
        for plan in self._find("plan"):
            yield from self._blocks(plan)
            if places := self._find("vectorize", plan):
                for lanes in {2, 4, 8} - {self._owners[plan].lanes}:
                    calls = {
                        n: [self.calls[n].changed(lanes=lanes, shift=(lanes - 1) * shifts)]
                        for n in places
                        for shifts in [bool(self._get(n, "shift"))]
                    }
                    yield self._edit(2, plan, f"{lanes} lanes", calls)
            for tensor in map(str, segment.inputs):
                if self._find("unroll", plan) and not self._find("prefetch", plan, tensor=tensor):
                    added = self._append(plan, Call("prefetch", {"tensor": tensor}))
                    yield self._edit(3, plan, f"prefetch {tensor}", added)
            for n in self._find("hold", plan):
                if self._get(n, "input_bytes"):
                    yield self._edit(1, n, "hold no input", self._set([n], input_bytes=0))
            for n in self._find("launch", plan):
                yield from self._launch(n)

    def _blocks(self, plan: int) -> Iterator[Edit]:
        # A constant block is its own bound.
        free = self._set(self._find("launch", plan), most_threads=None)
        sides = [self._threads(plan, kind) for kind in _THREADS]
        for scales in itertools.product((2, 0.5, 1, 4, 0.25), (1, 2, 0.5)):
            calls = {
                n: [self.calls[n].changed(factor=_power_of_two(self._get(n, "factor"), scale))]
                for side, scale in zip(sides, scales, strict=True)
                for n in side
                if scale != 1
            }
            if scales != (1, 1) and all(s or k == 1 for s, k in zip(sides, scales, strict=True)):
                rank = int(sum(abs(math.log2(scale)) for scale in scales)) - 1
                name = f"threads along x × {scales[0]}, along y × {scales[1]}"
                yield self._edit(rank, plan, name, free | calls)

    def _launch(self, n: int) -> Iterator[Edit]:
        parts = self._find("split", n, label="part")
        for scale in (2, 0.5):
            if turns := int(self._get(n, "turns") * scale):
                yield self._edit(2, n, f"tasks of a block × {scale}", self._set([n], turns=turns))
            if cluster := int(self._get(n, "cluster") * scale):
                size = math.ceil(self._get(parts[0], "factor") / scale)
                calls = self._set([n], cluster=cluster) | self._set(parts, factor=size)
                yield self._edit(1, n, f"blocks of a cluster × {scale}", calls)


def _power_of_two(count: int, scale: float) -> int:
    """The next ones to 160 are 128 and 256."""
    return int(scale * (1 << ((count - 1).bit_length() if scale < 1 else count.bit_length() - 1)))


def _scalings(factor: int, extent: int) -> Iterator[tuple[int, str, int]]:
    """Each with its rank and its name."""
    # A factor past the extent acts as the extent does.
    within = factor >> max(0, (factor // max(extent, 1)).bit_length() - 1)
    yield from ((2, "× 2", 2 * factor), (2, "/ 2", within // 2))
    yield from ((3, "× 4", 4 * factor), (3, "/ 4", within // 4))
    if factor < _SMALL_FACTOR:
        yield from ((3, "+ 1", factor + 1), (3, "- 1", factor - 1))
    elif factor < extent:
        # As many parts, of about one size. The step keeps what divided the factor.
        step = factor // math.gcd(factor, 16) if factor % 3 else factor // math.gcd(factor, 8)
        yield 2, "evened", math.ceil(extent / math.ceil(extent / factor) / step) * step
