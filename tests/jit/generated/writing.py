"""Writes random Python functions, of the kinds that a front end could get wrong.

Numbers are small multiples of a half, so that no sum is rounded and no branch turns on a last bit.
"""

import random

PRELUDE = """
import collections, dataclasses, enum, functools, itertools, math
import numpy as np

GAIN, CALLS, TABLE, LOG = 2, 0, np.arange(4.0), []
OPTIONS = {"shift": 1.5}
MISSING = object()
Pair = collections.namedtuple("Pair", "first second")
ticket = itertools.count()
rng = np.random.default_rng(0)

class Mode(enum.Enum):
    UP = 1
    DOWN = 2

@dataclasses.dataclass
class Point:
    x: object
    y: object = 1.0
    def norm(self):
        return abs(self.x) + self.y * GAIN

class Base:
    rate = 0.5
    def act(self, x):
        return x + self.rate

class State(Base):
    def __init__(self):
        self.u, self.t, self.count = np.ones(4), 0.0, 0
    def act(self, x):
        return super().act(x) - self.count % 3
    @property
    def double(self):
        return self.t * 2
    def __iadd__(self, other):
        self.t = (self.t + other) % 8
        return self

@functools.cache
def settings():
    return {"scale": 1.0}

def counter():
    total = 0
    def add(step):
        nonlocal total
        total = (total + step) % 16
        return total
    return add

add = counter()

def clamp(value, limit=3):
    if value > limit:
        return limit
    elif value < -limit:
        return -limit
    return value

def find(values, wanted):
    for place in range(len(values)):
        if values[place] > wanted:
            return place
    return -1

def swapped(first, second):
    return second, first

def bump(array, by):
    array += by
    array %= 8
    return array

def noisy(value):
    LOG.append(("noisy", float(value)))
    return value

def checked(value):
    if value > 5:
        raise KeyError("too large")
    return value
"""

ARRAYS, NUMBERS, INTEGERS = ["a", "b", "c", "d"], ["x", "y", "z"], ["j", "k", "n"]


