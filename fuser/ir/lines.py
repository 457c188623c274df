"""Finds the line of the program that is being defined."""

from __future__ import annotations

import os
import sys
from types import FrameType

from fuser.errors import SourceLine

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRONT_ENDS = (f"{PACKAGE}frontends{os.sep}", f"{PACKAGE}ir{os.sep}", "<frozen ")


def user_line(skipped: tuple[str, ...] = (PACKAGE,)) -> SourceLine:
    """The innermost line on the stack that is in none of these folders, nor Python's own.

    With none, the program is one of fuser's, and its line is the one that calls a front end.
    """
    for folders in ((*skipped, "<frozen "), _FRONT_ENDS):
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith(folders):
            frame = frame.f_back
        if frame:
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
    return SourceLine("<fuser>", 0)
