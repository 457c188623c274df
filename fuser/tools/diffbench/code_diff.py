"""Compare generated code, so that comments and renumbered names make no noise.

Lines are aligned with the numbers taken out of their variables' names. Two aligned lines are
then equal only if each variable of one stands for the same variable of the other as where the
two were declared. So `v1 - v2` matches `v4 - v5`, but not `v5 - v4`.
"""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser.tools.diffbench.records import Record

SAME, RENAMED, CHANGED = "same", "renamed only", "changed"
_CONTEXT = 3
# Beyond this, difflib may skip the commonest lines when it looks for anchors.
_MOST_EXACT_LINES = 2000

_WORD = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_DECLARATION = re.compile(r"\b(?!return\b|else\b)[A-Za-z_]\w* \**([A-Za-z_]\w*)(?= = |[,;)\[]|$)")
_PTX_NAME = re.compile(r"%[a-z]+\d+\b|\$L__\w+")


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Row:
    """A line of each side. A line that came or went has nothing beside it."""

    base: Line | None
    head: Line | None
    changed: bool


@dataclass(frozen=True)
class Diff:
    title: str
    language: str
    hunks: list[list[Row]]

    def unified(self) -> list[str]:
        lines = []
        for hunk in self.hunks:
            base = next((row.base.number for row in hunk if row.base), 0)
            head = next((row.head.number for row in hunk if row.head), 0)
            lines.append(f"@@ -{base} +{head} @@")
            for changed, group in itertools.groupby(hunk, lambda row: row.changed):
                rows = list(group)
                lines += [f"-{row.base.text}" for row in rows if changed and row.base]
                lines += [f"{'+' if changed else ' '}{row.head.text}" for row in rows if row.head]
        return lines


class _Parsed(NamedTuple):
    line: Line
    # Without comments and spacing.
    code: str
    # The same with "@" for each variable.
    skeleton: str
    variables: list[str]
    declared: set[str]


def compare_code(base: Record, head: Record) -> tuple[str, list[Diff]]:
    """The verdict, and a diff for each kernel that has changed."""
    verdicts, diffs = {SAME}, []
    keys = ([outline(kernel.source) for kernel in side.kernels] for side in (base, head))
    for old, new in pair_up(*keys):
        before = None if old is None else base.kernels[old]
        after = None if new is None else head.kernels[new]
        title = f"kernel {old} of base" if new is None else f"kernel {new}"
        verdict, hunks = compare_text(
            before.source if before else "", after.source if after else ""
        )
        verdicts.add(verdict)
        diffs.append(Diff(title, "c", hunks))
        if before and after and before.ptx and after.ptx:
            diffs.append(
                Diff(f"PTX of {title}", "ptx", compare_text(before.ptx, after.ptx, "ptx")[1])
            )
    if base.library_calls != head.library_calls:
        verdicts.add(CHANGED)
        calls = ("\n".join(side.library_calls) for side in (base, head))
        diffs.append(Diff("library calls", "text", compare_text(*calls)[1]))
    verdict = max(verdicts, key=(SAME, RENAMED, CHANGED).index)
    return verdict, [diff for diff in diffs if diff.hunks]


def compare_text(base: str, head: str, language: str = "c") -> tuple[str, list[list[Row]]]:
    before, after = _parse(base, language), _parse(head, language)
    if [line.code for line in before] == [line.code for line in after]:
        return SAME, []
    before, after = _without_shared_helpers(before, after)
    if [line.skeleton for line in before] == [line.skeleton for line in after]:
        aligned: list[tuple[int | None, int | None]] = [(n, n) for n in range(len(before))]
    else:
        aligned = pair_up(*([_unnumbered(line) for line in side] for side in (before, after)))
    names = _Renaming()
    rows = []
    for old, new in aligned:
        ours = None if old is None else before[old]
        theirs = None if new is None else after[new]
        changed = not names.follow(ours, theirs)
        rows.append(Row(ours.line if ours else None, theirs.line if theirs else None, changed))
    hunks = list(_hunks(rows))
    return CHANGED if hunks else RENAMED, hunks


