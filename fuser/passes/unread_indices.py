"""Check the indices of a strict gather that the kernels might not read in full.

Before:  T2 = gather(T0, T1);  return T2[1:]
After:   the same, and  require not any(T1 < 0 or T1 >= i0)
"""

from __future__ import annotations

from dataclasses import replace

from fuser.graphs import postorder
from fuser.ir import flow, lookups, sizes
from fuser.ir.domains import Resize
from fuser.ir.editor import Editor
from fuser.ir.nodes import Fusion, Gather, Pointwise, Reduce, TensorView
from fuser.ir.scalars import FALSE, ZERO
from fuser.ops.table import OPS, TypeRule

# No value of another operand lets lowering leave out an operand of these.
_NEVER_FOLDED = ("cast", "set", "segment_set", "neg", "add", "sub")
_ON_FLOATS = (TypeRule.COMMON, TypeRule.FLOAT, TypeRule.KEEP, TypeRule.REAL)


def check_unread_indices(fusion: Fusion) -> Fusion:
    strict = [t for t in fusion.tensors() if isinstance(t.op, Gather) and t.op.strict]
    if not strict:
        return fusion
    whole = {*(r.tensor for r in fusion.results), *(w.tensor for w in fusion.writes)}
    for s in flow.statements(fusion.flow):
        taken = [s.values] if isinstance(s, flow.Update) else flow.values_of(s)
        whole.update(value for value in taken if isinstance(value, TensorView))
    for tensor in reversed(fusion.tensors()):
        if tensor in whole:
            whole.update(_read_in_full(tensor))
    b = Editor(fusion)
    added = {_requirement(b, tensor): tensor for tensor in strict if tensor not in whole}
    # Each belongs to its gather's section, which a call may never reach.
    sections = dict(enumerate(fusion.sections))
    for requirement, gather in added.items() if fusion.flow else ():
        for tensor in postorder([requirement], lambda t: () if t.name in sections else t.producers):
            sections.setdefault(tensor.name, fusion.section_of[gather])
    listed = tuple(sections.get(name, 0) for name in range(max(sections, default=-1) + 1))
    return replace(fusion, unused=(*fusion.unused, *added), sections=listed)


def _read_in_full(tensor: TensorView) -> list[TensorView]:
    """The operands of which every element is computed, if every element of `tensor` is."""
    op, operands = tensor.op, tensor.producers
    if ZERO in tensor.shape or any(isinstance(s, Resize) for s in tensor.domain.transforms):
        return []
    if isinstance(op, Gather):
        return operands[1:]
    if isinstance(op, Reduce) and op.name.startswith("arg"):
        return []
    if isinstance(op, Pointwise) and op.name not in _NEVER_FOLDED:
        is_plain = tensor.dtype.is_float and OPS[op.name].rule in _ON_FLOATS and op.name != "pow"
        return [] if not is_plain or any(x.dtype.is_complex for x in operands) else operands
    return operands


def _requirement(b: Editor, gather: TensorView) -> TensorView:
    assert isinstance(gather.op, Gather)
    b.line, apply = gather.where, b.pointwise
    source, index = gather.producers
    size = source.shape[gather.op.dim]
    wrong = apply("logical_or", apply("lt", index, 0), apply("ge", index, size))
    if (empty := sizes.is_empty(gather.shape)) is not FALSE:
        wrong = apply("logical_and", wrong, apply("logical_not", empty))
    return lookups.refuse(b, wrong, lookups.range_fault(gather.op))
