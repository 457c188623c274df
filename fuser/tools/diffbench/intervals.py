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

    def is_quiet(self, floor: float) -> bool:
        """Whether the estimate is within the floor, and twice the floor is ruled out."""
        is_small = max(self.ratio, 1 / self.ratio) < 1 + floor
        return is_small and max(self.high, 1 / self.low) < 1 + 2 * floor


def median_interval(ratios: Sequence[float]) -> Interval:
    """From order statistics, so outliers do no harm. It takes at least six ratios."""
    ordered, count = sorted(ratios), len(ratios)
    dropped, ways = 0, 1
    while (ways := ways + math.comb(count, dropped + 1)) <= _TAIL * 2**count:
        dropped += 1
    return Interval(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped])


class Spread(NamedTuple):
    """The standard deviation of a ratio's logarithm, for fusions with too few to tell their own."""

    deviation: float
    freedom: int

    @staticmethod
    def of(groups: Sequence[Sequence[float]]) -> Spread:
        """With one ratio each it is taken across them, so true changes can only widen it."""
        if all(len(group) == 1 for group in groups):
            groups = [[ratio for (ratio,) in groups]]
        logs = [[math.log(ratio) for ratio in group] for group in groups]
        squares = sum(statistics.pvariance(group) * len(group) for group in logs)
        freedom = sum(len(group) - 1 for group in logs)
        return Spread(math.sqrt(squares / freedom), freedom)

    def interval(self, ratios: Sequence[float]) -> Interval:
        mean = statistics.geometric_mean(ratios)
        reach = math.exp(_student_quantile(self.freedom) * self.deviation / math.sqrt(len(ratios)))
        return Interval(mean, mean / reach, mean * reach)


def _student_quantile(freedom: int) -> float:
    """The Cornish-Fisher expansion, within 1% from five degrees of freedom."""
    z = statistics.NormalDist().inv_cdf(1 - _TAIL)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
