"""Random programs. Each move adds one op of the DSL, with whatever operands it lacks."""

import contextlib
import random
import re
from dataclasses import replace

import numpy as np

from fuser import DataType, FusionDefinition
from fuser.errors import DefinitionError
from fuser.ops.table import OPS, TypeRule
from tests.fuzz.draft import (
    DTYPES,
    FLOATS,
    MOST_AXES,
    MOST_ELEMENTS,
    ONE,
    Draft,
    Unsuitable,
    bulk,
    count,
    require,
)
from tests.fuzz.programs import CALLS, NAMES, Dim, Line, Program

_ROWS = [row for row in OPS.values() if row.public]
# These keep errors small, so that what follows them is still checked closely.
_COMMON_ROWS = [OPS[n] for n in ("add", "add", "sub", "mul", "mul", "maximum", "where", "tanh")]


def elementwise(d):
    row = d.rng.choice(_ROWS if d.chance(0.7) and not d.is_structural else _COMMON_ROWS)
    x = d.tensor()
    if x.dtype.category not in row.accepts and row.rule not in (TypeRule.FLOAT, TypeRule.LOGICAL):
        x = d.converted(x, d.rng.choice([t for t in DTYPES if t.category in row.accepts]))
    if row.rule is TypeRule.WHERE:
        other = d.partner(x.dims)
        threshold = d.number(other.dtype.real)
        condition = d.op("ne" if other.dtype.is_complex else "gt", other, threshold)
        second = d.partner(x.dims, exact=True) if d.chance(0.6) else d.number(x.dtype)
        return d.op("where", condition, *d.rng.sample([x, second], 2))
    if row.arity == 1:
        return d.op(row.name, x)
    dtype = x.dtype if d.chance(0.5) or row.rule is TypeRule.COMPLEX else None
    other = d.number(x.dtype) if d.chance(0.25) else d.partner(x.dims, dtype)
    return d.op(row.name, *d.rng.sample([x, other], 2))


def composite(d):
    x = d.tensor()
    name = d.rng.choice(["add_alpha", "sub_alpha", "addcmul", "lerp", "clamp", "threshold"])
    if name in ("clamp", "threshold"):
        return d.op(name, x, d.number(x.dtype), d.number(x.dtype))
    others = [d.partner(x.dims, exact=True)] * (name == "addcmul")
    return d.op(name, x, d.partner(x.dims), *others, d.number(d.rng.choice([x.dtype, d.dtype()])))


def cast(d):
    x = d.tensor()
    result = d.op("cast", x, d.dtype() if d.chance(0.5) else d.rng.choice(FLOATS))
    if d.chance(0.4):
        d.op("cast", result, x.dtype)


def scalar_arithmetic(d):
    x, axis = d.ranked()
    size = d.add(f"fd.ops.cast({x.name}.size({axis}), DataType.Double)", prefix="s")
    name = d.rng.choice(["add", "mul", "truediv", "maximum"])
    return d.op("mul", x, f"fd.ops.{name}({size.name}, {d.number(DataType.Double)})")


def _axes(d, x):
    rank = len(x.dims)
    return sorted(d.rng.sample(range(rank), 1 if d.chance(0.6) else d.rng.randint(1, rank)))


def reduce(d):
    x, _ = d.ranked()
    names = ["sum"] * 5 + ["max", "max", "min", "prod", "mean", "argmax", "argmin"]
    name, axes, keepdim = d.rng.choice(names), _axes(d, x), d.chance(0.6)
    require(not name.startswith("arg") or all(count([x.dims[axis] for axis in axes])))
    result = d.op(name, x, axes, keepdim)
    if keepdim and d.chance(0.7):
        d.op(d.rng.choice(["sub", "add", "mul"]), x, result)


def statistics(d):
    x, _ = d.ranked()
    name, axes = d.rng.choice(["var", "var_mean", "welford", "batch_norm"]), _axes(d, x)
    if name == "welford":
        return d.op(name, x, axes, pick=f"[{d.rng.randrange(3)}]")
    if name == "batch_norm":
        require(len(x.dims) > 1 and not x.dtype.is_complex)
        weight, bias = (d.partner(x.dims[1:2], exact=True) for _ in range(2))
        return d.op(name, x, weight, bias, None, None, 0.1, 1e-5, True, pick="[0]")
    pick = f"[{d.rng.randrange(2)}]" * (name == "var_mean")
    return d.op(name, x, axes, d.rng.randrange(2), d.chance(0.6), pick=pick)


