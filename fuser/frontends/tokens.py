"""Strings that stand for definitions and jitted functions, because Dynamo can guard on a string."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def new_token(kind: str, owner: object) -> str:
    by_token[token := f"{kind} {next(_numbers)}"] = owner
    return token
