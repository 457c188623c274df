"""Facts about integer scalars that hold for every call. An answer of no means "not proved".

Cheap reasoning comes first: polynomials prove most equalities, and a few trial values refute most
of the rest. Only what remains goes to sympy, which is slow to import.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

from fuser.analysis.algebra import Atom, Fixed, Index
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir.evaluate_scalars import compute
from fuser.ir.scalars import (
    ZERO,
    Constant,
    Number,
    Scalar,
    ScalarOp,
    Size,
    apply,
    operands_of,
    walk,
)

DIVISIONS = ("div", "floor_divide", "ceildiv")
REMAINDERS = ("mod", "remainder")
_MOST_TERMS = 16
_MOST_NODES_FOR_SYMPY = 24
_SEARCH_DEPTH = 4
_TRIALS = 32

# Sizes have no bound to speak of, yet sums and products of them are taken not to wrap: no loop
# over that many elements ends. Arithmetic on a caller's number or on a huge constant may wrap.
_LARGE = 2**63
_MODEST = 2**31


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def cannot_wrap(self) -> bool:
        return all(abs(end) <= _MODEST or abs(end) == _LARGE for end in self)


class Prover:
    """Reasons about `Int` scalars, given conditions that are known to hold."""

    def __init__(self, facts: Iterable[Scalar] = ()) -> None:
        self._atoms: dict[object, Atom] = {}
        self._atom_bounds: dict[Atom, Bounds] = {}
        self._forms: dict[Scalar, Index] = {}
        self._bounds: dict[Scalar, Bounds] = {}
        self._least: dict[Index, int] = {}
        self._nonzero: set[Index] = set()
        # (a, b) where b divides a.
        self._multiples: set[tuple[Index, Index]] = set()
        self._proved: dict[tuple[Scalar, Scalar], bool] = {}
        for fact in postorder(facts, lambda s: operands_of(s) if is_op(s, "logical_and") else ()):
            self._assume(fact)

    def _assume(self, fact: Scalar) -> None:
        if not is_op(fact, "eq", "ne", "ge", "gt"):
            return
        assert isinstance(fact, ScalarOp)
        subject, limit = fact.operands
        if subject.dtype is not DataType.Int or not isinstance(limit, Constant):
            return
        assert isinstance(limit.value, int)
        form = self.form(subject)
        if fact.op in ("ge", "gt"):
            least = limit.value + (fact.op == "gt")
            self._least[form] = max(least, self._least.get(form, least))
        elif fact.op == "ne" and limit is ZERO:
            self._nonzero.add(form)
        elif fact.op == "eq" and limit is ZERO and is_op(subject, *REMAINDERS):
            a, b = operands_of(subject)
            self._multiples.add((self.form(a), self.form(b)))

    def form(self, scalar: Scalar) -> Index:
        """A key that only equal scalars share."""
        forms = self._forms
        if scalar not in forms:
            for node in postorder([scalar], lambda s: [o for o in _inputs(s) if o not in forms]):
                self._bounds[node] = self._estimate(node)
                forms[node] = self._expand(node)
                if any(atoms and abs(n) > _MODEST for atoms, n in forms[node].terms.items()):
                    self._bounds[node] = Bounds()
        return forms[scalar]

    def bounds(self, scalar: Scalar) -> Bounds:
        form = self.form(scalar)
        low, high = self._bounds[scalar]
        low = max(low, self._least.get(form, low))
        return Bounds(low + (low == 0 and form in self._nonzero), high)

    def constant(self, scalar: Scalar) -> int | None:
        """The scalar's value, if it is always the same."""
        return self.form(scalar).constant

    def equal(self, a: Scalar, b: Scalar) -> bool:
        if a is b or self.form(a) == self.form(b):
            return True
        if (a, b) not in self._proved:
            self._proved[a, b] = self._equal_by_sympy(a, b)
        return self._proved[a, b]

    def differ(self, a: Scalar, b: Scalar) -> bool:
        if b is ZERO and self.form(a) in self._nonzero:
            return True
        return self.less(a, b) or self.less(b, a)

    def divides(self, divisor: Scalar, dividend: Scalar) -> bool:
        """Whether the dividend is a multiple of a divisor that is never 0."""
        if not self.differ(divisor, ZERO):
            return False
        known = (self.form(dividend), self.form(divisor)) in self._multiples
        return known or self.equal(apply("remainder", dividend, divisor), ZERO)

    def less(self, a: Scalar, b: Scalar) -> bool:
        return self.bounds(a).high < self.bounds(b).low or self._gap(a, b) > 0

    def at_most(self, a: Scalar, b: Scalar, depth: int = _SEARCH_DEPTH) -> bool:
        if min(self.bounds(a).high, _LARGE - 1) <= self.bounds(b).low or self._gap(a, b) >= 0:
            return True
        if depth == 0:
            return False
        below = functools.partial(self.at_most, depth=depth - 1)
        if is_op(a, "maximum"):
            return all(below(x, b) for x in operands_of(a))
        if is_op(b, "minimum"):
            return all(below(a, x) for x in operands_of(b))
        if is_op(a, "minimum") and any(below(x, b) for x in operands_of(a)):
            return True
        if is_op(b, "maximum") and any(below(a, x) for x in operands_of(b)):
            return True
        if is_op(a, *DIVISIONS, *REMAINDERS):
            dividend, divisor = operands_of(a)
            natural = self.bounds(dividend).low >= 0 and self.bounds(divisor).low >= 0
            return natural and below(dividend, b)
        if a is ZERO and is_op(b, "sub") and self.bounds(b).cannot_wrap:
            return below(*reversed(operands_of(b)))
        return False

    def _gap(self, a: Scalar, b: Scalar) -> float:
        """A lower bound on b - a."""
        difference = _wrapped(self.form(b) - self.form(a)).terms
        if not difference:
            return 0
        if not (self.bounds(a).cannot_wrap and self.bounds(b).cannot_wrap):
            return -math.inf
        gap: float = 0
        for monomial, coefficient in difference.items():
            lows = [self._atom_bounds[atom].low for atom in monomial]
            if monomial and (coefficient < 0 or min(lows) < 0):
                return -math.inf
            gap += coefficient * math.prod(lows)
        return gap

    def _expand(self, node: Scalar) -> Index:
        low, high = self._bounds[node]
        if low == high:
            return Index.of(int(low))
        key: object = node
        if operands := [self._forms[operand] for operand in _inputs(node)]:
            assert isinstance(node, ScalarOp)
            form = self._polynomial(node, operands)
            if form and max([len(form.terms), *map(len, form.terms)]) <= _MOST_TERMS:
                return _wrapped(form)
            symmetric = node.op in ("minimum", "maximum")
            key = (node.op, frozenset(operands) if symmetric else tuple(operands))
        if key not in self._atoms:
            atom = self._atoms[key] = Fixed(node)
            self._atom_bounds[atom] = self._bounds[node]
        return Index.of(self._atoms[key])

    def _polynomial(self, node: ScalarOp, forms: list[Index]) -> Index | None:
        values = [self.constant(operand) for operand in node.operands]
        if None not in values:
            return Index.of(int(compute(node, [v or 0 for v in values]).real))
        if node.op in ("add", "sub"):
            return forms[0] + forms[1] if node.op == "add" else forms[0] - forms[1]
        if node.op == "neg":
            return -forms[0]
        if node.op == "mul":
            for quotient, factor in (node.operands, node.operands[::-1]):
                if is_op(quotient, *DIVISIONS):
                    dividend, divisor = operands_of(quotient)
                    pair = (self._forms[dividend], self._forms[divisor])
                    exact = pair in self._multiples and self.differ(divisor, ZERO)
                    if exact and pair[1] == self._forms[factor]:
                        return pair[0]
            return forms[0] * forms[1]
        if node.op in DIVISIONS + REMAINDERS:
            dividend, divisor = node.operands
            # At size 0, (a * b) / b is 0 and not a.
            exact = self.bounds(dividend).cannot_wrap and self.differ(divisor, ZERO)
            if (exact or values[1] == 1) and (form := _divide(forms[0], forms[1])) is not None:
                return form if node.op in DIVISIONS else Index.of(0)
        return None

    def _estimate(self, node: Scalar) -> Bounds:
        if isinstance(node, Constant) and isinstance(node.value, int):
            return Bounds(node.value, node.value)
        if isinstance(node, Size):
            return Bounds(0, _LARGE)
        if is_op(node, "where", "broadcast_size") and node.dtype is DataType.Int:
            a, b = map(self.bounds, operands_of(node)[-2:])
            return Bounds(min(a.low, b.low), max(a.high, b.high))
        if not isinstance(node, ScalarOp) or len(_inputs(node)) != 2:
            return Bounds()
        a, b = map(self.bounds, node.operands)
        if node.op in ("minimum", "maximum"):
            pick = min if node.op == "minimum" else max
            return Bounds(pick(a.low, b.low), pick(a.high, b.high))
        if node.op in DIVISIONS + REMAINDERS and a.low >= 0 and b.low >= 0:
            return Bounds(int(node.op == "ceildiv" and a.low > 0 and b.low > 0), a.high)
        if node.op not in ("add", "sub", "mul") or not (a.cannot_wrap and b.cannot_wrap):
            return Bounds()
        if node.op == "sub":
            b = Bounds(-b.high, -b.low)
        ends = [x * y if node.op == "mul" else x + y for x in a for y in b]
        low, high = min(ends), max(ends)
        if _LARGE in map(abs, (*a, *b)):
            low = -_LARGE if low < -_MODEST else min(low, _MODEST)
            high = _LARGE if high > _MODEST else max(high, -_MODEST)
        return Bounds(low, high)

    def _equal_by_sympy(self, a: Scalar, b: Scalar) -> bool:
        budget = iter(range(_MOST_NODES_FOR_SYMPY))
        nodes = postorder([a, b], lambda s: () if next(budget, None) is None else operands_of(s))
        if len(nodes) > _MOST_NODES_FOR_SYMPY or any(n.dtype is not DataType.Int for n in nodes):
            return False
        if not all(self.bounds(node).cannot_wrap for node in nodes):
            return False
        if not any(is_op(node, *DIVISIONS, *REMAINDERS) for node in nodes):
            # Of the minima and maxima that slices make, sympy knows no more than this.
            return self.at_most(a, b) and self.at_most(b, a)
        return _agree_in_trials(a, b) and _sympy_proves_equal(a, b)


