"""The front ends' one way up to the tools, which are too slow to import with `fuser`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fuser.executable import Executable
from fuser.runtime.process import locks

if TYPE_CHECKING:
    from fuser.tools.inspection import Report as Report


def describe_shapes(inputs: Sequence[Any]) -> list[Any]:
    """Spread out vectors, and turn each `(shape, dtype)` into a `TensorInfo`."""
    with locks.no_fork:
        import fuser.tools.inspection as tool
    return tool.describe_shapes(inputs)


def describe_stretches(rows: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    with locks.no_fork:
        from fuser.tools.inspection import Stretch
    return tuple(Stretch(*row) for row in rows)


def inspect(executable: Executable, inputs: Sequence[Any], target: str, **options: Any) -> Report:
    """The options are those of `fuser.tools.inspection.inspect`."""
    with locks.no_fork:
        import fuser.tools.inspection as tool
    return tool.inspect(executable, inputs, target, **options)
