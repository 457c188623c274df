"""`python -m fuser export SCRIPT DIRECTORY`."""

from __future__ import annotations

import argparse

from fuser.errors import FuserError
from fuser.frontends.dsl.definition import FusionDefinition
from fuser.frontends.jit.function import Jitted
from fuser.tools.common.scripts import input_file, variables_of
from fuser.tools.export.writing import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "script",
        metavar="SCRIPT",
        type=input_file,
        help="a Python file that leaves definitions in variables, or in dicts by name",
    )
    add("directory", metavar="DIRECTORY", help="a new or empty folder, or an earlier bundle")
    add("--only", metavar="NAME", action="append", help="export this fusion; may be repeated")
    add(
        "--isa",
        action="append",
        help="avx512, avx2, sse2, neon, sm_90 or the like; may be repeated (default: this CPU's)",
    )
    add("--prefix", default="fused", help="the name of the library (default: fused)")


def run(arguments: argparse.Namespace) -> int:
    # It is imported rather than run, so code under `if __name__ == "__main__"` is left out.
    variables = variables_of(arguments.script)
    fusions: dict[str, FusionDefinition | Jitted] = {}
    for scope in (value for value in variables.values() if isinstance(value, dict)):
        fusions |= {name: fd for name, fd in scope.items() if isinstance(fd, FusionDefinition)}
    named = list(map(id, fusions.values()))
    for name, fd in variables.items():
        if isinstance(fd, FusionDefinition) and id(fd) not in named:
            fusions.setdefault(name, fd)
    examples = variables.get("EXAMPLES", {})
    fusions |= {n: f for n, f in variables.items() if isinstance(f, Jitted) and n in examples}
    if not fusions:
        raise FuserError(f"{arguments.script} leaves no FusionDefinition in a variable or a dict.")
    for name in arguments.only or ():
        if name not in fusions:
            raise FuserError(f"There is no fusion {name!r}, only {', '.join(map(repr, fusions))}.")
    chosen = {name: fusions[name] for name in arguments.only or fusions}
    calls = {name: examples[name] for name, f in chosen.items() if isinstance(f, Jitted)}
    export(chosen, arguments.directory, isa=arguments.isa, prefix=arguments.prefix, examples=calls)
    print(f"Wrote {', '.join(chosen)} to {arguments.directory}")
    return 0
