"""Compute each value once.

Before:  T1 = exp(T0);  T2 = exp(T0);  T3 = add(T1, T2)
After:   T1 = exp(T0);  T3 = add(T1, T1)
"""

from __future__ import annotations

from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.rewrite import rewrite, structure


def merge_common_subexpressions(fusion: Fusion) -> Fusion:
    first: dict[object, TensorView] = {}

    def earliest(tensor: TensorView) -> TensorView:
        # Between sections, a check may stop the call or a write may take an operand's memory.
        section = fusion.sections[tensor.name : tensor.name + 1]
        return first.setdefault((structure(tensor), tensor.operands, section), tensor)

    return rewrite(fusion, earliest)
