"""What the compiler may know of one call's arguments."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.dtypes import DataType


@dataclass(frozen=True)
class TensorInfo:
    """An array without its contents. Strides count elements."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # None for an array that is only described, which overlaps no other.
    address: int | None = None

    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if self.address is None or 0 in self.shape:
            return range(0)
        steps = zip(self.shape, self.strides, strict=True)
        reach = [(size - 1) * stride * self.dtype.itemsize for size, stride in steps]
        low = self.address + sum(r for r in reach if r < 0)
        return range(low, self.address + sum(r for r in reach if r > 0) + self.dtype.itemsize)

    def overlaps(self, other: TensorInfo) -> bool:
        ours, theirs = self.span(), other.span()
        return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


Argument = TensorInfo | bool | int | float | complex
