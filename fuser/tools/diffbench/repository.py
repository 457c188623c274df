"""Copies of a repository's revisions and working tree. Nothing here writes to the repository."""

from __future__ import annotations

import os
import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from fuser.errors import ToolchainError


@dataclass(frozen=True)
class Repository:
    root: Path

    @staticmethod
    def around(folder: Path) -> Repository | None:
        found = shutil.which("git") and _git(folder, "rev-parse", "--show-toplevel")
        return Repository(Path(found.removesuffix("\n"))) if found else None

    def commit(self, revision: str) -> str | None:
        found = _git(
            self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        )
        return found and found.strip()

    def export(self, commit: str, folder: Path) -> None:
        # An index of our own leaves the user's alone. `git archive` would obey export-ignore.
        index = str(folder.with_name("index"))
        for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={folder}/"]):
            if _git(self.root, *command, GIT_INDEX_FILE=index) is None:
                raise ToolchainError(f"git cannot export {commit}.")

    def copy_working_tree(self, folder: Path) -> None:
        """All that is tracked or could be: what a commit of everything would hold."""
        names = _git(self.root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        for name in dict.fromkeys((names or "").split("\0")):
            source = self.root / name
            if source.is_file() or source.is_symlink():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, folder / name, follow_symlinks=False)

    def ignores(self, path: str) -> bool:
        return _git(self.root, "check-ignore", "--", path) is not None

    @property
    def is_fuser(self) -> bool:
        """Whether this is the compiler's own repository, and not that of a user."""
        try:
            project = tomllib.loads((self.root / "pyproject.toml").read_text("utf-8"))["project"]
        except (OSError, ValueError, KeyError):
            return False
        return bool(project.get("name") == "fuser")


def _git(folder: Path, *words: str, **environment: str) -> str | None:
    """What it prints, or None if it fails."""
    done = subprocess.run(
        ["git", *words], cwd=folder, env=os.environ | environment, capture_output=True
    )
    return None if done.returncode else os.fsdecode(done.stdout)
