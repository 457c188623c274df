"""Numbers and arguments as people read them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fuser.arguments import Argument, TensorInfo
from fuser.tools.common.arrays import row_major

_MOST_LISTED = 8


def some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if amount < 1000:
            return f"{amount:.3g} {unit}"
        amount /= 1024
    return f"{amount:,.2f} GiB"


def duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def argument(value: Argument) -> str:
    if not isinstance(value, TensorInfo):
        return repr(value)
    steps = zip(value.shape, value.strides, row_major(value.shape), strict=True)
    is_plain = 0 in value.shape or all(n == 1 or ours == dense for n, ours, dense in steps)
    strides = "" if is_plain else f" with strides {list(value.strides)}"
    return f"{value.dtype.value}{list(value.shape)}{strides}"


def numbered(names: Sequence[str]) -> list[str]:
    """Tell repeated names apart: f, f #2, f #3."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return unique
