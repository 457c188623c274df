"""Give exactly mapped axes one extent, so that a kernel receives each size once.

Before:  T2[i0, i1] = add(T0[i0, i1], T1[i2, i3])
After:   T2[T0.size[0], T0.size[1]] = add(T0[T0.size[0], T0.size[1]], T1[T0.size[0], T0.size[1]])

The checks `i2 == i0` and `i3 == i1`, which concretize added, go on speaking of the true sizes.
"""

from __future__ import annotations

from fuser.analysis.exact_map import exact_map
from fuser.graphs import postorder
from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.rewrite import rewrite
from fuser.ir.scalars import Scalar, ScalarOp, Size, operands_of


def replace_sizes(fusion: Fusion, representative: str = "simplest") -> Fusion:
    substitution = exact_map(fusion, representative).substitution
    done: dict[Scalar, Scalar] = {}

    def needs(scalar: Scalar) -> list[Scalar]:
        parts = [substitution[scalar]] if scalar in substitution else operands_of(scalar)
        return [part for part in parts if part not in done]

    def compose(scalar: Scalar) -> Scalar:
        if scalar in substitution:
            return done[substitution[scalar]]
        if isinstance(scalar, ScalarOp):
            return ScalarOp(scalar.dtype, scalar.op, tuple(done[o] for o in scalar.operands))
        if isinstance(scalar, Size):
            source = fusion.inputs[scalar.position]
            assert isinstance(source, TensorView)
            return Size(scalar.dtype, scalar.name, scalar.position, scalar.axis, source.name)
        return scalar

    def substitute(scalar: Scalar) -> Scalar:
        if scalar not in done:
            for node in postorder([scalar], needs):
                done[node] = compose(node)
        return done[scalar]

    return rewrite(fusion, scalar=substitute)
