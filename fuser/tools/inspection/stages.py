"""The IR after each pass, and the exact map, as a report shows them."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping

from fuser.analysis import exact_map as analysis
from fuser.ir.nodes import Fusion
from fuser.ir.printer import axis_name, format_fusion, format_scalar
from fuser.tools.common import words
from fuser.tools.inspection.contents import Edge, ExactMap, Group, Member, Stage

_DEFINES = re.compile(r"\w+ (T\d+)\[")


def describe_stages(fusions: Mapping[str, Fusion]) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    before: dict[str, str] = {}
    for name, fusion in fusions.items():
        text = format_fusion(fusion)
        after = _lines_by_subject(text)
        if stages:
            stages.append(Stage(name, text, _summary(before, after), _changes(before, after)))
        else:
            stages.append(Stage(name, text, words.count(len(fusion.tensors()), "tensor"), ()))
        before = after
    return tuple(stages)


def _lines_by_subject(text: str) -> dict[str, str]:
    """Passes keep a tensor's name, so its lines pair up without a search."""
    lines = (line.partition("  # ")[0].rstrip() for line in text.split("\n"))
    return {match[1] if (match := _DEFINES.match(line)) else line: line for line in lines}


def _changes(before: dict[str, str], after: dict[str, str]) -> tuple[str, ...]:
    changes = [f"- {line}" for subject, line in before.items() if subject not in after]
    for subject, line in after.items():
        if subject not in before:
            changes.append(f"+ {line}")
        elif before[subject] != line:
            changes += f"- {before[subject]}", f"+ {line}"
    return tuple(changes)


def _summary(before: dict[str, str], after: dict[str, str]) -> str:
    events: Counter[tuple[str, str]] = Counter()
    for subject, line in (before | after).items():
        if before.get(subject) != after.get(subject):
            verb = (
                "removed" if subject not in after else "rewritten" if subject in before else "added"
            )
            first = line.partition(" ")[0]
            noun = first if first in ("guard", "check") else "line" if subject == line else "tensor"
            events[noun, verb] += 1
    parts = [f"{words.count(number, noun)} {verb}" for (noun, verb), number in events.items()]
    return ", ".join(parts) or "no change"


def describe_exact_map(concretized: Fusion, representative: str) -> ExactMap:
    mapped = analysis.exact_map(concretized, representative)
    extent = functools.cache(format_scalar)

    def member(of: analysis.Member) -> Member:
        return Member(str(of.tensor), axis_name(of.axis), extent(of.axis.extent))

    def edges(group: analysis.AxisGroup) -> tuple[Edge, ...]:
        found = mapped.graph.edges([axis for _, axis in group.members], data=True)
        return tuple(Edge(axis_name(a), axis_name(b), data["op"]) for a, b, data in found)

    return ExactMap(
        tuple(
            Group(
                tuple(map(member, group.members)),
                edges(group),
                member(group.representative),
                group.rule.name.lower(),
                group.rule.value,
            )
            for group in mapped.groups
        )
    )
