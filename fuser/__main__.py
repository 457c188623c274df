"""The command line: `python -m fuser COMMAND`."""

from __future__ import annotations

import argparse
import importlib
import sys

from fuser.errors import FuserError

# A command's module has `add_arguments(parser)` and `run(arguments) -> int`.
COMMANDS = {
    "inspect": ("fuser.tools.inspection.command", "report on every fusion that a script runs"),
    "diff-bench": (
        "fuser.tools.diffbench.command",
        "compare the code, results and times of two sides",
    ),
    "export": ("fuser.tools.export.command", "write the fusions of a script as a C library"),
    "cache": ("fuser.tools.cache_command", "show or clear the cache of compiled kernels"),
}


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m fuser")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # the others may be slow to import
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.run(arguments)
    except FuserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
