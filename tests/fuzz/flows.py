"""Random programs of loops, branches and indexed writes, on small whole numbers.

Statements assign to a fixed set of variables, and a loop carries those that its body assigns. So a
program stays valid without any one statement, which is how it shrinks.
"""

import contextlib
import random
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fuser import DataType
from tests.fuzz import eager
from tests.fuzz.arrays import array
from tests.fuzz.limits import low_limits

# Each variable's axes. `w` changes its size, and `k` and `l` are integer scalars.
AXES = {"a": "n", "b": "n", "c": "n", "r": "m", "A": "nm", "B": "nm", "S": "nn", "s": "", "t": ""}
TENSORS = {**AXES, "w": "n", "index": "n"}
PARAMETERS = [*TENSORS, "k", "l"]
_SCRIPT = """\
from dataclasses import replace

from tests.fuzz.flows import Program

SOURCE = '''
{source}'''
program = {program}
fd = program.define()
with program.limits():
    for call in program.calls:
        program.check(fd, program.inputs(call))
"""


class Assign(NamedTuple):
    targets: str
    value: str


class Nested(NamedTuple):
    # "for", "while" or "if", with its bounds or its condition.
    kind: str
    head: str
    counter: str
    bodies: tuple


def _assigned(statements):
    names = set()
    for s in statements:
        if isinstance(s, Assign):
            names.update(s.targets.split(", "))
        else:
            names.update(*map(_assigned, s.bodies))
    return sorted(names & set(PARAMETERS))


def _lines(statements):
    for s in statements:
        if isinstance(s, Assign):
            yield f"{s.targets} = {s.value}"
            continue
        names = _assigned([s])
        listed, resized = (
            ", ".join(names),
            f", resized=[({names.index('w')}, 0)]" if "w" in names else "",
        )

        def function(name, parameters, body, results):
            return [
                f"def {name}({parameters}):",
                *(f"    {line}" for line in _lines(body)),
                f"    return [{results}]",
            ]

        if s.kind == "if":
            defaults = ", ".join(f"{name}={name}" for name in names)
            for name, body in zip(("then", "otherwise"), s.bodies, strict=True):
                yield from function(name, defaults, body, listed)
            yield f"[{listed}] = ops.cond({s.head}, then, otherwise)"
        elif s.kind == "for":
            yield from function("body", f"{s.counter}, {listed}", s.bodies[0], listed)
            start, stop, step = s.head.split("; ")
            yield f"[{listed}] = ops.for_loop({start}, {stop}, body, [{listed}], {step}{resized})"
        else:
            carried = ", ".join([*names, s.counter])
            yield from function("body", carried, s.bodies[0], f"{carried} + 1")
            first = ", ".join([*names, "0"])
            test = f"lambda {carried}: {s.head}"
            yield f"[{carried}] = ops.while_loop({test}, body, [{first}]{resized})"


@dataclass(frozen=True)
class Program:
    dtype: str
    # The first outputs go into the inputs of their names.
    outputs: tuple[str, ...]
    written: int
    # For each call: n, m, k, l and a seed.
    calls: tuple[tuple[int, ...], ...]
    is_static: bool = False
    is_strided: bool = False
    has_low_limits: bool = False
    as_shipped: bool = False
    body: tuple | str = ()

    def source(self):
        if isinstance(self.body, str):
            return self.body
        outputs = [f"ops.full([], {name}, T)" if name in "kl" else name for name in self.outputs]
        lines = ["n, m = ops.size(A, 0), ops.size(A, 1)", *_lines(self.body)]
        lines.append(f"return [{', '.join(outputs)}]")
        return f"def run(ops, {', '.join(PARAMETERS)}):\n" + "".join(f"    {x}\n" for x in lines)

    def _function(self):
        namespace = {"T": DataType(self.dtype), "Int": DataType.Int}
        exec(compile(self.source(), "program", "exec"), namespace)
        return namespace["run"]

    def _positions(self):
        return [PARAMETERS.index(name) for name in self.outputs[: self.written]]

    def limits(self):
        return low_limits() if self.has_low_limits else contextlib.nullcontext()

    def define(self):
        def declare(fd):
            inputs = []
            for name, x in zip(TENSORS, self.inputs(self.calls[0]), strict=False):
                shape = [n if self.is_static and name != "w" else -1 for n in x.shape]
                inputs.append(fd.define_tensor(shape, dtype=DataType(x.dtype.name)))
            return [*inputs, fd.define_scalar(DataType.Int), fd.define_scalar(DataType.Int)]

        return eager.define(self._function(), declare, self._positions())

    def inputs(self, call):
        n, m, *numbers, seed = call
        rng, arrays = random.Random(seed), []
        for number, (name, axes) in enumerate(TENSORS.items()):
            shape = tuple({"n": n, "m": m}[axis] for axis in axes)
            options = {"seed": seed + number, "values": "whole"}
            if self.is_strided and name == "b" and "b" not in self.outputs[: self.written]:
                options["seed"] = seed  # which makes it share memory with `a`
            elif self.is_strided and rng.random() < 0.5:
                options["steps"] = [rng.choice([1, -1, 2]) for _ in axes]
                options["order"] = rng.sample(range(len(axes)), len(axes))
            arrays.append(array("int64" if name == "index" else self.dtype, shape, **options))
        arrays[-1][:] = np.random.default_rng(seed).integers(0, max(n, 1), n)
        return [*arrays, *numbers]

    def check(self, fd, inputs):
        return eager.check(self._function(), fd, self._positions(), inputs)

    def ops(self):
        return re.findall(r"ops\.(\w+)", self.source())

    def script(self):
        program = f"replace({replace(self, body=())!r}, body=SOURCE)"
        return _SCRIPT.format(source=self.source(), program=program)


