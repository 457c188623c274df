"""One side's worker for one entry of the suite. A worker that dies is replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuser.tools.diffbench import protocol
from fuser.tools.diffbench.processes import Connection, ProcessError
from fuser.tools.diffbench.records import Record, Trial

Reply = dict[str, Any]
# A script that makes other fusions on each run would otherwise be run for ever.
_MOST_CRASHES = 8


class Session:
    def __init__(self, connect: Callable[[], Connection], marker: Path, **collect: object) -> None:
        self._connect, self._marker, self._collect = connect, marker, collect
        # For each fusion that took its script's process down, how that ended.
        self._fatal: dict[str, str] = {}
        self._connection: Connection | None = None
        self._names: list[str] = []
        # What the worker says of itself.
        self.greeting: Reply = {}
        self.notes: list[str] = []

    def can(self, request: str) -> bool:
        """Whether it has a request that the first release lacks."""
        return request in self.greeting.get("requests", ())

    @property
    def has_started(self) -> bool:
        return self.greeting.get("protocol") == protocol.VERSION

    def begin(self) -> None:
        self._marker.write_text("")
        self._connection = self._connect()
        self._connection.send(
            "collect", marker=str(self._marker), fatal=self._fatal, **self._collect
        )

    def collected(self) -> tuple[list[Record], str | None]:
        """The fusions that the entry ran, and why it stopped early if it did."""
        while True:
            try:
                return self._collected()
            except ProcessError as error:
                culprit = self._marker.read_text()
                if not culprit or len(self._fatal) >= _MOST_CRASHES:
                    raise
                self._fatal[culprit] = str(error)
                self.close()
                self.begin()

    def _collected(self) -> tuple[list[Record], str | None]:
        self.greeting = self.receive()
        if not self.has_started:
            self.close()
            raise ProcessError(
                f"fuser {self.greeting['version']} speaks protocol {self.greeting['protocol']}, "
                f"and this version speaks {protocol.VERSION}. Run diff-bench from the newer one."
            )
        reply = self.receive()
        records = [
            Record(f["name"], f["inputs"], f["error"], trials=[*map(Trial, f.get("calls", ()))])
            for f in reply["fusions"]
        ]
        self.notes = reply.get("notes", [])
        self._names = self._names or [record.name for record in records]
        return records, reply["failure"]

    def send(self, request: str, **fields: object) -> None:
        if self._connection is None:
            self.begin()
            if [record.name for record in self.collected()[0]] != self._names:
                self.close()
                raise ProcessError("Run again after a crash, the code made other fusions.")
        assert self._connection is not None
        self._connection.send(request, **fields)

    def receive(self) -> Reply:
        assert self._connection is not None
        try:
            reply = self._connection.receive()
        except ProcessError:
            self.close()
            raise
        if "error" in reply:
            raise ProcessError(reply["error"])
        return reply

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


@dataclass
class Subject:
    """A fusion on one side. One from a snapshot has no session."""

    record: Record
    session: Session | None = None
    number: int = 0

    @property
    def is_live(self) -> bool:
        return self.session is not None and self.record.error is None

    def can(self, request: str) -> bool:
        return self.session is not None and self.session.can(request)


def attempt(subjects: Sequence[Subject], request: str, **fields: object) -> list[Reply]:
    """Ask live ones all at once. One that fails gives {"error"}."""
    failures = {}
    for number, subject in enumerate(subjects):
        assert subject.session
        try:
            own = {"fusion": subject.number, "inputs": subject.record.inputs}
            subject.session.send(request, **own | fields)
        except ProcessError as error:
            failures[number] = {"error": str(error)}
    replies = []
    for number, subject in enumerate(subjects):
        assert subject.session
        try:
            replies.append(failures.get(number) or subject.session.receive())
        except ProcessError as error:
            replies.append({"error": str(error)})
    return replies


def ask(subjects: Sequence[Subject], request: str, **fields: object) -> list[tuple[Record, Reply]]:
    """Ask the live ones all at once. One that fails has its error recorded, and is left out."""
    live = [subject for subject in subjects if subject.is_live]
    replies = [(s.record, r) for s, r in zip(live, attempt(live, request, **fields), strict=True)]
    for record, reply in replies:
        record.error = reply.get("error")
    return [(record, reply) for record, reply in replies if record.error is None]
