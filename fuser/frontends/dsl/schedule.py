"""`fuser.schedule.inline_most()` and the like, which act on the definition that is open."""

from __future__ import annotations

from typing import Any

from fuser.errors import DefinitionError
from fuser.frontends.dsl.module import open_definitions
from fuser.frontends.dsl.scheduling.sched import Sched
from fuser.ir.builder import user_line


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(Sched, name):
        raise AttributeError(f"module 'fuser.schedule' has no attribute {name!r}")

    def call(*args: Any, **kwargs: Any) -> Any:
        if opened := open_definitions.get():
            return getattr(Sched(opened[-1]), name)(*args, **kwargs)
        raise DefinitionError(
            f"{user_line()}: schedule.{name} must be called inside `with FusionDefinition():`."
        )

    return call
