"""Drop the ops that no output needs. Inputs, requirements and the checks of those ops stay.

Before:  T2 = exp(T0);  T3 = add(T0, T1);  return T2;  check i1 == i0
After:   T2 = exp(T0);  return T2;  check i1 == i0
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir.nodes import Fusion


def remove_dead_code(fusion: Fusion) -> Fusion:
    # A fusion holds only what its outputs and this list reach.
    return replace(fusion, unused=tuple(t for t in fusion.unused if t.is_requirement))
