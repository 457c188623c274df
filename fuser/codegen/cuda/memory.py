"""Loads and stores. Adjacent lanes take one wide access wherever their address is aligned."""

from __future__ import annotations

from fuser.codegen.cuda.scalars import Scalars
from fuser.codegen.cuda.unit import Unit, is_narrow
from fuser.codegen.definitions import fill
from fuser.codegen.printer import Show
from fuser.codegen.syntax import Code, call, cast, plus, suffix, ternary
from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Const, Expr, Load, Memory, Space
from fuser.kernel.statements import Store, Transpose

_TILE_LANES = 4


def _raw(dtype: DataType) -> DataType:
    return DataType.UInt8 if dtype is DataType.Bool else dtype


def _is_adjacent(address: Address) -> bool:
    """A padded tile's rows are not aligned, so shared memory takes its lanes one by one."""
    unit = isinstance(address.stride, Const) and address.stride.value == 1
    whole = address.guard is None or address.guard.lanes == 1
    return unit and whole and address.memory.space is Space.GLOBAL


def _pointer(memory: Memory, offset: Expr, show: Show) -> Code:
    is_start = offset.lanes > 1 or (isinstance(offset, Const) and offset.value == 0)
    return show(memory) if is_start else plus(show(memory), show(offset))


class Accesses:
    def __init__(self, unit: Unit, scalars: Scalars) -> None:
        self._unit, self._scalars = unit, scalars

    def load(self, value: Load, show: Show) -> Code:
        address, lanes, dtype = value.address, value.lanes, value.address.memory.dtype
        if lanes == 1:
            element = Code(f"{show(address.memory)}[{show(address.offset)}]")
            code, nothing = self._scalars.decode(element, dtype), Code("0")
        else:
            nothing = Code(f"{self._unit.of(value)}{{}}")
            if _is_adjacent(address):
                code = call(self._load(dtype, lanes), *self._place(address, lanes, show))
                if value.dtype is dtype.compute:
                    code = self.widen(code, dtype, lanes)
            else:
                parameters, element, test = self._each_lane(address, lanes, "const ")
                lane = ternary(test, self._scalars.decode(element, dtype), Code("0"))
                kind = self._unit.of(value)
                body = f"RETURN_LANES({kind}, {lane});"
                name = self._unit.define(f"gather_{suffix(dtype, lanes)}", kind, parameters, body)
                code = call(name, *self._place(address, lanes, show))
        guard = address.guard
        return code if guard is None or guard.lanes > 1 else ternary(show(guard), code, nothing)

    def store(self, statement: Store, show: Show) -> str:
        address, value, unit = statement.address, statement.value, self._unit
        dtype, lanes = address.memory.dtype, value.lanes
        assert address.guard is None
        if lanes == 1:
            stored = self._scalars.encode(show(value), dtype)
            return f"{show(address.memory)}[{show(address.offset)}] = {stored};"
        lane = self._scalars.encode(Code("v[k]"), dtype)
        if _is_adjacent(address):
            name, parameters = "store", {"p": f"{unit.stored(dtype)} *", "count": "int"}
            body = fill("cuda/store.j2", element=lane, **self._packing(dtype, lanes))
        else:
            parameters, element, test = self._each_lane(address, lanes, "")
            name, body = "scatter", f"FOR_LANES({lanes}) if ({test}) {element} = {lane};"
        parameters["v"] = unit.of(value)
        name = unit.define(f"{name}_{suffix(dtype, lanes)}", "void", parameters, body)
        return f"{call(name, *self._place(address, lanes, show), show(value))};"

    def transpose(self, statement: Transpose, show: Show) -> str:
        dtype, lanes, unit = statement.array.dtype, _TILE_LANES, self._unit
        parameters = {
            "tile": f"{unit.stored(statement.tile.dtype)} *",
            "p": f"const {unit.stored(dtype)} *",
            "stride": "index_t",
            "rows": "int",
            "columns": "int",
        }
        load = self.widen(
            call(self._load(dtype, lanes), "p + j * stride + i", "rows - i"), dtype, lanes
        )
        kind = unit.name(dtype.compute, lanes)
        pitch = show(statement.pitch)
        body = fill("cuda/transpose.j2", type=kind, lanes=lanes, load=load, pitch=pitch)
        note = "The block reads along the source's rows, and writes down the tile's columns."
        name = unit.define(f"transpose_{suffix(dtype, 1)}", "void", parameters, body, note)
        source = _pointer(statement.array, statement.offset, show)
        sizes = map(show, (statement.stride, statement.rows, statement.columns))
        return f"{call(name, show(statement.tile), source, *sizes)};"

    def widen(self, words: Code, dtype: DataType, lanes: int) -> Code:
        """Lanes as they lie in memory, in their compute type."""
        if not is_narrow(dtype):
            return words
        unit, each = self._unit, min(lanes, 4 // dtype.itemsize)
        bits = cast(
            unit.stored(dtype), Code(f"v[k / {each}] >> k % {each} * {8 * dtype.itemsize}", ">>")
        )
        kind = unit.name(dtype.compute, lanes)
        body = f"RETURN_LANES({kind}, {self._scalars.decode(bits, dtype)});"
        parameters = {"v": unit.name(_raw(dtype), lanes)}
        return call(unit.define(f"widen_{suffix(dtype, lanes)}", kind, parameters, body), words)

    def _load(self, dtype: DataType, lanes: int) -> str:
        packing = self._packing(dtype, lanes)
        return self._unit.define(
            f"load_{suffix(_raw(dtype), lanes)}",
            str(packing["type"]),
            {"p": f"const {self._unit.stored(dtype)} *", "count": "int"},
            lambda: fill("cuda/load.j2", **packing),
            "The first `count` lanes, in one access if they are all there and aligned.",
        )

    def _packing(self, dtype: DataType, lanes: int) -> dict[str, object]:
        bits = 8 * dtype.itemsize
        return {
            "type": self._unit.name(_raw(dtype), lanes),
            "lanes": lanes,
            "bits": bits,
            "packed": min(lanes, 32 // bits) if is_narrow(dtype) else 0,
            "unsigned": self._unit.name(DataType(f"uint{bits}")),
        }

    def _place(self, address: Address, lanes: int, show: Show) -> list[object]:
        """The arguments that say where the lanes are, and which of them to touch."""
        place: list[object] = [_pointer(address.memory, address.offset, show)]
        if not _is_adjacent(address):
            place.append(show(address.stride or address.offset))
        place.append(show(address.count) if address.count else lanes)
        return [*place, show(address.guard)] if address.guard and address.guard.lanes > 1 else place

    def _each_lane(
        self, address: Address, lanes: int, qualifier: str
    ) -> tuple[dict[str, str], Code, Code]:
        """The parameters for `_place`'s arguments, lane k's element, and whether to touch it."""
        unit = self._unit
        parameters = {"p": f"{qualifier}{unit.stored(address.memory.dtype)} *"}
        if address.stride is None:
            parameters["offsets"], element = unit.of(address.offset), "p[offsets[k]]"
        else:
            parameters["stride"], element = "index_t", "p[k * stride]"
        parameters["count"], test = "int", Code("k < count", "<")
        if address.guard and address.guard.lanes > 1:
            parameters["mask"], test = unit.of(address.guard), Code("k < count && mask[k]", "&&")
        return parameters, Code(element), test
