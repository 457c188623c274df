"""Child processes that never outlive the command."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fuser.errors import FuserError

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2
_LOG_LINES = 20


class ProcessError(FuserError):
    """A child died, hung or failed."""


class Child:
    """It leads a session of its own, and all that it prints goes to `log`."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        log: Path,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._log = log
        try:
            with log.open("wb") as file:
                self.process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
        except OSError as error:
            raise ProcessError(f"Cannot start {command[0]}: {error}") from error

    def stop(self) -> None:
        if self.process.poll() is None:
            # An interrupt lets it stop its C compiler, which is in another process group.
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def failure(self, what: str) -> ProcessError:
        """Stop it, and describe how it ended."""
        status = self.process.poll()
        # A fatal error ends with Python's list of modules, which says nothing of the cause.
        log = self._log.read_text(errors="replace").partition("\nExtension modules: ")[0]
        tail = log.splitlines()[-_LOG_LINES:]
        self.stop()
        if status is None:
            ending = "ran out of time (see --timeout)"
        elif status < 0:
            ending = f"was killed: {signal.strsignal(-status)}"
        else:
            ending = f"exited with status {status}"
        return ProcessError("\n".join([f"{what} {ending}.", *tail]))

    def finish(self, what: str, timeout: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout)
            if self.process.poll() != 0:
                raise self.failure(what)
        finally:
            self.stop()


class Connection:
    """To a worker. Sending and receiving are apart, so that two workers can be busy at once."""

    def __init__(self, child: Child, ours: socket.socket, timeout: float) -> None:
        self._child, self._socket, self._timeout = child, ours, timeout
        self._pending = bytearray()

    def send(self, request: str, **fields: object) -> None:
        self._socket.settimeout(self._timeout)
        # If it has died, `receive` will say how.
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps({"request": request, **fields}).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        deadline, process = time.monotonic() + self._timeout, self._child.process
        self._socket.settimeout(_POLL_SECONDS)
        while b"\n" not in self._pending:
            try:
                received = self._socket.recv(1 << 20)
            except TimeoutError:
                # A process that it forked may hold the socket open after it has died.
                if process.poll() is None and time.monotonic() < deadline:
                    continue
                received = b""
            except ConnectionError:
                received = b""
            if not received:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS * (time.monotonic() < deadline))
                raise self._child.failure("The process")
            self._pending += received
        line, _, self._pending = self._pending.partition(b"\n")
        reply: dict[str, Any] = json.loads(line)
        return reply

    def close(self) -> None:
        self._child.stop()
        self._socket.close()
