"""The IR as text: one form for people, and one for cache keys.

    float32 T0[i0, i1] = argument 0                       # model.py:3
    float32 T1[i0] = sum(T0, dims=[1])                    # model.py:4
    float32 T2[i0, 1] = broadcast(T1, [a4] -> [a4, b5])   # model.py:5

An axis is a letter for its kind (a plain, r reduction, b broadcast, ? symbolic) and its name.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir import nodes
from fuser.ir.domains import AxisKind, IterDomain, Merge, Resize, Split, Transform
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
    if isinstance(op, nodes.Input | nodes.Expand | nodes.Pad | nodes.Cat | nodes.Iota):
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
    """One op a line, then the outputs, the guards and the checks."""
    printer = _Printer()
    lines: list[str] = []

    def add(text: str, comment: str = "") -> None:
        lines.extend(printer.definitions)
        printer.definitions.clear()
        lines.append(f"{text:<{_COMMENT_COLUMN}}  # {comment}" if comment else text)

    def define(tensor: TensorView) -> None:
        text = f"{tensor.dtype.value} {printer.tensor(tensor)} = {printer.definition(tensor)}"
        add(text, f"{os.path.basename(tensor.where.path)}:{tensor.where.line}")

    for position, value in enumerate(fusion.inputs):
        if isinstance(value, TensorView):
            define(value)
        else:
            add(f"{value.dtype.value} {printer.expression(value)} = argument {position}")
    # In the order that the user wrote them, as far as the passes allow.
    by_name = sorted(fusion.tensors(), key=lambda tensor: tensor.name)
    for tensor in postorder(by_name, lambda tensor: tensor.producers):
        if not isinstance(tensor.op, nodes.Input):
            define(tensor)
    for write in fusion.writes:
        add(f"write {write.tensor!r} into {write.target!r}")
    for result in fusion.results:
        order = f" with stride order {list(result.stride_order)}" if result.stride_order else ""
        add(f"return {result.tensor!r}{order}")
    for guard in fusion.guards:
        add(f"guard {printer.expression(guard.condition)}")
    for check in fusion.checks:
        add(f"check {printer.expression(check.condition)}")
    return "\n".join(lines)


def fingerprint(fusion: Fusion) -> str:
    """Text that differs between any two fusions whose plans could differ, messages included."""
    lines: list[str] = []
    numbers: dict[Scalar | TensorView, int] = {}

    def number(value: Value) -> int:
        if value not in numbers:
            assert isinstance(value, Scalar)
            for node in postorder(
                [value], lambda s: [o for o in operands_of(s) if o not in numbers]
            ):
                if isinstance(node, ScalarOp):
                    record(node, (node.dtype.value, node.op, [numbers[o] for o in node.operands]))
                else:
                    record(node, node)
        return numbers[value]

    def record(value: Value, description: object) -> None:
        numbers[value] = len(lines)
        lines.append(repr(description))

    def axes(*of: IterDomain) -> list[object]:
        return [(axis.name, axis.kind.value, number(axis.extent)) for axis in of]

    def transform(step: Transform) -> object:
        if isinstance(step, Resize):
            return "resize", axes(step.source, step.result), number(step.start), number(step.step)
        if isinstance(step, Split):
            return "split", axes(step.source, step.outer, step.inner)
        return "merge", axes(step.outer, step.inner, step.result)

    def shapes(results: Iterable[tuple[DataType, tuple[Scalar, ...]]]) -> list[object]:
        return [(dtype.value, [*map(number, shape)]) for dtype, shape in results]

    for tensor in fusion.tensors():
        op, domain = tensor.op, tensor.domain
        description = (
            tensor.name,
            tensor.dtype.value,
            (op.name, op.attributes, shapes(op.results), op.index, op.names, op.aliases)
            if isinstance(op, nodes.Call)
            else op,
            [*map(number, tensor.operands)],
            axes(*domain.root),
            [*map(transform, domain.transforms)],
            None if domain.logical == domain.root else axes(*domain.logical),
            *tensor.where,
        )
        record(tensor, description)
    interface = (
        [*map(number, fusion.inputs)],
        [(number(r.tensor), r.stride_order, r.may_view) for r in fusion.results],
        [(number(w.tensor), number(w.target)) for w in fusion.writes],
        [(number(c.condition), c.message, [*map(number, c.values)]) for c in fusion.checks],
        [(number(g.condition), g.reason) for g in fusion.guards],
    )
    return "\n".join([*lines, repr(interface)])
