"""Builds loops, branches, reads of one number and writes to a part of a tensor.

A body is a function that is called once, on stand-ins for the values of any turn.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.ir import flow, nodes, views
from fuser.ir.builder import Builder
from fuser.ir.domains import IterDomain
from fuser.ir.flow import Carry, Choice
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import ONE, ZERO, Constant, Scalar, apply
from fuser.ir.sizes import SizeLike, compute, known, times
from fuser.ops.formats import held

# (The position of a carried tensor, one of its axes)
Resized = Collection[tuple[int, int]]


def item(b: Builder, x: TensorView, op: str = "item") -> Scalar:
    """The one element of a tensor of rank 0."""
    if x.ndim:
        b.fail(f"{op} needs a tensor of rank 0, not {x.ndim}.")
    if not fits_scalar(x.dtype):
        b.fail(f"{op}: a {x.dtype!r} cannot be read as a scalar. Cast it, or keep it as a tensor.")
    b.order.end_section()
    variable = b.variable(x.dtype)
    b.order.add(flow.Item(variable, x))
    return variable


def update(b: Builder, x: TensorView, target: TensorView, values: Value) -> TensorView:
    """`x` with `values`, cast and stretched, in the place of `target`, which is a view of it."""
    if isinstance(values, Scalar):
        stored = views.full(b, [], values, x.dtype)
    else:
        stored = b.cast(values, x.dtype)
    stored = views.expand(b, stored, target.shape, "an assignment")
    b.order.end_section()
    result = b.given(x.dtype, b.like(x.logical))
    b.order.add(flow.Update(result, x, target, stored))
    return result


def counted_loop(
    b: Builder,
    bounds: tuple[SizeLike, SizeLike, SizeLike],
    body: Callable[[Scalar, list[Value]], Sequence[Value]],
    initial: Sequence[Value],
    resized: Resized = (),
    names: Sequence[str] = (),
) -> list[Value]:
    """`bounds` are those of Python's `range`. `body` takes the index and the carried values."""
    start, stop, step = (b.size("for_loop", bound) for bound in bounds)
    b.check(compute("ne", step, 0), "for_loop: the step cannot be 0.")
    counter = index = b.variable(DataType.Int)
    if step is not ONE:
        is_backward = (known(step) or 0) < 0
        stride = compute("sub", 0, step) if is_backward else step
        index = apply(
            "sub" if is_backward else "add",
            start,
            counter if stride is ONE else times(counter, stride),
        )
        start, stop = ZERO, _turns(start, stop, step)

    def turn(values: list[Value]) -> Sequence[Value]:
        if b.is_non_negative(start):
            b.note_non_negative(counter)
        return body(index, values)

    return _loop(b, "for_loop", (counter, start, stop), turn, initial, resized, names)


def _turns(start: Scalar, stop: Scalar, step: Scalar) -> Scalar:
    """How long the range is, or less than 0."""

    def towards(low: Scalar, high: Scalar, stride: Scalar) -> Scalar:
        span = high if low is ZERO else compute("sub", high, low)
        return span if stride is ONE else compute("ceildiv", span, stride)

    forward, backward = (start, stop, step), (stop, start, compute("sub", 0, step))
    if (fixed := known(step)) is not None:
        return towards(*(forward if fixed > 0 else backward))
    return apply("where", apply("gt", step, 0), towards(*forward), towards(*backward))


def while_loop(
    b: Builder,
    test: Callable[[list[Value]], Value],
    body: Callable[[list[Value]], Sequence[Value]],
    initial: Sequence[Value],
    resized: Resized = (),
    names: Sequence[str] = (),
) -> list[Value]:
    def turn(values: list[Value]) -> Sequence[Value]:
        leave_unless(b, as_condition(b, "while_loop", test(values)))
        return body(values)

    return _loop(b, "while_loop", (None, ZERO, ZERO), turn, initial, resized, names)


def leave_unless(b: Builder, goes_on: Scalar) -> None:
    b.order.end_section()
    b.order.add(flow.Exit(goes_on))


def branch(
    b: Builder,
    condition: Value,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]],
) -> list[Value]:
    """The results of one arm. The arms agree on dtypes and ranks, but need not on sizes."""
    where, test = b.where(), as_condition(b, "cond", condition)
    with b.region("cond") as first:
        ours = list(then())
    with b.region("cond") as second:
        theirs = list(otherwise())
        if len(ours) != len(theirs):
            b.fail(f"cond: one arm gives {len(ours)} values, and the other {len(theirs)}.")
    return join(b, test, (first, second), [*zip(ours, theirs, strict=True)], where)


