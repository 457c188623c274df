"""Wraps the user's source in a function that a launch can call.

This runs with a warm cache too, so it does without Jinja.
"""

from __future__ import annotations

import inspect
import linecache
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fuser.dtypes import DataType
from fuser.errors import DefinitionError

Text = str | os.PathLike[str]

C_TYPES = {dtype: f"{dtype.value}_t" for dtype in DataType} | {
    DataType.Bool: "uint8_t",
    DataType.Float8_e4m3fn: "uint8_t",
    DataType.Float8_e5m2: "uint8_t",
    DataType.Half: "uint16_t",
    DataType.BFloat16: "uint16_t",
    DataType.Float: "float",
    DataType.Double: "double",
    DataType.ComplexFloat: "float",
    DataType.ComplexDouble: "double",
}

_C_START = """\
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#define UNUSED __attribute__((unused))
typedef union fuser_argument { void *pointer; int64_t integer; double real; } fuser_argument;
"""
_CUDA_START = """\
#define UNUSED [[maybe_unused]]
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
extern __shared__ __align__(16) char scratch[];
"""
_OWN_HEADER = re.compile(r'^\s*#\s*include\s*("|<[/.])', re.MULTILINE)
# For each op, the files that its handlers have given, and what they held then.
_files: dict[str, dict[str, str]] = {}


class Parameter(NamedTuple):
    """`field` is the member of `fuser_argument` that holds it."""

    declaration: str
    field: str


def located(text: Text, handler: Callable[..., Any], label: str) -> str:
    """The text, after a `#line` that leads the compiler's messages to where the user wrote it."""
    if isinstance(text, str):
        path, line = _find(text, handler) or (f"<{label}>", 1)
    else:
        path, line, text = os.path.abspath(text), 1, _read(text)
        _files.setdefault(label, {}).setdefault(path, text)
    if _OWN_HEADER.search(text):
        raise DefinitionError(
            "a kernel can include only system headers, since the cache would miss a change to "
            "any other. Pass the file's Path as `prelude`."
        )
    quoted = re.sub(r'["\\?]|[\0-\x1f]', lambda match: f"\\{ord(match[0]):03o}", path)
    return f'#line {line} "{quoted}"\n{text.rstrip()}\n' if text.strip() else ""


def forget_if_edited(op: str) -> bool:
    """Whether a file of the op's source has changed since a handler gave it. It says so once."""
    try:
        edited = any(_read(p) != text for p, text in _files.get(op, {}).items())
    except (OSError, ValueError):
        edited = True
    if edited:
        _files.pop(op, None)
    return edited


def _read(path: Text) -> str:
    return Path(path).read_text("utf-8-sig")


def _find(text: str, handler: Callable[..., Any]) -> tuple[str, int] | None:
    """Where most lines of `text` stand in the handler's file. An f-string changes some of them."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    if code is None:
        return None
    linecache.checkcache(code.co_filename)
    wanted = [(number, line.strip()) for number, line in enumerate(text.split("\n"))]
    starts: Counter[int] = Counter()
    for place, written in enumerate(linecache.getlines(code.co_filename), 1):
        written = written.replace("{{", "{").replace("}}", "}")
        for number, line in wanted:
            if line and number < place and line.replace("{{", "{").replace("}}", "}") in written:
                starts[place - number] += len(line)
    start = max(starts, key=lambda s: (starts[s], -abs(s - code.co_firstlineno)), default=None)
    if start is None or 3 * starts[start] < sum(len(line) for _, line in wanted):
        return None
    return code.co_filename, start


def c_source(
    function: str, parameters: Sequence[Parameter], arrays: Sequence[str], prelude: str, body: str
) -> str:
    declared = [p.declaration for p in parameters]
    declared += ["const int64_t begin", "const int64_t end", "char *restrict scratch"]
    passed = [f"arguments[{place}].{p.field}" for place, p in enumerate(parameters)]
    return (
        f"{_C_START}{prelude}\n"
        f'#line 1 "<{function}>"\n'
        f"static void {function}_tasks({_listed([f'UNUSED {d}' for d in declared])}) {{\n"
        f"{_locals(arrays)}{body}}}\n\n"
        f'#line 1 "<{function}>"\n'
        f"int32_t {function}(const fuser_argument *arguments, int64_t begin, int64_t end, "
        "void *scratch) {\n"
        f"    {function}_tasks({_listed([*passed, 'begin', 'end', 'scratch'])});\n"
        "    return 0;\n"
        "}\n"
    )


def cuda_source(
    function: str,
    parameters: Sequence[Parameter],
    arrays: Sequence[str],
    prelude: str,
    body: str,
    threads: int,
) -> str:
    declared = _listed([p.declaration for p in parameters])
    return (
        f"{_CUDA_START}{prelude}\n"
        f'#line 1 "<{function}>"\n'
        f'extern "C" __global__ void __launch_bounds__({threads}) {function}({declared}) {{\n'
        f"{_locals(arrays)}{body}}}\n"
    )


def _listed(items: Sequence[str]) -> str:
    return ",".join(f"\n        {item}" for item in items)


def _locals(arrays: Sequence[str]) -> str:
    return "".join(f"    UNUSED const int64_t {array};\n" for array in arrays)
