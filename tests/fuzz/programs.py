"""A program as lines of DSL source, with the arguments of several calls."""

import contextlib
import re
import warnings
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fuser import DataType, FusionDefinition
from tests.fuzz.arrays import array
from tests.fuzz.compare import check
from tests.fuzz.limits import low_limits

# A program is drawn for a small call, one with sizes of 0 and 1, and a large one.
CALLS = 3
NAMES = re.compile(r"\b[ts]\d+\b")
_CONSTANTS = {"DataType": DataType, "inf": np.inf, "nan": np.nan}
_SCRIPT = """\
from math import inf, nan

from fuser import DataType, FusionDefinition
from tests.fuzz.arrays import array
from tests.fuzz.compare import check
{imports}
with FusionDefinition() as fd:
{body}
{calls}
"""


class Dim(NamedTuple):
    # One for each call.
    sizes: tuple[int, ...]
    # The value of its AxisKind.
    kind: str = "i"


@dataclass(frozen=True)
class Array:
    """The arguments of `array`."""

    dtype: str
    shape: tuple[int, ...]
    options: dict = field(default_factory=dict)

    def __repr__(self):
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"array({self.dtype!r}, {self.shape}{options})"


@dataclass(frozen=True)
class Line:
    """`name = source`. An input has an argument for each call; an output has no name."""

    name: str | None
    source: str
    arguments: tuple = ()
    dtype: DataType | None = None
    # None unless the value is a tensor.
    dims: tuple[Dim, ...] | None = None

    def __str__(self):
        return f"{self.name} = {self.source}" if self.name else self.source


@dataclass(frozen=True)
class Program:
    lines: tuple[Line, ...]
    calls: tuple[int, ...]
    has_low_limits: bool = False
    # A sanitized run also builds it whole, with the usual flags.
    as_shipped: bool = False

    def limits(self):
        return low_limits() if self.has_low_limits else contextlib.nullcontext()

    def define(self):
        with FusionDefinition() as fd:
            run("\n".join(map(str, self.lines)), {"fd": fd})
        return fd

    def with_fixed_sizes(self, call):
        """For this call alone. An axis of size 1 stays as it was, or it would start to stretch."""

        def fixed(line):
            found = re.match(r"fd\.define_tensor\(\[(.+?)\]", line.source)
            if not found:
                return line
            pairs = zip(map(int, found[1].split(",")), line.arguments[call].shape, strict=True)
            shape = ", ".join(str(given if size == 1 else size) for given, size in pairs)
            return replace(line, source=line.source.replace(found[1], shape, 1))

        return replace(self, lines=tuple(map(fixed, self.lines)), calls=(call,))

    def check(self, fd, inputs):
        return check(fd, inputs)

    def arguments(self, call):
        return [line.arguments[call] for line in self.lines if line.arguments]

    def inputs(self, call):
        return [
            array(a.dtype, a.shape, **a.options) if isinstance(a, Array) else a
            for a in self.arguments(call)
        ]

    def ops(self):
        return [op for line in self.lines for op in re.findall(r"fd\.ops\.(\w+)", line.source)]

    def script(self):
        """Source that runs the program and checks it, from the root of the repository."""
        calls = [f"check(fd, {self.arguments(call)})" for call in self.calls]
        low = self.has_low_limits
        return _SCRIPT.format(
            imports="from tests.fuzz.limits import low_limits\n" * low,
            body="".join(f"    {line}\n" for line in self.lines),
            calls="\n    ".join(["with low_limits():", *calls]) if low else "\n".join(calls),
        )


def run(source, namespace):
    namespace.update(_CONSTANTS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex values to real")
        exec(compile(source, "program", "exec"), namespace)


def plain_input(name, dtype, dims):
    """A contiguous input, with dynamic sizes but for its broadcast axes."""
    shape = [1 if dim.kind == "b" else -1 for dim in dims]
    shapes = [tuple(dim.sizes[call] for dim in dims) for call in range(CALLS)]
    arrays = tuple(Array(dtype.value, sizes, {"seed": int(name[1:])}) for sizes in shapes)
    return Line(name, f"fd.define_tensor({shape}, True, {dtype!r})", arrays, dtype, tuple(dims))
