"""Runs the C compiler. A process with a warm cache never imports this."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from fuser.errors import DefinitionError, InternalError, ToolchainError
from fuser.plan import Source
from fuser.runtime import _native
from fuser.runtime.building import backlog
from fuser.runtime.building.toolchain import Toolchain
from fuser.runtime.process import locks
from fuser.runtime.process.interruptions import ignoring, is_users

_Command = Sequence[str | Path]

# Linux's __WALL.
_ANY_KIND = 0x40000000
_FOLDER_PREFIX = "fuser-compile-"
_ABANDONED_SECONDS = 24 * 3600
_PROBE = "#include <stdint.h>\nint32_t probe(void) { return 0; }\n"
# These passes take a fifth of gcc's time, and find nothing in code that is vectorized already.
# "expensive-optimizations" must stay on, or gcc leaves out the vzeroupper that SSE callers need.
_IDLE_GCC_PASSES = (
    "tree-vectorize schedule-insns2 tree-vrp ipa-cp ipa-sra "
    "partial-inlining cse-follow-jumps rerun-cse-after-loop thread-jumps code-hoisting "
    "tree-tail-merge crossjumping store-merging ipa-modref ipa-pure-const ipa-reference "
    "ipa-profile ipa-vrp ipa-bit-cp dse tree-bit-ccp tree-loop-distribute-patterns ssa-backprop "
    "optimize-strlen reorder-blocks-and-partition isolate-erroneous-paths-dereference "
    "tree-phiprop tree-copy-prop shrink-wrap if-conversion2 tree-switch-conversion"
)
# What saves time on fuser's own code, which reads no C library's headers.
GENERATED_FLAGS = ("-ffreestanding",)
GENERATED_PREFIX = '#ifndef __clang__\n#pragma GCC optimize("no-{}")\n#endif\n#line 1\n'.format(
    '", "no-'.join(_IDLE_GCC_PASSES.split())
)
# A function that is declared static stays so when it is defined. Nothing calls this one, so the
# compiler drops it before it has spent any time on it.
_DECLARE_STATIC = (
    "static __attribute__((unused)) int32_t {}(const union fuser_argument *, int64_t, int64_t, "
    "void *);\n"
)


def compile_library(
    source: Source, toolchain: Toolchain, processes: int, omitted: Set[str]
) -> bytes:
    """Give a shared library with all but the `omitted` functions, from at most `processes`."""
    outcome = start_library(source, toolchain, processes, omitted).finish()
    # Several commands can fail where one would not, as with clang's -Werror and a linker's flag.
    if isinstance(outcome, str) and len(_units(source, omitted, processes)) > 1:
        outcome = start_library(source, toolchain, 1, omitted).finish()
    if isinstance(outcome, bytes):
        return outcome
    command = shlex.join(toolchain.command)
    if isinstance(log := Build([_PROBE], toolchain.command).finish(), str):
        raise ToolchainError(
            f"`{command}` cannot build even an empty library. Check CC and FUSER_CFLAGS, and that "
            f"the C library's headers are installed (libc6-dev on Debian). It said:\n{log}"
        )
    if source.custom_op:
        raise DefinitionError(f"The C source of {source.custom_op} does not compile:\n{outcome}")
    raise InternalError(f"`{command}` rejected a generated kernel:\n{outcome}")


def start_library(
    source: Source, toolchain: Toolchain, processes: int, omitted: Set[str] = frozenset()
) -> Build:
    units = _units(source, omitted, processes)
    if source.custom_op:
        return Build(units, toolchain.command, ["-lm"])
    # Python has loaded libm, and reading it would take a third of the linker's time.
    return Build(
        [GENERATED_PREFIX + unit for unit in units], [*toolchain.command, *GENERATED_FLAGS]
    )


def _units(source: Source, omitted: Set[str], most: int) -> list[str]:
    """Translation units that share the source's other functions out about evenly."""
    count = max(1, min(most, len(source.functions) - len(omitted)))
    if count == 1 and not omitted:
        return [source.text]
    shares: list[dict[str, int]] = [{} for _ in range(count)]
    for name, lines in sorted(source.functions, key=lambda function: -function[1]):
        if name not in omitted:
            min(shares, key=lambda share: sum(share.values()))[name] = lines
    return [
        "#include <stdint.h>\nunion fuser_argument;\n"
        + "".join(_DECLARE_STATIC.format(name) for name, _ in source.functions if name not in share)
        + source.text
        for share in shares
    ]