class Writer:
    """Values stay far below 2^24, so that every dtype and every order of a sum is exact."""

    def __init__(self, rng):
        self.rng, self.names = rng, 0
        # Each counter in scope, with the axis that it stays inside, and by how much at either end.
        self.counters = []
        # The temporaries in scope, with their axes.
        self.locals = {}
        self.depth = self.loops = 0

    def pick(self, *weighted):
        weights, options = weighted[::2], weighted[1::2]
        (option,) = self.rng.choices(options, weights)
        return option() if callable(option) else option

    def variable(self, axes):
        return self.rng.choice([n for n, own in (AXES | self.locals).items() if own == axes])

    def integer(self):
        counters = [name for name, _, _ in self.counters]
        return self.pick(
            3, lambda: self.rng.choice([*counters, *counters, "k", "l"]),
            1, lambda: str(self.rng.randint(-2, 4)),
            1, lambda: " ".join(map(self.rng.choice, ([*counters, "k"], "+-*", "2l"))),
            0.5, lambda: f"ops.item(ops.cast({self.variable('')}, Int))",
        )  # fmt: skip

    def position(self, axis):
        """Seldom out of range, but for an empty axis."""
        inside = [(name, margin) for name, own, margin in self.counters if own == axis]
        name, margin = self.rng.choice(inside) if inside else ("", 0)
        moved = [f"{name} - 1", f"{axis} - 1 - {name}", f"{name} // 2", f"-1 - {name}"]
        return self.pick(
            12 * bool(inside), name,
            4 * margin, lambda: f"{name} {self.rng.choice('+-')} 1",
            1.0 * bool(inside), lambda: self.rng.choice(moved),
            0.7 * (bool(inside) and axis == "n"), f"index[{name}]",
            0.6, lambda: self.rng.choice(["0", "-1"]),
            0.6, lambda: f"ops.remainder({self.integer()}, {axis})",
            0.06, self.integer,
        )  # fmt: skip

    def leaf(self, axes):
        if not axes:

            def element():
                name = self.rng.choice([name for name in AXES if AXES[name]])
                return f"{name}[{', '.join(map(self.position, AXES[name]))}]"

            return self.pick(
                8, element,
                2, lambda: self.variable(""),
                1, lambda: f"ops.full([], ops.remainder({self.integer()}, 7), T)",
            )  # fmt: skip
        options = [6, lambda: self.variable(axes), 1, lambda: f"{self.variable(axes)}[::-1]"]
        if axes == "n":
            options += [2, lambda: f"{self.variable('nm')}[:, {self.position('m')}]"]
            options += [1, lambda: f"S[{self.position('n')}]"]
            options += [0.5, lambda: f"ops.index_select({self.variable('n')}, index, 0)"]
            options += [0.5, lambda: f"ops.pad({self.variable('n')}, [1, 0])[:-1]"]
        if axes == "m":
            options += [6, lambda: f"{self.variable('nm')}[{self.position('n')}]"]
        if axes == "nn":
            options += [4, "ops.permute(S, [1, 0])"]
        return self.pick(*options, 0.3, f"ops.full([{', '.join(axes)}], 3, T)")

    def reduced(self, axes):
        if axes == "":
            axis = self.rng.choice("nm")
            x, y = self.leaf(axis), self.leaf(axis)
            return self.pick(
                2, f"ops.sum({x} * {y}, [0])",
                2, lambda: f"ops.sum({x}[{self.window(axis)[0]}], [0])",
                1, f"ops.maximum(ops.max({x}, [0]), -5)",
                1, f"ops.matmul({x}, {y})",
                0.5, lambda: f"ops.sum({self.leaf('nm')}, [0, 1])",
                0.5, "ops.sum(w, [0])",
            )  # fmt: skip
        if axes == "n":
            return self.pick(
                2, lambda: f"ops.sum({self.leaf('nm')}, [1])",
                1, lambda: f"ops.matmul({self.leaf('nm')}, {self.leaf('m')})",
                1, lambda: f"ops.cumsum({self.leaf('n')}, 0)",
            )  # fmt: skip
        if axes == "m":
            return self.pick(
                2, lambda: f"ops.sum({self.leaf('nm')}, [0])",
                1, lambda: f"ops.matmul({self.leaf('n')}, {self.leaf('nm')})",
            )  # fmt: skip
        return self.pick(
            1, lambda: f"ops.matmul({self.leaf('nn')}, {self.leaf(axes)})",
            1, lambda: f"ops.cumsum({self.leaf(axes)}, {self.rng.randrange(2)})",
        )  # fmt: skip

    def value(self, axes, rows=1.0):
        def other():
            return self.leaf(axes[self.rng.randint(0, len(axes)) :])

        def bounded(text):
            return f"ops.remainder(ops.cast({text}, T), 17) - 8"

        x = self.leaf(axes)
        return self.pick(
            3, x,
            5, lambda: bounded(f"{x} {self.rng.choice('+-*')} {other()}"),
            2, lambda: bounded(f"{x} * 3 + {other()} - {other()}"),
            2, lambda: f"ops.{self.rng.choice(['minimum', 'maximum'])}(-{x}, {other()})",
            1, lambda: f"ops.where({x} < {other()}, {other()}, {other()})",
            2.5 * rows, lambda: bounded(self.reduced(axes)),
        )  # fmt: skip

    def window(self, axis):
        """Two slices of one length."""
        inside = [name for name, own, _ in self.counters if own == axis]
        pairs = [("1:", ":-1"), (":-2", "2:"), ("1:-1", "2:"), ("::2", "::-2"), (":", "::-1")]
        if inside:
            i = self.rng.choice(inside)
            pairs += [
                (f":{i}", f"{axis} - {i}:"),
                (f"{i}:", f":{axis} - {i}"),
                (f"{i}:{i} + 1", ":1"),
            ]
            pairs += [(f"{i} + 1:",) * 2, (f"{i}:{i} + 2",) * 2]
        return self.rng.sample(self.rng.choice(pairs), 2)

    def update(self, rows):
        name = self.rng.choice([name for name in AXES if AXES[name]])
        axes, method = AXES[name], self.pick(3, "set", 1, "add")
        whole = [self.rng.random() < 0.3 * rows for _ in axes]
        key = [
            ":" if keeps else self.position(axis) for axis, keeps in zip(axes, whole, strict=True)
        ]
        left = "".join(axis for axis, keeps in zip(axes, whole, strict=True) if keeps)
        value = self.value(left if self.rng.random() < 0.85 else "", rows)
        if left and self.rng.random() < 0.6:
            key[whole.index(True)], theirs = self.window(left[0])
            value = f"({self.value(left, rows)})[{theirs}]"
        elif axes[0] == "n" and self.rng.random() < 0.08 * rows:
            key, value = ["index"], self.value(axes, rows)
        elif not left and self.rng.random() < 0.3:
            before = [re.sub(r"^i\d+$", r"\g<0> - 1", key[-1])]
            value = f"ops.remainder({name}[{', '.join(key[:-1] + before)}] + {value}, 17) - 8"
        if method == "add":
            value = f"ops.remainder({value}, 3) - 1"
        return Assign(name, f"{name}.at[{', '.join(key)}].{method}({value})")

    def late_read(self, rows):
        """Statements that take a view, write to its tensor, and only then read the view."""
        write, self.names = self.update(rows), self.names + 1
        name, kept = write.targets, f"u{self.names}"
        axes = AXES[name]
        part = (f"{name}[{self.position(axes[0])}]", axes[1:])
        view, axes = self.pick(rows, (name, axes), rows, (f"{name}[::-1]", axes), 2, part)
        reader = self.rng.choice([other for other in AXES if AXES[other] == axes])
        read = Assign(reader, f"ops.remainder({kept} * 3 + {reader}, 17) - 8")
        return [Assign(kept, view), write, read]

    def stages(self):
        """Kernels in a row, whose temporaries may share memory."""
        name = self.rng.choice([name for name in AXES if AXES[name]])
        value = self.value(AXES[name])
        for _ in range(3):
            value = f"ops.segment_set(-({value}))[::-1]"
        return Assign(name, value)

    def assignment(self, rows):
        name = self.rng.choice([name for name in AXES if rows or not AXES[name]])
        twin = self.rng.choice([other for other in AXES if AXES[other] == AXES[name]])
        value, resized = (
            self.value(AXES[name], rows),
            ["w[1:]", "-w[::2]", "ops.cat([w[:40], a[:2]], 0)"],
        )
        return self.pick(
            6, lambda: Assign(name, value),
            1.5 * (twin != name), lambda: Assign(f"{name}, {twin}", f"{twin}, {value}"),
            1.5, lambda: Assign(self.rng.choice("kl"), f"ops.remainder(k + {self.integer()}, 5)"),
            0.4 * rows, lambda: Assign("w", self.rng.choice(resized)),
        )  # fmt: skip

    def temporary(self, rows):
        axes = self.rng.choice(["", "n", "m"] if rows else [""])
        value, self.names = self.value(axes, rows), self.names + 1
        self.locals[f"u{self.names}"] = axes
        return Assign(f"u{self.names}", value)

    def condition(self):
        return self.pick(
            3, lambda: f"{self.leaf('')} {self.rng.choice(['<', '>=', '!='])} {self.leaf('')}",
            1, lambda: f"ops.remainder(l + {self.integer()}, 3) != 0",
        )  # fmt: skip

    def nested(self, rows, writes_only):
        kind = self.pick(6 * (self.loops < 3), "for", 1.0 * (self.loops < 3), "while", 2, "if")
        self.names += 1
        counter, before = f"i{self.names}", list(self.counters)
        if kind == "for":
            axis = self.rng.choice("nnm")
            outer = [name for name, own, _ in self.counters if own == axis]
            triangle = self.rng.choice(["0; {}; 1", f"{{}} + 1; {axis}; 1"])
            head, inside, margin = self.pick(
                6, (f"0; {axis}; 1", axis, 0),
                3, (f"1; {axis} - 1; 1", axis, 1),
                1, (f"{axis} - 1; -1; -1", axis, 0),
                1, (f"1; {axis} - 1; 2", axis, 1),
                0.5, (f"0; {axis}; ops.maximum(l, 1)", axis, 0),
                0.3, (f"{axis} - 1; -1; ops.minimum(-k, -1)", axis, 0),
                1.5, (self.rng.choice(["0; k; 1", "l; 3; 1", "0; 2; 1", "2; 2; 1"]), "", 0),
                2 * bool(outer), lambda: (triangle.format(outer[-1]), axis, 0),
                0.7, lambda: (f"index[{self.position('n')}]; n; 1", "n", 0),
            )  # fmt: skip
            self.counters.append((counter, inside, margin))
            writes_only = self.rng.random() < (0.6 if writes_only else 0.35)
            rows = rows * (self.rng.random() < 0.55)
        elif kind == "while":
            head, writes_only = (
                f"({self.condition()}) & ({counter} < {self.rng.randint(0, 5)})",
                False,
            )
            self.counters.append((counter, "", 0))
        else:
            head = self.condition()
        self.depth, self.loops = self.depth + 1, self.loops + (kind != "if")
        bodies = tuple(self.body(rows, writes_only) for _ in range(1 + (kind == "if")))
        self.depth, self.loops, self.counters = self.depth - 1, self.loops - (kind != "if"), before
        return Nested(kind, head, counter, bodies)

    def fold(self, depth=2):
        """An integer with more folded into `x`, in a way that lanes can often share."""
        x = self.fold(depth - 1) if depth and self.rng.random() < 0.4 else "x"
        term = f"ops.cast({self.leaf('')}, Int)"
        return self.pick(
            3, f"({x} + {term})",
            1, f"({x} - {term})",
            0.5, f"({term} - {x})",
            2, lambda: f"ops.{self.rng.choice(['minimum', 'maximum'])}({term}, {x})",
            1, lambda: f"ops.where({self.condition()}, {x} + {term}, x)",
            1, lambda: f"ops.cond({self.condition()}, lambda: [{x} + {term}], lambda: [x])[0]",
            0.5, f"ops.where({x} < {term}, x + 1, x)",
        )  # fmt: skip

    def inner_result(self, rows):
        """A loop of scalars that gives a temporary, which the loop around it need not carry."""
        self.names += 1
        name, i, axis = f"u{self.names}", f"i{self.names}", self.rng.choice("nm")
        first, is_counted = self.leaf(""), self.rng.random() < 0.5
        self.counters.append((i, axis * is_counted, 0))
        step = f"ops.remainder(x * 2 + {self.leaf('')}, 17) - 8"
        if is_counted and self.rng.random() < 0.5:
            first, step = f"ops.cast({first}, Int)", self.fold()
            loop = f"ops.for_loop(0, {axis}, lambda {i}, x: [{step}], [{first}])[0]"
            self.counters.pop()
            self.locals[name] = ""
            return Assign(name, f"ops.cast(ops.remainder({loop}, 17) - 8, T)")
        self.counters.pop()
        self.locals[name] = ""
        if is_counted:
            return Assign(name, f"ops.for_loop(0, {axis}, lambda {i}, x: [{step}], [{first}])[0]")
        test = f"lambda x, {i}: (x < 4) & ({i} < 5)"
        return Assign(
            name, f"ops.while_loop({test}, lambda x, {i}: [{step}, {i} + 1], [{first}, 0])[0]"
        )

    def body(self, rows=1, writes_only=False):
        outer, statements = dict(self.locals), []
        for _ in range(self.rng.randint(1, 2 if self.depth else 4)):
            while self.rng.random() < 0.25:
                is_loop = self.loops < 3 and self.rng.random() < (0.5 if writes_only else 0.25)
                statements.append((self.inner_result if is_loop else self.temporary)(rows))
            if not writes_only and self.rng.random() < 0.15:
                statements += self.late_read(rows)
            if self.loops and rows and not writes_only and self.rng.random() < 0.25:
                statements.append(self.stages())
            statements.append(self.pick(
                4 if self.depth else 1.5, lambda: self.update(rows),
                3 * (not writes_only) if self.depth else 1, lambda: self.assignment(rows),
                (6, 2, 1, 0.5, 0)[self.depth], lambda: self.nested(rows, writes_only),
            ))  # fmt: skip
        self.locals = outer
        return tuple(statements)