def is_op(scalar: Scalar, *names: str) -> bool:
    return isinstance(scalar, ScalarOp) and scalar.op in names


def _inputs(scalar: Scalar) -> tuple[Scalar, ...]:
    """The integers that an integer is made of. The prover sees any other op as a leaf."""
    operands = operands_of(scalar)
    if is_op(scalar, "where") and scalar.dtype is DataType.Int:
        return operands
    return operands if all(s.dtype is DataType.Int for s in (scalar, *operands)) else ()


def _wrapped(form: Index) -> Index:
    """With coefficients of 64 bits, as the launcher's arithmetic has."""
    return Index({atoms: (n + _LARGE) % (2 * _LARGE) - _LARGE for atoms, n in form.terms.items()})


def _divide(a: Index, b: Index) -> Index | None:
    """The quotient, if it is 1, or `b` is one term that goes into each term of `a`."""
    if len(b.terms) != 1:
        return Index.of(1) if a == b else None
    quotient, rest = a.divided(*next(iter(b.terms.items())))
    return None if rest.terms else quotient


def _agree_in_trials(a: Scalar, b: Scalar) -> bool:
    nodes = walk([a, b])
    generator = random.Random(0)
    for trial in range(_TRIALS):
        values: dict[Scalar, Number] = {}
        for node in nodes:
            if isinstance(node, ScalarOp):
                values[node] = compute(node, [values[operand] for operand in node.operands])
            elif isinstance(node, Constant):
                values[node] = node.value
            else:
                values[node] = generator.randrange(generator.choice((2, 16, 2**trial)))
        if values[a] != values[b]:
            return False
    return True


