"""Builds a `Fusion`, node by node, for every front end.

The builder has no promotion rules: a front end casts operands first. Axes may be negative, and
sizes may be Python integers. More ops are in `views`, `reshape`, `indexing`, `library` and
`composites`, as functions that take the builder first.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, overload

from fuser.dtypes import DataType
from fuser.errors import DefinitionError, SourceLine
from fuser.graphs import postorder
from fuser.ir import flow, nodes, sizes
from fuser.ir.domains import AxisKind, Domain, IterDomain, Transform
from fuser.ir.lines import PACKAGE as PACKAGE
from fuser.ir.lines import user_line as user_line
from fuser.ir.nodes import Check, Fusion, Operation, Result, TensorView, Value, Write
from fuser.ir.order import MAX_DEPTH, Order, Scope, needs_order, shorten
from fuser.ir.rewrite import map_domain, unused_scalar_name
from fuser.ir.scalars import (
    FALSE,
    ONE,
    TRUE,
    Constant,
    Number,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    Variable,
    apply,
    integer,
    operands_of,
    variables_of,
)
from fuser.ir.sizes import SizeLike, compute, known
from fuser.ops.table import OPS, TypeRule

MAX_RANK = 32
MAX_OPS = 100_000

_MOVES = ("cast", "set", "segment_set", "stop_gradient", "where")
_BOOL_RULES = (TypeRule.PREDICATE, TypeRule.COMPARE, TypeRule.LOGICAL)
_COMPLEX = {DataType.Float: DataType.ComplexFloat, DataType.Double: DataType.ComplexDouble}
# Ops whose result is not negative if no operand is.
_KEEP_SIGN = ("minimum", "maximum", "div", "floor_divide", "ceildiv", "mod", "remainder")


class Builder:
    def __init__(self) -> None:
        # A front end that knows the user's line better than the stack does sets this.
        self.line: SourceLine | None = None
        self.inputs: list[Value] = []
        self.lookups: list[nodes.Lookup] = []
        self.results: list[Result] = []
        self.writes: list[Write] = []
        # How many offsets of the implicit random state one call uses up.
        self.random_draws = 0
        self._tensors: list[TensorView] = []
        self._input_lines: list[SourceLine] = []
        self._checks: dict[Scalar, Check] = {}
        self._random_state: list[ScalarInput] = []
        self._evaluable: set[Scalar] = set()
        self._non_negative: dict[Scalar, None] = {}
        self._axes = self._scalars = self._ops = 0
        self.order = Order()
        self._variables: list[Scalar] = []

    # Errors and checks

    def where(self) -> SourceLine:
        return self.line or user_line()

    def fail(self, message: str) -> NoReturn:
        raise DefinitionError(f"{self.where()}: {message}")

    def check(self, condition: Scalar, message: str, *values: Scalar) -> None:
        """Require `condition` of every call. `message` has a `{0}` field for each value."""
        if condition is TRUE or condition in self._checks:
            return
        if condition is FALSE and not self.order.is_nested:
            self.fail(
                message.format(*(v.value if isinstance(v, Constant) else "?" for v in values))
            )
        where = self.where()
        self.add_check(Check(condition, f"{where.as_format()}: {message}", values), where)

    def add_check(self, check: Check, where: SourceLine) -> None:
        if self._checks.setdefault(check.condition, check) is check and (
            self.order.is_nested or any(map(variables_of, (check.condition, *check.values)))
        ):
            self.order.add(flow.Require(check, where))

    def start_again(self, outline: Fusion) -> None:
        """Forget all. The caller goes on to add inputs like the outline's."""
        Builder.__init__(self)
        self._input_lines += outline.input_lines
        self._checks |= {check.condition: check for check in outline.checks}
        self._scalars = unused_scalar_name(outline)

    def dim(self, op: str, dim: int, rank: int) -> int:
        """An axis number, counted from the front."""
        if not -rank <= dim < rank:
            self.fail(f"{op}: axis {dim} is out of range for a tensor of rank {rank}.")
        return dim % rank

    def dims(self, op: str, dims: Iterable[int], rank: int) -> list[int]:
        wrapped = [self.dim(op, dim, rank) for dim in dims]
        if len(set(wrapped)) != len(wrapped):
            self.fail(f"{op}: the axes {wrapped} name one axis twice.")
        return wrapped

    def mark(self) -> tuple[int, ...]:
        """A point that `roll_back` can return to."""
        return (self.random_draws, self._ops, *self.order.mark(), *map(len, self._logs()))

    def roll_back(self, mark: tuple[int, ...]) -> None:
        """Forget all that was built since `mark`, such as the first half of an op that failed."""
        self.random_draws, self._ops = mark[:2]
        self.order.roll_back(mark[2:4])
        shorten(self._logs(), mark[4:])

    def _logs(self) -> tuple[list[Any] | dict[Scalar, Any], ...]:
        lists = self.inputs, self.results, self.writes, self._tensors, self._random_state
        facts = self._checks, self._non_negative
        return (*lists, self.lookups, self._input_lines, self.order.sections, *facts)

    # Order

    @contextlib.contextmanager
    def region(self, op: str, repeats: bool = False) -> Iterator[list[flow.Statement]]:
        """Gives the flow of a loop's body or of an arm. What is checked there holds only there."""
        if len(self.order.open) > MAX_DEPTH:
            self.fail(f"{op}: loops and branches nest at most {MAX_DEPTH} deep.")
        facts = self._checks, self._non_negative
        scope, lengths = Scope(repeats), [len(each) for each in facts]
        self.order.enter(scope)
        try:
            yield scope.flow
        finally:
            self.order.leave()
            shorten(facts, lengths)

    def variable(self, dtype: DataType) -> Scalar:
        self._count_op()
        self._variables.append(Variable(dtype, len(self._variables)))
        return self._variables[-1]

    def given(self, dtype: DataType, axes: Sequence[IterDomain]) -> TensorView:
        return self.tensor(nodes.Given(len(self._tensors)), dtype, (), axes)

    # Scalars

    def constant(self, value: Number, dtype: DataType) -> Scalar:
        if dtype.is_integer and not isinstance(value, int) and not math.isfinite(value.real):
            self.fail(f"{dtype!r} cannot hold {value}.")
        return sizes.constant(value, dtype)

    def size(self, op: str, value: SizeLike) -> Scalar:
        """`value` as an `Int` that the launcher can work out, for a shape or a slice."""
        if not isinstance(value, Scalar):
            if not -(2**63) <= value < 2**63:
                self.fail(f"{op}: {value} does not fit in 64 bits.")
            return integer(value)
        size = self.cast(value, DataType.Int)
        seen = self._evaluable
        for node in postorder([size], lambda s: [o for o in operands_of(s) if o not in seen]):
            if isinstance(node, ScalarOp) and not sizes.is_size_op(node):
                self.fail(
                    f"{op}: a size cannot depend on `{node.op}` of {node.operands[0].dtype!r}. "
                    "Compute the size in Python, and pass it as a scalar input."
                )
            seen.add(node)
        return size

    def extent(self, op: str, value: SizeLike) -> Scalar:
        """A size that is checked not to be negative."""
        size = self.size(op, value)
        if not self.is_non_negative(size):
            self.check(compute("ge", size, 0), f"{op}: a size cannot be {{0}}.", size)
            self._non_negative[size] = None
        return size

    def note_non_negative(self, size: Scalar) -> None:
        self._non_negative[size] = None

    def is_non_negative(self, size: Scalar) -> bool:
        """Whether this is certain, once the checks so far have passed."""
        if isinstance(size, Constant):
            return size.value.real >= 0
        return isinstance(size, Size) or size in self._non_negative

    def scalar_input(self, dtype: DataType) -> Scalar:
        if dtype.is_float8:
            self.fail(f"a scalar input cannot be {dtype!r}. Define it as Float, and cast it.")
        self._count_op()
        value = ScalarInput(dtype, self._scalar_name(), len(self.inputs))
        self.inputs.append(value)
        self._input_lines.append(self.where())
        return value

    def random_state(self) -> tuple[Scalar, Scalar]:
        """A seed and a fresh offset. They come from two `Int` inputs that follow all others."""
        if self.order.in_loop:
            self.fail(
                "in a loop, a random op needs a seed and an offset that tell the turns apart."
            )
        if not self._random_state:
            # More inputs may follow, so `finish` assigns the positions.
            names = self._scalar_name(), self._scalar_name()
            self._random_state = [ScalarInput(DataType.Int, name, -1) for name in names]
        seed, offset = self._random_state
        draw, self.random_draws = self.random_draws, self.random_draws + 1
        return seed, apply("add", offset, draw) if draw else offset

    def _scalar_name(self) -> int:
        self._scalars += 1
        return self._scalars - 1

    # Nodes

    def axis(self, extent: Scalar, kind: AxisKind | None = None) -> IterDomain:
        """A new axis. Without `kind`, the extent decides."""
        self._non_negative[extent] = None
        self._axes += 1
        return IterDomain(self._axes - 1, extent, kind or sizes.kind_of(extent))

    def like(self, axes: Iterable[IterDomain]) -> list[IterDomain]:
        return [self.axis(axis.extent, axis.kind) for axis in axes]

    def tensor(
        self,
        op: Operation,
        dtype: DataType,
        operands: Sequence[Value],
        root: Sequence[IterDomain],
        transforms: Sequence[Transform] = (),
        logical: Sequence[IterDomain] | None = None,
    ) -> TensorView:
        domain = Domain(tuple(root), tuple(transforms), tuple(root if logical is None else logical))
        self.check_rank(len(domain.logical))
        self._count_op()
        tensor = TensorView(len(self._tensors), dtype, domain, op, tuple(operands), self.where())
        self._tensors.append(tensor)
        self.order.sections.append(self.order.section)
        return tensor

    def stretchable(self, result: TensorView, operand: TensorView) -> TensorView:
        """What an op has just made of `operand`, with axes that stretch if their size is 1."""

        def loosened(axis: IterDomain) -> IterDomain:
            is_open = axis in result.logical and known(axis.extent) is None
            return dataclasses.replace(axis, kind=AxisKind.SYMBOLIC) if is_open else axis

        if all(axis.kind is loosened(axis).kind for axis in result.logical):
            return result
        if result is operand:
            result = self.tensor(nodes.RESHAPE, result.dtype, [result], self.like(result.logical))
        result = dataclasses.replace(result, domain=map_domain(result.domain, loosened))
        self._tensors[result.name] = result
        return result

    def check_rank(self, rank: int) -> None:
        if rank > MAX_RANK:
            self.fail(f"a tensor has at most {MAX_RANK} axes, and this one would have {rank}.")

    def _count_op(self) -> None:
        self._ops += 1
        if self._ops > MAX_OPS:
            self.fail(f"a fusion has at most {MAX_OPS:,} ops. Divide the program into several.")

    # Tensor inputs

    def tensor_input(
        self, dtype: DataType, shape: Sequence[int | None], symbolic: bool = False
    ) -> TensorView:
        """A size of None is known at run time. If `symbolic`, it stretches when it is 1."""
        self.check_rank(len(shape))
        position, axes = len(self.inputs), []
        for dim, fixed in enumerate(shape):
            actual = Size(DataType.Int, self._scalar_name(), position, dim, None)
            if fixed is None:
                axes.append(
                    self.axis(actual, AxisKind.SYMBOLIC if symbolic else AxisKind.ITERATION)
                )
                continue
            axes.append(self.axis(self.extent("define_tensor", fixed)))
            self.check(
                apply("eq", actual, fixed),
                f"argument {position} has size {{0}} on axis {dim}, but is defined with {fixed}.",
                actual,
            )
        tensor = self.tensor(nodes.Input(position), dtype, (), axes)
        self.inputs.append(tensor)
        self._input_lines.append(tensor.where)
        return tensor

    def promise_strides(self, x: TensorView, layout: Sequence[tuple[int, bool | None]]) -> None:
        """Check an input's strides. `layout` has (axis, promise), outermost in memory first.

        True: the axis follows on from the next inner one. None: its stride is 0. False: anything.
        """
        assert isinstance(x.op, nodes.Input)
        position, empty = x.op.position, sizes.is_empty(x.shape)
        # `free` holds where the axis to follow has size 1 and no promise, and so any stride.
        expected, free = ONE, FALSE
        for dim, promise in reversed(layout):
            size, stride = x.shape[dim], Stride(DataType.Int, position, dim)
            if size is ONE:
                continue
            single = compute("eq", size, 1)
            found = f"argument {position} has stride {{0}} on axis {dim}, but is defined as"
            if promise is None:
                holds = sizes.any_of(apply("eq", stride, 0), single, empty)
                self.check(holds, f"{found} expanded there (stride 0).", stride)
            elif promise:
                holds = sizes.any_of(apply("eq", stride, expected), single, free, empty)
                advice = "Pass a contiguous copy, or define it with contiguity=False."
                self.check(holds, f"{found} contiguous (stride {{1}}). {advice}", stride, expected)
                if free is FALSE:
                    expected = size if expected is ONE else compute("mul", size, expected)
                else:
                    expected = apply("where", single, expected, apply("mul", size, stride))
                    free = sizes.all_of(free, single)
            else:
                expected, free = apply("mul", size, stride), single

    # Elementwise ops

    @overload
    def pointwise(
        self, name: str, first: TensorView, *rest: Value | Number, dtype: DataType | None = None
    ) -> TensorView: ...

    @overload
    def pointwise(
        self, name: str, first: Value | Number, *rest: Value | Number, dtype: DataType | None = None
    ) -> Value: ...

    def pointwise(
        self, name: str, first: Value | Number, *rest: Value | Number, dtype: DataType | None = None
    ) -> Value:
        """A row of the op table, on operands of one dtype; a Python number takes that dtype.

        Tensors of lower rank gain leading axes. With no tensor, the result is a scalar. Only
        `cast` and the random rows need `dtype`.
        """
        row, given = OPS[name], (first, *rest)
        typed = given[1:] if row.rule is TypeRule.WHERE else given
        (common,) = {value.dtype for value in typed if isinstance(value, Value)}
        if common.category not in row.accepts or (common.is_float8 and name not in _MOVES):
            self.fail(f"{name} is not defined for {common!r}.")
        operands = [v if isinstance(v, Value) else self.constant(v, common) for v in given]
        dtype = dtype or _result_dtype(row.rule, common)

        scalars = [value for value in operands if isinstance(value, Scalar)]
        if len(scalars) == len(operands):
            return self._scalar_op(name, dtype, scalars)
        rank = max(value.ndim for value in operands if isinstance(value, TensorView))
        operands = [self.with_rank(v, rank) if isinstance(v, TensorView) else v for v in operands]
        columns = zip(*(v.logical for v in operands if isinstance(v, TensorView)), strict=True)
        root = [self.meet(name, dim, column) for dim, column in enumerate(columns)]
        return self.tensor(nodes.Pointwise(name), dtype, operands, root)

    def _scalar_op(self, name: str, dtype: DataType, operands: list[Scalar]) -> Scalar:
        self._count_op()
        result = sizes.folded(name, *operands) or ScalarOp(dtype, name, tuple(operands))
        if (
            dtype is DataType.Int
            and name in _KEEP_SIGN
            and all(map(self.is_non_negative, operands))
        ):
            self._non_negative[result] = None
        return result

    def meet(self, op: str, dim: int, axes: Sequence[IterDomain]) -> IterDomain:
        """The root axis for operand axes that are paired, and stretch where they can."""
        fixed = sorted({n for a in axes if (n := known(a.extent)) is not None and n != 1})
        if len(fixed) > 1:
            self.fail(f"{op}: the operands have sizes {fixed[0]} and {fixed[1]} on axis {dim}.")
        for axis in axes:
            if axis.kind is AxisKind.ITERATION:
                return self.axis(axis.extent, axis.kind)
        extent = ONE
        for axis in axes:
            if axis.is_broadcast or extent is axis.extent:
                continue
            if extent is ONE or sizes.absorbs(axis.extent, extent):
                extent = axis.extent
            elif not sizes.absorbs(extent, axis.extent):
                extent = apply("broadcast_size", extent, axis.extent)
        return self.axis(extent)

    @overload
    def cast(self, value: TensorView, dtype: DataType) -> TensorView: ...

    @overload
    def cast(self, value: Scalar | Number, dtype: DataType) -> Scalar: ...

    def cast(self, value: Value | Number, dtype: DataType) -> Value:
        """Convert a value. One that already has `dtype` is returned itself."""
        if not isinstance(value, Value):
            return self.constant(value, dtype)
        if value.dtype is dtype:
            return value
        if isinstance(value, Constant) and not _overflows(value, dtype):
            return sizes.constant(value.value, dtype)
        return self.pointwise("cast", value, dtype=dtype)

    def broadcast(self, x: TensorView, is_new: Sequence[bool]) -> TensorView:
        """Insert a broadcast axis at each True."""
        kept = len(is_new) - sum(is_new)
        if kept != x.ndim:
            self.fail(f"broadcast: {kept} flags are False, but the tensor has rank {x.ndim}.")
        if not any(is_new):
            return x
        root = self.like(x.logical)
        old = iter(root)
        logical = [self.axis(ONE) if new else next(old) for new in is_new]
        return self.tensor(nodes.View("broadcast"), x.dtype, [x], root, (), logical)

    def with_rank(self, x: TensorView, rank: int) -> TensorView:
        """Add leading broadcast axes."""
        if x.ndim == rank:
            return x
        return self.broadcast(x, [True] * (rank - x.ndim) + [False] * x.ndim)

    def iota(self, length: SizeLike) -> TensorView:
        return self.tensor(nodes.Iota(), DataType.Int, (), [self.axis(self.extent("iota", length))])

    # Reductions and scans

    def reduce(
        self, name: str, x: TensorView, dims: Iterable[int], keepdim: bool = False
    ) -> TensorView:
        """sum, prod, max or min in `x`'s dtype, or argmax or argmin. No axes: no change."""
        dims = self.dims(name, dims, x.ndim)
        self._check_ordered(name, x)
        is_position = name in ("argmax", "argmin")
        if not dims:
            if not is_position:
                return x
            x, dims, keepdim = self.with_rank(x, x.ndim + 1), [0], False
        if is_position:
            filled = sizes.all_of(*(compute("ne", x.shape[dim], 0) for dim in dims))
            self.check(filled, f"{name}: an empty axis has no position to give.")
        reduced = [dim in dims for dim in range(x.ndim)]
        root = [
            self.axis(axis.extent, AxisKind.REDUCTION if gone else axis.kind)
            for axis, gone in zip(x.logical, reduced, strict=True)
        ]
        logical = [axis for axis in root if not axis.is_reduction]
        dtype = DataType.Int if is_position else x.dtype
        result = self.tensor(nodes.Reduce(name), dtype, [x], root, (), logical)
        return self.broadcast(result, reduced) if keepdim else result

    def scan(self, name: str, x: TensorView, dim: int) -> TensorView:
        """The running sum, prod, max or min."""
        op = nodes.Scan(name, self.dim(f"cum{name}", dim, x.ndim))
        self._check_ordered(name, x)
        return self.tensor(op, x.dtype, [x], self.like(x.logical))

    def _check_ordered(self, name: str, x: TensorView) -> None:
        if x.dtype.is_float8 or (x.dtype.is_complex and name not in ("sum", "prod")):
            self.fail(f"{name} is not defined for {x.dtype!r}.")

    # The finished program

    def output(
        self, x: TensorView, stride_order: Sequence[int] | None = None, may_view: bool = False
    ) -> None:
        order = None if stride_order is None else tuple(stride_order)
        self.results.append(Result(x, order, may_view))

    def finish(self) -> Fusion:
        """The program so far. Building may go on afterwards."""
        hidden = [
            ScalarInput(DataType.Int, value.name, len(self.inputs) + number)
            for number, value in enumerate(self._random_state)
        ]
        new = self._with_random_state(hidden) if hidden else self._tensors
        order = (*self.order.open[0].flow, flow.Compute(self.order.section))
        in_flow = {each.check for each in order if isinstance(each, flow.Require)}
        fusion = Fusion(
            (*self.inputs, *hidden),
            tuple(dataclasses.replace(r, tensor=new[r.tensor.name]) for r in self.results),
            tuple(Write(new[w.tensor.name], new[w.target.name]) for w in self.writes),
            tuple(check for check in self._checks.values() if check not in in_flow),
            input_lines=(*self._input_lines, *[self.where()] * len(hidden)),
            lookups=tuple(each._replace(indices=new[each.indices.name]) for each in self.lookups),
        )
        if needs_order(order, self.writes):
            order = flow.map_values(
                order, lambda v: new[v.name] if isinstance(v, TensorView) else v
            )
            fusion = dataclasses.replace(fusion, flow=order, sections=tuple(self.order.sections))
        used = set(fusion.tensors())
        return dataclasses.replace(fusion, unused=tuple(t for t in new if t not in used))

    def _with_random_state(self, hidden: Sequence[Scalar]) -> list[TensorView]:
        """Every tensor, reading `hidden` in place of the provisional seed and offset."""
        placed: dict[Scalar, Scalar] = dict(zip(self._random_state, hidden, strict=True))
        for draw in range(1, self.random_draws):
            placed[apply("add", self._random_state[1], draw)] = apply("add", hidden[1], draw)
        new: list[TensorView] = []
        for tensor in self._tensors:
            operands = tuple(
                new[v.name] if isinstance(v, TensorView) else placed.get(v, v)
                for v in tensor.operands
            )
            same = operands == tensor.operands
            new.append(tensor if same else dataclasses.replace(tensor, operands=operands))
        return new


def _result_dtype(rule: TypeRule, operands: DataType) -> DataType:
    if rule in _BOOL_RULES:
        return DataType.Bool
    if rule is TypeRule.COMPLEX:
        return _COMPLEX[operands]
    return operands.real if rule is TypeRule.REAL else operands


def _overflows(value: Constant, dtype: DataType) -> bool:
    """Whether this is a float outside an integer type. Kernels decide what that becomes."""
    if not dtype.is_integer or isinstance(value.value, int):
        return False
    limit = 2.0 ** (8 * dtype.itemsize)
    low, high = (0, limit) if dtype.is_unsigned else (-limit / 2, limit / 2)
    return not low <= value.value.real < high