def scan(d):
    x, axis = d.ranked()
    return d.op(d.rng.choice(["cumsum", "cumsum", "cumprod", "cummax", "cummin"]), x, axis)


def permute(d):
    x, _ = d.ranked(2)
    order = d.rng.sample(range(len(x.dims)), len(x.dims))
    return d.op("permute" if d.chance(0.85) else "stride_order", x, order)


def broadcast(d):
    x = d.tensor(lambda line: len(line.dims) < MOST_AXES)
    place, rank = d.rng.randint(0, len(x.dims)), len(x.dims) + 1
    if d.chance(0.5):
        return d.op("broadcast", x, [axis == place for axis in range(rank)])
    dims = [*x.dims[:place], *d.fresh_dims(1, x.dims), *x.dims[place:]]
    return d.op("broadcast_in_dim", x, d.shape(dims), [a for a in range(rank) if a != place])


def expand_or_squeeze(d):
    x = d.tensor(lambda line: ONE in line.dims)
    axis = d.rng.choice([axis for axis, dim in enumerate(x.dims) if dim == ONE])
    if d.chance(0.4):
        return d.op("squeeze", x, [axis])
    shape = [-1] * len(x.dims)
    shape[axis : axis + 1] = d.shape(d.fresh_dims(1, x.dims))
    return d.op("expand", x, shape)


