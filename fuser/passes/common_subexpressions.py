"""Compute each value once.

Before:  T1 = exp(T0);  T2 = exp(T0);  T3 = add(T1, T2)
After:   T1 = exp(T0);  T3 = add(T1, T1)
"""

from __future__ import annotations

from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.rewrite import rewrite, structure


def merge_common_subexpressions(fusion: Fusion) -> Fusion:
    first: dict[object, TensorView] = {}
    return rewrite(
        fusion, lambda tensor: first.setdefault((structure(tensor), tensor.operands), tensor)
    )
