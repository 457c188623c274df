"""The user's scripts, and other files that a command line names."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuser.errors import FuserError


class ScriptError(FuserError):
    """A script failed. The message is what Python would have printed."""


def input_file(text: str) -> Path:
    if not os.path.isfile(text) or not os.access(text, os.R_OK):
        raise argparse.ArgumentTypeError(f"{text} is not a file that can be read")
    return Path(text).absolute()


def output_file(text: str) -> Path:
    """Checked before the work begins, and absolute because a script may change folder."""
    path = Path(text).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} is not a file that can be written")
    return path


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def variables_of(
    script: str | Path, arguments: Sequence[str] = (), name: str | None = None
) -> dict[str, Any]:
    """Run a script under a module's name. One that exits early leaves no variables."""
    path = os.path.abspath(script)
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        return runpy.run_path(path, run_name=name)
    except SystemExit as stop:
        if stop.code:
            raise ScriptError(summary(stop)) from None
        return {}
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        raise ScriptError("".join(lines).strip()) from None


def run_script(script: str | Path, arguments: Sequence[str] = ()) -> str | None:
    """Run a script as `python` would. If it fails, give what Python would have printed."""
    try:
        variables_of(script, arguments, "__main__")
    except ScriptError as error:
        return str(error)
    return None
