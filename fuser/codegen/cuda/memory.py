"""Loads and stores. Adjacent lanes take one wide access wherever their address is aligned."""

from __future__ import annotations

from fuser.codegen.cuda.scalars import Scalars
from fuser.codegen.cuda.unit import Unit, is_narrow
from fuser.codegen.definitions import fill
from fuser.codegen.printer import Show
from fuser.codegen.syntax import Code, call, cast, infix, suffix, ternary
from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Const, Expr, Load, Memory, Space
from fuser.kernel.statements import Effect, Store, Transpose

_TILE_LANES = 4


def _raw(dtype: DataType) -> DataType:
    return DataType.UInt8 if dtype is DataType.Bool else dtype


def _pointer(memory: Memory, offset: Expr, show: Show) -> Code:
    is_start = offset.lanes > 1 or (isinstance(offset, Const) and offset.value == 0)
    return show(memory) if is_start else infix(show(memory), "+", show(offset))


def _counted(address: Address) -> dict[str, str]:
    return {"count": "int"} if address.count else {}


def _if_any(address: Address, statement: str) -> str:
    return f"if (count > 0) {statement}" if address.count else statement


class Accesses:
    def __init__(self, unit: Unit, scalars: Scalars) -> None:
        self._unit, self._scalars = unit, scalars
        # As in `Routine`.
        self.aligned: frozenset[Memory] = frozenset()

    def load(self, value: Load, show: Show) -> Code:
        address, lanes, dtype = value.address, value.lanes, value.address.memory.dtype
        if lanes == 1:
            element = Code(f"{show(address.memory)}[{show(address.offset)}]")
            code, nothing = self._scalars.decode(element, dtype), Code("0")
        else:
            nothing = Code(f"{self._unit.of(value)}{{}}")
            if self._is_adjacent(address):
                code = self._load_adjacent(address, lanes, show)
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
        place = self._place(address, lanes, show)
        if self._is_adjacent(address):
            raw = unit.name(_raw(dtype), lanes)
            parameters = {"p": f"{unit.stored(dtype)} *", **_counted(address), "v": raw}
            if address.memory in self.aligned:
                name, body = "store_aligned", _if_any(address, f"*({raw} *)p = v;")
            else:
                packing = self._packing(dtype, lanes, bool(address.count))
                name, body = "store", fill("cuda/store.j2", **packing)
            name = unit.define(f"{name}_{suffix(_raw(dtype), lanes)}", "void", parameters, body)
            return f"{call(name, *place, self._pack(value, dtype, show))};"
        parameters, element, test = self._each_lane(address, lanes, "")
        lane = self._scalars.encode(Code("v[k]"), dtype)
        body = f"FOR_LANES({lanes}, if ({test}) {element} = {lane});"
        parameters["v"] = unit.of(value)
        name = unit.define(f"scatter_{suffix(dtype, lanes)}", "void", parameters, body)
        return f"{call(name, *place, show(value))};"

    def effect(self, statement: Effect, show: Show) -> str:
        if statement.op == "barrier":
            return "__syncthreads();"
        if statement.op == "await":
            return f"{call(self._unit.define('await_fetches', 'void', {}, fill('cuda/await.j2')))};"
        target, *sources = statement.addresses
        pointer = _pointer(target.memory, target.offset, show)
        if statement.op == "fetch":
            name = self._fetch(sources[0], statement.lanes)
            return f"{call(name, pointer, *self._place(sources[0], statement.lanes, show))};"
        name = {"atomic_add": "atomicAdd", "atomic_max": "atomicMax"}[statement.op]
        return f"{call(name, cast('unsigned long long *', pointer), show(statement.values[0]))};"

    def transpose(self, statement: Transpose, show: Show) -> str:
        dtype, lanes, unit = statement.array.dtype, _TILE_LANES, self._unit
        parameters = {
            "tile": f"{unit.stored(statement.tile.dtype)} *",
            "p": f"const {unit.stored(dtype)} *",
            "stride": "index_t",
            "rows": "int",
            "columns": "int",
        }
        words = call(self._load(dtype, lanes, counted=True), "p + j * stride + i", "rows - i")
        load = self.widen(words, dtype, lanes)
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
        if dtype is DataType.BFloat16:
            lane = call("__int_as_float", "k % 2 ? v[k / 2] & 0xffff0000u : v[k / 2] << 16")
        else:
            lane = self._scalars.decode(bits, dtype)
        body = f"RETURN_LANES({kind}, {lane});"
        parameters = {"v": unit.name(_raw(dtype), lanes)}
        return call(unit.define(f"widen_{suffix(dtype, lanes)}", kind, parameters, body), words)

    def _pack(self, value: Expr, dtype: DataType, show: Show) -> Code:
        """The reverse of `widen`."""
        if not is_narrow(dtype):
            return show(value)
        unit, lanes = self._unit, value.lanes
        raw, bits = unit.name(_raw(dtype), lanes), 8 * dtype.itemsize
        if dtype.is_float:
            pair = self._scalars.pair(Code("v[2 * k]"), Code("v[2 * k + 1]"), dtype)
            body = f"RETURN_LANES({raw}, {pair});"
        else:
            each = min(lanes, 32 // bits)
            lane = f"((uint32_t)v[k] & {(1 << bits) - 1:#x}) << k % {each} * {bits}"
            body = f"{raw} r = {{}};\nFOR_LANES({lanes}, r[k / {each}] |= {lane});\nreturn r;"
        name = unit.define(f"pack_{suffix(dtype, lanes)}", raw, {"v": unit.of(value)}, body)
        return call(name, show(value))

    def _is_adjacent(self, address: Address) -> bool:
        """A padded tile's rows are not aligned, so it takes its lanes one by one."""
        unit = isinstance(address.stride, Const) and address.stride.value == 1
        whole = address.guard is None or address.guard.lanes == 1
        is_tile = address.memory.space is Space.SCRATCH and address.memory not in self.aligned
        return unit and whole and not is_tile

    def _load_adjacent(self, address: Address, lanes: int, show: Show) -> Code:
        dtype, place = address.memory.dtype, self._place(address, lanes, show)
        if address.memory not in self.aligned:
            return call(self._load(dtype, lanes, bool(address.count)), *place)
        raw = self._unit.name(_raw(dtype), lanes)
        parameters = {"p": f"const {self._unit.stored(dtype)} *", **_counted(address)}
        body = f"return *(const {raw} *)p;"
        if address.count:
            body = f"{raw} v = {{}};\n{_if_any(address, f'v = *(const {raw} *)p;')}\nreturn v;"
        name = f"load_aligned_{suffix(_raw(dtype), lanes)}"
        return call(self._unit.define(name, raw, parameters, body), *place)

    def _load(self, dtype: DataType, lanes: int, counted: bool) -> str:
        packing = self._packing(dtype, lanes, counted)
        return self._unit.define(
            f"load_{suffix(_raw(dtype), lanes)}",
            str(packing["type"]),
            {"p": f"const {self._unit.stored(dtype)} *"} | ({"count": "int"} if counted else {}),
            lambda: fill("cuda/load.j2", **packing),
            "The first `count` lanes, in one access if they are all there and aligned."
            if counted
            else "In one access if it is aligned.",
        )

    def _fetch(self, source: Address, lanes: int) -> str:
        dtype, unit = _raw(source.memory.dtype), self._unit
        raw, element = unit.name(dtype, lanes), unit.stored(dtype)
        parameters = {"held": f"{element} *", "p": f"const {element} *"}
        body = fill("cuda/fetch.j2", type=raw, size=lanes * dtype.itemsize)
        note = "Starts a copy to shared memory, which takes no registers while it is under way."
        name = unit.define(f"fetch_aligned_{suffix(dtype, lanes)}", "void", parameters, body, note)
        if source.memory in self.aligned and not source.count:
            return name
        parameters |= _counted(source)
        load = call(self._load(dtype, lanes, bool(source.count)), *list(parameters)[1:])
        test = f"count >= {lanes} && " * bool(source.count) + f"(uint64_t)p % alignof({raw}) == 0"
        body = f"if ({test}) {{\n    {name}(held, p);\n}} else {{\n    *({raw} *)held = {load};\n}}"
        return unit.define(f"fetch_{suffix(dtype, lanes)}", "void", parameters, body)

    def _packing(self, dtype: DataType, lanes: int, counted: bool) -> dict[str, object]:
        bits = 8 * dtype.itemsize
        return {
            "type": self._unit.name(_raw(dtype), lanes),
            "lanes": lanes,
            "counted": counted,
            "bits": bits,
            "packed": min(lanes, 32 // bits) if is_narrow(dtype) else 0,
            "unsigned": self._unit.name(DataType(f"uint{bits}")),
        }

    def _place(self, address: Address, lanes: int, show: Show) -> list[object]:
        """The arguments that say where the lanes are, and which of them to touch."""
        place: list[object] = [_pointer(address.memory, address.offset, show)]
        if self._is_adjacent(address):
            return [*place, show(address.count)] if address.count else place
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