@functools.lru_cache(maxsize=4096)
def _sympy_proves_equal(a: Scalar, b: Scalar) -> bool:
    """Each leaf is a constant or a size."""
    import sympy  # type: ignore[import-untyped]

    def translate(op: str, x: Any, y: Any) -> Any:
        if op in ("add", "sub", "mul"):
            return x * y if op == "mul" else x + y if op == "add" else x - y
        if op in ("minimum", "maximum"):
            return (sympy.Min if op == "minimum" else sympy.Max)(x, y)
        # sympy would cancel a divisor that may be 0, and it floors where `div` truncates.
        truncates = op in ("div", "mod") and not x.is_nonnegative
        if op not in DIVISIONS + REMAINDERS or not y.is_positive or truncates:
            return None
        if op in REMAINDERS:
            return sympy.Mod(sympy.factor(x), y)
        return sympy.floor(sympy.cancel((x + y - 1 if op == "ceildiv" else x) / y).expand())

    terms: dict[Scalar, Any] = {}
    for node in walk([a, b]):
        term = sympy.Integer(node.value) if isinstance(node, Constant) else None
        if isinstance(node, ScalarOp) and len(node.operands) == 2:
            term = translate(node.op, *(terms[operand] for operand in node.operands))
        if term is None:
            signs = {"nonnegative": True} if isinstance(node, Size) else {}
            term = sympy.Symbol(f"n{len(terms)}", integer=True, **signs)
        terms[node] = term
    return bool(sympy.expand(terms[a] - terms[b]) == 0)
