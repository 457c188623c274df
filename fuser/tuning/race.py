"""Whether one thing is quicker than another by more than the noise."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# With fewer, no outcome is unlikely enough.
FEWEST_ROUNDS = 6
# The most chance that one which is no quicker wins a race.
_CHANCE = 0.02
# It must be quicker by this part of the time.
_MARGIN = 0.02
_TO_GIVE_UP = 3
# Where samples must wait for threads to stop spinning, they come in runs of this length.
RUN = 6


class Verdict(NamedTuple):
    # The challenger's time over the holder's.
    ratio: float
    wins: bool


def race(
    holder: Callable[[], float], challenger: Callable[[], float], rounds: int, pause: float = 0.0
) -> Verdict:
    """A sign test on pairs of samples, which assumes nothing of how the noise is spread."""
    most_losses = _most_losses(rounds)
    ratios: list[float] = []
    while len(ratios) < rounds:
        count, times = min(RUN if pause else 1, rounds - len(ratios)), {}
        # Neither always goes first.
        for side in (0, 1) if len(ratios) // count % 2 else (1, 0):
            sample = (holder, challenger)[side]
            if pause:
                time.sleep(pause)
                sample()
            times[side] = [sample() for _ in range(count)]
        ratios += (ours / theirs for theirs, ours in zip(times[0], times[1], strict=True))
        losses = sum(ratio > 1 - _MARGIN for ratio in ratios)
        is_hopeless = len(ratios) >= _TO_GIVE_UP and losses == len(ratios) and min(ratios) > 1
        if is_hopeless or losses > most_losses:
            return Verdict(statistics.median(ratios), False)
    return Verdict(statistics.median(ratios), True)


def _most_losses(rounds: int) -> int:
    """As a fair coin would hardly ever have."""
    losses = -1
    while sum(math.comb(rounds, k) for k in range(losses + 2)) <= _CHANCE * 2**rounds:
        losses += 1
    return losses
