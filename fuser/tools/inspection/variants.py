"""The variants that have been compiled, and why the earlier ones could not serve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser import settings
from fuser.arguments import Argument, TensorInfo
from fuser.executable import Executable
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Guard
from fuser.ir.scalars import TRUE
from fuser.pipeline import compile_fusion
from fuser.plan import Plan
from fuser.runtime.loading import loader
from fuser.targets import Target
from fuser.tools.common import words
from fuser.tools.inspection.contents import Variant


@dataclass(frozen=True)
class _Compiled:
    executable: Executable
    arguments: tuple[Argument, ...]
    guards: tuple[Guard, ...]
    plan: Plan

    def unmet(self, arguments: Sequence[Argument]) -> list[str]:
        evaluate = evaluator(arguments)
        unmet = list(dict.fromkeys(g.reason for g in self.guards if not evaluate(g.condition)))
        if self.executable.tuner and not unmet:
            values = loader.evaluate(self.plan, arguments)
            if not all(values[guard] for guard in self.plan.guards):
                return ["its sizes are among those that it was tuned for"]
        return unmet


def describe_variants(
    executables: Sequence[Executable],
    inspected: Executable,
    arguments: Sequence[Argument],
    machine: Target,
) -> tuple[Variant, ...]:
    """`executables` are the traces of one function, in the order that they were made."""
    compiled: list[_Compiled] = []
    variants = []
    for executable in executables:
        for loaded in executable.variants:
            target, first = loaded.target, loaded.arguments
            # A plan keeps its guards without their reasons, and may have come from the cache.
            made = compile_fusion(executable.fusion, first, target, settings.options())
            guards = tuple(guard for guard in made.fusion.guards if guard.condition is not TRUE)
            new = _Compiled(executable, first, guards, loaded.plan)
            is_ours = executable is inspected and type(target) is type(machine)
            variants.append(
                Variant(
                    tuple(map(words.argument, first)),
                    _cause(new, compiled),
                    tuple(dict.fromkeys(guard.reason for guard in guards)),
                    serves=is_ours and not new.unmet(arguments),
                )
            )
            compiled.append(new)
    return tuple(variants)


def _cause(new: _Compiled, earlier: list[_Compiled]) -> str:
    if not earlier:
        return "The first call."
    unmet = {
        number: old.unmet(new.arguments)
        for number, old in enumerate(earlier)
        if old.executable is new.executable
    }
    if not unmet:
        return _new_trace(new.arguments, earlier[-1].arguments)
    closest = min(unmet, key=lambda number: len(unmet[number]))
    if not unmet[closest]:
        return "A call on another device."
    return f"Variant {closest} serves a call only if {' and '.join(unmet[closest])}."


def _new_trace(arguments: Sequence[Argument], previous: Sequence[Argument]) -> str:
    def kind(argument: Argument) -> str:
        if isinstance(argument, TensorInfo):
            return f"{argument.dtype.value} of rank {len(argument.shape)}"
        return f"a Python {type(argument).__name__}"

    for position, (new, old) in enumerate(zip(arguments, previous, strict=False)):
        if kind(new) != kind(old):
            return f"Traced again: argument {position} is {kind(new)}, and was {kind(old)}."
    return "Traced again: a value that the trace depends on has changed."