@functools.cache
def _remove_abandoned_folders() -> None:
    """Those of processes that were killed during a compile."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with ignoring(OSError):
            status = folder.lstat()
            if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


class _Child:
    """Unlike one of `subprocess`, it is hidden from the program's `os.wait` and SIGCHLD handler."""

    def __init__(self, command: _Command, log: Path) -> None:
        # zig would otherwise keep every object file for ever.
        variables = {
            **os.environb,
            **dict.fromkeys((b"TMPDIR", b"ZIG_LOCAL_CACHE_DIR"), bytes(log.parent)),
        }
        self._status: int | None = None
        self._pid, self._group, self._stack = _native.start_child(
            [*map(os.fsencode, command)], [*map(b"=".join, variables.items())], bytes(log)
        )

    def is_running(self) -> bool:
        with locks.exclusive(self):
            if self._status is None:
                try:
                    pid, status = os.waitpid(self._pid, os.WNOHANG | _ANY_KIND)
                except ChildProcessError:  # an exception cut an earlier wait short
                    pid, status = self._pid, 0
                if pid:
                    self._status = status
                    _native.free_child(self._stack)
            return self._status is None

    def succeeds(self) -> bool:
        while self.is_running():
            # This takes no status, so that several threads may wait.
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT | _ANY_KIND)
        return self._status == 0

    def stop(self) -> None:
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
            self.succeeds()


class Build:
    """Compilers at work on one shared library, one for each unit."""

    def __init__(
        self, units: Sequence[str], compiler: Sequence[str], libraries: Sequence[str] = ()
    ) -> None:
        self._folder: Path | None = None
        self._is_stopped = False
        self._processes: list[_Child] = []
        with self._closed_on_error():
            # Not TemporaryDirectory: a forked child would remove it on exit.
            with locks.no_fork:
                _remove_abandoned_folders()
                folder = self._folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
                _unfinished.add(self)
            self._output, self._log = folder / "kernel.so", folder / "log"
            inputs = [folder / f"kernel{number or ''}.c" for number in range(len(units))]
            for path, text in zip(inputs, units, strict=True):
                path.write_text(text, encoding="utf-8", errors="replace")
            command = [*compiler, "-pipe", "-fPIC"]
            objects = {path: path.with_suffix(".o") for path in inputs if len(inputs) > 1}
            linked = objects.values() or inputs
            link: _Command = [*command, "-shared", *linked, "-o", self._output, *libraries, "-lgcc"]
            self._link = link if objects else None
            self._start([[*command, "-c", c, "-o", o] for c, o in objects.items()] or [link])

    def running(self) -> int:
        return sum(process.is_running() for process in self._processes)

    def finish(self) -> bytes | str:
        """Give the library, or the compiler's complaints."""
        with self._closed_on_error(), contextlib.closing(self):
            if self._succeeds() and self._link:
                self._start([self._link])
            if self._succeeds() and self._output.exists():
                return self._output.read_bytes()
            if self._is_stopped:
                raise ToolchainError("The C compiler was stopped.")
            return self._log.read_text(errors="replace")[:4000]

    def close(self) -> None:
        """Another thread may be waiting in `finish`."""
        self._is_stopped = True
        for process in self._processes:
            process.stop()
        if self._folder and self in _unfinished:
            shutil.rmtree(self._folder, ignore_errors=True)
            _unfinished.discard(self)

    def _succeeds(self) -> bool:
        return all(process.succeeds() for process in self._processes)

    def _start(self, commands: Sequence[_Command]) -> None:
        # A child forked meanwhile would hold any pipe open, so we use a file.
        self._log.touch()
        for command in commands:
            self._processes.append(_Child(command, self._log))

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not is_users(error):
                raise ToolchainError(f"Cannot run the C compiler: {error}") from error
            raise


_unfinished: set[Build] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


@atexit.register
def _stop_backlog() -> None:
    """The interpreter has waited for it by now, unless Ctrl-C cut that short."""
    if backlog.abandon():
        for build in list(_unfinished):
            build.close()
