"""A run of the fuzzer: deals out seeds, shrinks failures and adds up the results."""

import contextlib
import itertools
import multiprocessing
import runpy
import sys
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor

from fuser import FusionDefinition, settings
from fuser.runtime.building.toolchain import host_cpu
from tests.cuda.emulation import emulated
from tests.cuda.on_hardware import on_hardware
from tests.fuzz import compare, flows, products, sanitizers, schedules
from tests.fuzz.arrays import array
from tests.fuzz.batches import Builder
from tests.fuzz.generate import varied
from tests.fuzz.shrink import shrink
from tests.fuzz.trials import outcomes

# Programs that share a child process and, if they are batched, one run of the compiler.
BATCH = 32


def run(options, folder):
    settings.configure(cache_dir=folder)
    if options.sanitize and host_cpu().isa == "avx512":
        settings.configure(isa="avx2")  # builtins.h has none of AVX-512's masked accesses
    with contextlib.ExitStack() as stack:
        if options.target == "cuda":
            stack.enter_context(emulated())
        _warm_up()
        if options.target == "gpu":
            import torch  # noqa: F401  (or each child would)

            stack.enter_context(on_hardware())
            compare.RUNS_BAD_INDICES = False
        if options.sanitize:
            sanitizers.fence_arguments()
        if options.plant:
            from tests.fuzz.planted import BUGS

            if options.plant not in BUGS:
                sys.exit(f"--plant takes one of {', '.join(BUGS)}.")
            BUGS[options.plant].start()
        if not options.replay:
            return _fuzz(options)
        settings.configure(cache_dir=f"{folder}/replay")
        builder = _builder(options)
        with builder(folder).building() if builder else contextlib.nullcontext():
            runpy.run_path(options.replay)
        return 0


def _builder(options):
    return sanitizers.SanitizingBuilder if options.sanitize else options.batched and Builder


def _warm_up():
    """Load the modules and templates here, or each child would."""
    import sympy  # noqa: F401

    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.exp(fd.define_tensor([-1], True))))
    fd.execute([array("float32", (3,))])


def _program(seed, options):
    if options.flows:
        return flows.generate(seed)
    if options.schedules:
        return schedules.generate(seed, options.target)
    program = products.generate(seed) if options.products else varied(seed)
    # The small call or the large one.
    return program.with_fixed_sizes(2 * (seed % 5 > 1)) if options.fixed else program


def _batch(seeds, options):
    programs = [_program(seed, options) for seed in seeds]
    return zip(seeds, outcomes(programs, _builder(options)), strict=True)


def _results(options, pool, wanted):
    """Each seed and its outcome, in order, for as long as `wanted()` is not zero."""
    seeds, running = itertools.count(options.seed), deque()
    size = BATCH if _builder(options) and not options.plant else BATCH // 4
    while True:
        # More batches than jobs, so that none idles while an earlier batch is slow.
        while len(running) < 2 * options.jobs - 1:
            count = min(size, wanted() - sum(count for count, _ in running))
            if count <= 0:
                break
            batch = list(itertools.islice(seeds, count))
            running.append((count, pool.submit(_batch, batch, options)))
        if not running:
            return
        yield from running.popleft()[1].result()


def _fuzz(options):
    totals, streak, seed = Counter(), 0, options.seed
    deadline = time.monotonic() + options.seconds

    def wanted():
        over = time.monotonic() > deadline or (options.plant and totals["failed"])
        return 0 if over else options.programs - totals["passed"] - totals["failed"]

    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for seed, found in _results(options, pool, wanted):
            if isinstance(found, str):
                totals["failed"] += 1
                streak = 0
                _report_failure(seed, found, options)
                if options.plant:
                    break
            elif found["refused"]:
                totals["refused"] += 1
            else:
                totals.update(found, passed=1, legal=bool(found["ran"]))
                streak += 1
                if streak % 500 == 0:
                    print(f"Seed {seed}: {streak} in a row", flush=True)

    print(
        f"Seeds {options.seed} to {seed}: {totals['passed']} passed ({streak} in a row), "
        f"{totals['failed']} failed, {totals['refused']} refused. "
        f"{totals['as_shipped']} were built as a user's are."
    )
    if options.schedules:
        print(f"{totals['legal']} schedules ran, and the others were refused for every call.")
    shares = [totals[kind] for kind in ("exact", "bounded", "free")]
    exact, near, free = (f"{share / (sum(shares) or 1):.0%}" for share in shares)
    print(f"Elements of an average output: {exact} exact, {near} within a bound, {free} unchecked.")
    if options.coverage:
        _print_coverage(totals)
    return 1 if totals["failed"] else 0


def _print_coverage(totals):
    totals.update({f"op {name}": 0 for name in dir(FusionDefinition().ops) if name[0] != "_"})
    rows = sorted((*key.split(), count) for key, count in totals.items() if " " in key)
    for kind, members in itertools.groupby(rows, lambda row: row[0]):
        print(f"Programs by {kind}:", ", ".join(f"{name} {count}" for _, name, count in members))


def _report_failure(seed, failure, options):
    deadline = time.monotonic() + options.shrink_seconds
    latest = [failure]

    def fails(candidate):
        (found,) = outcomes([candidate], _builder(options)) if time.monotonic() < deadline else [0]
        if alike := isinstance(found, str) and found.split(":")[0] == failure.split(":")[0]:
            latest.append(found)
        return alike

    smaller = flows.shrink if options.flows else schedules.shrink if options.schedules else shrink
    script = smaller(_program(seed, options), fails).script()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"seed_{seed}.py"
    path.write_text(f"# {latest[-1]}\n{script}")
    print(f"{path}: {latest[-1]}", flush=True)
