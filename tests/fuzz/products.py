"""Random programs around contractions: what feeds them, finishes them, and reduces their rows."""

import contextlib
import random
from typing import NamedTuple

from fuser import DataType
from tests.fuzz.programs import CALLS, Array, Dim, Line, Program
from tests.fuzz.trees import edited_trees

_SIZES = (
    (2, 3, 5, 6, 7, 8, 12, 13, 16, 17, 20),
    (0, 1, 1, 2, 9, 16, 33),
    (8, 15, 24, 31, 32, 48, 63, 64, 65, 70, 97, 130),
)
_NARROW = (DataType.Int8, DataType.UInt8, DataType.Bool)


class _Value(NamedTuple):
    name: str
    # A letter for each axis.
    axes: str


class _WithEditedTrees(Program):
    @contextlib.contextmanager
    def limits(self):
        with super().limits(), edited_trees():
            yield

    def script(self):
        head, tail = super().script().split("with FusionDefinition", 1)
        start = "from tests.fuzz.trees import edited_trees\n\n(kept := edited_trees()).__enter__()"
        return f"{head}{start}\nwith FusionDefinition{tail}"


def generate(seed):
    return _Writer(seed).program()


class _Writer:
    def __init__(self, seed):
        self._seed, self._lines = seed, []
        self._rng = rng = random.Random(seed)
        self._dtype = rng.choice(
            [*[DataType.Float] * 5, DataType.Double, DataType.Int32, DataType.Int]
        )
        self._batch = rng.choice(["", "", "b", "b", "bc"])
        self._sizes = {axis: tuple(map(rng.choice, _SIZES)) for axis in "mnke"}
        self._sizes |= {axis: (rng.choice((1, 2, 9)), rng.randint(0, 2), 2) for axis in "bc"}

    def program(self):
        rng = self._rng
        value = self._contract(self._operand(self._batch + "mk"), "k", "n")
        for _ in range(rng.choice((0, 1, 2, 3, 5))):
            if rng.random() < 0.15:
                self._output(value)
            if value.axes[-1] != "m":
                moves = [self._combined, self._combined, self._normalized, self._normalized]
                moves += [self._shifted, self._contracted_again, self._reduced, self._picked]
                value = rng.choice(moves)(value)
        self._output(value)
        is_low = self._seed % 4 > 0
        kind = _WithEditedTrees if self._seed % 3 == 2 else Program
        return kind(tuple(self._lines), tuple(range(CALLS)), is_low, self._seed % 37 == 0)

    def _line(self, source, axes, dtype=None, arguments=()):
        name, dims = f"t{len(self._lines)}", tuple(Dim(self._sizes[axis]) for axis in axes)
        self._lines.append(Line(name, source, arguments, dtype or self._dtype, dims))
        return _Value(name, axes)

    def _op(self, op, value, *others, axes=None, dtype=None):
        operands = ", ".join(
            each.name if isinstance(each, _Value) else repr(each) for each in (value, *others)
        )
        return self._line(f"fd.ops.{op}({operands})", value.axes if axes is None else axes, dtype)

    def _output(self, value):
        ranks = self._rng.sample(range(len(value.axes)), len(value.axes))
        if self._rng.random() < 0.25:
            value = self._op("stride_order", value, ranks)
        self._lines.append(Line(None, f"fd.add_output({value.name})"))

    def _input(self, axes, dtype=None, values=None):
        rng, dtype = self._rng, dtype or self._dtype
        options = {
            "seed": len(self._lines),
            "values": values
            or rng.choice(["whole", "normal", "normal", "special"][: 3 + (self._seed % 5 == 0)]),
        }
        if rng.random() < 0.4:
            options["order"] = rng.sample(range(len(axes)), len(axes))
        if rng.random() < 0.15:
            options["steps"] = [rng.choice((1, 1, 2, -1, 0)) for _ in axes]
        shapes = zip(*(self._sizes[axis] for axis in axes), strict=True)
        arrays = tuple(Array(dtype.value, shape, options) for shape in shapes)
        return self._line(
            f"fd.define_tensor({[-1] * len(axes)}, dtype={dtype!r})", axes, dtype, arrays
        )

    def _operand(self, axes):
        rng = self._rng
        if rng.random() < 0.15:
            return self._op("cast", self._input(axes, rng.choice(_NARROW)), self._dtype)
        value = self._input(axes)
        move = rng.choice([None, None, None, self._combined, self._shifted, self._costly])
        return move(value) if move else value

    def _along(self, value, axes):
        """The value with these axes, in this order. Those that it lacks are broadcast."""
        order = [value.axes.index(axis) for axis in axes if axis in value.axes]
        if order != sorted(order):
            value = self._op("permute", value, order, axes="".join(value.axes[n] for n in order))
        if len(order) == len(axes):
            return value
        source = f"fd.ops.broadcast({value.name}, {[axis not in value.axes for axis in axes]})"
        name = f"t{len(self._lines)}"
        dims = tuple(
            Dim(self._sizes[a]) if a in value.axes else Dim((1,) * CALLS, "b") for a in axes
        )
        self._lines.append(Line(name, source, (), self._dtype, dims))
        return _Value(name, axes)

    def _contract(self, x, depth, columns):
        rng, axes = self._rng, x.axes[:-1] + columns
        form = rng.choice(["matmul", "matmul", "linear", "sum", "sum", "distance", "min"])
        batch = self._batch if rng.random() < 0.6 and form != "linear" else ""
        if form == "matmul":
            return self._op(form, x, self._operand(batch + depth + columns), axes=axes)
        y = self._operand(batch + columns + depth)
        if form == "linear":
            return self._op(form, x, y, *[self._input(columns)][: rng.randint(0, 1)], axes=axes)
        place = rng.choice([len(axes), len(axes) - 1, 0])
        space = axes[:place] + depth + axes[place:]
        pair = self._along(x, space), self._along(y, space)
        term = self._op({"sum": "mul", "distance": "sub", "min": "add"}[form], *pair)
        term = self._op("mul", term, term) if form == "distance" else term
        if rng.random() < 0.15:
            term = self._op("mul", term, self._along(self._input(rng.choice(space)), space))
        return self._reduction("min" if form == "min" else "sum", term, place)

    def _reduction(self, op, value, dim):
        axes = value.axes[:dim] + value.axes[dim + 1 :]
        found = self._op(op, value, dim if op == "argmax" else [dim], axes=axes)
        return self._op("cast", found, self._dtype)

    def _costly(self, value):
        return self._op("tanh" if self._dtype.is_float else "neg", value)

    def _combined(self, value):
        axes = "".join(a for a in value.axes if self._rng.random() < 0.7) or value.axes[-1]
        other = self._along(self._input(axes), value.axes)
        return self._op(self._rng.choice(["add", "mul", "maximum"]), value, other)

    def _shifted(self, value):
        if self._rng.random() < 0.5:
            return self._line(f"{value.name}[..., ::-1]", value.axes)
        return self._line(f"fd.ops.pad({value.name}, [2, 0])[..., :-2]", value.axes)

    def _normalized(self, value):
        last = len(value.axes) - 1
        for op in self._rng.choice([["max"], ["sum"], ["max", "sum"]]):
            rows = self._along(self._reduction(op, value, last), value.axes)
            value = self._op("sub", value, rows)
            if op == "max" and self._dtype.is_float:
                value = self._op("exp", value)
        return value

    def _contracted_again(self, value):
        return self._contract(value, value.axes[-1], "e" if value.axes[-1] == "n" else "n")

    def _reduced(self, value):
        return self._reduction(
            self._rng.choice(["sum", "max", "argmax"]), value, len(value.axes) - 1
        )

    def _picked(self, value):
        """One element of each row, less the row's maximum."""
        last, rows = len(value.axes) - 1, value.axes[:-1]
        index = self._input(rows, DataType.Int, "positive")
        index = self._line(
            f"fd.ops.remainder({index.name}, {value.name}.size({last}))", rows, DataType.Int
        )
        source = f"fd.ops.take_along_axis({value.name}, {index.name}[..., None], {last})[..., 0]"
        return self._op("sub", self._line(source, rows), self._reduction("max", value, last))
