"""Calls that update an operand in place. Each gets memory that nothing else reads.

That is the operand's own if the call is its only reader, and otherwise a copy. An argument's own
memory serves only if the fusion stores the result into that argument.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from fuser.analysis.layout import Layout, dense_order, is_view, view_chain
from fuser.ir.editor import Editor
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.nodes import Call, Fusion, Gather, Guard, Input, Scatter, TensorView
from fuser.ir.rewrite import rewrite
from fuser.segmentation.overlaps import may_overlap
from fuser.segmentation.storage import Storage


def place_updates(
    fusion: Fusion, layouts: Mapping[TensorView, Layout], evaluate: Evaluate
) -> tuple[Fusion, Storage, list[Guard]]:
    """Without `evaluate`, the storage is safe whichever arguments overlap."""
    if not any(isinstance(t.op, Call) and t.op.aliases for t in fusion.tensors()):
        return fusion, Storage(fusion, layouts), []
    readers = _count_readers(fusion)
    direct, guards = _direct_arguments(fusion, readers, layouts, evaluate)

    def is_private(operand: TensorView) -> bool:
        if isinstance(operand.op, Input):
            return operand in direct
        return readers[operand.name] == 1 and not is_view(operand)

    fusion = _with_copies(fusion, is_private)
    storage = Storage(fusion, layouts)
    for write, stored in list(zip(fusion.writes, storage.writes, strict=True)):
        if write.target in direct:
            storage.writes.remove(stored)
            storage.outputs[storage.outputs.index(stored)] = write.tensor
            del storage.locations[stored]
            storage.locations[write.tensor] = storage.locations[write.target]
    # Last first, so that a chain of updates stays in the memory of its result.
    for tensor in reversed(fusion.tensors()):
        if (operand := _updated_by(tensor)) is not None:
            if tensor not in storage.locations:
                storage.temporary(tensor)
            storage.locations[operand] = storage.locations[tensor]
    return fusion, storage, guards


def _updated_by(tensor: TensorView) -> TensorView | None:
    op = tensor.op
    if not isinstance(op, Call) or op.index not in dict(op.aliases):
        return None
    operand = tensor.operands[dict(op.aliases)[op.index]]
    assert isinstance(operand, TensorView)
    return operand


def _calls(fusion: Fusion) -> dict[int, object]:
    """By name, the step that computes each tensor. Equal calls that were not merged differ."""
    repeats: Counter[object] = Counter()
    steps: dict[int, object] = {}
    for tensor in fusion.tensors():
        place = tensor.site, getattr(tensor.op, "index", 0)
        steps[tensor.name] = tensor.site, repeats[place]
        repeats[place] += 1
    return steps


def _count_readers(fusion: Fusion) -> Counter[int]:
    """By name. Being returned or stored counts as being read."""
    steps = _calls(fusion)
    once = {steps[tensor.name]: tensor for tensor in fusion.tensors()}
    read = [operand for tensor in once.values() for operand in tensor.producers]
    read += [result.tensor for result in fusion.results]
    read += [write.tensor for write in fusion.writes]
    return Counter(tensor.name for tensor in read)


def _direct_arguments(
    fusion: Fusion,
    readers: Counter[int],
    layouts: Mapping[TensorView, Layout],
    evaluate: Evaluate,
) -> tuple[list[TensorView], list[Guard]]:
    """The arguments that a call may update where they are."""
    # A call that fails on an index leaves its arguments as they were.
    if evaluate is None or any(isinstance(t.op, Gather | Scatter) for t in fusion.tensors()):
        return [], []
    targets = Counter(view_chain(write.target)[0] for write in fusion.writes)
    sources = Counter(write.tensor for write in fusion.writes)
    # Storage gives these memory of their own.
    returned = {
        view_chain(result.tensor)[0]
        for result in fusion.results
        if is_view(result.tensor) or result.stride_order is not None
    }
    direct = [
        write.target
        for write in fusion.writes
        if _updated_by(write.tensor) is write.target
        and write.target in layouts
        and targets[write.target] == readers[write.target.name] == sources[write.tensor] == 1
        and write.tensor not in returned
        and dense_order(write.target.shape, layouts[write.target])
        == tuple(range(write.target.ndim))
    ]
    overlaps, guards = may_overlap(direct, layouts, evaluate, "another")
    return [] if overlaps else direct, guards


def _with_copies(fusion: Fusion, is_private: Callable[[TensorView], bool]) -> Fusion:
    b = Editor(fusion)
    steps = _calls(fusion)
    copies: dict[object, TensorView] = {}

    def isolate(tensor: TensorView) -> TensorView:
        if not isinstance(tensor.op, Call) or not tensor.op.aliases:
            return tensor
        operands = list(tensor.operands)
        for _, number in tensor.op.aliases:
            x = operands[number]
            assert isinstance(x, TensorView)
            if not is_private(x):
                b.line = tensor.where
                copy = b.pointwise("set", x)
                operands[number] = copies.setdefault((steps[tensor.name], number), copy)
        return replace(tensor, operands=tuple(operands))

    return rewrite(fusion, isolate)
