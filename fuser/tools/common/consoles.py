"""Output that wraps only in a terminal, so that a pipe or a file gets whole lines."""

from __future__ import annotations

import io

from rich.console import Console, RenderableType

_UNLIMITED = 1 << 24


def plain_text(renderable: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def show(renderable: RenderableType, console: Console) -> None:
    if console.is_terminal:
        console.print(renderable)
    else:
        print(plain_text(renderable), file=console.file)
