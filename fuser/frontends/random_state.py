"""The seed and offset of random ops that were given none.

They follow whichever was called last, `fuser.manual_seed` or `torch.manual_seed`. PyTorch's CPU
generator has no offset to read, so each call draws from it and looks up where in the seed's
stream that draw lies. The state then depends on the generator alone, and saving and restoring
the generator repeats a run.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
from typing import Any

from fuser.errors import InputError
from fuser.runtime.cuda.frameworks import Place
from fuser.runtime.process import locks

# A draw further into PyTorch's stream than this serves as a seed itself.
_LOOKUP_DRAWS = 4096


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


@functools.lru_cache(maxsize=1)
def _places(torch: Any, seed: int) -> dict[int, int]:
    generator = torch.Generator("cpu").manual_seed(seed)
    draws = torch.empty(_LOOKUP_DRAWS, dtype=torch.int64, device="cpu").random_(generator=generator)
    return {draw: place for place, draw in enumerate(draws.tolist())}


class _Streams:
    def __init__(self) -> None:
        # The next seed and offset, once `manual_seed` has set them or if there is no PyTorch.
        self._own: tuple[int, int] | None = None
        self._seeded = False
        # PyTorch's seed, and how far its stream is known to have come.
        self._torch_mark: tuple[int, int] | None = None

    def seed(self, seed: int) -> None:
        self._from_torch(1)
        self._own, self._seeded = (_signed(seed), 0), True

    def take(self, count: int) -> tuple[int, int]:
        state = self._from_torch(count)
        if state is not None and not self._seeded:
            return state
        seed, offset = self._own or (_signed(int.from_bytes(os.urandom(8))), 0)
        self._own = seed, offset + count
        return seed, offset

    def _from_torch(self, count: int) -> tuple[int, int] | None:
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        seed = torch.initial_seed()
        draw = torch.empty(count, dtype=torch.int64, device="cpu").random_().tolist()[0]
        place = _places(torch, seed).get(draw)
        old_seed, reached = self._torch_mark or (seed, 0)
        if seed != old_seed or (place is not None and place < reached):
            self._seeded, reached = False, 0
        self._torch_mark = seed, (reached if place is None else place) + count
        return (draw, 0) if place is None else (_signed(seed), place)


_streams = _Streams()


def manual_seed(seed: int) -> None:
    """Make random ops repeatable: from now on they use this seed, with offsets 0, 1, 2, ..."""
    with locks.exclusive(_streams):
        _streams.seed(operator.index(seed))


def take_random_state(count: int, place: Place | None) -> tuple[int, int]:
    """A seed, and the first of `count` offsets that no other call gets."""
    if place and place.is_capturing:
        raise InputError(
            "A graph cannot capture this fusion: each replay would give the same random numbers. "
            "Pass them in as a tensor, or give the op rng_seed and rng_offset if that is wanted."
        )
    with locks.exclusive(_streams):
        return _streams.take(count)
