"""What the pages of inspect and diff-bench share: templates that escape, and highlighted code."""

from __future__ import annotations

import functools

import jinja2
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from fuser.tools.common import words


def highlighted(source: str, language: str) -> list[Markup]:
    """One piece of HTML for each line."""
    lexer = get_lexer_by_name(language, stripnl=False)
    # Pygments escapes the text, and closes every span at the end of a line.
    lines = highlight(source, lexer, HtmlFormatter(nowrap=True)).split("\n")
    return [Markup(line) for line in lines[:-1]]


def fill(package: str, template: str, **values: object) -> str:
    page = _environment(package).get_template(template).render(**values)
    # A file name that is not valid text reaches us with surrogates in it.
    return page.encode(errors="backslashreplace").decode()


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(name) for name in (package, "fuser.tools.common")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, highlighted=highlighted)
    return environment
