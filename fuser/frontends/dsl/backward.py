"""The calls that turn a definition into a part of its own derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.frontends.dsl import values
from fuser.frontends.dsl.boundary import Boundary
from fuser.frontends.dsl.recording import recorded
from fuser.ir import nodes
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.runtime.process import collector, locks

_call = recorded("")
Chosen = Sequence[int | values.Val] | None


def differentiated(fusion: Fusion) -> list[TensorView]:
    """The outputs that have gradients: the results, and then what is written, by argument."""
    written = {write.target: write.tensor for write in fusion.writes}
    outputs = [result.tensor for result in fusion.results]
    outputs += [written[x] for x in fusion.inputs if isinstance(x, TensorView) and x in written]
    return [y for y in outputs if y.dtype.is_float or y.dtype.is_complex]


class Backward(Boundary):
    """A base of `FusionDefinition`."""

    def _positions(self, name: str, wrt: Chosen) -> list[int]:
        b = self._recording.builder
        if wrt is None:
            wrt = [
                n for n, x in enumerate(b.inputs) if isinstance(x, TensorView) and x.dtype.is_float
            ]
        positions = []
        for each in wrt if isinstance(wrt, Sequence) else [wrt]:
            position: Any = each
            if isinstance(each, values.Val) and each._node in b.inputs:
                position = b.inputs.index(each._node)
            if type(position) is not int or not 0 <= position < len(b.inputs):
                b.fail(f"{name}: `wrt` takes inputs or their positions, and {each!r} is neither.")
            if not b.inputs[position].dtype.is_float:
                b.fail(f"{name}: argument {position} is no real float, so it has no gradient.")
            positions.append(position)
        return positions

    def _parts(self, name: str, wrt: Chosen) -> tuple[Fusion, list[Value], list[TensorView], int]:
        b, fusion = self._recording.builder, self._finish()
        chosen = [fusion.inputs[position] for position in self._positions(name, wrt)]
        if not chosen or not (outputs := differentiated(fusion)):
            b.fail(f"{name}: a gradient needs a floating input and a floating output.")
        if self._recording.has_schedule:
            b.fail(f"{name}: a schedule must come after this call.")
        return fusion, chosen, outputs, 2 * bool(b.random_draws)

    @_call
    def add_saved_outputs(self, wrt: Chosen = None) -> None:
        """Give what `become_backward(wrt, saved=True)` takes, too. `vjp` records this."""
        with locks.no_fork, collector.paused():
            from fuser.autodiff.transform import choose_saved

            self._results += choose_saved(*self._parts("vjp", wrt))

    @_call
    def become_backward(self, wrt: Chosen = None, saved: bool = False) -> list[values.TensorView]:
        """Replace the outputs with gradients, and give those. Of earlier values, inputs last."""
        recording, b = self._recording, self._recording.builder
        fusion, chosen, outputs, hidden = self._parts("backward", wrt)
        if hidden and not saved:
            b.fail(
                "backward: it would draw other random numbers than the forward did. Use vjp(), or "
                "give each random op an `rng_seed` and an `rng_offset`."
            )
        handles = recording.values()
        with locks.no_fork, collector.paused():
            from fuser.autodiff import transform

            kept = transform.choose_saved(fusion, chosen, outputs, hidden) if saved else None
            derived = transform.backward(fusion, chosen, outputs, kept, hidden, b)
        for handle in handles:
            if isinstance(op := getattr(handle._node, "op", None), nodes.Input):
                handle._node = derived.inputs[op.position]
            elif handle._node not in derived.inputs:
                recording.gone.add(handle)
        for position, x in enumerate(derived.inputs):
            if isinstance(x, TensorView):
                self._promises.setdefault(position, [(dim, False) for dim in range(x.ndim)])
        self._results, self._stored = [result.tensor for result in derived.results], {}
        return [*map(self.ops._new_tensor, self._results)]
