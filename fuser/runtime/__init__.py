"""Builds, caches and launches plans. Imports no compiler stage."""

import importlib.util
import os
import shlex

if importlib.util.find_spec("fuser.runtime._native") is None:
    _tree = shlex.quote(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    raise ImportError(
        f"This copy of fuser is not built for this Python. Run `pip install -e {_tree}`. "
        "To use a copy that is installed elsewhere, start Python outside that folder."
    )

from fuser.runtime import hooks

hooks.bind()
