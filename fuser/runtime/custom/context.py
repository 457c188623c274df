"""What a handler is told about one call of its op."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from fuser.dtypes import DataType
from fuser.errors import DefinitionError, FuserError
from fuser.runtime.custom import registry
from fuser.runtime.custom.sizes import Size
from fuser.runtime.process.container import usable_cpus
from fuser.runtime.process.interruptions import is_interruption
from fuser.targets import Cpu, Gpu, Target

T = TypeVar("T")
_REQUIRED: Any = object()


class Attributes:
    """The keyword arguments of a call."""

    def __init__(self, pairs: Iterable[tuple[str, object]], where: object, op: str) -> None:
        self._values = dict(pairs)
        self.subject = f"{where}: {op}"
        self._asked = registry.asked_for(op)

    def check_spelling(self) -> None:
        """Once a handler has run. A name that nothing has read may be for another handler."""
        for name in self._values.keys() - self._asked:
            if meant := difflib.get_close_matches(name, self._asked - self._values.keys()):
                raise DefinitionError(
                    f"{self.subject} reads no attribute {name!r}. Did you mean {meant[0]!r}?"
                )

    @overload
    def get(self, name: str, kind: type[T]) -> T: ...

    @overload
    def get(self, name: str, kind: type[T], default: T) -> T: ...

    def get(self, name: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """`kind` is bool, int, float, complex, str or tuple. An int serves as a float."""
        self._asked.add(name)
        if name not in self._values:
            if default is not _REQUIRED:
                return default
            given = ", ".join(self._values) or "none"
            raise DefinitionError(
                f"{self.subject} needs the attribute {name!r}, but was given {given}."
            )
        value = self._values[name]
        if type(value) not in {float: (int, float), complex: (int, float, complex)}.get(
            kind, (kind,)
        ):
            raise DefinitionError(
                f"{self.subject} needs the attribute {name!r} to be of type {kind.__name__}, "
                f"but it is the {type(value).__name__} {value!r}."
            )
        return kind(value)


@dataclass(frozen=True)
class CpuDevice:
    isa: str
    vector_bytes: int
    cores: int
    # The data caches, from level 1 up. It is empty if the system does not say.
    cache_bytes: tuple[int, ...]


@functools.cache
def describe_device(target: Target) -> CpuDevice | Gpu:
    if not isinstance(target, Cpu):
        return target
    caches = [
        1024 * int(size.read_text().strip().removesuffix("K"))
        for size in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
        if size.with_name("type").read_text().strip() != "Instruction"
    ]
    return CpuDevice(target.isa, target.vector_bytes, usable_cpus(), tuple(caches))


class Context(NamedTuple):
    """For a Python function: the arrays and numbers themselves. It fills `results`."""

    device: CpuDevice | Gpu
    operands: Sequence[Any]
    results: Sequence[Any]
    attrs: Attributes


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor among a kernel's arguments. Strides count elements."""

    name: str
    dtype: DataType
    # The type of an element in the kernel's source.
    ctype: str
    shape: tuple[Size | int, ...]
    strides: tuple[Size | int, ...]
    # In bytes, of its first element.
    alignment: int
    written: bool
    # Whether another argument is the same memory. Any other pointer is `restrict`.
    aliased: bool


@dataclass(frozen=True, eq=False)
class Number:
    """A number among a kernel's arguments. An integer has a `value`, which sizes can use."""

    name: str
    ctype: str
    value: Size | int | None


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """A fault in the user's function is their mistake, and no bug of ours."""
    try:
        yield
    except FuserError as error:
        if str(error).startswith(subject):
            raise
        raise DefinitionError(f"{subject}: {error}") from error
    except Exception as error:
        if is_interruption(error):
            raise
        raise DefinitionError(f"{subject} raised {type(error).__name__}: {error}") from error