def join(
    b: Builder,
    test: Scalar,
    arms: Sequence[Sequence[flow.Statement]],
    results: Sequence[tuple[Value, Value]],
    where: SourceLine,
) -> list[Value]:
    """Make a branch of two regions, given what each of them gives."""
    first, second = arms

    def in_arm(arm: Sequence[flow.Statement], value: Value, other: Value) -> Value:
        last = arm[-1]
        assert isinstance(last, flow.Compute)
        with b.order.reopened(last.section):
            return _like_other(b, value, other)

    pairs = [(in_arm(first, x, y), in_arm(second, y, x)) for x, y in results]
    choices: list[Choice] = []

    def chosen(x: Scalar, y: Scalar) -> Scalar:
        if x is not y:
            choices.append(Choice(b.variable(x.dtype), x, y))
        return x if x is y else _scalar(choices[-1].final)

    finals: list[Value] = []
    for number, (x, y) in enumerate(pairs):
        if _kind(x) != _kind(y):
            b.fail(f"cond: result {number} is {_kind(x)} in one arm, and {_kind(y)} in the other.")
        if isinstance(x, TensorView) and isinstance(y, TensorView):
            axes = [
                b.axis(chosen(p.extent, q.extent), p.kind if p.kind is q.kind else None)
                for p, q in zip(x.logical, y.logical, strict=True)
            ]
            choices.append(Choice(b.given(x.dtype, axes), x, y))
            finals.append(choices[-1].final)
        else:
            _require_scalar(b, "cond", x)
            finals.append(chosen(_scalar(x), _scalar(y)))
    b.order.add(flow.Branch(test, tuple(choices), tuple(first), tuple(second), where))
    return finals


def _like_other(b: Builder, value: Value, other: Value) -> Value:
    """What one arm gave, as the kind of value that the other did, if that loses nothing."""
    if isinstance(value, Scalar) and _is_exact(value, other.dtype):
        if isinstance(other, TensorView) and not other.ndim:
            return views.full(b, [], value, other.dtype)
        if isinstance(other, Scalar) and isinstance(value, Constant):
            is_wider = isinstance(other, Constant) and value.dtype.category > other.dtype.category
            return value if is_wider else b.cast(value, other.dtype)
    return value


def _is_exact(value: Value, wanted: DataType) -> bool:
    """A literal may be rounded, as in any op."""
    found = value.dtype
    if isinstance(value, Constant) and found.category <= wanted.category:
        return wanted.real.is_float or held(value.value.real, wanted) == value.value
    return found is wanted or (
        found.is_float and wanted.is_float and found.itemsize < wanted.itemsize
    )


def _loop(
    b: Builder,
    op: str,
    counting: tuple[Scalar | None, Scalar, Scalar],
    turn: Callable[[list[Value]], Sequence[Value]],
    initial: Sequence[Value],
    resized: Resized,
    names: Sequence[str],
) -> list[Value]:
    where = b.where()
    for value in initial:
        _require_scalar(b, op, value)

    def stand_in(number: int, value: Value) -> Value:
        if isinstance(value, Scalar):
            return b.variable(value.dtype)
        axes = [
            b.axis(b.variable(DataType.Int)) if (number, dim) in resized else _like(b, axis)
            for dim, axis in enumerate(value.logical)
        ]
        return b.given(value.dtype, axes)

    with b.region(op, repeats=True) as body:
        inner = [stand_in(*each) for each in enumerate(initial)]
        given = list(turn(list(inner)))
        if len(given) != len(inner):
            b.fail(f"{op}: {len(inner)} values are carried, but the body gives {len(given)}.")
        following = [_next(b, op, *each) for each in enumerate(zip(inner, given, strict=True))]
    finals = [stand_in(*each) for each in enumerate(initial)]
    carries = list(map(Carry, inner, initial, following, finals))
    for number, dim in sorted(set(resized)):
        tensors = (value for value in carries[number] if isinstance(value, TensorView))
        carries.append(Carry(*(tensor.shape[dim] for tensor in tensors)))
    b.order.add(flow.Loop(*counting, tuple(carries), tuple(body), where, tuple(names)))
    return finals


def _like(b: Builder, axis: IterDomain) -> IterDomain:
    return b.axis(axis.extent, axis.kind)


def _next(b: Builder, op: str, number: int, pair: tuple[Value, Value]) -> Value:
    """What the body gave, as the kind of value that is carried."""
    inner, given = pair
    wanted = inner.dtype
    ranks = [value.ndim if isinstance(value, TensorView) else 0 for value in pair]
    if ranks[0] != ranks[1] or not _is_exact(given, wanted):
        b.fail(
            f"{op}: carried value {number} starts as {_kind(inner)}, but the body gives "
            f"{_kind(given)}. Cast one of them."
        )
    if isinstance(given, Scalar):
        given = b.cast(given, wanted)
        return given if isinstance(inner, Scalar) else views.full(b, [], given, wanted)
    given = b.cast(given, wanted)
    return item(b, given, op) if isinstance(inner, Scalar) else given


def as_condition(b: Builder, op: str, value: Value) -> Scalar:
    if value.dtype is not DataType.Bool or (isinstance(value, TensorView) and value.ndim):
        b.fail(f"{op}: the condition must be one Bool, not {_kind(value)}.")
    return item(b, value, op) if isinstance(value, TensorView) else value


def _kind(value: Value) -> str:
    if isinstance(value, TensorView):
        return f"a tensor of {value.dtype!r} and rank {value.ndim}"
    return f"a scalar of {value.dtype!r}"


def fits_scalar(dtype: DataType) -> bool:
    """Whether one of the executor's registers can hold it."""
    return not dtype.is_complex and (not dtype.is_float or dtype.itemsize >= 4)


def _require_scalar(b: Builder, op: str, value: Value) -> None:
    if isinstance(value, Scalar) and not fits_scalar(value.dtype):
        b.fail(f"{op}: a scalar of {value.dtype!r} cannot be carried. Make it a tensor of rank 0.")


def _scalar(value: Value) -> Scalar:
    assert not isinstance(value, nodes.TensorView)
    return value
