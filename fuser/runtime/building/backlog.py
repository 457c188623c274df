"""Compiles that no call waits for. They start when the others pause, or when the program ends."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fuser.runtime.process import container, locks
from fuser.runtime.process.interruptions import ignoring

T = TypeVar("T")
# Its argument says whether somebody is waiting for it.
Job = Callable[[bool], None]

# Compiles come in bursts, and even at low priority one slows another that shares its physical core.
_PAUSE_SECONDS = 1.0
# This bounds the wait at exit.
_MOST_JOBS = 64

_jobs: dict[Job, None] = {}
_thread: threading.Thread | None = None
_start_time = 0.0
_holders: set[object] = set()


def has_room() -> bool:
    return len(_jobs) < _MOST_JOBS and threading.main_thread().is_alive()


def add(job: Job) -> None:
    """Queue a job, unless an equal one is there, and put them all off for a while."""
    global _thread, _start_time
    with locks.exclusive(__name__):
        _jobs[job] = None
        _start_time = time.monotonic() + _PAUSE_SECONDS
        if _thread is None or not _thread.is_alive():
            # The interpreter waits for it, as does a worker of `multiprocessing`.
            _thread = threading.Thread(target=_work, name="fuser-backlog", daemon=False)
            # If threads are refused, a call that needs a routine still builds it.
            with ignoring(RuntimeError):
                _thread.start()


def finish() -> None:
    """Do all the jobs now, so that none disturbs what is about to be timed."""
    run_in_parallel(lambda job: _run(job, True), list(_jobs))


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Start none of the jobs meanwhile, for a timing that cannot wait for them."""
    _holders.add(holder := object())
    try:
        yield
    finally:
        _holders.discard(holder)


def abandon() -> bool:
    """Start no more of the jobs. Says whether one may be under way."""
    with locks.exclusive(__name__):
        _jobs.clear()
        return _thread is not None and _thread.is_alive()


def _run(job: Job, is_awaited: bool) -> None:
    try:
        if job in _jobs:
            job(is_awaited)
    finally:
        with locks.exclusive(__name__):
            _jobs.pop(job, None)


def _work() -> None:
    global _thread
    main = threading.main_thread()
    while True:
        with locks.exclusive(__name__):
            if (job := next(iter(_jobs), None)) is None:
                _thread = None
                return
        if not main.is_alive():
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                return
            finish()
        elif (seconds := _PAUSE_SECONDS if _holders else _start_time - time.monotonic()) > 0:
            main.join(seconds)
        else:
            _run(job, False)


def run_in_parallel(function: Callable[[T], None], items: Sequence[T]) -> None:
    # concurrent.futures refuses work once the main thread has ended, though others may run on.
    remaining = iter(items)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors and (item := next(remaining, None)):
                function(item)
        except BaseException as error:
            errors.append(error)

    count = min(len(items), container.usable_cpus()) if len(items) > 1 else 1
    threads = [threading.Thread(target=work, name="fuser-compile") for _ in range(count - 1)]
    # Python 3.12.0 to 3.12.2 refuse new threads at that point too.
    with ignoring(RuntimeError):
        for thread in threads:
            thread.start()
    work()
    for thread in threads:
        if not errors and thread.is_alive():
            thread.join()
    if errors:
        raise errors[0]


def _start_child() -> None:
    """The jobs are the parent's."""
    global _thread
    _jobs.clear()
    _holders.clear()
    _thread = None


os.register_at_fork(after_in_child=_start_child)
