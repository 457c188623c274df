"""A report, and the forms that it can take."""

from __future__ import annotations

import dataclasses
import html
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fuser.tools.inspection.contents import Contents

if TYPE_CHECKING:
    from rich.console import RenderableType

JSON_FORMAT = 1


class Report(Contents):
    """What the compiler makes of one call, and why. Print it, or give it as a page or as JSON."""

    def to_json(self) -> str:
        """Every field, and the number of the `format`."""
        return json.dumps({"format": JSON_FORMAT, **dataclasses.asdict(self)}, indent=1)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file. It is written to `path` too, if that is given."""
        from fuser.tools.inspection.page import render_page

        page = render_page(self.name, [self, *self.pieces])
        if path is not None:
            Path(path).write_text(page, encoding="utf-8")
        return page

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's.
        return (
            f'<iframe srcdoc="{html.escape(self.to_html())}" sandbox="allow-scripts" '
            'title="fuser report" style="width: 100%; height: 800px; border: 0"></iframe>'
        )

    def __rich__(self) -> RenderableType:
        from fuser.tools.inspection.terminal import render

        return render(self)

    def __str__(self) -> str:
        from fuser.tools.common.consoles import plain_text
        from fuser.tools.inspection.terminal import render

        return plain_text(render(self))

    def __repr__(self) -> str:
        return f"<Report on {self.name!r}, for {self.target}: print it, or call to_html()>"
