"""Two stores that fill alternate elements are two shuffles and two plain stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.kernel.expressions import Address
from fuser.kernel.primitives import add, const, prim
from fuser.kernel.statements import Statement, Store
from fuser.lowering.frame import INDEX


def interleaved(even: Sequence[Statement], odd: Sequence[Statement]) -> list[Statement]:
    """The statements of both, which do the same for two neighbouring elements."""
    return [each for pair in zip(even, odd, strict=True) for each in _joined(*pair)]


def _joined(even: Statement, odd: Statement) -> list[Statement]:
    if not isinstance(even, Store) or not isinstance(odd, Store):
        return [even, odd]
    memory, offset, lanes = even.address.memory, even.address.offset, even.value.lanes
    alternate = [
        Address(memory, first, const(2, INDEX), None, None) for first in (offset, add(offset, 1))
    ]
    if [even.address, odd.address] != alternate:
        return [even, odd]
    picks = tuple(k // 2 + lanes * (k % 2) for k in range(2 * lanes))
    return [
        replace(
            even,
            address=Address(memory, first, const(1, INDEX), None, None),
            value=prim("shuffle", even.value, odd.value, detail=half),
        )
        for first, half in ((offset, picks[:lanes]), (add(offset, lanes), picks[lanes:]))
    ]
