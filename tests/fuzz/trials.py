"""Runs programs in a child process, so that a crash or a hang is one more failure."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from fuser import pipeline, settings
from fuser.executable import describe
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.scalars import variables_of
from fuser.scheduling.replay import guards_of

CPU_SECONDS = 60
# For a deadlock, which uses no CPU. A machine may stall too, so it has to happen twice.
WALL_SECONDS = 600


class Trial:
    def __init__(self, program):
        self.program = program
        self.calls = [program.inputs(call) for call in program.calls]
        self.reached = set()

    @contextlib.contextmanager
    def scheduling(self, prune=False):
        """Note the schedules that the calls pick and, to `prune`, compile no others."""
        evaluators = [evaluator(describe(inputs)) for inputs in self.calls]

        def watched(name):
            def schedule(*arguments, original=getattr(pipeline, name)):  # noqa: B008
                picked = {}
                for each in (schedules := original(*arguments)):
                    decisive = each.when, each.tasks, *(need.condition for need in each.needs)
                    if any(map(variables_of, decisive)):
                        picked[each] = None
                        continue
                    for value in evaluators:
                        if value(each.when):
                            picked[each] = None
                            guards_of([each], value)
                            self.reached.update(_features(each, value))
                return list(picked) if prune else schedules

            return mock.patch.object(pipeline, name, schedule)

        def schedule_loop(*arguments, original=pipeline.schedule_loop):
            schedule = original(*arguments)
            found = {
                "serial": not schedule.parallel,
                "lanes": schedule.in_lanes,
                "rows": schedule.rows,
            }
            found["folds"] = any(each.folds for each in schedule.in_lanes.values())
            found["scalar_tail"] = any(each.has_scalar_tail for each in schedule.in_lanes.values())
            found |= {"threads": schedule.parallel, "collapsed": schedule.parallel[1:]}
            self.reached.update(f"kernel_loop {name}" for name in found if found[name])
            return schedule

        def guards(schedules, value):
            found = guards_of(schedules, value)
            self.reached.update(f"own_{f}" for each in schedules for f in _features(each, value))
            return found

        # A segment that repeats another may pick routines that were pruned from the first.
        kernels = pipeline._Kernels
        with (
            self.program.limits(),
            mock.patch.object(pipeline, "guards_of", guards),
            watched("schedule_for_cpu"),
            watched("schedule_for_gpu"),
            mock.patch.object(pipeline, "schedule_loop", schedule_loop),
            mock.patch.object(kernels, "_shared", kernels._compile if prune else kernels._shared),
        ):
            yield

    def check(self, prune=False):
        fd, counts = self.program.define(), Counter()
        with self.scheduling(prune):
            for inputs in self.calls:
                counts.update(self.program.check(fd, inputs))
        return counts


def _features(schedule, value):
    if value(schedule.tasks) == 0:
        return
    yield f"schedule {re.sub(r'_[0-9]+$', '', schedule.name)}"
    yield from (
        f"sink {sink.role.name.lower()}" for nest in schedule.every_nest for sink in nest.sinks
    )
    yield from ["sink tile"] * any(s.tile for nest in schedule.every_nest for s in nest.sinks)
    yield from ["loop lockstep"] * schedule.lockstep
    if not variables_of(schedule.streaming) and value(schedule.streaming):
        yield "sink streaming"
    for domain in (schedule.outer, *(nest.domain for nest in schedule.every_nest)):
        yield from (f"loop {type(transform).__name__.lower()}" for transform in domain.transforms)
        yield from (f"loop {parallel.name.lower()}" for parallel in domain.parallel.values())


def _reset_clock():
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)


def _outcome(trial, builder, folder):
    counts = None
    try:
        if builder:
            with builder.building():
                counts = trial.check(prune=True)
        if not builder or trial.program.as_shipped:
            # The plans with pruned kernels must not serve here.
            with mock.patch.dict(settings._configured, cache_dir=f"{folder}/whole"):
                counts = trial.check() + Counter(as_shipped=1)
        return counts + Counter(trial.reached) + Counter({f"op {op}" for op in trial.program.ops()})
    except Exception as error:
        cause = error.__cause__ or error
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        summary = str(cause).partition("\n")[0]
        return f"{type(cause).__name__} in {Path(frame.filename).stem}.{frame.name}: {summary}"


def _child(programs, batches, folder, pipe):
    os.dup2(os.open(f"{folder}/log", os.O_WRONLY), 2)
    settings.configure(cache_dir=folder)
    gc.disable()
    trials, builder = list(map(Trial, programs)), batches and batches(folder)
    if builder:
        for trial in trials:
            _reset_clock()
            # Whatever goes wrong here goes wrong again when the program is checked.
            with contextlib.suppress(Exception), trial.scheduling(prune=True):
                fd = trial.program.define()
                for inputs in trial.calls:
                    builder.order(fd, inputs)
        builder.build_ordered()
    pipe.send("ready")
    for trial in trials:
        _reset_clock()
        pipe.send(_outcome(trial, builder, folder))


def _messages(programs, batches):
    """What a child sent, and why it sent no more: None if it just fell silent."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="fuser-fuzz-") as folder:
        (log := Path(folder, "log")).touch()
        child = context.Process(target=_child, args=(programs, batches, folder, theirs))
        child.start()
        theirs.close()
        sent = []
        try:
            while ours.poll(WALL_SECONDS):
                sent.append(ours.recv())
            return sent, None
        except EOFError:
            child.join()
            return sent, _cause_of_death(child.exitcode, log.read_text(errors="replace"))
        finally:
            child.kill()
            child.join()


def _cause_of_death(code, log):
    if code == -signal.SIGPROF:
        return f"Timeout: over {CPU_SECONDS} seconds of CPU"
    if report := re.search(r"ERROR: AddressSanitizer: (\S+)", log):
        kind = "undefined behaviour" if report[1] == "ILL" else report[1]
        stack = ", ".join(re.findall(r"#\d+ \S+ in (?!__)(\w+)", log)[:3])
        return f"Sanitizer found {kind}: in {stack}"
    return f"Crash: exit code {code} {log.strip()[-200:]!r}"


def outcomes(programs, batches, retry=True):
    """For each program, counts if it passes, or else a line that says why not.

    With a class of builder for `batches`, only the routines that run are built, all at once.
    """
    if not programs:
        return []
    sent, death = _messages(programs, batches)
    if not sent and len(programs) > 1:
        return [outcomes([program], batches)[0] for program in programs]
    found = sent[1:]
    if len(found) == len(programs):
        return found
    victim, *rest = programs[len(found) :]
    if death is None and retry:
        print(f"No answer for {WALL_SECONDS} seconds. Trying once more.", flush=True)
        (death,) = outcomes([victim], batches, retry=False)
    return [*found, death or f"Hang: no answer for {WALL_SECONDS} s", *outcomes(rest, batches)]
