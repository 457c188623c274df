"""`fuser.ops.add(a, b)` and the like, which act on the definition whose `with` block is open."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import fuser.ops
from fuser.errors import DefinitionError
from fuser.frontends.dsl.ops import Ops
from fuser.ir.builder import user_line

# The innermost is last.
open_definitions: contextvars.ContextVar[tuple[Ops, ...]] = contextvars.ContextVar(
    "open_definitions", default=()
)


def _forward(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if opened := open_definitions.get():
            return getattr(opened[-1], name)(*args, **kwargs)
        raise DefinitionError(
            f"{user_line()}: ops.{name} must be called inside `with FusionDefinition():`."
        )

    call.__name__, call.__doc__ = name, getattr(Ops, name).__doc__
    return call


for _name in dir(Ops):
    if not _name.startswith("_"):
        setattr(fuser.ops, _name, _forward(_name))
