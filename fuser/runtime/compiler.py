"""Runs the C compiler. A process with a warm cache never imports this."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from fuser.errors import DefinitionError, InternalError, ToolchainError
from fuser.runtime import locks
from fuser.runtime.toolchain import Toolchain

_SHARED = ("-pipe", "-fPIC", "-shared")
_LIBRARIES = ("-lm", "-lgcc")
_PROBE = "#include <stdint.h>\nint32_t probe(void) { return 0; }\n"


def compile_library(text: str, toolchain: Toolchain, custom_op: str = "") -> bytes:
    """Give the contents of a shared library. `custom_op` names the user's op that `text` is for."""
    outcome = _run(text, toolchain)
    if isinstance(outcome, bytes):
        return outcome
    command = shlex.join(toolchain.command)
    if isinstance(log := _run(_PROBE, toolchain), str):
        raise ToolchainError(
            f"`{command}` cannot build even an empty library. Check CC and FUSER_CFLAGS, and that "
            f"the C library's headers are installed (libc6-dev on Debian). It said:\n{log}"
        )
    if custom_op:
        raise DefinitionError(f"The C source of {custom_op} does not compile:\n{outcome}")
    raise InternalError(f"`{command}` rejected a generated kernel:\n{outcome}")


def _run(text: str, toolchain: Toolchain) -> bytes | str:
    """Give the library, or the compiler's complaints."""
    folder = None
    try:
        # Not TemporaryDirectory: a forked child would remove it on exit.
        with locks.no_fork:
            folder = Path(tempfile.mkdtemp(prefix="fuser-"))
        source, output, log = folder / "kernel.c", folder / "kernel.so", folder / "log"
        source.write_text(text, encoding="utf-8", errors="replace")
        command = [*toolchain.command, *_SHARED, str(source), "-o", str(output), *_LIBRARIES]
        if _call(command, log) == 0 and output.exists():
            return output.read_bytes()
        return log.read_text(errors="replace")[:4000]
    except OSError as error:
        raise ToolchainError(f"Cannot run the C compiler: {error}") from error
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _call(command: list[str], log: Path) -> int:
    # A child forked meanwhile would hold any pipe open, so we use a file, and Popen's own pipe
    # is closed before the lock is released.
    with log.open("wb") as file, locks.no_fork:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={**os.environ, "TMPDIR": str(log.parent)},
            process_group=0,
        )
    try:
        return process.wait()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
