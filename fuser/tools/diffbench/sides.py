"""A side that can run: its copy of the repository, its build of fuser and its environment."""

from __future__ import annotations

import importlib.metadata
import os
import socket
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from fuser.tools.diffbench import protocol
from fuser.tools.diffbench.processes import Child, Connection
from fuser.tools.diffbench.records import WORKLOADS, Entry, MisuseError
from fuser.tools.diffbench.repository import Repository
from fuser.tools.diffbench.suites import file_of
from fuser.tools.diffbench.values import ValueFolder

WORKING_TREE = "."
_THREAD_LIMITS = ("FUSER_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# What pyproject.toml asks for.
_SETUPTOOLS = 77


@dataclass(frozen=True)
class Spec:
    """A side as it was asked for."""

    # A revision, the working tree or a snapshot's path.
    source: str = WORKING_TREE
    environment: dict[str, str] = field(default_factory=dict)
    python: str | None = None

    @property
    def changes(self) -> list[str]:
        return [*map("=".join, self.environment.items()), *filter(None, [self.python])]


class LiveSide:
    def __init__(self, spec: Spec, repository: Repository | None, folder: Path) -> None:
        self.spec, self._repository, self._folder = spec, repository, folder
        self._python = spec.python or sys.executable
        # Where its own build of fuser is, if it does not use the installed one.
        self._package: Path | None = None
        self._commit: str | None = None
        self.label = "working tree"
        if spec.source != WORKING_TREE:
            self._commit = repository.commit(spec.source) if repository else None
            if not self._commit:
                known = (
                    "nor a revision of this repository"
                    if repository
                    else "and no git repository is here"
                )
                raise MisuseError(f"{spec.source!r} is not a snapshot's file, {known}.")
            is_named = not self._commit.startswith(spec.source)
            self.label = f"{spec.source} ({self._commit[:8]})" if is_named else self._commit[:8]
        self.label += f" with {', '.join(spec.changes)}" * bool(spec.changes)
        # Outside a repository there is nothing to copy, and scripts run where they are.
        self._tree = folder / "tree" if repository else Path.cwd()
        (folder / "tmp").mkdir(parents=True)

    def check_out(self) -> None:
        if self._repository:
            self._working_folder().mkdir(parents=True)
            if self._commit:
                self._repository.export(self._commit, self._tree)
            else:
                self._repository.copy_working_tree(self._tree)

    def build(self, other: LiveSide | None, timeout: float) -> None:
        """Build the compiler, if that is what the repository holds and `other` has not."""
        if not self._repository or not self._repository.is_fuser:
            return
        if (
            other
            and other._package
            and (other._commit, other._python) == (self._commit, self._python)
        ):
            self._package = other._package
            return
        package = self._folder / "package"
        command = [self._python, "-m", "pip", "install", "--no-deps", "--target", str(package)]
        # Isolation needs a package index, and takes longer than the build.
        command += ["--no-build-isolation"] * (not self.spec.python and _has_setuptools())
        environment = os.environ | {"TMPDIR": str(self._folder / "tmp")}
        child = Child([*command, str(self._tree)], self._folder, environment, self._folder / "log")
        child.finish("The build", timeout)
        self._package = package

    def items(self, entry: Entry) -> tuple[str, ...] | None:
        """The entry's items as this side's worker needs them, or None if it lacks the file."""
        if entry.kind == WORKLOADS:
            return entry.items
        roots = [self._tree]
        if self._repository and (
            self._repository.is_fuser or self._repository.ignores(file_of(entry))
        ):
            # The script is not what is being compared.
            roots.append(self._repository.root)
        found = (root for root in roots if (root / file_of(entry)).exists())
        return next(((os.path.join(root, entry.items[0]),) for root in found), None)

    def connect(self, store: ValueFolder, threads: int, timeout: float) -> Connection:
        scratch = Path(tempfile.mkdtemp(dir=self._folder / "tmp"))
        environment = os.environ | dict.fromkeys(_THREAD_LIMITS, str(threads))
        environment |= {"PYTHONPATH": self._import_path(), **self.spec.environment}
        environment |= {"FUSER_CACHE_DIR": str(scratch / "cache"), "TMPDIR": str(scratch)}
        environment |= {"PYTHONDONTWRITEBYTECODE": "1"}
        ours, theirs = socket.socketpair()
        with theirs:
            descriptor = theirs.fileno()
            module = [protocol.WORKER_MODULE, str(descriptor), str(store.folder)]
            command = [self._python, "-P", "-m", *module]
            child = Child(
                command, self._working_folder(), environment, scratch / "log", [descriptor]
            )
        return Connection(child, ours, timeout)

    def _working_folder(self) -> Path:
        repository = self._repository
        return self._tree / Path.cwd().relative_to(repository.root) if repository else self._tree

    def _import_path(self) -> str:
        """The copy comes before the working tree, which an editable install may point to."""
        folders = [self._package] if self._package else []
        if self._repository:
            root = self._repository.root
            inside = [
                path for entry in sys.path if (path := Path(entry).resolve()).is_relative_to(root)
            ]
            names = [*(path.relative_to(root) for path in inside), Path(), Path("src")]
            folders += [self._tree / name for name in names if (self._tree / name).is_dir()]
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return os.pathsep.join([*map(str, folders), *map(os.path.abspath, inherited)])


def _has_setuptools() -> bool:
    try:
        return int(importlib.metadata.version("setuptools").partition(".")[0]) >= _SETUPTOOLS
    except importlib.metadata.PackageNotFoundError:
        return False
