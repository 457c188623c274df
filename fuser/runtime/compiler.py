"""Runs the C compiler. A process with a warm cache never imports this."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence, Set
from pathlib import Path

from fuser.errors import DefinitionError, InternalError, ToolchainError
from fuser.plan import Source
from fuser.runtime import locks
from fuser.runtime.toolchain import Toolchain

_LIBRARIES = ("-lm", "-lgcc")
_PROBE = "#include <stdint.h>\nint32_t probe(void) { return 0; }\n"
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
    compiler = [*toolchain.command, *([] if source.custom_op else toolchain.generated_flags)]
    count = min(processes, len(source.functions) - len(omitted))
    # This can fail where one command would not, as with clang's -Werror and a linker's flag.
    if count > 1 and isinstance(outcome := _run(_units(source, omitted, count), compiler), bytes):
        return outcome
    outcome = _run(_units(source, omitted, 1) if omitted else [source.text], compiler)
    if isinstance(outcome, bytes):
        return outcome
    command = shlex.join(toolchain.command)
    if isinstance(log := _run([_PROBE], toolchain.command), str):
        raise ToolchainError(
            f"`{command}` cannot build even an empty library. Check CC and FUSER_CFLAGS, and that "
            f"the C library's headers are installed (libc6-dev on Debian). It said:\n{log}"
        )
    if source.custom_op:
        raise DefinitionError(f"The C source of {source.custom_op} does not compile:\n{outcome}")
    raise InternalError(f"`{command}` rejected a generated kernel:\n{outcome}")


def _units(source: Source, omitted: Set[str], count: int) -> list[str]:
    """Translation units that share the source's functions out about evenly."""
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


def _run(units: Sequence[str], compiler: Sequence[str]) -> bytes | str:
    """Give the library, or the compiler's complaints."""
    folder = None
    try:
        # Not TemporaryDirectory: a forked child would remove it on exit.
        with locks.no_fork:
            folder = Path(tempfile.mkdtemp(prefix="fuser-"))
        output, log = folder / "kernel.so", folder / "log"
        inputs = [folder / f"kernel{number or ''}.c" for number in range(len(units))]
        for path, text in zip(inputs, units, strict=True):
            path.write_text(text, encoding="utf-8", errors="replace")
        command = [*compiler, "-pipe", "-fPIC"]
        compiled = True
        if len(inputs) > 1:
            objects = {path: path.with_suffix(".o") for path in inputs}
            compiled = _call([[*command, "-c", c, "-o", o] for c, o in objects.items()], log)
            inputs = list(objects.values())
        link: list[str | Path] = [*command, "-shared", *inputs, "-o", output, *_LIBRARIES]
        if compiled and _call([link], log) and output.exists():
            return output.read_bytes()
        return log.read_text(errors="replace")[:4000]
    except OSError as error:
        raise ToolchainError(f"Cannot run the C compiler: {error}") from error
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _call(commands: Sequence[Sequence[str | Path]], log: Path) -> bool:
    """Run the commands side by side, and say whether all succeeded."""
    processes = []
    try:
        # A child forked meanwhile would hold any pipe open, so we use a file, and Popen's own
        # pipe is closed before the lock is released.
        with log.open("ab") as file, locks.no_fork:
            for command in commands:
                processes.append(
                    subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=file,
                        stderr=file,
                        env={**os.environ, "TMPDIR": str(log.parent)},
                        process_group=0,
                    )
                )
        return all(process.wait() == 0 for process in processes)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
