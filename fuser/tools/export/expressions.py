"""A plan's register program as C. A value that is used once is written where it is used."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from fuser.codegen.syntax import COLUMNS, Code, cast, infix, literal, prefix
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.plan import Instruction, Register

_LONGEST_INLINE = 48
_LEAVES = {
    "size": ("in{0}_size{1}", "in[{0}].shape[{1}]"),
    "stride": ("in{0}_stride{1}", "in[{0}].strides[{1}]"),
    "int_argument": ("in{0}", "in[{0}].integer"),
    "float_argument": ("in{0}_real", "real_of(&in[{0}])"),
    "imag_argument": ("in{0}_imag", "imag_of(&in[{0}])"),
    "overlap": ("in{0}_overlaps_in{1}", "overlap(&in[{0}], &in[{1}])"),
}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_ON_DOUBLES = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "feq": "==", "flt": "<", "fle": "<="}
_GIVE_INTEGERS = {
    "minimum": "smaller",
    "maximum": "larger",
    "div": "divide",
    "mod": "modulo",
    "floor_divide": "floor_divide",
    "remainder": "floor_modulo",
    "ceildiv": "ceil_divide",
    "shift_left": "shift_left",
    "shift_right": "shift_right",
    "pow": "power",
    "to_int": "saturate",
}
_GIVE_DOUBLES = {
    "fpow": "pow",
    "fsqrt": "sqrt",
    "ffloor": "floor",
    "fceil": "ceil",
    "fround32": "round_to_float",
}


class Term(NamedTuple):
    code: Code
    # A `small` integer may have C's type `int`, whose arithmetic is too narrow.
    kind: Literal["condition", "small", "integer", "double"]


class Expressions:
    """`roots` has each register once for each time that it will be asked for."""

    def __init__(self, program: Sequence[Instruction], roots: Iterable[Register]) -> None:
        self._program = program
        self._uses = Counter(roots)
        for register in postorder(list(self._uses), self._operands):
            self._uses.update(self._operands(register))
        self._terms: dict[Register, Term] = {}
        self._named = 0
        # Definitions that must come before the text that was last asked for.
        self.pending: list[str] = []
        self.reads_inputs = any(program[register].op in _LEAVES for register in self._uses)

    def term(self, register: Register) -> Term:
        def missing(number: Register) -> list[Register]:
            return [operand for operand in self._operands(number) if operand not in self._terms]

        for number in [] if register in self._terms else postorder([register], missing):
            op, operands = self._program[number]
            if op in _LEAVES:
                name, text = (form.format(*operands) for form in _LEAVES[op])
                is_real = op in ("float_argument", "imag_argument")
                term = self._name(Term(Code(text), "double" if is_real else "integer"), name)
            elif op in ("int", "float"):
                term = _constant(op, operands[0])
            else:
                term = self._compute(op, [self._terms[int(operand)] for operand in operands])
                if self._uses[number] > 1 or len(term.code.text) > _LONGEST_INLINE:
                    term = self._name(term)
            self._terms[number] = term
        return self._terms[register]

    def condition(self, register: Register) -> Code:
        return self._truth(self.term(register))

    def _operands(self, register: Register) -> list[Register]:
        op, operands = self._program[register]
        return [] if op in _LEAVES or op in ("int", "float") else [int(o) for o in operands]

    def _name(self, term: Term, name: str = "") -> Term:
        ctype, stem = {"condition": ("bool", "is"), "double": ("double", "x")}.get(
            term.kind, ("int64_t", "n")
        )
        if not name:
            name, self._named = f"{stem}{self._named}", self._named + 1
        start = f"const {ctype} {name} ="
        gap = " " if len(start + term.code.text) < COLUMNS - 6 else "\n    "
        self.pending.append(f"{start}{gap}{term.code};")
        return Term(Code(name), "integer" if term.kind == "small" else term.kind)

    def _truth(self, term: Term) -> Code:
        if term.code.text in ("0", "1"):
            return Code("true" if term.code.text == "1" else "false")
        return term.code if term.kind == "condition" else infix(term.code, "!=", Code("0"))

    def _compute(self, op: str, terms: list[Term]) -> Term:
        kinds = {term.kind for term in terms}
        if op in ("and", "or") and kinds == {"condition"}:
            return Term(infix(terms[0].code, 2 * _ARITHMETIC[op], terms[1].code), "condition")
        if op == "eq" and terms[0].kind == "condition" and terms[1].code.text == "0":
            return Term(prefix("!", terms[0].code), "condition")
        if op == "where":
            test, a, b = (self._truth(terms[0]), terms[1].code, terms[2].code)
            text = f"{test.above('?:')} ? {a.above('?:')} : {b.above('?:')}"
            same = terms[1].kind == terms[2].kind
            return Term(Code(text, "?:"), terms[1].kind if same else "small")
        # Compilers warn of a condition that is used as a number, and of `x == x`.
        terms = [
            self._name(term._replace(kind="integer")) if term.kind == "condition" else term
            for term in terms
        ]
        if op in _COMPARISONS and terms[0] == terms[1]:
            terms[1] = self._name(terms[1])
        a, b = terms[0].code, terms[-1].code
        if op in _COMPARISONS:
            return Term(infix(a, _COMPARISONS[op], b), "condition")
        if op in _ON_DOUBLES:
            return Term(infix(a, _ON_DOUBLES[op], b), "double")
        if op in _ARITHMETIC:
            first = cast("int64_t", a) if kinds == {"small"} else a
            return Term(infix(first, _ARITHMETIC[op], b), "integer")
        if op == "to_float":
            return Term(cast("double", a), "double")
        function = _GIVE_INTEGERS.get(op) or _GIVE_DOUBLES[op]
        call = Code(f"{function}({', '.join(term.code.text for term in terms)})")
        return Term(call, "integer" if op in _GIVE_INTEGERS else "double")


def _constant(op: str, value: float) -> Term:
    if op == "int":
        return Term(literal(value, DataType.Index), "small")
    if math.isfinite(value):
        return Term(literal(value, DataType.Double), "double")
    special = cast("double", Code("NAN" if math.isnan(value) else "INFINITY"))
    return Term(prefix("-", special) if math.copysign(1, value) < 0 else special, "double")


def string_literal(text: str) -> str:
    """Any text, as UTF-8. An octal escape ends after three digits, and `??` starts a trigraph."""
    plain = set(range(0x20, 0x7F)) - set(b'"\\?')
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in plain else _escape(b) for b in encoded) + '"'


def _escape(byte: int) -> str:
    return "\\" + (chr(byte) if byte in b'"\\?' else f"{byte:03o}")
