"""A fusion's forward and backward passes, for a caller that keeps what lies between the two."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from fuser.autodiff import transform
from fuser.autodiff.activity import active_values
from fuser.autodiff.steps import steps_of
from fuser.errors import NoDerivativeError
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.runtime.process import collector, locks

Launch = Callable[[Sequence[Any]], list[Any]]


class Derivative:
    """`forward` gives the fusion's results, and then the saved tensors.

    What has no derivative raises only when a gradient reaches it.
    """

    def __init__(
        self,
        fusion: Fusion,
        wrt: Sequence[Value],
        outputs: Sequence[TensorView],
        launcher: Callable[[Fusion], Launch],
    ) -> None:
        self._fusion, self._wrt, self._outputs, self._launcher = fusion, wrt, outputs, launcher
        active = active_values(steps_of(fusion), wrt, outputs)
        # For each output, whether it has a gradient at all.
        self.varies = [output in active for output in outputs]
        self._saved: list[TensorView] = []
        # A schedule is for the fusion as it is, with nothing saved.
        if not fusion.directions:
            with contextlib.suppress(NoDerivativeError):
                self._saved = transform.choose_saved(
                    fusion, wrt, [*filter(active.__contains__, outputs)]
                )
        self.forward = transform.with_saved(fusion, self._saved)
        self._backwards: dict[object, tuple[list[int], Launch]] = {}

    def pull(
        self, inputs: Sequence[Any], saved: Sequence[Any] | None, given: Sequence[Any]
    ) -> list[Any]:
        """The gradients, from those of the outputs. On both sides, None stands for zeros.

        With no `saved`, they are computed from the inputs alone, and so have gradients in turn.
        """
        present = tuple(n for n, each in enumerate(given) if each is not None and self.varies[n])
        found: list[Any] = [None] * len(self._wrt)
        if present:
            if (key := (present, saved is None)) not in self._backwards:
                with locks.no_fork, collector.paused():
                    self._backwards[key] = self._backward(*key)
            reached, launch = self._backwards[key]
            results = launch([*inputs, *(saved or ()), *(given[n] for n in present)])
            for number, gradient in zip(reached, results, strict=True):
                found[number] = gradient
        return found

    def _backward(self, present: Sequence[int], is_whole: bool) -> tuple[list[int], Launch]:
        fusion, outputs = self._fusion, [self._outputs[number] for number in present]
        active = active_values(steps_of(fusion), self._wrt, outputs)
        reached = [number for number, value in enumerate(self._wrt) if value in active]
        wrt, saved = [self._wrt[number] for number in reached], None if is_whole else self._saved
        return reached, self._launcher(transform.backward(fusion, wrt, outputs, saved))
