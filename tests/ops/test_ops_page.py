"""docs/ops.md lists the table's rows. Run this file as a script to refresh the list."""

import textwrap
from pathlib import Path

from fuser.dtypes import Category
from fuser.ops.table import OPS, TypeRule

PAGE = Path(__file__).parents[2] / "docs/ops.md"
MARK = "<!-- The rest is written by `python tests/ops/test_ops_page.py`. -->\n"


def refreshed_page():
    groups = {}
    for op in sorted(OPS.values(), key=lambda op: op.name):
        if op.public:
            key = (op.arity, list(TypeRule).index(op.rule), tuple(sorted(op.accepts)))
            groups.setdefault(key, []).append(f"`{op.name}`")
    table = textwrap.dedent("""
        | Operands | Ops | Result dtype | Computes on |
        |---|---|---|---|
    """)
    for (arity, rule, accepts), names in sorted(groups.items()):
        kinds = (
            "all" if len(accepts) == len(Category) else ", ".join(c.name.lower() for c in accepts)
        )
        table += f"| {arity} | {' '.join(names)} | {list(TypeRule)[rule].value} | {kinds} |\n"
    return PAGE.read_text().partition(MARK)[0] + MARK + table


def test_the_page_is_current():
    assert PAGE.read_text() == refreshed_page()


if __name__ == "__main__":
    PAGE.write_text(refreshed_page())
