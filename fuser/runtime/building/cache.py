"""The disk cache: checksummed files that are written atomically and evicted oldest first.

A cache that cannot be read or written only costs time, so no failure here is an error.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fuser import settings
from fuser.runtime.process import locks
from fuser.runtime.process.interruptions import ignoring

_FORMAT = "fuser-v1"
_CHECKSUM_BYTES = 32
# After this long, whoever holds a lock is taken to be stuck, and we do the work ourselves.
_LOCK_SECONDS = 60


def _digest_own_source() -> str:
    package = Path(__file__).parents[2]
    spec = find_spec("fuser.codegen_templates")
    assert spec and spec.origin, "fuser is not installed"
    digest = hashlib.sha256()
    for root in (package, Path(spec.origin).parent):
        for folder, folders, names in os.walk(root):
            folders[:] = sorted(set(folders) - {"__pycache__", "native", "codegen_templates"})
            for name in sorted(names):
                if not name.startswith(".") and not name.endswith(".so"):
                    with open(os.path.join(folder, name), "rb") as file:
                        contents = file.read()
                    digest.update(b"%s\0%d\0%s" % (os.fsencode(name), len(contents), contents))
    return digest.hexdigest()


# Taken on import, so that it describes the code that this process runs.
_OWN_SOURCE = _digest_own_source()


def make_key(*parts: object) -> str:
    """Hash JSON values together with fuser's own source and templates."""
    return hashlib.sha256(json.dumps([_OWN_SOURCE, *parts]).encode()).hexdigest()[:40]


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + contents).digest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class Cache:
    """Entries have names such as `kernels/<key>`. All lie in a subfolder that only we use."""

    root: Path
    limit: int

    @staticmethod
    def current() -> Cache:
        with locks.no_fork:
            return Cache(Path(settings.cache_dir(), _FORMAT), settings.cache_bytes())

    def read(self, name: str) -> bytes | None:
        """Give an entry, if it is whole and nobody else could have written it."""
        with ignoring(OSError), open(self.root / name, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
            with ignoring(OSError):
                os.utime(self.root / name)
            return contents if checksum == _checksum(name, contents) else None
        return None

    def names(self, folder: str) -> list[str]:
        with ignoring(OSError):
            return [f"{folder}/{name}" for name in sorted(os.listdir(self.root / folder))]
        return []

    def write(self, name: str, contents: bytes) -> None:
        path = self.root / name
        partial = self.root / f"partial-{os.urandom(8).hex()}"
        with ignoring(OSError):
            self._make_folder(path.parent)
            try:
                with open(partial, "xb", opener=_private) as file:
                    file.write(_checksum(name, contents) + contents)
                os.replace(partial, path)
            except BaseException:
                with ignoring(OSError):
                    partial.unlink()
                raise
        # Listing a large cache is slow. This does it about 32 times as the cache turns over,
        # however many processes share the writing.
        if int.from_bytes(os.urandom(8)) % (self.limit + 1) < 32 * len(contents):
            self._evict()

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Keep out other threads and processes. The system unlocks for a process that dies.

        `filelock` would leave a file for each key, and add an audit hook to the user's process.
        """
        path = self.root / "locks" / key
        with locks.exclusive(path), contextlib.ExitStack() as cleanup:
            with ignoring(OSError):
                self._make_folder(path.parent)
                descriptor = _private(str(path), os.O_WRONLY | os.O_CREAT)
                cleanup.callback(_try, os.close, descriptor)
                if _wait_for_lock(descriptor):
                    # Closing would not do: a child forked meanwhile shares the descriptor.
                    cleanup.callback(_try, fcntl.flock, descriptor, fcntl.LOCK_UN)
                    cleanup.callback(_try, path.unlink)
            yield

    def files(self) -> list[tuple[Path, os.stat_result]]:
        found = []
        for folder, _, names in os.walk(self.root):
            for name in names:
                with ignoring(OSError):
                    found.append((Path(folder, name), os.lstat(os.path.join(folder, name))))
        return found

    def _make_folder(self, folder: Path) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _evict(self) -> None:
        files = sorted(self.files(), key=lambda entry: entry[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in files) - self.limit * 7 // 8
        for path, status in files:
            if excess <= 0:
                break
            excess -= status.st_size
            with ignoring(OSError):
                path.unlink()
                if path.parent.parent.parent == self.root:
                    path.parent.rmdir()  # a fusion's folder, if that was its last plan


def _wait_for_lock(descriptor: int) -> bool:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.005)
        else:
            return True
    return False


def _try(function: Callable[..., object], *arguments: object) -> None:
    """On NFS even a close fails, once another host has removed the file."""
    with ignoring(OSError):
        function(*arguments)
