"""Ratios of paired times, with 95% confidence intervals."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_TAIL = 0.025

SLOWER, FASTER, UNCLEAR = "slower", "faster", "no clear change"


class Interval(NamedTuple):
    """Head's time over base's."""

    ratio: float
    low: float
    high: float

    def verdict(self, floor: float) -> str:
        """A change counts only if the whole interval lies beyond the floor."""
        return (
            SLOWER if self.low > 1 + floor else FASTER if self.high < 1 / (1 + floor) else UNCLEAR
        )

    def is_within(self, margin: float) -> bool:
        return 1 / (1 + margin) < self.low and self.high < 1 + margin


def median_interval(ratios: Sequence[float]) -> Interval:
    """From order statistics, so outliers do no harm. It takes at least six ratios."""
    ordered, count = sorted(ratios), len(ratios)
    dropped, ways = 0, 1
    while (ways := ways + math.comb(count, dropped + 1)) <= _TAIL * 2**count:
        dropped += 1
    return Interval(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped])


def pooled_intervals(groups: Sequence[Sequence[float]]) -> list[Interval]:
    """Student's intervals for groups too small to tell their own spread, which they share."""
    logs = [[math.log(ratio) for ratio in group] for group in groups]
    means = [statistics.fmean(group) for group in logs]
    freedom = sum(len(group) - 1 for group in logs)
    squares = sum((x - mean) ** 2 for group, mean in zip(logs, means, strict=True) for x in group)
    intervals = []
    for group, mean in zip(logs, means, strict=True):
        reach = _student_quantile(freedom) * math.sqrt(squares / freedom / len(group))
        intervals.append(Interval(*map(math.exp, (mean, mean - reach, mean + reach))))
    return intervals


def _student_quantile(freedom: int) -> float:
    """The Cornish-Fisher expansion, within 1% from five degrees of freedom."""
    z = statistics.NormalDist().inv_cdf(1 - _TAIL)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
