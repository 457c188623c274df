"""The templates, and the types and helpers that one translation unit has asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from importlib import resources

import jinja2


@functools.cache
def _environment() -> jinja2.Environment:
    folder = resources.files("fuser.codegen_templates")
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: folder.joinpath(name).read_text("utf-8")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        auto_reload=False,
    )


def fill(template: str, /, **context: object) -> str:
    """Render a file of `codegen_templates/`. Each is parsed when it is first used."""
    return _environment().get_template(template).render(context)


class Definitions:
    """Each definition comes once, after those that it uses."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.helpers: list[str] = []
        self._names: dict[Hashable, str] = {}

    def declare(self, line: str) -> None:
        """Add a typedef or a macro."""
        self.declarations[line] = None

    def helper(self, wish: str, write: Callable[[str], str], key: Hashable = None) -> str:
        """The name of a helper, whose text `write(name)` gives if it is new.

        Helpers that wish for one name are the same unless their `key`s differ.
        """
        if (wish, key) not in self._names:
            name, number = wish, 0
            while name in self._names.values():
                number += 1
                name = f"{wish}_{number}"
            self._names[wish, key] = name
            self.helpers.append(write(name))
        return self._names[wish, key]