def reshape(d):
    """Regroup a run of axes into one, two or three."""
    x, first = d.ranked()
    last = d.rng.randint(first + 1, len(x.dims))
    rest, parts = count(x.dims[first:last]), []
    for _ in range(d.rng.choice([0, 0, 1, 1, 2])):
        options = [[k for k in range(1, 17) if n % k == 0] for n in rest]
        shared = [k for k in options[0] if k > 1 and all(k in others for others in options)]
        part = [d.rng.choice(shared)] * CALLS if shared else [*map(d.rng.choice, options)]
        rest = [n // k for n, k in zip(rest, part, strict=True)]
        parts.append(Dim(tuple(part)))
    place = d.rng.randint(0, len(parts))
    dims = [*x.dims[:first], *parts[:place], Dim(tuple(rest)), *parts[place:], *x.dims[last:]]
    require(len(dims) <= MOST_AXES)
    place += first
    others = dims[:place] + dims[place + 1 :]
    shape = d.shape(others)
    shape.insert(place, -1 if all(count(others)) and d.chance(0.7) else d.size(rest))
    return d.op("reshape", x, shape)


def slice_(d):
    x, _ = d.ranked()
    rng, axes = d.rng, _axes(d, x)
    if d.chance(0.5):
        options = ["1:", ":-1", "::2", "::-1", "1::3", ":2", "-3:", "1:-1", "-2::-2", "2:5"]
        keys = [rng.choice(options) if axis in axes else ":" for axis in range(len(x.dims))]
        return d.add(f"{x.name}[{', '.join(keys)}]")
    starts, ends = [0] * len(x.dims), [f"{x.name}.size({axis})" for axis in range(len(x.dims))]
    for axis in axes:
        if d.chance(0.4):
            rng.choice([starts, ends])[axis] = f"{x.name}.size({axis}) // 2"
        else:
            cuts = [sorted(rng.randint(0, n + 1) for _ in range(2)) for n in x.dims[axis].sizes]
            starts[axis], ends[axis] = map(d.size, zip(*cuts, strict=True))
    return d.op("slice", x, starts, ends)


def pad(d):
    x, first = d.ranked()
    widths = []
    for dim in reversed(x.dims[first:]):
        options = [0, 0, 1, 2, 5] + [-1] * (min(dim.sizes) >= 2)
        for _ in range(2):
            varies = d.chance(0.15)
            widths.append(
                d.scalar(d.rng.choices(options, k=CALLS)) if varies else d.rng.choice(options)
            )
    require(bulk([Dim(tuple(n + 10 for n in dim.sizes)) for dim in x.dims]) < 5e6)
    return d.op("pad", x, widths, *[d.number(x.dtype)] * d.chance(0.6))


def cat(d):
    x, axis = d.ranked()
    require(bulk(x.dims) < MOST_ELEMENTS)
    pieces = [x]
    for _ in range(d.rng.choice([1, 1, 2])):
        dims = list(x.dims)
        if d.chance(0.5):
            (dims[axis],) = d.fresh_dims(1, dims[:axis] + dims[axis + 1 :])
        pieces.append(d.partner(dims, x.dtype, exact=True))
    return d.op("cat", d.rng.sample(pieces, len(pieces)), axis)


def triu(d):
    return d.op("triu", d.ranked(2)[0], d.number(DataType.Int))


def lookup(d):
    x, axis = d.ranked()
    target, others = x.dims[axis], x.dims[:axis] + x.dims[axis + 1 :]
    require(all(target.sizes))
    name = d.rng.choice(["gather", "take_along_axis", "index_select", "select", "embedding_fwd"])
    (length,) = [target] if d.chance(0.5) else d.fresh_dims(1, others)
    if name == "select":
        return d.op(name, x, d.size(map(d.rng.randrange, target.sizes)), axis)
    if name == "embedding_fwd":
        require(len(x.dims) == 2 and axis == 0)
        return d.op(name, d.index(d.fresh_dims(2, others), target, exact=True), x)
    if name == "index_select":
        return d.op(name, x, d.index([length], target, exact=True), axis)
    dims = [*x.dims[:axis], length, *x.dims[axis + 1 :]]
    return d.op(name, x, d.index(dims, target, exact=d.chance(0.7)), axis)


def scatter(d):
    x, axis = d.ranked()
    accumulates = d.chance(0.3)
    axis = 0 if accumulates else axis
    require(all(x.dims[axis].sizes))
    dims = list(x.dims)
    dims[axis] = Dim(tuple(d.rng.randint(1, min(size + 1, 40)) for size in dims[axis].sizes))
    values = d.partner(dims, x.dtype, exact=True)
    if accumulates:
        return d.op("index_put_accumulate", x, d.index(dims[:1], x.dims[0], exact=True), values)
    index = d.index(dims, x.dims[axis], exact=True)
    return d.op("scatter", x, index, values if d.chance(0.8) else d.number(x.dtype), axis)


def sort(d):
    x, axis = d.ranked()
    if d.chance(0.5):
        return d.op("argsort", x, axis, d.chance(0.5))
    k = d.size(d.rng.randint(min(size, 1), min(size, 5)) for size in x.dims[axis].sizes)
    return d.op("topk", x, k, axis, d.chance(0.5), pick=f"[{d.rng.randrange(2)}]")


def factory(d):
    x = d.tensor()
    name = d.rng.choice(["iota"] * 4 + ["full", "uniform", "normal", "rand_like", "randn_like"])
    dtype = d.dtype() if name in ("iota", "full") else d.rng.choice(FLOATS)
    state = f"rng_seed={d.number(DataType.Int)}, rng_offset={d.rng.randrange(9)}"
    if name == "iota":
        require(x.dims)
        made = d.op(name, d.size(x.dims[-1].sizes), d.number(dtype), d.number(dtype), dtype)
    elif name == "full":
        made = d.op(name, d.shape(x.dims), d.number(dtype), dtype)
    elif name.endswith("like"):
        made = d.op(name, x, state)
    else:
        made = d.op(name, -1.0, 2.0, d.shape(x.dims), state, f"dtype={dtype!r}")
    return d.op(d.rng.choice(["add", "mul"]), *d.rng.sample([x, made], 2))


def product(d):
    x, _ = d.ranked()
    inner, (columns,) = x.dims[-1], d.fresh_dims(1, x.dims)
    if d.chance(0.15):
        require(len(x.dims) <= 4 and bulk([*x.dims, *x.dims[-2:-1]]) <= MOST_ELEMENTS)
        x = d.op("broadcast", x, [True] * (4 - len(x.dims)) + [False] * len(x.dims))
        x = d.converted(x, d.rng.choice(FLOATS))
        key, value = (d.partner(x.dims, x.dtype, exact=True) for _ in range(2))
        return d.op("sdpfa_fwd", x, key, value, f"is_causal={d.chance(0.5)}", pick="[0]")
    if d.chance(0.5):
        return d.op("matmul", x, d.partner([inner, columns], x.dtype, exact=True))
    weight = d.partner([columns, inner], x.dtype, exact=True)
    return d.op("linear", x, weight, *[d.partner([columns], x.dtype, exact=True)] * d.chance(0.5))


def update(d):
    """Combine an input with a view of itself, and write that into it."""
    if d.chance(0.6):
        # A write goes straight into its input only if no later kernel reads that.
        d.input(d.ranked()[0].dims)
    x = d.tensor(lambda line: line.arguments and line.dims and _may_write(d, line))
    views = [x.name, f"{x.name}[::-1]", f"{x.name}[..., ::-1]", f"{x.name}[:1]"]
    if d.chance(0.4):
        views[0] = _overlapping(d, x).name
    if len(x.dims) == 2 and x.dims[0] == x.dims[1]:
        views.append(f"fd.ops.permute({x.name}, [1, 0])")
    view = d.rng.choice(views if all(x.dims[0].sizes) else views[:3])
    needs_tensor = d.chance(0.5) or view.endswith("[:1]")
    other = d.partner(x.dims, exact=True) if needs_tensor else d.number(x.dtype)
    d.writes[x.name] = d.converted(d.op("add", view, other), x.dtype).name


def _overlapping(d, x):
    """Another input in the same memory, which it runs through backwards along some axes."""
    signs = [d.rng.choice([1, -1]) for _ in x.dims]
    arrays = []
    for array in x.arguments:
        steps = np.multiply(array.options.get("steps", 1), signs).tolist()
        arrays.append(replace(array, options=array.options | {"steps": steps}))
    shape = [1 if dim == ONE else -1 for dim in x.dims]
    twin = d.add(f"fd.define_tensor({shape}, False, {x.dtype!r})", arrays)
    d.hidden.add(twin.name)
    return twin


def _may_write(d, target):
    repeats = any(0 in array.options.get("steps", ()) for array in target.arguments)
    return not repeats and target.name not in d.writes


MOVES = {
    elementwise: 30,
    composite: 3,
    cast: 3,
    scalar_arithmetic: 1,
    reduce: 10,
    statistics: 2,
    scan: 2,
    permute: 6,
    broadcast: 3,
    expand_or_squeeze: 3,
    reshape: 6,
    slice_: 5,
    pad: 3,
    cat: 3,
    triu: 1,
    lookup: 4,
    scatter: 2,
    sort: 1,
    factory: 3,
    product: 2,
    update: 4,
}


def _outputs(d):
    """Every value that nothing uses, less a few; a few others; and writes into inputs."""
    used = {name for line in d.lines for name in NAMES.findall(line.source.replace(".size", "_"))}
    computed = [line for line in d.tensors() if not line.arguments] or d.tensors()
    chosen = [line for line in computed[:-1] if line.name not in used and d.chance(0.9)]
    chosen += [computed[-1], *d.rng.choices(d.tensors(), k=d.rng.choice([0, 0, 1, 2]))]
    sources = [f"fd.add_output({line.name})" for line in chosen]
    for target in d.tensors():
        if target.arguments and _may_write(d, target) and d.chance(0.12):
            sizes = [dim.sizes for dim in target.dims]
            fits = [
                line
                for line in computed
                if line.dtype is target.dtype and [dim.sizes for dim in line.dims] == sizes
            ]
            if fits:
                d.writes[target.name] = d.rng.choice(fits).name
    sources += [f"fd.add_output({value}, {target})" for target, value in d.writes.items()]
    return [Line(None, source) for source in sources]


def generate(seed, mix=MOVES, length=None, may_be_huge=True):
    """A program of 3 to 40 moves, the same for the same seed."""
    rng = random.Random(seed)
    # Leaving moves out makes long runs of the others, such as chains of views.
    moves = [move for move in mix if move is elementwise or rng.random() < 0.6]
    weights = [mix[move] * rng.choice([0.3, 1, 3]) for move in moves]
    remaining = rng.choice([rng.randint(3, 8), rng.randint(3, 16), rng.randint(3, 40)])
    remaining = length or remaining
    with FusionDefinition() as fd:
        d = Draft(rng, fd, may_be_huge)
        weights[0] *= 0.4 if d.is_structural else 1
        d.input(d.fresh_dims(rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4])))
        while remaining:
            # The DSL refuses some draws, such as `erf` of a complex number, and keeps no trace.
            with contextlib.suppress(Unsuitable, DefinitionError):
                rng.choices(moves, weights)[0](d)
                remaining -= 1
    return Program((*d.lines, *_outputs(d)), tuple(range(CALLS)))


def varied(seed):
    """As a long run has it: a third with low limits, and half with the implicit random state."""
    program = generate(seed)
    lines = program.lines
    if seed % 2:
        state = re.compile(r", rng_seed=[^,]+, rng_offset=\d+")
        lines = tuple(replace(line, source=state.sub("", line.source)) for line in lines)
    return replace(program, lines=lines, has_low_limits=seed % 3 == 0, as_shipped=seed % 37 == 0)
