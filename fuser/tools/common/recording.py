"""Watch every fusion that some code runs, whichever front end made it."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fuser import executable as executables
from fuser.arguments import Argument, TensorInfo
from fuser.errors import InputError
from fuser.executable import Executable, describe
from fuser.ir.fingerprint import fingerprint
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.arrays.inputs import flatten
from fuser.tools.common.arrays import memory_for, span_bytes, view_of
from fuser.tools.common.scripts import summary

_CALLS_OF_A_LAYOUT = 8


@dataclass
class Call:
    # Such as the function that defines the fusion. It has no line number, so edits leave it alone.
    name: str
    arguments: tuple[Argument, ...]
    # Copies from before the call, as NumPy arrays, or just the arguments if none were wanted.
    inputs: list[Any]
    uses_torch: bool
    # Whether none that was loaded could serve it.
    needs_variant: bool = True
    error: str | None = None
    # Equal for the calls of one variant of one fusion.
    kind: object = None

    @property
    def size(self) -> int:
        return sum(span_bytes(a) for a in self.arguments if isinstance(a, TensorInfo))


class Recorder:
    def __init__(
        self,
        keep_inputs: bool,
        around: Callable[[Executable, Call], AbstractContextManager[object]],
        on_call: Callable[[Call], None] | None = None,
    ) -> None:
        """`around` gives a context for each call that is recorded.

        With `on_call`, a few calls of each layout are recorded, and it gets each that succeeds.
        """
        # Names the fusions that come next, in place of the code that defines them.
        self.label: str | None = None
        self._keep_inputs, self._around, self._on_call = keep_inputs, around, on_call
        # For each fusion, the largest call that each variant served, and the largest that failed.
        # A definition that is made again and again, as in a loop, counts once.
        self._fusions: dict[str, dict[object, tuple[Executable, Call]]] = {}
        self._names: dict[str, str] = {}
        self._is_on = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        executables.observers.append(self._watch)
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False
            executables.observers.remove(self._watch)

    def calls(self) -> Iterator[tuple[Executable, Call]]:
        """A call of each variant of each fusion, in the order that the fusions first ran."""
        for calls in self._fusions.values():
            yield from calls.values()

    def _watch(self, executable: Executable) -> None:
        executable.launch = functools.partial(self._run, executable, executable.launch, Counter())

    def _run(
        self,
        executable: Executable,
        launch: Callable[..., list[Any]],
        seen: Counter[object],
        inputs: Sequence[Any],
        device: object = None,
    ) -> list[Any]:
        call = self._new_call(executable, inputs, seen) if self._is_on else None
        if call is None:
            return launch(inputs, device)
        try:
            with self._around(executable, call):
                results = launch(inputs, device)
        except InputError:
            raise  # the caller's mistake, which it may well expect
        except Exception as error:
            call.error = summary(error)
            self._add(executable, "failed", call)
            raise
        self._add(executable, _variant(executable, inputs), call)
        if self._on_call:
            self._on_call(call)
        return results

    def _new_call(
        self, executable: Executable, inputs: Sequence[Any], seen: Counter[object]
    ) -> Call | None:
        try:
            arguments = describe(inputs)
        except InputError:
            return None
        layouts = tuple((a.shape, a.strides) for a in arguments if isinstance(a, TensorInfo))
        is_served = _variant(executable, inputs) is not None
        seen[layouts] += 1
        if seen[layouts] > (_CALLS_OF_A_LAYOUT if self._on_call else 1) and is_served:
            return None
        flat = flatten(inputs)
        copies = [
            view_of(memory_for(value, info), info)
            if self._keep_inputs and isinstance(info, TensorInfo)
            else info
            for value, info in zip(flat, arguments, strict=True)
        ]
        key = fingerprint(executable.fusion)
        if key not in self._names:
            self._names[key] = self.label or _name_of(executable)
        uses_torch = any(map(torch_tensors.is_tensor, flat))
        return Call(self._names[key], arguments, copies, uses_torch, not is_served)

    def _add(self, executable: Executable, variant: object, call: Call) -> None:
        key = fingerprint(executable.fusion)
        calls, call.kind = self._fusions.setdefault(key, {}), (key, variant)
        if variant not in calls or call.size > calls[variant][1].size:
            calls[variant] = executable, call


def _variant(executable: Executable, inputs: Sequence[Any]) -> object:
    """What tells apart the variants of a fusion, or None if none serves these inputs yet."""
    loaded = executable.serving(inputs)
    return loaded and loaded.plan


def _name_of(executable: Executable) -> str:
    """The functions around its last op, or else the variable of the `with` around it."""
    path, line = executable.fusion.tensors()[-1].where
    around = [node for node in _blocks(path) if node.lineno <= line <= (node.end_lineno or 0)]
    names = [node.name for node in around if not isinstance(node, ast.With)]
    for node in around:
        if not names and isinstance(node, ast.With):
            names = [ast.unparse(item.optional_vars) for item in node.items if item.optional_vars]
    return ".".join(names) or os.path.basename(path)


@functools.cache
def _blocks(path: str) -> list[ast.With | ast.FunctionDef | ast.ClassDef]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    return [n for n in ast.walk(tree) if isinstance(n, ast.With | ast.FunctionDef | ast.ClassDef)]
