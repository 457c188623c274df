"""`fd.fusion`: a read-only view of what a definition has recorded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fuser.frontends.dsl.recording import Recording
from fuser.frontends.dsl.values import TensorView, Val
from fuser.ir.nodes import Fusion
from fuser.ir.printer import format_fusion


class FusionView:
    def __init__(
        self,
        fusion: Fusion,
        recording: Recording,
        source: Callable[[], str],
        flatten: Callable[[Sequence[Any]], list[Any]],
    ) -> None:
        self._fusion, self._recording, self._steps = fusion, recording, tuple(recording.steps)
        self._source, self._flatten = source, flatten

    def inputs(self) -> list[Val]:
        first = {value._node: value for value in reversed(self.vals())}
        return [first[node] for node in self._fusion.inputs if node in first]

    def outputs(self) -> list[Val]:
        """The tensors that `add_output` was given, those that go into an input too."""
        found: list[Val] = []
        for step in self._steps:
            if step.name == "become_backward":
                found = step.outputs()
            elif step.name == "add_output":
                found.append(step.args[0] if step.args else step.kwargs["output"])
        return found

    def vals(self) -> list[Val]:
        made = dict.fromkeys(value for step in self._steps for value in step.outputs())
        return [value for value in made if value not in self._recording.gone]

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The IR as text, one op a line, and then the loops of the tensors that have a schedule."""
        unused = () if from_outputs_only else self._fusion.unused
        tensors = (value for value in self.vals() if isinstance(value, TensorView))
        loops = (f"{tensor._name} = {tensor}" for tensor in tensors if tensor._loops.call)
        return "\n".join([format_fusion(dataclasses.replace(self._fusion, unused=unused)), *loops])

    def print_kernel(self, compile_params: object = None) -> str:
        """The CUDA source for the last call or, before any, for row-major inputs."""
        return self._source()

    def __eq__(self, other: object) -> bool:
        """Whether the two graphs are the same, wherever they were written."""
        return (
            self._structure() == other._structure()
            if isinstance(other, FusionView)
            else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self._structure())

    def _structure(self) -> tuple[str, ...]:
        lines = self.print_math(from_outputs_only=False).splitlines()
        return tuple(line.partition("  # ")[0].rstrip() for line in lines)
