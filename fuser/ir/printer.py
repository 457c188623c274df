"""The IR as text for people.

    float32 T0[i0, i1] = argument 0                       # model.py:3
    float32 T1[i0] = sum(T0, dims=[1])                    # model.py:4
    float32 T2[i0, 1] = broadcast(T1, [a4] -> [a4, b5])   # model.py:5

An axis is a letter for its kind (a plain, r reduction, b broadcast, ? symbolic) and its name.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from fuser.errors import SourceLine
from fuser.graphs import postorder
from fuser.ir import flow, nodes
from fuser.ir.domains import AxisKind, IterDomain, Merge, Split, Transform
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.ir.scalars import (
    Constant,
    Misalignment,
    Opaque,
    Overlap,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    Variable,
    operands_of,
)

_COMPARISON, _UNARY, _ATOM = 4, 7, 8
_INFIX = {
    "logical_or": ("or", 1),
    "logical_and": ("and", 2),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "gt": (">", _COMPARISON),
    "ge": (">=", _COMPARISON),
    "add": ("+", 5),
    "sub": ("-", 5),
    "mul": ("*", 6),
    "truediv": ("/", 6),
    "floor_divide": ("//", 6),
    "remainder": ("%", 6),
}
_PREFIX = {"logical_not": ("not ", 3), "neg": ("-", _UNARY)}
_FUNCTIONS = {"ceildiv": "ceilDiv", "minimum": "min", "maximum": "max"}
# A longer expression gets a name. Written out, a shared one could double at each level.
_LONGEST_OPERAND = 64
_COMMENT_COLUMN = 72


class _Printer:
    def __init__(self) -> None:
        self._texts: dict[Scalar, tuple[str, int]] = {}
        self.definitions: list[str] = []
        self._named = 0

    def expression(self, scalar: Scalar) -> str:
        texts = self._texts
        if scalar not in texts:
            for node in postorder(
                [scalar], lambda s: [o for o in operands_of(s) if o not in texts]
            ):
                texts[node] = self._op(node) if isinstance(node, ScalarOp) else (_leaf(node), _ATOM)
        return texts[scalar][0]

    def operand(self, scalar: Scalar, precedence: int = 0) -> str:
        if len(text := self.expression(scalar)) > _LONGEST_OPERAND:
            self.definitions.append(f"e{self._named} = {text}")
            self._texts[scalar] = (f"e{self._named}", _ATOM)
            self._named += 1
        text, own = self._texts[scalar]
        return f"({text})" if own < precedence else text

    def _op(self, node: ScalarOp) -> tuple[str, int]:
        if node.op in _INFIX:
            symbol, level = _INFIX[node.op]
            left = self.operand(node.operands[0], level + (level == _COMPARISON))
            return f"{left} {symbol} {self.operand(node.operands[1], level + 1)}", level
        if node.op in _PREFIX:
            symbol, level = _PREFIX[node.op]
            return symbol + self.operand(node.operands[0], level + 1), level
        name = node.dtype.value if node.op == "cast" else _FUNCTIONS.get(node.op, node.op)
        return f"{name}({', '.join(map(self.operand, node.operands))})", _ATOM

    def with_definitions(self, text: str) -> str:
        return f"{text} with {'; '.join(self.definitions)}" if self.definitions else text

    def tensor(self, tensor: TensorView) -> str:
        sizes = (
            ("?" if axis.kind is AxisKind.SYMBOLIC else "") + self.operand(axis.extent)
            for axis in tensor.logical
        )
        return f"{tensor!r}[{', '.join(sizes)}]"

    def value(self, value: Value) -> str:
        return repr(value) if isinstance(value, TensorView) else self.operand(value)

    def axis(self, axis: IterDomain) -> str:
        return f"{axis_name(axis)}{{{self.operand(axis.extent)}}}"

    def transform(self, step: Transform) -> str:
        if isinstance(step, Split):
            outer, inner = self.axis(step.outer), self.axis(step.inner)
            return f"{outer}, {inner} = split({axis_name(step.source)})"
        if isinstance(step, Merge):
            return f"{self.axis(step.result)} = merge({_names([step.outer, step.inner])})"
        start, stride = self.operand(step.start), self.operand(step.step)
        bounds = f"start={start}" if stride == "1" else f"start={start}, step={stride}"
        return f"{self.axis(step.result)} = resize({axis_name(step.source)}, {bounds})"

    def definition(self, tensor: TensorView) -> str:
        op, domain = tensor.op, tensor.domain
        if isinstance(op, nodes.Input):
            return f"argument {op.position}"
        parts = [self.value(operand) for operand in tensor.operands]
        match op:
            case nodes.View() | nodes.Pad():
                axes = f"[{_names(domain.root)}] -> [{_names(domain.logical)}]"
                parts.append("; ".join([axes, *map(self.transform, domain.transforms)]))
            case nodes.Reduce():
                parts.append(f"dims={[d for d, a in enumerate(domain.root) if a.is_reduction]}")
            case nodes.Cat() | nodes.Gather() | nodes.Scan() | nodes.Scatter():
                parts.append(f"dim={op.dim}")
                if isinstance(op, nodes.Scatter) and op.accumulate:
                    parts.append("accumulate=True")
            case nodes.Call():
                parts += [f"{name}={value!r}" for name, value in op.attributes]
        which = f"[{op.index}]" if isinstance(op, nodes.Call) and len(op.results) > 1 else ""
        return f"{op_name(tensor)}({', '.join(parts)}){which}"


def _leaf(scalar: Scalar) -> str:
    match scalar:
        case Constant():
            return repr(scalar.value)
        case Size() if scalar.read_from is not None:
            return f"T{scalar.read_from}.size[{scalar.axis}]"
        case Size() | ScalarInput():
            return f"{'i' if scalar.dtype.is_integer else 's'}{scalar.name}"
        case Stride():
            return f"argument{scalar.position}.stride[{scalar.axis}]"
        case Opaque():
            return scalar.name
        case Misalignment():
            return f"misalignment(argument{scalar.position})"
        case Variable():
            return f"v{scalar.name}"
    assert isinstance(scalar, Overlap)
    return f"overlap(argument{scalar.first}, argument{scalar.second})"


def _names(axes: Iterable[IterDomain]) -> str:
    return ", ".join(map(axis_name, axes))


def axis_name(axis: IterDomain) -> str:
    # Not "i", which starts the names of sizes.
    return f"{'a' if axis.kind is AxisKind.ITERATION else axis.kind.value}{axis.name}"


def op_name(tensor: TensorView) -> str:
    """What people call the op that defines `tensor`."""
    op = tensor.op
    if isinstance(
        op, nodes.Source | nodes.Expand | nodes.Collapse | nodes.Pad | nodes.Cat | nodes.Iota
    ):
        return type(op).__name__.lower()
    return f"cum{op.name}" if isinstance(op, nodes.Scan) else op.name


def format_scalar(scalar: Scalar) -> str:
    """Such as `ceilDiv(i0, 1)`. Long parts get names, as in `e0 * e0 with e0 = ...`."""
    printer = _Printer()
    return printer.with_definitions(printer.expression(scalar))


def scalar_formatter() -> tuple[Callable[[Scalar], str], list[str]]:
    """Formats many scalars, which share names for long parts. The list gains their definitions."""
    printer = _Printer()
    return printer.expression, printer.definitions


def format_axis(axis: IterDomain) -> str:
    """Such as `a3{i0 * i1}`."""
    printer = _Printer()
    return printer.with_definitions(printer.axis(axis))


def format_tensor(tensor: TensorView) -> str:
    """Such as `T2[i0, 4]`."""
    printer = _Printer()
    return printer.with_definitions(printer.tensor(tensor))


def format_fusion(fusion: Fusion) -> str:
    """One op or statement a line, then the outputs, the guards and the checks."""
    return "\n".join(_Listing(fusion).lines)


class _Listing:
    def __init__(self, fusion: Fusion) -> None:
        self.lines: list[str] = []
        self._printer = printer = _Printer()
        self._depth = 0
        for position, value in enumerate(fusion.inputs):
            if isinstance(value, TensorView):
                self._define(value)
            else:
                self._add(f"{self._declared(value)} = argument {position}")
        # In the order that the user wrote them, as far as the passes allow.
        by_name = sorted(fusion.tensors(), key=lambda tensor: tensor.name)
        self._sections: dict[int, list[TensorView]] = {}
        for tensor in postorder(by_name, lambda tensor: tensor.producers):
            if not isinstance(tensor.op, nodes.Source):
                self._sections.setdefault(fusion.section_of[tensor], []).append(tensor)
        self._flow(fusion.flow or (flow.Compute(0),))
        for write in fusion.writes:
            self._add(f"write {write.tensor!r} into {write.target!r}")
        for result in fusion.results:
            order = f" with stride order {list(result.stride_order)}" if result.stride_order else ""
            self._add(f"return {result.tensor!r}{order}")
        for guard in fusion.guards:
            self._add(f"guard {printer.expression(guard.condition)}")
        for check in fusion.checks:
            self._add(f"check {printer.expression(check.condition)}")

    def _add(self, text: str, where: SourceLine | None = None) -> None:
        indent = "    " * self._depth
        self.lines += [indent + definition for definition in self._printer.definitions]
        self._printer.definitions.clear()
        comment = where and f"{os.path.basename(where.path)}:{where.line}"
        self.lines.append(
            f"{indent + text:<{_COMMENT_COLUMN}}  # {comment}" if comment else indent + text
        )

    def _declared(self, value: Value) -> str:
        printer = self._printer
        shown = printer.tensor(value) if isinstance(value, TensorView) else printer.operand(value)
        return f"{value.dtype.value} {shown}"

    def _define(self, tensor: TensorView) -> None:
        self._add(f"{self._declared(tensor)} = {self._printer.definition(tensor)}", tensor.where)

    def _flow(self, statements: flow.Flow) -> None:
        show = self._printer.value
        for s in statements:
            match s:
                case flow.Compute():
                    for tensor in self._sections.get(s.section, ()):
                        self._define(tensor)
                case flow.Require():
                    self._add(f"check {self._printer.expression(s.check.condition)}")
                case flow.Item():
                    self._add(f"{self._declared(s.variable)} = item({s.tensor!r})")
                case flow.Update():
                    text = f"{s.base!r} with {s.values!r} as its {s.target!r}"
                    self._add(f"{self._declared(s.result)} = {text}", s.result.where)
                case flow.Exit():
                    self._add(f"exit unless {show(s.goes_on)}")
                case flow.Loop():
                    for carry in s.carries:
                        self._add(f"{self._declared(carry.inner)} = {show(carry.initial)}")
                    turns = (
                        s.counter and f"{show(s.counter)} in range({show(s.start)}, {show(s.stop)})"
                    )
                    self._add(f"for {turns}:" if turns else "loop:", s.where)
                    self._body(s.body, [(carry.inner, carry.next) for carry in s.carries])
                    for carry in s.carries:
                        self._add(f"{self._declared(carry.final)} = {show(carry.inner)}")
                case flow.Branch():
                    self._add(f"if {show(s.condition)}:", s.where)
                    self._body(s.then, [(choice.final, choice.then) for choice in s.choices])
                    self._add("else:")
                    self._body(s.otherwise, [(each.final, each.otherwise) for each in s.choices])

    def _body(self, statements: flow.Flow, given: list[tuple[Value, Value]]) -> None:
        self._depth += 1
        self._flow(statements)
        sides = (", ".join(map(self._printer.value, side)) for side in zip(*given, strict=True))
        self._add(" = ".join(sides) or "pass")
        self._depth -= 1
