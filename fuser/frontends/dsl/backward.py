"""The calls that turn a definition into a part of its own derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.frontends.dsl.boundary import Boundary
from fuser.frontends.dsl.recording import recorded
from fuser.frontends.dsl.values import Val
from fuser.ir import nodes
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.runtime import collector, locks

_call = recorded("")
Chosen = Sequence[int | Val] | None


def differentiated(fusion: Fusion) -> list[TensorView]:
    """The outputs that have gradients: the results, and then what is written, by argument."""
    written = {
        w.target.op.position: w.tensor
        for w in fusion.writes
        if isinstance(w.target.op, nodes.Input)
    }
    outputs = [*(result.tensor for result in fusion.results), *map(written.get, sorted(written))]
    return [y for y in outputs if y is not None and (y.dtype.is_float or y.dtype.is_complex)]


class Backward(Boundary):
    """A base of `FusionDefinition`. After one of these calls, only another may follow."""

    def __init__(self) -> None:
        super().__init__()
        self._derived: Fusion | None = None

    def _finish(self) -> Fusion:
        return self._derived or super()._finish()

    def _positions(self, name: str, fusion: Fusion, wrt: Chosen) -> list[int]:
        b = self._recording.builder
        inputs = fusion.inputs[: len(fusion.inputs) - 2 * bool(b.random_draws)]
        if wrt is None:
            wrt = [
                n for n, x in enumerate(inputs) if isinstance(x, TensorView) and x.dtype.is_float
            ]
        positions = []
        for each in wrt if isinstance(wrt, Sequence) else [wrt]:
            position: Any = each
            if isinstance(each, Val) and each._node in inputs:
                position = inputs.index(each._node)
            if type(position) is not int or not 0 <= position < len(inputs):
                b.fail(f"{name}: `wrt` takes inputs or their positions, and {each!r} is neither.")
            if not inputs[position].dtype.is_float:
                b.fail(f"{name}: argument {position} is no real float, so it has no gradient.")
            positions.append(position)
        if not positions or not differentiated(fusion):
            b.fail(f"{name}: a gradient needs a floating input and a floating output.")
        return positions

    def _parts(self, name: str, wrt: Chosen) -> tuple[Fusion, list[Value], list[TensorView], int]:
        fusion, hidden = self._finish(), 2 * bool(self._recording.builder.random_draws)
        chosen = [fusion.inputs[position] for position in self._positions(name, fusion, wrt)]
        return fusion, chosen, differentiated(fusion), hidden

    @_call
    def become_forward(self, wrt: Chosen = None) -> None:
        """Give what `become_backward(wrt, saved=True)` takes, too. `vjp` records this."""
        fusion, chosen, outputs, hidden = self._parts("vjp", wrt)
        with locks.no_fork, collector.paused():
            from fuser.autodiff import transform

            saved = transform.choose_saved(fusion, chosen, outputs, hidden)
            self._derived, self._recording.is_final = transform.with_saved(fusion, saved), True

    @_call
    def become_backward(self, wrt: Chosen = None, saved: bool = False) -> None:
        """Give gradients in the place of the outputs. `backward` and `vjp` record this."""
        b = self._recording.builder
        fusion, chosen, outputs, hidden = self._parts("backward", wrt)
        if hidden and not saved:
            b.fail(
                "backward: it would draw other random numbers than the forward did. Use vjp(), or "
                "give each random op an `rng_seed` and an `rng_offset`."
            )
        with locks.no_fork, collector.paused():
            from fuser.autodiff import transform

            kept = transform.choose_saved(fusion, chosen, outputs, hidden) if saved else None
            self._derived = transform.backward(fusion, chosen, outputs, kept, hidden)
        self._recording.is_final, b.random_draws = True, 0
        for position, x in enumerate(self._derived.inputs):
            if isinstance(x, TensorView):
                self._promises.setdefault(position, [(dim, False) for dim in range(x.ndim)])