def outline(source: str) -> str:
    """The same for two sources that differ only in comments and names."""
    return "\n".join(line.skeleton for line in _parse(source, "c"))


def pair_up(
    base: Sequence[Hashable], head: Sequence[Hashable]
) -> list[tuple[int | None, int | None]]:
    """Match positions in order: equal items first, and then what lies between them."""
    matcher = difflib.SequenceMatcher(None, base, head, autojunk=len(head) > _MOST_EXACT_LINES)
    return [
        pair
        for _, start, stop, their_start, their_stop in matcher.get_opcodes()
        for pair in itertools.zip_longest(range(start, stop), range(their_start, their_stop))
    ]


def _parse(text: str, language: str) -> list[_Parsed]:
    lines = [Line(number, line) for number, line in enumerate(text.split("\n"), 1)]
    codes = [" ".join(line.text.partition("//")[0].split()) for line in lines]
    declares = language == "c"
    declared = [
        set(_DECLARATION.findall(code))
        if declares and not code.startswith(("#", "typedef"))
        else set()
        for code in codes
    ]
    known = set().union(*declared)
    pattern = _WORD if declares else _PTX_NAME

    def is_variable(word: str) -> bool:
        return word in known or not declares

    return [
        _Parsed(
            line,
            code,
            pattern.sub(lambda word: "@" if is_variable(word[0]) else word[0], code),
            list(filter(is_variable, pattern.findall(code))),
            names,
        )
        for line, code, names in zip(lines, codes, declared, strict=True)
        if code and not code.startswith("#line ")
    ]


def _without_shared_helpers(*sides: list[_Parsed]) -> list[list[_Parsed]]:
    """Helpers stand in the order of their first use, so any change to a kernel may move them."""
    pieces = [list(_pieces(side)) for side in sides]
    base, head = ({_text(piece) for piece in side} for side in pieces)
    shared = {text for text in base & head if text.startswith("INLINE ")}
    return [
        [line for piece in side if _text(piece) not in shared for line in piece] for side in pieces
    ]


def _pieces(lines: list[_Parsed]) -> Iterator[list[_Parsed]]:
    """Cuts the lines before each helper and after each function."""
    piece: list[_Parsed] = []
    for line in lines:
        if piece and (line.code.startswith("INLINE ") or piece[-1].line.text == "}"):
            yield piece
            piece = []
        piece.append(line)
    yield piece


def _text(lines: list[_Parsed]) -> str:
    return "\n".join(line.code for line in lines)


def _unnumbered(line: _Parsed) -> tuple[str, ...]:
    return line.skeleton, *(re.sub(r"_?\d+", "", name) for name in line.variables)


class _Renaming:
    """Which of head's variables each of base's is, as far as the lines so far tell."""

    def __init__(self) -> None:
        self._forward: dict[str, str] = {}
        self._backward: dict[str, str] = {}

    def follow(self, base: _Parsed | None, head: _Parsed | None) -> bool:
        """Take in a row, and say whether its two lines mean the same."""
        # Scopes reuse names, so a declaration ends what its name meant before.
        for name in base.declared if base else ():
            self._backward.pop(self._forward.pop(name, ""), None)
        for name in head.declared if head else ():
            self._forward.pop(self._backward.pop(name, ""), None)
        if not base or not head or base.skeleton != head.skeleton:
            return False
        agrees = True
        for old, new in zip(base.variables, head.variables, strict=True):
            if old not in self._forward and new not in self._backward:
                self._forward[old], self._backward[new] = new, old
            agrees &= self._forward.get(old) == new
        return agrees


def _hunks(rows: list[Row]) -> Iterator[list[Row]]:
    near = {
        number + step
        for number, row in enumerate(rows)
        if row.changed
        for step in range(-_CONTEXT, _CONTEXT + 1)
    }
    for is_shown, group in itertools.groupby(enumerate(rows), lambda item: item[0] in near):
        if is_shown:
            yield [row for _, row in group]
