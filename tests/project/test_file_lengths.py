"""One job a file: a file that outgrows the budget is split, not crammed."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("fuser", "codegen_templates", "benchmarks", "examples", "release", "tests")
SUFFIXES = {".py", ".pyi", ".c", ".h", ".j2", ".jinja", ".js", ".css", ".html"}
BUDGET = 550
# Written by fuser, and kept as they came.
GENERATED = {ROOT / "tests" / "export" / "format_1", ROOT / "tests" / "golden"}


def test_no_source_file_is_over_budget():
    lengths = {
        str(path.relative_to(ROOT)): len(path.read_text().splitlines())
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in SUFFIXES and GENERATED.isdisjoint(path.parents)
    }
    assert "fuser/__init__.py" in lengths
    assert {name: length for name, length in lengths.items() if length > BUDGET} == {}
