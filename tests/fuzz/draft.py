"""A program in the making: its values so far, and random operands for the next op."""

import math

from fuser import DataType, FusionDefinition
from fuser.arguments import TensorInfo
from fuser.ir.evaluate_scalars import evaluator
from tests.fuzz.programs import CALLS, Array, Dim, Line, run

MOST_ELEMENTS = 400_000
MOST_AXES = 5

DTYPES = [d for d in DataType if d not in (DataType.Index, DataType.Null) and not d.is_float8]
FLOATS = [dtype for dtype in DTYPES if dtype.is_float]
ONE = Dim((1,) * CALLS, "b")

# Primes, and each vector width and unroll factor with its neighbours.
_SMALL = [2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17]
_EDGES = [1, 1, 1, 2, 2, 3, 4, 5, 8]
_LARGE = [*_SMALL, 24, 31, 32, 33, 63, 64, 65, 97, 127, 128, 129, 257, 1031]
_HUGE = [3, 17, 64, 130, 257, 521, 1024, 2053, 4097, 70_001, 262_147]


class Unsuitable(Exception):
    """The op that was drawn does not fit the operands that were drawn."""


def require(condition):
    if not condition:
        raise Unsuitable


def count(dims):
    """The number of elements, in each call."""
    return tuple(math.prod(dim.sizes[call] for dim in dims) for call in range(CALLS))


def bulk(dims):
    """The most elements that a call could need, were the empty axes reduced away."""
    return max(math.prod(dim.sizes[call] or 1 for dim in dims) for call in range(CALLS))


