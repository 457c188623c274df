"""Transposes in C, between an array and a tile in scratch, a block of registers at a time."""

from __future__ import annotations

from itertools import pairwise

from fuser.codegen.c.helpers import Helpers
from fuser.codegen.c.memory import pointer
from fuser.codegen.c.types import Types, integer, storage
from fuser.codegen.definitions import fill
from fuser.codegen.printer import Show
from fuser.codegen.syntax import call, listed, suffix
from fuser.dtypes import DataType
from fuser.kernel.statements import TRANSPOSE_BYTES, Transpose


def transpose(statement: Transpose, show: Show, types: Types, helpers: Helpers) -> str:
    dtype, stored = statement.array.dtype, statement.stored
    element = types.name(storage(dtype))
    # Shuffles are cheapest within 16 bytes, so a wider register holds two squares side by side.
    side = TRANSPOSE_BYTES // dtype.itemsize
    width = side if types.register == TRANSPOSE_BYTES else 2 * side
    parameters = {
        "tile": f"{'const ' if stored else ''}{element} *",
        "pitch": "int64_t",
        "p": f"{'' if stored else 'const '}{element} *",
        "stride": "int64_t",
    }
    verb, sides = "store" if stored else "load", ["tile[i * pitch + j]", "p[i + j * stride]"]
    move = " = ".join(sides[::-1] if stored else sides)

    def body() -> str:
        block = helpers.define(
            f"{verb}_block_{suffix(dtype, 1)}",
            "void",
            parameters,
            lambda: _block(dtype, side, width, stored, types),
            f"{move}, for i < {side} and j < {width}.",
        )
        return fill("c/transpose.j2", block=block, side=side, width=width, move=move, stored=stored)

    name = helpers.define(
        f"{verb}_transposed_{suffix(dtype, 1)}",
        "void",
        parameters | {"rows": "int64_t", "columns": "int64_t"},
        body,
        f"{move}, for i < rows and j < columns.",
        inline=False,
    )
    array = pointer(statement.array, statement.offset, show)
    sizes = map(show, (statement.stride, statement.rows, statement.columns))
    return f"{call(name, show(statement.tile), show(statement.pitch), array, *sizes)};"


def _block(dtype: DataType, side: int, width: int, stored: bool, types: Types) -> str:
    is_native = dtype in (DataType.Float, DataType.Double)
    lane = dtype if is_native else integer(dtype.itemsize, signed=False)

    def interleave(first: int) -> str:
        starts = [square + first + k for square in range(0, width, side) for k in range(side // 2)]
        return listed(pick for start in starts for pick in (start, start + width))

    return fill(
        "c/transpose_block.j2",
        stored=stored,
        side=side,
        squares=[listed(range(square, square + side)) for square in range(0, width, side)],
        rounds=list(pairwise("abcde"[: side.bit_length()])),
        piece=types.name(lane, side),
        vector=types.name(lane, width),
        low=interleave(0),
        high=interleave(side // 2),
    ).rstrip()
