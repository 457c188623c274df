"""Loads and stores in C.

A vector access calls a helper that is named for its form, such as `load_first_f32x8`. The helper
takes a pointer to lane 0, and converts between the memory's type and the compute type.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.codegen.c.expansions import (
    alternate,
    any_lane,
    bit_and,
    bitcast,
    first_lanes,
    half,
    join,
    shuffle,
)
from fuser.codegen.c.helpers import Helpers, braces, verbatim
from fuser.codegen.c.instructions import mask_bits, width, x86
from fuser.codegen.c.types import Types, integer, storage
from fuser.codegen.definitions import fill
from fuser.codegen.printer import Show
from fuser.codegen.syntax import Code, call, suffix, ternary
from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Const, Expr, Load, Memory, Prim, Variable
from fuser.kernel.primitives import both, const, convert, ne, prim, splat
from fuser.kernel.statements import Store

_LAYOUTS: dict[int | None, str] = {1: "", -1: "reversed", 2: "even"}


@dataclass(frozen=True)
class _Form:
    """The shape of a vector access.

    `layout` is empty for adjacent lanes, or reversed, even, strided or indexed.
    `part` is empty for all lanes, or first, masked or streaming. That needs an aligned pointer.
    """

    dtype: DataType
    lanes: int
    layout: str
    part: str

    @property
    def raw(self) -> DataType:
        return storage(self.dtype)

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.lanes

    def name(self, verb: str) -> str:
        words = (verb, self.layout, self.part, suffix(self.dtype, self.lanes))
        return "_".join(word for word in words if word)

    @property
    def extras(self) -> dict[str, Expr]:
        """The helper's parameters, besides the pointer and a stored value."""
        extras = {
            "strided": ("stride", DataType.Index, 1),
            "indexed": ("offsets", DataType.Int, self.lanes),
            "first": ("count", DataType.Index, 1),
            "masked": ("mask", DataType.Bool, self.lanes),
        }
        found = [extras[word] for word in (self.layout, self.part) if word in extras]
        return {extra[0]: verbatim(*extra) for extra in found}

    @property
    def element(self) -> str:
        """Lane k's place, in a helper."""
        return {"strided": "p[k * stride]", "indexed": "p[at[k]]"}.get(self.layout, "p[k]")


