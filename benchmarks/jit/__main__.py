"""`python -m benchmarks.jit [NAME ...]` times whole programs; with no name, for the manual."""

import copy
import statistics
import sys
import tempfile
import timeit
import warnings

import numba
import numpy as np

import fuser
from benchmarks.jit import with_jax
from benchmarks.jit.programs import PROGRAMS
from benchmarks.racing import race
from benchmarks.results import describe_run
from benchmarks.tables import duration, rewrite_pages, table, with_origin
from fuser.runtime.building import backlog


def measure(name, cache):
    function, make, kind = PROGRAMS[name]
    inputs, jitted = make(np.random.default_rng(0)), fuser.jit(function, strict=kind != "calls")
    expected = function(*copy.deepcopy(inputs))
    fuser.configure(cache_dir=cache)
    first = timeit.timeit(lambda: jitted(*inputs), number=1)
    backlog.finish()
    compiled = numba.njit(function)
    calls = {"fuser": lambda: jitted(*inputs), "NumPy": lambda: function(*inputs)}
    try:
        compiled(*inputs)
        calls["Numba"] = lambda: compiled(*inputs)
    except Exception:  # it refuses a program in many ways
        pass
    if rewrite := with_jax.prepared(name, inputs):
        calls["JAX"] = rewrite
    for peer in calls.keys() - {"NumPy"}:
        np.testing.assert_allclose(calls[peer](), expected, 1e-7, 1e-9, err_msg=f"{name}, {peer}")
    times = race(calls, once=["NumPy"])
    return first, times["fuser"], {peer: each / times["fuser"] for peer, each in times.items()}


def main(names):
    warnings.simplefilter("ignore")
    fuser.jit(lambda x: x + 1)(np.ones(1))  # imports are not part of any program's first call
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            results[name] = measure(name, cache)
        print(name, results[name], file=sys.stderr, flush=True)
    peers = "NumPy", "Numba", "JAX"
    rows = [
        (name, duration(first), duration(ours), *(f"{r[p]:.2f}×" if p in r else "" for p in peers))
        for name, (first, ours, r) in results.items()
    ]
    overs = [f"Over {peer}" for peer in peers]
    blocks = {"whole": table(["Program", "First call", "fuser", *overs], rows)}
    rows = []
    for kind in dict.fromkeys(PROGRAMS[name].kind for name in names):
        ratios = [results[name][2] for name in names if PROGRAMS[name].kind == kind]
        columns = ([each[peer] for each in ratios if peer in each] for peer in peers)
        rows.append((f"{kind} ({len(ratios)})", *map(_summary, columns)))
    blocks["kinds"] = table(["Kind", *overs], rows)
    print(*blocks.values(), sep="\n\n")
    if names == list(PROGRAMS):
        rewrite_pages({name: with_origin(text, [describe_run()]) for name, text in blocks.items()})


def _summary(ratios):
    return f"{statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×" if ratios else ""


if __name__ == "__main__":
    main(sys.argv[1:] or list(PROGRAMS))
