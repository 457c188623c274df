"""`fuser.version()`, which compares with version strings by number."""

from __future__ import annotations

import functools
import re

from fuser._version import __version__


def _numbers(text: str) -> list[int]:
    """The release numbers, less trailing zeros. A suffix such as `+git` plays no part."""
    numbers = [int(part) for part in re.split(r"[^\d.]", text)[0].split(".") if part]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return numbers


@functools.total_ordering
class Version:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Version | str):
            return NotImplemented
        return _numbers(self._text) == _numbers(str(other))

    def __lt__(self, other: Version | str) -> bool:
        return _numbers(self._text) < _numbers(str(other))


def version() -> Version:
    """fuser's version. It compares with strings by number, as in `version() >= '0.1'`."""
    return Version(__version__)