def generate(seed):
    rng = random.Random(seed)
    body = Writer(rng).body()
    names = _assigned(body) or ["a"]
    outputs = rng.sample(names, rng.randint((len(names) + 1) // 2, len(names)))
    written = [name for name in outputs if name in AXES and rng.random() < 0.2]
    is_static = rng.random() < 0.25
    sizes = [(rng.randint(2, 7), rng.randint(2, 7)), (rng.randint(9, 40), rng.choice([3, 17, 33]))]
    sizes.append(tuple(rng.sample([rng.randint(0, 1), rng.randint(0, 3)], 2)))
    sizes = [rng.choice(sizes[:2])] * 2 if is_static else sizes
    return Program(
        rng.choice(["int64", "int32", "float64", "float32"]),
        tuple(dict.fromkeys([*written, *outputs])),
        len(written),
        tuple(
            (*pair, rng.randint(0, 4), rng.randint(-1, 4), rng.randrange(10**6)) for pair in sizes
        ),
        is_static,
        is_strided=rng.random() < 0.25,
        has_low_limits=rng.random() < 0.5,
        as_shipped=rng.random() < 0.1,
        body=body,
    )


def _smaller(statements):
    for number, s in enumerate(statements):
        replacements = [()]
        if isinstance(s, Nested):
            replacements += s.bodies
            for side, body in enumerate(s.bodies):
                changed = (
                    (*s.bodies[:side], each, *s.bodies[side + 1 :]) for each in _smaller(body)
                )
                replacements += [(s._replace(bodies=bodies),) for bodies in changed]
        for replacement in replacements:
            yield (*statements[:number], *replacement, *statements[number + 1 :])


def _simpler(program):
    if len(program.calls) > 1:
        yield from (replace(program, calls=(call,)) for call in program.calls)
    for number in range(len(program.outputs)) if len(program.outputs) > 1 else ():
        outputs = program.outputs[:number] + program.outputs[number + 1 :]
        yield replace(
            program, outputs=outputs, written=program.written - (number < program.written)
        )
    yield from (replace(program, body=body) for body in _smaller(program.body))
    for flag in ("is_strided", "has_low_limits", "is_static", "written"):
        if getattr(program, flag):
            yield replace(program, **{flag: False})


def shrink(program, fails):
    while simpler := next(filter(fails, _simpler(program)), None):
        program = simpler
    return program
