"""Run random programs against the reference, and shrink each failure to a script.

python -m tests.fuzz --programs 10000
python -m tests.fuzz --seconds 600 --sanitize
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from fuser import FusionDefinition, pipeline, settings
from tests.cuda.emulation import emulated
from tests.fuzz.arrays import array
from tests.fuzz.compare import check
from tests.fuzz.generate import generate
from tests.fuzz.planted import BUGS
from tests.fuzz.shrink import shrink

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
TIME_LIMIT = 60


def _features(kernel):
    """What the scheduler did to a kernel."""
    for schedule in kernel.schedules:
        yield schedule.name
        yield from (sink.role.name.lower() for nest in schedule.nests for sink in nest.sinks)
        for domain in (schedule.outer, *(nest.domain for nest in schedule.nests)):
            yield from (type(transform).__name__.lower() for transform in domain.transforms)
            yield from (parallel.value for parallel in domain.parallel.values())


def _run(program, pipe):
    counts, compile_fusion = Counter(), pipeline.compile_fusion

    def counting(*arguments):
        compilation = compile_fusion(*arguments)
        for kernel in compilation.kernels:
            counts.update({("schedule", feature) for feature in _features(kernel)})
        return compilation

    try:
        fd = program.define()
        with mock.patch.object(pipeline, "compile_fusion", counting):
            for call in program.calls:
                counts.update(check(fd, program.inputs(call)))
        pipe.send(counts)
    except Exception as error:
        cause = error.__cause__ or error
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        summary = str(cause).partition("\n")[0]
        pipe.send(f"{type(cause).__name__} in {Path(frame.filename).stem}.{frame.name}: {summary}")


def outcome(program):
    """Counts if it passes, or else a line that says why not. A crash ends only a child process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(program, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(TIME_LIMIT) else f"Timeout: over {TIME_LIMIT} seconds"
    except EOFError:
        child.join()
        return f"Crash: exit code {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _kind(failure):
    return failure.partition(":")[0]


def report_failure(seed, program, failure, options):
    deadline = time.monotonic() + options.shrink_seconds
    latest = [failure]

    def fails(candidate):
        found = time.monotonic() < deadline and outcome(candidate)
        if alike := isinstance(found, str) and _kind(found) == _kind(failure):
            latest.append(found)
        return alike

    script = shrink(program, fails).script()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"seed_{seed}.py"
    path.write_text(f"# {latest[-1]}\n{script}")
    print(f"{path}: {latest[-1]}", flush=True)


def restart_with_sanitizers():
    """The address sanitizer has to be loaded before Python itself."""
    query = [*(settings.cc() or ["cc"]), "-print-file-name=libasan.so"]
    library = subprocess.run(query, check=True, capture_output=True, text=True).stdout.strip()
    changes = {
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": "detect_leaks=0",
        "FUSER_CFLAGS": f"{shlex.join(settings.cflags())} {SANITIZERS}",
        # Freed results go back to the allocator, where the sanitizer watches them.
        "FUSER_POOL_BYTES": "0",
    }
    arguments = [argument for argument in sys.orig_argv if argument != "--sanitize"]
    os.execve(sys.executable, arguments, os.environ | changes)


def warm_up():
    """Load the modules and templates here, or each child would."""
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.erf(fd.ops.sin(fd.define_tensor([-1])))))
    fd.execute([array("float32", (3,))])


def fuzz(options):
    totals, ops = Counter(), Counter()
    streak, deadline = 0, time.monotonic() + options.seconds
    for seed in itertools.count(options.seed):
        program = generate(seed)
        found = outcome(program)
        if isinstance(found, str):
            totals["failed"] += 1
            streak = 0
            report_failure(seed, program, found, options)
        elif found["refused"]:
            totals["refused"] += 1
        else:
            totals.update(found, passed=1)
            ops.update(program.ops())
            streak += 1
        done = totals["passed"] + totals["failed"] == options.programs
        if done or time.monotonic() > deadline or (options.plant and totals["failed"]):
            break

    print(
        f"Seeds {options.seed} to {seed}: {totals['passed']} passed ({streak} in a row), "
        f"{totals['failed']} failed, {totals['refused']} refused."
    )
    shares = [totals[kind] for kind in ("exact", "bounded", "free")]
    exact, near, free = (f"{share / (sum(shares) or 1):.0%}" for share in shares)
    print(f"Elements of an average output: {exact} exact, {near} within a bound, {free} unchecked.")
    if options.coverage:
        features = sorted((key[1], n) for key, n in totals.items() if isinstance(key, tuple))
        print("Kernels:", ", ".join(f"{feature} {n}" for feature, n in features))
        names = [name for name in dir(FusionDefinition().ops) if not name.startswith("_")]
        print("Ops:", ", ".join(f"{name} {ops[name]}" for name in names))
    return 1 if totals["failed"] else 0


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--target", choices=["c", "cuda"], default="c", help="cuda is emulated")
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--shrink-seconds", type=float, default=60, help="for each failure")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where scripts go")
    parser.add_argument("--coverage", action="store_true", help="count the ops and schedules")
    parser.add_argument("--plant", choices=BUGS, help="plant a bug, and stop once it is caught")
    parser.add_argument("--sanitize", action="store_true", help="build kernels with " + SANITIZERS)
    options = parser.parse_args()
    if options.sanitize:
        restart_with_sanitizers()
    if options.plant:
        BUGS[options.plant].start()
    target = emulated() if options.target == "cuda" else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as cache, target:
        settings.configure(cache_dir=cache)
        warm_up()
        return fuzz(options)


if __name__ == "__main__":
    sys.exit(main())