class Draft:
    def __init__(self, rng, fd: FusionDefinition, may_be_huge=True):
        self.rng = rng
        self.lines = []
        # The name of the value that goes into each input that is written.
        self.writes = {}
        # Inputs that overlap one that is written. A view of one could show old contents or new.
        self.hidden = set()
        self._namespace = {"fd": fd}
        self._arguments = [[] for _ in range(CALLS)]
        self._evaluators = [evaluator(arguments) for arguments in self._arguments]
        # Each program leans one way, so that some are all float32, all dense, or free of NaN.
        self._dtypes = rng.choice([[DataType.Float]] * 2 + [FLOATS, DTYPES, DTYPES])
        self._styles = rng.choice([["normal"], ["positive"], ["normal", "whole", "special"]])
        self._odd_layouts = rng.choice([0, 0.3, 0.8])
        self._fixed_sizes = rng.choice([0, 0, 0.2, 1])
        # With little arithmetic to compile or to blur the results, many more loops get tested.
        self.is_structural = self.chance(0.5)
        self._is_huge = self.chance(0.15) and may_be_huge
        self._edges = _EDGES + [0, 0] * self.chance(0.4)

    def chance(self, probability):
        return self.rng.random() < probability

    def add(self, source, arguments=(), prefix="t"):
        """Run one more line, and return it."""
        name = f"{prefix}{len(self.lines)}"
        run(f"{name} = {source}", self._namespace)
        for known, argument in zip(self._arguments, arguments, strict=False):
            is_array = isinstance(argument, Array)
            known.append(TensorInfo(DataType.Null, argument.shape, ()) if is_array else argument)
        value, dims = self._namespace[name], None
        if value.is_tensor():
            dims = tuple(
                Dim(tuple(size(axis.extent) for size in self._evaluators), axis.kind.value)
                for axis in value._node.logical
            )
        self.lines.append(Line(name, source, tuple(arguments), value.dtype(), dims))
        return self.lines[-1]

    def op(self, name, *args, pick=""):
        return self.add(f"fd.ops.{name}({', '.join(map(text, args))}){pick}")

    def tensors(self):
        return [
            line for line in self.lines if line.dims is not None and line.name not in self.hidden
        ]

    def dtype(self):
        return self.rng.choice(self._dtypes)

    def fresh_dims(self, rank, beside=()):
        """New axes, small enough to stand beside these."""
        dims = []
        for _ in range(rank):
            room = (MOST_ELEMENTS if self._is_huge else 20_000) // bulk([*beside, *dims])
            pools = (_SMALL, self._edges, _HUGE if self._is_huge else _LARGE)
            sizes = [self.rng.choice([n for n in pool if n <= room] or [1]) for pool in pools]
            if self.chance(0.08):
                dims.append(ONE)
            elif dims and self.chance(0.15) and max(dims[-1].sizes) <= room:
                dims.append(dims[-1])
            else:
                dims.append(Dim((sizes[0],) * CALLS if self.chance(0.15) else tuple(sizes)))
        self.rng.shuffle(dims)
        return dims

    def input(self, dims, dtype=None):
        rng, dtype, rank = self.rng, dtype or self.dtype(), len(dims)
        shape = [
            dim.sizes[0]
            if dim.kind == "b" or (len(set(dim.sizes)) == 1 and self.chance(self._fixed_sizes))
            else -1
            for dim in dims
        ]
        promised = self.chance(0.4)
        layouts = [self._layout(rank, dense=promised) for _ in range(CALLS)]
        if promised or self.chance(0.7):
            layouts = layouts[:1] * CALLS
        source = f"fd.define_tensor({shape}, {promised}, {dtype!r}"
        if promised and (order := layouts[0].get("order")):
            source += f", stride_order={[rank - 1 - order.index(dim) for dim in range(rank)]}"
        contents = {"seed": rng.randrange(1000, 10**6), "values": rng.choice(self._styles)}
        arrays = [
            Array(dtype.value, tuple(dim.sizes[call] for dim in dims), contents | layout)
            for call, layout in enumerate(layouts)
        ]
        return self.add(f"{source})", arrays)

    def _layout(self, rank, dense):
        rng, layout = self.rng, {}
        if self.chance(0.5):
            layout["offset"] = rng.choice([1, 2, 3, 7])
        if rank > 1 and self.chance(self._odd_layouts):
            layout["order"] = rng.sample(range(rank), rank)
        if rank and not dense and self.chance(self._odd_layouts):
            layout["steps"] = [rng.choice([1, 1, 1, 2, -1, 0]) for _ in range(rank)]
        return layout

    def tensor(self, suits=lambda line: True):
        """A value so far, and most often a recent one."""
        options = [t for t in self.tensors() if suits(t) and bulk(t.dims) <= MOST_ELEMENTS]
        if self.chance(0.9):
            # Else a single empty slice would leave nothing to compare in the rest of the program.
            options = [t for t in options if count(t.dims)[0] and count(t.dims)[-1]]
        require(options)
        return options[-1 - min(int(self.rng.expovariate(0.7)), len(options) - 1)]

    def ranked(self, least=1):
        """A tensor and one of its axes."""
        x = self.tensor(lambda line: len(line.dims) >= least)
        return x, self.rng.randrange(len(x.dims))

    def partner(self, dims, dtype=None, exact=False):
        """A tensor that broadcasts with these axes or, if `exact`, has the same sizes."""

        def suits(line):
            if exact:
                return [dim.sizes for dim in line.dims] == [dim.sizes for dim in dims]
            pairs = list(zip(reversed(line.dims), reversed(dims), strict=False))
            longest = max(line.dims, dims, key=len)
            met = [Dim(tuple(map(max, a.sizes, b.sizes))) for a, b in pairs]
            small = bulk([*met, *longest[: len(longest) - len(met)]]) <= MOST_ELEMENTS
            return small and all(_meet(a, b) for a, b in pairs)

        options = [line for line in self.tensors() if suits(line)]
        if options and self.chance(0.75):
            return self.converted(self.rng.choice(options), dtype)
        if not exact:
            dims = dims[self.rng.randint(0, len(dims)) * self.chance(0.3) :]
            grown = [self._grown(dim, dims) for dim in dims]
            dims = grown if bulk(grown) <= MOST_ELEMENTS else dims
            dims = [ONE if self.chance(0.2) else dim for dim in dims]
        return self.input(dims, dtype)

    def _grown(self, dim, dims):
        """An axis that `dim` stretches to meet, in the calls where it can."""
        if dim.kind == "i" or self.chance(0.6) or bulk(dims) > MOST_ELEMENTS // 64:
            return dim
        return Dim(tuple(self.rng.choice([2, 3]) if size == 1 else size for size in dim.sizes))

    def converted(self, x, dtype):
        return x if dtype in (None, x.dtype) else self.op("cast", x, dtype)

    def number(self, dtype):
        """Source for a scalar of this dtype's category: a literal, or else an input."""
        if dtype is DataType.Bool:
            pool = [False, True]
        elif dtype.is_integer:
            pool = [0, 1, 1, 2, 3, 7, *(() if dtype.is_unsigned else (-1, -5))]
        else:
            pool = [0.0, 1.0, 1.0, 2.0, 2.0, 0.5, -1.5, 0.1, 3.0]
            pool = [complex(n, 1 - n) for n in pool] if dtype.is_complex else pool
        if self.chance(0.7):
            return repr(self.rng.choice(pool))
        return self.scalar(self.rng.choices(pool, k=CALLS), dtype)

    def scalar(self, values, dtype=DataType.Int):
        return self.add(f"fd.define_scalar(dtype={dtype!r})", values, "s").name

    def size(self, sizes):
        """Source for an integer that has these values in the calls."""
        sizes = tuple(sizes)
        if len(set(sizes)) == 1 and self.chance(0.7):
            return str(sizes[0])
        reads = [
            f"{line.name}.size({axis})"
            for line in self.tensors()
            for axis, dim in enumerate(line.dims)
            if dim.sizes == sizes
        ]
        return self.rng.choice(reads) if reads and self.chance(0.85) else self.scalar(sizes)

    def shape(self, dims):
        return [self.size(dim.sizes) for dim in dims]

    def index(self, dims, target, exact=False):
        """An integer tensor whose elements are in range for the axis `target`."""
        index = self.partner(dims, self.rng.choice([DataType.Int, DataType.Int32]), exact=True)
        if not exact:
            index = self.input([ONE if self.chance(0.2) else dim for dim in dims], index.dtype)
        return self.op("remainder", index, self.size(target.sizes))


def _meet(a, b):
    return all(
        m == n or (m == 1 and a.kind != "i") or (n == 1 and b.kind != "i")
        for m, n in zip(a.sizes, b.sizes, strict=True)
    )


def text(argument):
    if isinstance(argument, Line):
        return argument.name
    if isinstance(argument, list):
        return f"[{', '.join(map(text, argument))}]"
    return argument if isinstance(argument, str) else repr(argument)