class Accesses:
    def __init__(self, types: Types, helpers: Helpers) -> None:
        self._types = types
        self._helpers = helpers
        self._text = helpers.text
        # Whether a store that bypasses the caches has been printed since this was last cleared.
        self.streamed = False

    def load(self, load: Load, show: Show) -> Code:
        address, guard = load.address, load.address.guard
        memory = address.memory
        if load.lanes == 1:
            element = verbatim(f"{show(memory)}[{show(address.offset)}]", storage(memory.dtype))
            value = self._decode(element, memory.dtype)
        else:
            form, arguments = self._classify(address, load.lanes, show, loading=True)
            value = verbatim(call(self._loader(form), *arguments), self._compute(form), load.lanes)
        code = show(convert(value, load.dtype))
        if guard is None or guard.lanes > 1:
            return code
        return ternary(show(guard), code, show(splat(const(0, load.dtype), load.lanes)))

    def store(self, store: Store, show: Show) -> str:
        address, guard = store.address, store.address.guard
        memory = address.memory
        lanes = max(part.lanes for part in (store.value, *address.children))
        value = splat(convert(store.value, self._types.compute(memory.dtype, lanes)), lanes)
        if lanes == 1:
            encoded = value if memory.dtype is DataType.Bool else self._encode(value, memory.dtype)
            text = f"{show(memory)}[{show(address.offset)}] = {show(encoded)};"
        else:
            form, (pointer, *arguments) = self._classify(address, lanes, show, loading=False)
            if store.stream is not None and not form.layout and not form.part:
                vectors = value.length if isinstance(value, Variable) else None
                can_stream = self._types.isa != "neon" and form.size >= 16
                self.streamed |= can_stream
                name = self._streamer(form, vectors, can_stream)
                arguments = [show(store.stream)] if can_stream else []
            else:
                name = self._storer(form)
            text = f"{call(name, pointer, show(value), *arguments)};"
        return text if guard is None or guard.lanes > 1 else f"if ({show(guard)}) {text}"

    def _classify(
        self, address: Address, lanes: int, show: Show, *, loading: bool
    ) -> tuple[_Form, list[Code]]:
        """The form of an access, and its helper's arguments. A scalar guard is left out."""
        count, guard, stride = address.count, address.guard, address.stride
        if isinstance(count, Const) and count.value == lanes:
            count = None
        mask = guard if guard is not None and guard.lanes > 1 else None
        if address.offset.lanes > 1:
            layout, arguments = "indexed", [show(address.memory), show(address.offset)]
        else:
            stride = stride or const(0, DataType.Index)
            known = int(stride.value) if isinstance(stride, Const) else None
            layout = _LAYOUTS.get(known, "strided")
            arguments = [pointer(address.memory, address.offset, show)]
            is_whole = count is None and mask is None
            if layout == "strided" or (layout == "even" and not (loading and is_whole)):
                layout = "strided"
                arguments.append(show(stride))
        form = _Form(address.memory.dtype, lanes, layout, "")
        if count is not None:
            is_simple = layout != "reversed" and not self._types.is_pair(form.raw, lanes)
            if mask is None and is_simple:
                return replace(form, part="first"), [*arguments, show(count)]
            first = first_lanes(count, lanes)
            mask = first if mask is None else both(mask, first)
        if mask is None:
            return form, arguments
        return replace(form, part="masked"), [*arguments, show(mask)]

    def _decode(self, raw: Expr, dtype: DataType) -> Expr:
        if dtype in (DataType.Half, DataType.BFloat16):
            return prim("decode", raw, dtype=DataType.Float, detail=dtype)
        if dtype is DataType.Bool:
            return ne(raw if raw.lanes == 1 else convert(raw, self._types.mask_lane(raw.lanes)), 0)
        return convert(raw, self._types.compute(dtype, raw.lanes))

    def _encode(self, value: Expr, dtype: DataType) -> Expr:
        if dtype in (DataType.Half, DataType.BFloat16):
            return prim("encode", value, dtype=DataType.UInt16, detail=dtype)
        if dtype is DataType.Bool:
            value = bit_and(bitcast(value, self._types.mask_lane(value.lanes)), 1)
        return convert(value, storage(dtype))

    def _compute(self, form: _Form) -> DataType:
        return self._types.compute(form.dtype, form.lanes)

    def _parameters(self, form: _Form) -> dict[str, str]:
        return {name: self._types.of(value) for name, value in form.extras.items()}

    def _loader(self, form: _Form) -> str:
        result = self._types.name(self._compute(form), form.lanes)
        parameters = {"p": f"const {self._types.name(form.raw)} *"} | self._parameters(form)
        return self._helpers.define(form.name("load"), result, parameters, lambda: self._read(form))

    def _storer(self, form: _Form) -> str:
        value = self._types.name(self._compute(form), form.lanes)
        parameters = {"p": f"{self._types.name(form.raw)} *", "x": value} | self._parameters(form)
        return self._helpers.define(
            form.name("store"), "void", parameters, lambda: self._write(form)
        )

    def _streamer(self, form: _Form, vectors: int | None, can_stream: bool) -> str:
        """The helper that stores one vector, or an array of them, past the caches if told to."""
        if not vectors and not can_stream:
            return self._storer(form)
        value = self._types.name(self._compute(form), form.lanes)
        parameters = {
            "p": f"{self._types.name(form.raw)} *",
            "x": f"const {value} *" if vectors else value,
        } | ({"stream": "bool"} if can_stream else {})

        def body() -> str:
            return fill(
                "c/store_or_stream.j2",
                streamed=can_stream and self._storer(replace(form, part="streaming")),
                cached=self._storer(form),
                alignment=min(form.size, self._types.register),
                vectors=vectors,
                lanes=form.lanes,
            )

        name = form.name(f"store_{vectors}" if vectors else "store_or_stream")
        return self._helpers.define(name, "void", parameters, body)

    def _halves(self, form: _Form) -> list[tuple[_Form, str, list[Code]]]:
        """For a pair of registers: the form, pointer and further arguments of each half."""
        lanes = form.lanes // 2
        second = {
            "": f"p + {lanes}",
            "reversed": f"p - {lanes}",
            "even": f"p + {2 * lanes}",
            "strided": f"p + {lanes} * stride",
            "indexed": "p",
        }[form.layout]
        return [
            (replace(form, lanes=lanes), p, [self._text(half(v, w)) for v in form.extras.values()])
            for w, p in (("low", "p"), ("high", second))
        ]

    def _reversed(self, value: Expr) -> Expr:
        return shuffle(value, value, range(value.lanes)[::-1])

    def _read(self, form: _Form) -> str:
        lanes, compute, text = form.lanes, self._compute(form), self._text
        if self._types.is_pair(form.raw, lanes):
            low, high = (
                verbatim(call(self._loader(part), p, *rest), compute, part.lanes)
                for part, p, rest in self._halves(form)
            )
            return f"return {text(join(low, high))};"
        result = self._types.name(compute, lanes)
        if form.layout == "reversed":
            masks = [text(self._reversed(mask)) for mask in form.extras.values()]
            forward = call(self._loader(replace(form, layout="")), f"p - {lanes - 1}", *masks)
            backward = text(self._reversed(verbatim("x", compute, lanes)))
            return f"const {result} x = {forward};\nreturn {backward};"
        if form.layout == "even":
            # The second load overlaps the first, so as not to read past the last lane.
            load = self._loader(replace(form, layout=""))
            a, b = (verbatim(f"{load}({p})", compute, lanes) for p in ("p", f"p + {lanes - 1}"))
            return f"return {text(alternate(a, b, 1, self._types))};"

        raw = self._types.name(form.raw, lanes)
        value = None
        if form.part and not form.layout:
            value = self._masked_instruction(form, None)
            if value is None and form.part == "first":
                value = self._read_first(form)
        elif form.layout and not form.part:
            offsets = form.extras.get("offsets")
            places = [
                text(Prim(DataType.Int, 1, "extract", (offsets,), k))
                if offsets
                else f"{k} * stride"
                for k in range(lanes)
            ]
            value = braces(raw, [f"p[{place}]" for place in places])
        elif not form.part:
            whole = verbatim(Code(f"*(const {raw} *)p", "prefix"), form.raw, lanes)
            decoded = text(self._decode(whole, form.dtype)).text
            if form.dtype is DataType.BFloat16 and lanes == 8 and self._types.isa == "avx2":
                return fill("c/load_bfloat16.j2", decoded=decoded, bytes=self._types.builtin(1, 32))
            return f"return {decoded};"
        decoded = text(self._decode(verbatim("v", form.raw, lanes), form.dtype)).text
        if value is not None:
            if decoded == "v":
                return f"return {value};"
            return f"{self._read_channel(form)}const {raw} v = {value};\nreturn {decoded};"
        return fill("c/load_lanes.j2", raw=raw, decoded=decoded, **self._lanes(form, "load"))

    def _write(self, form: _Form) -> str:
        lanes, text = form.lanes, self._text
        x = verbatim("x", self._compute(form), lanes)
        if self._types.is_pair(form.raw, lanes):
            halves = zip(self._halves(form), ("low", "high"), strict=True)
            return "\n".join(
                f"{call(self._storer(part), p, text(half(x, which)), *rest)};"
                for (part, p, rest), which in halves
            )
        if form.layout == "reversed":
            arguments = [text(self._reversed(value)) for value in (x, *form.extras.values())]
            return (
                f"{call(self._storer(replace(form, layout='')), f'p - {lanes - 1}', *arguments)};"
            )

        raw, encoded = self._types.name(form.raw, lanes), text(self._encode(x, form.dtype)).text
        head, v = ("", "x") if encoded == "x" else (f"const {raw} v = {encoded};\n", "v")
        if form.part == "streaming":
            vector = self._types.builtin(8, form.size)
            name = f"movntdq{width(form.size)}"
            return head + fill("c/stream.j2", v=v, vector=vector, builtin=name)
        if form.part and not form.layout:
            if form.part == "first" and (self._types.isa != "avx512" or form.size < 16):
                return head.removeprefix("const ") + self._write_first(form, v)
            instruction = self._masked_instruction(form, v)
            if instruction is not None:
                return f"{head}{instruction};"
        if form.layout or form.part:
            return head + fill("c/store_lanes.j2", v=v, **self._lanes(form, "store"))
        return f"*({raw} *)p = {encoded};"

    def _lanes(self, form: _Form, verb: str) -> dict[str, object]:
        """The context of a template that moves one lane at a time."""
        whole = ""
        if not form.layout:  # a guard mostly holds in every lane
            whole = (self._loader if verb == "load" else self._storer)(replace(form, part=""))
            absent = any_lane(prim("not", form.extras["mask"]))
        return {
            "lanes": "count" if form.part == "first" else form.lanes,
            "element": form.element,
            "indexed": form.layout == "indexed",
            "masked": form.part == "masked",
            "unrolled": not form.part,
            "whole": whole,
            "absent": self._text(absent) if whole else "",
        }

    def _masked_instruction(self, form: _Form, stored: str | None) -> str | None:
        """x86's load, or its store of `stored`, of some of the adjacent lanes."""
        types, lanes, size = self._types, form.lanes, form.dtype.itemsize
        if types.isa == "avx512" and form.size >= 16:
            vector, letter = types.builtin(size, form.size), "qhsd"[size.bit_length() - 1]
            bits = "(1u << count) - 1" if form.part == "first" else mask_bits(types, "mask", lanes)
            name = f"dqu{letter}i{8 * form.size}_mask"
            if stored:
                return x86(f"store{name}", "(void *)p", f"({vector}){stored}", bits)
            loaded = x86(f"load{name}", "(const void *)p", f"({vector}){{0}}", bits)
        elif types.isa == "avx2" and size >= 4:
            mask = form.extras.get("mask") or first_lanes(form.extras["count"], lanes)
            if form.size < types.register:
                mask = convert(bitcast(mask, DataType.Int), DataType.Int32)
            vector = types.builtin(size, form.size)
            bits = f"({vector}){self._text(mask)}"
            name = ("d" if size == 4 else "q") + width(form.size)
            if stored:
                return x86(f"maskstore{name}", "(void *)p", bits, f"({vector}){stored}")
            loaded = x86(f"maskload{name}", "(const void *)p", bits)
        else:
            return None
        return f"({types.name(form.raw, lanes)}){loaded}"

    def _read_channel(self, form: _Form) -> str:
        """A line that returns early for one channel of an image's bytes, where that is quicker."""
        is_channel = (form.dtype, form.layout, form.part) == (DataType.UInt8, "strided", "")
        if not is_channel or self._types.register == 16 or form.lanes < 8:
            return ""
        eight, bytes_ = self._types.name(DataType.Int32, 8), self._types.builtin(1, 32)
        half_, words = self._types.name(DataType.UInt8, 16), self._types.name(DataType.UInt64, 2)
        name = self._helpers.define(
            "read_channel",
            eight,
            {"p": "const uint8_t *", "stride": "int32_t"},
            lambda: fill("c/read_channel.j2", half=half_, words=words, bytes=bytes_),
            "Eight bytes, 3 to 5 apart. Both loads lie between the first and the last of them.",
        )
        starts = ["p", "p + 8 * stride"][: form.lanes // 8]
        parts = [verbatim(call(name, p, "stride"), DataType.Int32, 8) for p in starts]
        value = join(*parts) if parts[1:] else parts[0]
        return f"if (3 <= stride && stride <= 5) return {self._text(value)};\n"

    def _read_first(self, form: _Form) -> str:
        """The first `count` lanes of a vector of at most 16 bytes, by way of two words."""
        words = self._types.name(DataType.UInt64, 2)
        parameters = {"memory": "const void *", "count": "int64_t", "size": "int64_t"}
        note = "Read 1 to 16 bytes, in pieces that may overlap."
        name = self._helpers.define(
            "read_bytes", words, parameters, lambda: fill("c/read_bytes.j2"), note
        )
        raw, value = self._types.name(form.raw, form.lanes), f"{name}(p, count, sizeof *p)"
        if form.size == 16:
            return f"({raw}){value}"
        return f"({raw})({self._types.name(integer(form.size, signed=False))}){value}[0]"

    def _write_first(self, form: _Form, v: str) -> str:
        """In pieces of half the lanes, a quarter and so on: AVX2's masked store is slow on AMD."""
        value = verbatim(v, form.raw, form.lanes)
        pieces = [
            (piece, self._text(shuffle(value, value, [k ^ piece for k in range(form.lanes)])))
            for piece in (4, 2)
            if piece < form.lanes
        ]
        raw = self._types.name(form.raw, form.lanes)
        return fill("c/store_first.j2", v=v, raw=raw, lanes=form.lanes, pieces=pieces)


def pointer(memory: Memory, offset: Expr, show: Show) -> Code:
    if isinstance(offset, Const) and offset.value == 0:
        return show(memory)
    return Code(f"&{show(memory)}[{show(offset)}]", "prefix")
