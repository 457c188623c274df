"""Settings. Each comes from `configure`, else from the environment, else from its default."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack

from fuser.errors import FuserError


class _Changes(TypedDict, total=False):
    cache_dir: str | os.PathLike[str] | None
    cache_bytes: int | None
    pool_bytes: int | None
    num_threads: int | None
    cc: str | None
    cflags: str | None
    isa: str | None
    options: str | None
    tune_seconds: float | None


@dataclass(frozen=True)
class Options:
    """Switches of the compiler, for experiments. They change the generated code."""

    disabled_passes: frozenset[str] = frozenset()
    representative: Literal["simplest", "name"] = "simplest"


_configured: dict[str, str] = {}

# Called after each `configure`.
observers: list[Callable[[], None]] = []


def configure(**changes: Unpack[_Changes]) -> None:
    """Override settings in this process. `None` removes an override.

    cache_dir    FUSER_CACHE_DIR    where compiled kernels are kept
    cache_bytes  FUSER_CACHE_BYTES  the size limit of that cache
    pool_bytes   FUSER_POOL_BYTES   how much freed memory is kept for later results
    num_threads  FUSER_NUM_THREADS  the most threads that a kernel uses
    cc           CC                 the C compiler's command, which may have several words
    cflags       FUSER_CFLAGS       more flags for it
    isa          FUSER_ISA          a lower instruction set than this CPU's best
    options      FUSER_OPTIONS      compiler switches: "disable=simplify,representative=name"
    tune_seconds FUSER_TUNE_SECONDS the time that a search of schedules may take

    Variants that are already loaded stay as they were compiled.
    """
    if unknown := sorted(changes.keys() - _Changes.__optional_keys__):
        raise TypeError(f"configure() has no setting {unknown[0]!r}.")
    previous = dict(_configured)
    for name, value in changes.items():
        if value is None:
            _configured.pop(name, None)
        else:
            _configured[name] = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    try:
        for read in (cache_bytes, pool_bytes, num_threads, cc, cflags, options, tune_seconds):
            read()
    except FuserError:
        _configured.clear()
        _configured.update(previous)
        raise
    for observer in observers:
        observer()


def _variable(name: str) -> str:
    return "CC" if name == "cc" else f"FUSER_{name.upper()}"


def _text(name: str) -> str:
    return _configured.get(name, os.environ.get(_variable(name), ""))


def _invalid(name: str, wanted: str) -> FuserError:
    setting = name if name in _configured else _variable(name)
    return FuserError(f"The setting {setting} is {_text(name)!r}, but must be {wanted}.")


def _count(name: str, default: int, lowest: int = 0) -> int:
    text = _text(name).strip()
    if not text:
        return default
    if not text.isdecimal() or not lowest <= int(text) < 2**63:
        raise _invalid(name, f"a whole number, at least {lowest}")
    return int(text)


def _words(name: str) -> list[str]:
    try:
        return shlex.split(_text(name))
    except ValueError:
        raise _invalid(name, "words as a shell would split them") from None


def cache_dir() -> str:
    if text := _text("cache_dir"):
        return os.path.abspath(os.path.expanduser(text))
    import platformdirs  # slow to import, and needed only for the default

    return platformdirs.user_cache_dir("fuser")


def cache_bytes() -> int:
    return _count("cache_bytes", 2**29)


def pool_bytes(default: int = 0) -> int:
    return _count("pool_bytes", default)


def num_threads() -> int:
    """The limit given to fuser itself, or 0."""
    return _count("num_threads", 0, lowest=1)


def openmp_threads() -> int:
    """The limit given to OpenMP's outermost level, or 0."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def tune_seconds() -> float | None:
    text = _text("tune_seconds").strip()
    with contextlib.suppress(ValueError):
        if not text or 0 <= float(text) < math.inf:
            return float(text) if text else None
    raise _invalid("tune_seconds", "a finite number, at least 0")


def cc() -> list[str]:
    return _words("cc")


def cflags() -> list[str]:
    return _words("cflags")


def isa() -> str:
    return _text("isa")


def options() -> Options:
    disabled = set()
    representative: Literal["simplest", "name"] = "simplest"
    for item in filter(str.strip, _text("options").split(",")):
        match [word.strip() for word in item.split("=")]:
            case ["disable", name] if name:
                disabled.add(name)
            case ["representative", "simplest"]:
                representative = "simplest"
            case ["representative", "name"]:
                representative = "name"
            case _:
                raise _invalid("options", "a list of disable=PASS and representative=simplest|name")
    return Options(frozenset(disabled), representative)