class Writer:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._lines, self._loops = [], []
        # How often it uses what only Python can do. With none, most loops compile.
        self._wildness = self._random.choice([0, 0, 0.05, 0.2])
        self._errors = self._random.choice([0, 0, 0.1])

    def _pick(self, *options, wild=(), wrong=()):
        chance = self._random.random()
        if wild and chance < self._wildness:
            options = wild
        elif wrong and chance > 1 - self._errors:
            options = wrong
        return self._fill(self._random.choice(options))

    def _fill(self, template):
        parts = {
            "A": self.array,
            "X": self.number,
            "I": self.integer,
            "C": self.condition,
            "a": lambda: self._random.choice(ARRAYS),
            "x": lambda: self._random.choice(NUMBERS),
            "i": lambda: self._random.choice(INTEGERS + self._loops * 2),
            "j": lambda: self._random.choice(INTEGERS),
        }
        first, *rest = template.split("$")
        return first + "".join(parts[piece[0]]() + piece[1:] for piece in rest)

    def array(self):
        return self._pick(
            *["$a"] * 7,
            *("($A + $A)", "($a * $x)", "($A - $X)", "np.abs($A)", "$a[::-1]", "$a.copy()"),
            *("np.where($a > $x, $a, $X)", "m[$i % 3]", "TABLE", "state.u", "np.roll($a, 1)"),
            *("np.maximum($A, $a)", "m.sum(0)", "state.act($a)", "Point($a, $x).norm()"),
            *("($a if $C else $a)", "np.zeros(4)", "np.full(4, $X * 1.0)", "Pair($a, $a).second"),
            *("sum([$a, $a])", "np.array([$x, $x, 1.0, $i])", "(lambda v: v + $x)($a)"),
            wild=(
                *(
                    "np.sort($a)[np.argsort($a, kind='heapsort') * 0]",
                    "rng.integers(0, 4, 4) * 1.0",
                ),
                *(
                    "np.array($a.tolist())",
                    "np.resize($a[$a > 0], 4)",
                    "np.flip(np.unique(TABLE * 0 + np.arange(4)))",
                ),
                *(
                    "dataclasses.replace(Point($a), y=$x).norm()",
                    "np.asarray(np.ma.masked_less($a, 9).data)",
                ),
            ),
            wrong=("$a[:$i]", "m[$i]", "$a[np.array([0, 1, 2, $i])]"),
        )

    def number(self):
        return self._pick(
            *["$x"] * 5,
            *(
                "$a[$i % 4]",
                "$a[$i % 4]",
                "m[$i % 3, $i % 4]",
                "$A.sum()",
                "$a.max()",
                "0.5",
                "2",
                "$i",
            ),
            *(
                "($X + $X)",
                "($X - $X)",
                "($x * $i)",
                "abs($X)",
                "float($X)",
                "min($X, $X)",
                "max($x, 0)",
            ),
            *(
                "clamp($X)",
                "GAIN",
                "OPTIONS['shift']",
                "state.t",
                "state.double",
                "($X if $C else $X)",
            ),
            *("sum(v * 2 for v in $a)", "($a @ $a)", "math.floor($X)", "add($i)", "Base.rate"),
            *("sum($a[q] for q in range($i % 4))", "$a[$a > 0].sum()"),
            wild=(
                "noisy($X)",
                "settings()['scale']",
                "next(ticket) % 4",
                "len(f'{$x}') * 0",
                "mode.value",
            ),
            wrong=(
                "checked($X)",
                "$a[$i]",
                "(4 // $I)",
                "(math.sqrt($X) // 1)",
                "OPTIONS['other']",
                "($X % $I)",
            ),
        )

    def integer(self):
        return self._pick(
            *["$i"] * 4,
            *("1", "3", "len($a)", "($I + $I)", "($i * $i)", "($i // 2)", "($i & 3)", "int($X)"),
            *(
                "find($a, $X)",
                "index[$i % 4]",
                "$a.argmax()",
                "state.count",
                "min($i, $i)",
                "($i << 1)",
            ),
            wild=("len(LOG)", "(2 ** ($i % 4 + 62) % 7)"),
        )

    def condition(self):
        return self._pick(
            *(
                "$X > $X",
                "$x < 2",
                "$i % 2 == 0",
                "$I < $I",
                "$a[0] > 0",
                "not $C",
                "($a > 3).any()",
            ),
            *("($C and $C)", "($C or $C)", "0 < $x <= 3", "flag", "$a is $a", "token is MISSING"),
            *("mode is Mode.UP", "$i in (0, 2)", "$x"),
            wild=("isinstance($x, float)", "hasattr($x, 'dtype')", "np.shares_memory($a, $a)"),
        )

    def _simple(self):
        return self._pick(
            *("$x = $X % 8", "$x = $X % 8", "$j = $I % 5", "$x += $X; $x %= 8", "$j += 1"),
            *("$a = $A % 8", "$a = $A % 8", "$a[$i % 4] = $X % 8", "$a[1:] = $A[:-1] % 8"),
            *("m[$i % 3] = $A % 8", "m[$i % 3, $i % 4] = $X % 8", "bump($a, $X)", "$a[$a > 2] = 0"),
            *("$a = $a", "a, b = b, a", "c, d = swapped(c, d)", "x, y = y, x", "$a = m[$i % 3]"),
            *("state.t = $X % 8", "state.count += 1", "state.u = $A % 8", "state += $X", "$x = 0"),
            *("state.u[$i % 4] = $X % 8", "CALLS += 1", "OPTIONS['shift'] = $X % 4", "$x = $a[0]"),
            *("np.add.at($a, index % 4, 1)", "np.subtract($a, $a, out=$a)", "$a[:$i % 5] = 1"),
            wild=(
                *("LOG.append(('value', $X))", "LOG.append($a)", "Base.rate = $i % 2", "$a.sort()"),
                *("settings()['scale'] = $i % 3", "x, *rest = $a", "state.act = np.negative"),
            ),
            wrong=("assert $C", "$a[$i] = $x", "index[0] = $X * 2.0**70", "del $x"),
        )

    def _add(self, depth, text):
        self._lines.append("    " * depth + text)

    def _block(self, depth, count):
        for _ in range(count):
            kind = self._random.choice(
                ["simple"] * 6 + ["if", "if", "for", "for", "while", "other"] * (depth < 4)
            )
            getattr(self, f"_{kind}_statement")(depth)

    def _body(self, depth):
        self._block(depth + 1, self._random.randint(1, 3 if depth < 2 else 2))

    def _simple_statement(self, depth):
        self._add(depth, self._simple())

    def _if_statement(self, depth):
        self._add(depth, f"if {self.condition()}:")
        self._body(depth)
        if self._random.random() < 0.35:
            leaving = ["break", "continue"] * 2 * bool(self._loops)
            self._add(
                depth + 1, self._pick(*leaving, "return $A, $X", wrong=("raise ValueError($i)",))
            )
        if self._random.random() < 0.4:
            self._add(depth, self._pick("else:", "elif $C:"))
            self._body(depth)

    def _loop_body(self, depth, counter):
        self._loops.append(counter)
        self._body(depth)
        self._loops.pop()
        if self._random.random() < 0.12:
            self._add(depth, "else:")
            self._body(depth)

    def _for_statement(self, depth):
        head = self._pick(
            *("# in range(steps)", "# in range(steps)", "# in range($I % 4)", "# in range(2)"),
            *("# in range(len($a) - 1, $i % 3, -1)", "#, $x in enumerate($a)", "# in (1, 2)"),
            *("#, $x in zip(range(9), $a)", "# in index", "# in range(1, 12, 4)"),
            *("#, $j in itertools.product(range(2), range(steps))", "# in reversed(range(steps))"),
            wild=("# in iter([0, 2])", "# in (q for q in range(2))"),
        )
        self._add(depth, f"for {head.replace('#', f'i{depth}')}:")
        self._loop_body(depth, f"i{depth}")

    def _while_statement(self, depth):
        counter = f"w{depth}"
        self._add(depth, f"{counter} = 0")
        test = self._pick(f"{counter} < steps", f"{counter} < 4 and $C", "True")
        self._add(depth, f"while {test}:")
        self._add(depth + 1, f"{counter} += 1")
        if test == "True":
            self._add(depth + 1, self._fill(f"if {counter} > 3 or $C: break"))
        self._loop_body(depth, counter)

    def _other_statement(self, depth):
        head = self._pick(
            "try:",
            "try:",
            "with np.errstate(all='ignore'):",
            wild=("with np.errstate(all='raise'):",),
        )
        self._add(depth, head)
        self._body(depth)
        if head == "try:":
            self._add(
                depth, self._pick("except (IndexError, KeyError):", "except Exception:", "finally:")
            )
            self._body(depth)

    def function(self):
        self._add(0, "def function(a, b, m, index, x, n, steps, state, flag, token, mode):")
        self._add(1, "global CALLS")
        self._add(1, "c, d, y, z, j, k = a * 2, np.ones(4), 0.0, b[0], 0, 1")
        self._block(1, self._random.randint(2, 5))
        self._add(
            1, self._pick("return $A, $X", "return $a, $a, $x, $x, $j", "return [$a, {'x': $x}]")
        )
        return "\n".join(self._lines) + "\n"
