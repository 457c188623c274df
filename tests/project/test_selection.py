"""CI's two runs of pytest take every test between them, and none twice."""

import shutil
import subprocess
import sys

from release.checkout import ROOT
from tests.selection import long_tests

SAMPLE = """
import os, pytest

@pytest.mark.parametrize("n", [1, 2])
def test_short(n):
    if n == 2 and "EXTRA" not in os.environ:
        pytest.skip("needs an extra")

def test_long():
    pass
"""


def test_each_long_test_exists():
    for line in long_tests():
        file, _, function = line.partition("::")
        assert (
            f"def {function}(" in (ROOT / file).read_text() if function else (ROOT / file).exists()
        )


def test_a_later_run_takes_all_that_an_earlier_one_did_not_pass(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests" / "selection.py", tmp_path / "conftest.py")
    (tmp_path / "long.txt").write_text("test_it.py::test_long\n")
    (tmp_path / "test_it.py").write_text(SAMPLE)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def passed(name, *options):
        command = [sys.executable, "-m", "pytest", f"--save-passed={name}", *options]
        subprocess.run(command, cwd=tmp_path, check=True)
        return {line.partition("::")[2] for line in (tmp_path / name).read_text().splitlines()}

    assert passed("first", "-n1") == {"test_short[1]"}
    assert passed("named", "test_it.py") == {"test_short[1]", "test_long"}
    monkeypatch.setenv("EXTRA", "")
    assert passed("second", "--long", "--omit-passed=first") == {"test_short[2]", "test_long"}
