"""What each section of the benchmark measures, and with whom."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.cases import MULTIPLY_ADD, Case
from benchmarks.checking import store_reference
from benchmarks.contenders import (
    AOT_EAGER,
    COMPILE,
    EAGER,
    EAGER_MODEL,
    FUSER,
    FUSER_JIT,
    FUSER_MODEL,
    INDUCTOR,
    JAX,
    LIMIT,
    NUMBA,
    NUMBA_SERIAL,
    NUMEXPR,
    NUMPY,
    PEERS,
    STATIC,
    Contender,
)
from benchmarks.models import DECODE, MODELS, PROMPT
from benchmarks.numpy_set import NUMPY_SET, TINY_SHAPES
from benchmarks.processes import ContenderError, Pool, Process
from benchmarks.programs import PROGRAMS
from fuser.tools.workloads import AWKWARD_SHAPES, CORE, WIDE

# By contender: {"rounds": [...]}, or {"error": why}. First calls have their own keys.
Row = dict[str, dict]

FURTHER_KERNELS = ("bias_gelu", "residual_rms_norm", "column_sum")
LENGTHS = tuple(range(100, 1100, 20))
_TURN_SECONDS = 0.012
_ROUNDS = 9
# A case stops short of its rounds when it has taken this long, but never short of the fewest.
_CASE_SECONDS = 1.5
_FEWEST_ROUNDS = 3
# Above this many bytes, a serial loop is no match for a threaded one.
_SMALL = 1 << 17
_MODEL_TURN_SECONDS = 0.1
_MODEL_ROUNDS = 30


def take_turns(case: Case, contenders: Sequence[Contender], pool: Pool) -> Row:
    """Seconds a call, for each contender in each round."""
    reference = str(store_reference(case, pool.caches / "references"))
    small = sum(case.problem.bytes_moved(case.shape)) <= _SMALL
    ready = {c.name: pool.get(c) for c in contenders if small or c is not NUMBA_SERIAL}

    def prepare(name: str) -> dict:
        try:
            ready[name].ask("prepare", case.key, reference)
        except ContenderError as error:
            del ready[name]
            return {"error": str(error)}
        return {"rounds": []}

    # Preparing is mostly serial and is not timed, so it overlaps. The limit does time itself, to
    # choose its loop.
    libraries = [name for name in ready if name != LIMIT.name]
    with ThreadPoolExecutor(FUSER.threads) as threads:
        row: Row = dict(zip(libraries, threads.map(prepare, libraries), strict=True))
    if LIMIT.name in ready:
        row[LIMIT.name] = prepare(LIMIT.name)

    names, deadline = list(ready), time.monotonic() + _CASE_SECONDS
    for number in range(_ROUNDS):
        if number >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for name in reversed(names) if number % 2 else names:
            row[name]["rounds"].append(ready[name].ask("turn", _TURN_SECONDS))
    for process in ready.values():
        process.ask("release")
    return row


def first_calls(case: Case, contenders: Sequence[Contender], pool: Pool) -> Row:
    """The cost of compiling, in new processes with caches of their own."""
    row: Row = {}
    for contender in contenders:
        trials, deadline = [], time.monotonic() + 5
        try:
            while len(trials) < 3 and time.monotonic() < deadline:
                trials.append(_first_call_trial(case, contender))
        except ContenderError as error:
            row[contender.name] = {"error": str(error)}
        else:
            row[contender.name] = {
                measure: statistics.median(trial[measure] for trial in trials)
                for measure in trials[0]
            }
    return row


def _first_call_trial(case: Case, contender: Contender) -> dict[str, float]:
    further = [Case(name, case.shape).key for name in FURTHER_KERNELS]
    lengths = [Case("softmax", (64, length)).key for length in LENGTHS]
    with tempfile.TemporaryDirectory() as folder:
        with Process(contender, Path(folder)) as process:
            empty = process.ask("first_calls", [case.key])
            more = process.ask("first_calls", further)
            softmax = process.ask("first_calls", lengths)
        with Process(contender, Path(folder)) as process:
            warm = process.ask("first_calls", [case.key])
    trial = {
        "empty": empty["seconds"][0],
        "further": statistics.median(more["seconds"]),
        "lengths": sum(softmax["seconds"]),
        "warm": warm["seconds"][0],
    }
    if contender.library == "fuser":
        if warm["compilations"]:
            raise ContenderError("it compiled again with a warm cache")
        trial["compilations"] = softmax["compilations"] - more["compilations"]
    return trial


def large_program(case: Case, contenders: Sequence[Contender], pool: Pool) -> Row:
    """One first call, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder, Process(FUSER, Path(folder)) as process:
        try:
            return {FUSER.name: process.ask("large_program", *case)}
        except ContenderError as error:
            return {FUSER.name: {"error": str(error)}}


def extra_memory(case: Case, contenders: Sequence[Contender], pool: Pool) -> Row:
    """Peak bytes beyond the inputs and outputs."""
    row: Row = {}
    for contender in contenders:
        # A pool of buffers freed by an earlier case would hide this one's temporaries.
        pool.close(lambda other: other.library == "fuser")
        try:
            row[contender.name] = {"rounds": [pool.get(contender).ask("extra_memory", case.key)]}
        except ContenderError as error:
            row[contender.name] = {"error": str(error)}
    return row


