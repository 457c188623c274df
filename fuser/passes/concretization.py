"""Decide, from one call's arguments, which symbolic axes stretch. Then require the rest to agree.

Before:  T2[i1] = add(T0[?i0], T1[i1])
After:   T2[i1] = add(broadcast(squeeze(T0[i0])), T1[i1]);  guard i0 == 1
Or:      T2[i1] = add(T0[i0], T1[i1]);  guard i0 != 1 or i1 == 1;  check i1 == i0

The second guard fails only where stretching would help, so a plain mismatch reaches its check.
A size that is passed in as -1, to be worked out, is decided and guarded in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.analysis.prover import Prover, is_op
from fuser.arguments import Argument
from fuser.ir import views
from fuser.ir.domains import AxisKind, Domain, IterDomain
from fuser.ir.editor import Editor
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Check, Collapse, Expand, Fusion, Gather, Guard, Pointwise, TensorView
from fuser.ir.printer import op_name
from fuser.ir.rewrite import axes_of, map_domain, rewrite
from fuser.ir.scalars import ONE, ZERO, Scalar, apply, operands_of, rewriter, variables_of
from fuser.ir.sizes import is_placeholder_test
from fuser.passes.overflow import forbid_overflow
from fuser.passes.size_checks import require_equal_sizes


def concretize(fusion: Fusion, arguments: Sequence[Argument], general: bool = False) -> Fusion:
    concretizer = _Concretizer(fusion, arguments)
    resolve = rewriter(concretizer.resolve)
    fusion = rewrite(fusion, concretizer.stretch_operands, resolve)
    fusion = rewrite(fusion, _without_symbolic_axes)
    checks = tuple(
        Check(resolve(check.condition), check.message, tuple(map(resolve, check.values)))
        for check in fusion.checks
    )
    guards = [replace(guard, condition=resolve(guard.condition)) for guard in fusion.guards]
    fusion = replace(fusion, checks=checks, guards=(*guards, *concretizer.guards()))
    evaluate = None if general else evaluator(arguments)
    return forbid_overflow(require_equal_sizes(fusion, concretizer.prover, evaluate))


class _Concretizer:
    def __init__(self, fusion: Fusion, arguments: Sequence[Argument]) -> None:
        # It assumes nothing, because guards are evaluated before checks.
        self.prover = Prover()
        self._evaluate = evaluator(arguments)
        self._editor = Editor(fusion)
        self._reasons: dict[Scalar, str | None] = {}

    def guards(self) -> list[Guard]:
        general = "whether one size stretches to meet another"
        return [Guard(condition, reason or general) for condition, reason in self._reasons.items()]

    def _stretches(self, size: Scalar, other: Scalar, subject: str | None = None) -> bool:
        """Decide whether `size` stretches to meet `other`, and guard the decision."""
        prover = self.prover
        if prover.equal(size, other) or prover.differ(size, ONE):
            return False
        if prover.constant(size) == 1:
            return True
        if variables_of(size):
            return False  # no guard can tell
        if variables_of(other):
            other = ZERO
        stretches = self._evaluate(size) == 1 and self._evaluate(other) != 1
        if stretches:
            condition, verdict = apply("eq", size, ONE), "has size 1 and stretches"
        elif prover.constant(other) == 1:
            return False
        else:
            condition = apply("logical_or", apply("ne", size, ONE), apply("eq", other, ONE))
            verdict = "does not stretch"
        if not self._reasons.get(condition):
            self._reasons[condition] = subject and f"{subject} {verdict}"
        return stretches

    def resolve(self, scalar: Scalar) -> Scalar:
        if is_op(scalar, "where") and is_placeholder_test(operands_of(scalar)[0]):
            test, inferred, given = operands_of(scalar)
            holds = bool(self._evaluate(test))
            condition = test if holds else apply("logical_not", test)
            self._reasons[condition] = f"a size that is passed in is {'' if holds else 'not '}-1"
            return inferred if holds else given
        if not is_op(scalar, "broadcast_size"):
            return scalar
        a, b = operands_of(scalar)
        return b if self._stretches(a, b) else a

    def stretch_operands(self, tensor: TensorView) -> TensorView:
        if isinstance(tensor.op, Collapse):
            return self._collapse(tensor)
        if not isinstance(tensor.op, Pointwise | Expand | Gather):
            return tensor
        stretched: dict[int, list[int]] = {}
        for number, theirs, ours in tensor.paired_axes():
            if theirs.kind is AxisKind.SYMBOLIC and theirs.extent is not ours.extent:
                subject = (
                    f"axis {tensor.root.index(ours)} of {tensor.operands[number]!r}, "
                    f"in {op_name(tensor)} at {tensor.where},"
                )
                if self._stretches(theirs.extent, ours.extent, subject):
                    stretched.setdefault(number, []).append(tensor.root.index(ours))
        if not stretched:
            return tensor
        operands = list(tensor.operands)
        self._editor.line = tensor.where
        for number, dims in stretched.items():
            operand = operands[number]
            assert isinstance(operand, TensorView)
            operands[number] = views.as_broadcast(self._editor, operand, dims, op_name(tensor))
        return replace(tensor, operands=tuple(operands))

    def _collapse(self, tensor: TensorView) -> TensorView:
        pairs = enumerate(zip(tensor.logical, tensor.root, strict=True))
        dims = [dim for dim, (ours, wide) in pairs if self._stretches(ours.extent, wide.extent)]
        self._editor.line = tensor.where
        total = self._editor.reduce("sum", tensor.producers[0], dims, keepdim=True)
        domain = Domain(tensor.logical, (), tensor.logical)
        return replace(tensor, op=Expand(), operands=(total,), domain=domain)


def _without_symbolic_axes(tensor: TensorView) -> TensorView:
    def plain(axis: IterDomain) -> IterDomain:
        return IterDomain(axis.name, axis.extent) if axis.kind is AxisKind.SYMBOLIC else axis

    if AxisKind.SYMBOLIC not in [axis.kind for axis in axes_of(tensor)]:
        return tensor
    domain = map_domain(tensor.domain, plain)
    return TensorView(tensor.name, tensor.dtype, domain, tensor.op, tensor.operands, tensor.where)
