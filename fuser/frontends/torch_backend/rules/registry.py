"""The table of rules, and what a rule is given.

A rule takes a `Site` and then the op's arguments, in the order of its schema and with defaults
filled in. It leaves out those that the fake result already answers, such as `dtype` and
`memory_format`. What it returns is cast to the dtype of the fake result.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch.fx import Node

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.fakes import DTYPES, fake, tensors_of
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView

F = TypeVar("F", bound=Callable[..., Any])


class UnsupportedError(Exception):
    """The op stays with PyTorch. The message says why."""


class Kind(enum.Enum):
    COMPUTE = "belongs to one fusion"
    LOOKUP = "belongs to one fusion, and can fail on an index"
    DIVISION = "belongs to one fusion, and can fail on an integer of 0"
    VIEW = "is repeated wherever it is read"
    FACTORY = "is repeated wherever it is read, and reads no tensor"

    @property
    def is_repeated(self) -> bool:
        return self in (Kind.VIEW, Kind.FACTORY)


class Rule(NamedTuple):
    build: Callable[..., Any]
    kind: Kind


@dataclass(frozen=True)
class Site:
    """One op of a graph, and the builder that its IR goes to."""

    b: Builder
    node: Node

    @property
    def dtype(self) -> DataType:
        """Of the op's first result."""
        return DTYPES[tensors_of(fake(self.node))[0].dtype]

    def term(self, value: Any, dtype: DataType | None = None) -> Formula:
        """`value` promoted to `dtype`, by default the result's, and widened for arithmetic.

        As in PyTorch, a number or a tensor of rank 0 is not rounded to 16 bits on the way.
        """
        dtype = dtype or self.dtype
        if isinstance(value, TensorView) and value.ndim:
            value = self.b.cast(value, dtype)
        return Formula(self.b, self.b.cast(value, dtype.widened))

    @property
    def on_cpu(self) -> bool:
        return tensors_of(fake(self.node))[0].device.type == "cpu"

    def own(self, x: TensorView) -> Formula:
        """`x` widened for arithmetic, with no promotion."""
        return self.term(x, x.dtype)

    def dims(self, x: TensorView, dims: int | Sequence[int] | None) -> list[int]:
        """The axes of a reduction: all if none is named. Rank 0 has none, whichever is named."""
        named = [dims] if isinstance(dims, int) else dims
        if not named or not x.ndim:
            return list(range(x.ndim))
        return self.b.dims(str(self.node.target), named, x.ndim)


# By the name that an op prints as, such as "aten.add.Tensor".
RULES: dict[str, Rule] = {}


def rule(names: str, kind: Kind = Kind.COMPUTE) -> Callable[[F], F]:
    """`names` are like "add.Tensor relu prims::iota": ATen and the default overload are implied."""

    def register(build: F) -> F:
        for name in names.split():
            namespace, _, op = name.rpartition("::")
            overload = op if "." in op else f"{op}.default"
            RULES[f"{namespace or 'aten'}.{overload}"] = Rule(build, kind)
        return build

    return register


def formula(names: str) -> Callable[[F], F]:
    """A rule that gets no site, and each tensor and number as a `Formula` of the result's dtype."""

    def register(function: F) -> F:
        def build(site: Site, *arguments: Any) -> Any:
            return function(*(a if isinstance(a, str | None) else site.term(a) for a in arguments))

        rule(names)(build)
        return function

    return register
