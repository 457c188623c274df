"""Turn each pairing of axes into a check, whose message tells where the two sizes came from."""

from __future__ import annotations

from dataclasses import replace

from fuser.analysis.exact_map import BACK_EDGE, Member, Pairing, equality, pairings
from fuser.analysis.prover import Prover, is_op
from fuser.dtypes import DataType
from fuser.errors import literal
from fuser.graphs import UnionFind, postorder
from fuser.ir.domains import IterDomain
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.flow import Require, with_requirements
from fuser.ir.nodes import Check, Fusion, Given, Guard, Input
from fuser.ir.printer import op_name
from fuser.ir.scalars import Scalar, ScalarInput, Size, apply, operands_of, variables_of

_MOST_QUOTED = 3


def require_equal_sizes(fusion: Fusion, prover: Prover, evaluate: Evaluate) -> Fusion:
    """Add a check for each pairing that neither always holds nor follows from earlier checks.

    One in a loop or a branch is checked there. If it holds in this call, a guard assumes it.
    """
    known: UnionFind[Scalar] = UnionFind()
    for check in fusion.checks:
        sides = operands_of(check.condition)
        if is_op(check.condition, "eq") and sides[0].dtype is DataType.Int:
            known.union(*sides)
    history = _History()
    needed, in_flow = [], []
    for pairing in pairings(fusion):
        a, b = pairing.first.axis.extent, pairing.second.axis.extent
        if a is b:
            history.record(pairing)
        elif pairing.section is not None:
            in_flow.append((pairing.section, pairing))
        elif known[a] is not known[b]:
            known.union(a, b)
            if not prover.equal(a, b):
                needed.append(pairing)
    required: dict[int, list[Require]] = {}
    guards = list(fusion.guards)
    for section, pairing in in_flow:
        required.setdefault(section, []).append(Require(history.check(pairing), pairing.where))
        equal = equality(pairing)
        if evaluate and not variables_of(equal) and evaluate(equal):
            guards.append(Guard(equal, f"the sizes agree in {pairing.op} at {pairing.where}"))
    return replace(
        fusion,
        checks=(*fusion.checks, *map(history.check, needed)),
        guards=tuple(guards),
        flow=with_requirements(fusion.flow, required),
    )


class _History:
    """The edges along which each axis inherited its extent."""

    def __init__(self) -> None:
        self._step: dict[IterDomain, Pairing] = {}
        self._origin: dict[IterDomain, Member] = {}
        self._arguments: dict[Scalar, list[int]] = {}

    def record(self, pairing: Pairing) -> None:
        first, second = pairing.first, pairing.second
        is_inherited = first.tensor in second.tensor.operands and second.axis in second.tensor.root
        if is_inherited and second.axis not in self._step:
            self._step[second.axis] = pairing
            self._origin[second.axis] = self._origin.get(first.axis, first)

    def check(self, pairing: Pairing) -> Check:
        # The result's axis took its extent from another operand, which is the one to name.
        other = pairing.second
        if other.axis in self._step and pairing.first.tensor in other.tensor.operands:
            other = self._step[other.axis].first
        sizes = (other.axis.extent, pairing.first.axis.extent)
        first, second = (literal(self._describe(member)) for member in (other, pairing.first))
        message = (
            literal(f"{pairing.where}: sizes disagree in {pairing.op}: ")
            + f"{first} has size {{0}}, but {second} has size {{1}}."
        )
        if pairing.op == BACK_EDGE:
            message += " To let an axis change size, list it in the loop's `resized`."
        return Check(apply("eq", *sizes), message, sizes)

    def _describe(self, member: Member) -> str:
        tensor, axis = self._origin.get(member.axis, member)
        dim = (tensor.logical if axis in tensor.logical else tensor.root).index(axis)
        notes = []
        if isinstance(tensor.op, Input):
            subject = f"axis {dim} of argument {tensor.op.position}"
        elif isinstance(tensor.op, Given):
            subject = f"axis {dim} of the tensor that {tensor.where} gives"
        else:
            subject = f"axis {dim} of the {op_name(tensor)} at {tensor.where}"
            if positions := self._arguments_of(axis.extent):
                notes.append(f"sized by {_listed([f'argument {p}' for p in positions])}")
        path: list[str] = []
        while member.axis in self._step and len(path) <= _MOST_QUOTED:
            step = self._step[member.axis]
            path.append(f"{step.op} at {step.where}")
            member = step.first
        if path:
            notes.append(f"by way of {_listed(path, backwards=True)}")
        return f"{subject} ({'; '.join(notes)})" if notes else subject

    def _arguments_of(self, extent: Scalar) -> list[int]:
        done = self._arguments
        for node in postorder([extent], lambda s: [o for o in operands_of(s) if o not in done]):
            positions = {position for operand in operands_of(node) for position in done[operand]}
            if isinstance(node, Size | ScalarInput):
                positions.add(node.position)
            done[node] = sorted(positions)[: _MOST_QUOTED + 1]
        return done[extent]


def _listed(items: list[str], backwards: bool = False) -> str:
    shown = items[:_MOST_QUOTED] + ["..."] * (len(items) > _MOST_QUOTED)
    return ", ".join(reversed(shown) if backwards else shown)