def model_turns(case: Case, contenders: Sequence[Contender], pool: Pool) -> Row:
    """Seconds a call in each round."""
    row: Row = {}
    with ExitStack() as stack:
        ready = []
        # One at a time, since fuser times matrix products as it compiles.
        for contender in contenders:
            process = stack.enter_context(Process(contender, pool.caches))
            try:
                row[contender.name] = process.ask("prepare", *case)
            except ContenderError as error:
                row[contender.name] = {"error": str(error)}
            else:
                ready.append(process)
        _model_rounds(ready, row)
    return row


def _model_rounds(processes: Sequence[Process], row: Row) -> None:
    for number in range(_MODEL_ROUNDS):
        for process in reversed(processes) if number % 2 else processes:
            figures = row[process.contender.name]
            figures.setdefault("rounds", []).append(process.ask("turn", _MODEL_TURN_SECONDS))


def model_first_calls(case: Case, contenders: Sequence[Contender], pool: Pool) -> Row:
    """One first call each, in a new process with empty caches."""
    row: Row = {}
    for contender in contenders:
        with tempfile.TemporaryDirectory() as folder, Process(contender, Path(folder)) as process:
            try:
                row[contender.name] = {"rounds": [process.ask("first_call", case.name)]}
            except ContenderError as error:
                row[contender.name] = {"error": str(error)}
    return row


@dataclass(frozen=True)
class Section:
    summary: str
    cases: Sequence[Case]
    contenders: Sequence[Contender]
    measure: Callable[[Case, Sequence[Contender], Pool], Row] = take_turns


_CORE_LARGE = [Case(name, workload.large) for name, workload in CORE.items()]
_NUMPY_SET_PEERS = (NUMPY, NUMEXPR, EAGER, STATIC, JAX, NUMBA)

SECTIONS = {
    "medium": Section(
        "the core set at size M",
        [Case(name, workload.medium) for name, workload in CORE.items()],
        (FUSER, LIMIT, *PEERS),
    ),
    "large": Section("the core set at size L", _CORE_LARGE, (FUSER, LIMIT, *PEERS)),
    "tuned": Section(
        "size L against peers with tuned allocators",
        _CORE_LARGE,
        (FUSER, *(peer.tuned() for peer in PEERS)),
    ),
    "wide": Section(
        "the wide set",
        [Case(name, workload.medium) for name, workload in WIDE.items()],
        (FUSER, LIMIT, *PEERS),
    ),
    "awkward": Section(
        "the core set at awkward shapes",
        [Case(name, shape) for name in CORE if CORE[name].axes == "rc" for shape in AWKWARD_SHAPES],
        (FUSER, *PEERS, NUMBA_SERIAL),
    ),
    "numpy": Section(
        "the NumPy set, through fuser.jit",
        [Case(name, shape) for name, p in NUMPY_SET.items() for shape in (p.medium, p.large)],
        (FUSER_JIT, *_NUMPY_SET_PEERS),
    ),
    "tiny": Section(
        "the NumPy set on about 16 elements",
        [Case(name, TINY_SHAPES[problem.axes]) for name, problem in NUMPY_SET.items()],
        (FUSER_JIT, NUMPY),
    ),
    "overhead": Section(
        "a warm call on 16 elements",
        [Case(MULTIPLY_ADD.name, MULTIPLY_ADD.medium)],
        (
            FUSER,
            replace(FUSER_JIT, name="fuser.jit"),
            replace(FUSER, name="fuser on torch tensors", options={"tensors": True}),
            *(NUMPY, EAGER, STATIC, JAX, NUMBA),
        ),
    ),
    "latency": Section(
        "first calls, further kernels and 50 lengths of softmax",
        [Case("layer_norm", CORE["layer_norm"].medium)],
        (FUSER, COMPILE, JAX, NUMBA),
        first_calls,
    ),
    "programs": Section(
        "the time to compile large programs and long loops",
        [Case(name, (count,)) for name, program in PROGRAMS.items() for count in program.counts],
        (FUSER,),
        large_program,
    ),
    "memory": Section(
        "peak extra memory at size L", _CORE_LARGE, (FUSER, NUMPY, EAGER), extra_memory
    ),
    "scaling": Section(
        "ten times the elements, and one thread against all",
        [
            Case(name, (rows, 4096))
            for name in ("bias_gelu", "layer_norm", "column_sum")
            # Past the last cache, and within what the pool keeps.
            for rows in (6144, 61440)
        ],
        (FUSER, replace(FUSER, name="fuser on one thread", threads=1)),
    ),
    "models": Section(
        "three models under torch.compile: a prompt and a decode step",
        [
            Case(name, shape)
            for name, model in MODELS.items()
            for shape in ((PROMPT, DECODE) if model.generates else (PROMPT,))
        ],
        (FUSER_MODEL, EAGER_MODEL, INDUCTOR),
        model_turns,
    ),
    "startup": Section(
        "those models' first calls",
        [Case(name, PROMPT) for name in MODELS],
        (FUSER_MODEL, AOT_EAGER, INDUCTOR),
        model_first_calls,
    ),
}
