"""What `inspect SCRIPT` can still report if a kernel kills the script's process.

The script runs in a child, which writes a report on each variant before it first runs.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
from collections.abc import Iterator
from typing import IO

from fuser.executable import Executable
from fuser.ir.fingerprint import fingerprint
from fuser.tools.common import words
from fuser.tools.common.recording import Call
from fuser.tools.inspection.building import inspect
from fuser.tools.inspection.report import Report

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)
# Whoever sends one of these wants no report.
REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGPIPE, *_PASSED_ON)


class Journal:
    """A file of pickles: reports, and which call is running, in words or as None."""

    def __init__(self, file: IO[bytes], target: str) -> None:
        self._file, self._target = file, target
        self._reported: set[tuple[str, int]] = set()
        self._writer = 0

    def fork(self) -> int | None:
        """The child gets None. The parent gets its exit status, or the negative of its signal."""
        child = os.fork()
        if child == 0:
            self._writer = os.getpid()
            return None
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to both
        for number in _PASSED_ON:
            signal.signal(number, lambda received, _: os.kill(child, received))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        for number in (signal.SIGINT, *_PASSED_ON):
            signal.signal(number, signal.SIG_DFL)
        return status

    @contextlib.contextmanager
    def around(self, executable: Executable, call: Call) -> Iterator[None]:
        key = fingerprint(executable.fusion), len(executable.variants)
        if call.needs_variant and key not in self._reported:
            self._reported.add(key)
            # The call itself is about to raise whatever is wrong with it.
            with contextlib.suppress(Exception):
                self._write(inspect(executable, call.arguments, self._target, name=call.name))
        self._write(f"{call.name}({', '.join(map(words.argument, call.arguments))})")
        try:
            yield
        finally:
            self._write(None)

    def read(self) -> tuple[list[Report], str | None]:
        """The reports, and the call that was running at the end."""
        reports, running = [], None
        self._file.seek(0)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                entry = pickle.load(self._file)
                if isinstance(entry, Report):
                    reports.append(entry)
                else:
                    running = entry
        return reports, running

    def _write(self, entry: Report | str | None) -> None:
        if os.getpid() == self._writer:  # and not a process that the script forked
            self._file.write(pickle.dumps(entry))
            self._file.flush()
