"""Tune some programs on this CPU, and print the table of docs/tuning.md.

python -m benchmarks.tuning [SECONDS [WORD ...]]    only the programs whose names have a word
"""

import functools
import statistics
import sys
import tempfile
import time
import timeit

import numpy as np

import fuser
from benchmarks.tables import duration, table
from fuser.runtime.building import backlog
from fuser.tools.workloads import WORKLOADS

ROUNDS = 15


def of_workload(name, shape):
    workload = WORKLOADS[name]
    default, tuned, inputs = workload.define(), workload.define(), workload.make_inputs(shape)
    default.execute(inputs)
    tuning = tuned.tune(inputs)
    return tuning, *(functools.partial(fd.execute, inputs) for fd in (default, tuned))


def of_function(function, *shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    default, tuned = fuser.jit(function), fuser.jit(function, tune=True)
    default(*inputs), tuned(*inputs)
    return tuned.tunings[0], *(functools.partial(each, *inputs) for each in (default, tuned))


def dense_layer(x, w, bias):
    return np.maximum(x @ w.T + bias, 0)


def attention(q, k, v):
    scores = q @ k.mT * 0.125
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True) @ v


def nearest_centroid(points, centroids):
    return ((points[:, None] - centroids[None]) ** 2).sum(-1).argmin(1)


CASES = {
    "bias + GELU, 2,048 × 1,500": (of_workload, "bias_gelu", (2048, 1500)),
    "softmax, 5,000 × 333": (of_workload, "softmax", (5000, 333)),
    "layer norm, 512 × 1,024": (of_workload, "layer_norm", (512, 1024)),
    "layer norm backward, 1,001 × 767": (of_workload, "layer_norm_backward", (1001, 767)),
    "column sum, 3,001 × 517": (of_workload, "column_sum", (3001, 517)),
    "transpose + add, 1,023 × 1,025": (of_workload, "transpose_add", (1023, 1025)),
    "dense layer, 128 × 768 × 3,072": (of_function, dense_layer, (128, 768), (3072, 768), 3072),
    "dense layer, 77 × 333 × 135": (of_function, dense_layer, (77, 333), (135, 333), 135),
    "attention, 8 × 197 × 64": (of_function, attention, *[(8, 197, 64)] * 3),
    "nearest of 37 centroids, 20,000 × 19": (of_function, nearest_centroid, (20_000, 19), (37, 19)),
}


def measure(name, make, *arguments):
    """Timed afresh through the front end, and not by the tuner's own clock."""
    tuning, *calls = make(*arguments)
    seconds = max(timeit.timeit(call, number=1) for call in calls * 2)
    count, times = max(2, int(0.02 / seconds)), []
    for _ in range(ROUNDS):
        # A library's threads spin for a while.
        time.sleep(0.12 * any("library" in change for change in tuning.changes))
        times.append([min(timeit.repeat(call, number=1, repeat=count)) for call in calls])
    speed = statistics.median(default / tuned for default, tuned in times)
    default = statistics.median(default for default, _ in times)
    print(f"{name}: {tuning}", file=sys.stderr)
    return (
        name,
        duration(default),
        str(tuning.candidates),
        str(len(tuning.changes)),
        f"{speed:.2f}×",
    )


if __name__ == "__main__":
    seconds, *words = sys.argv[1:] or ["5"]
    with tempfile.TemporaryDirectory() as folder, backlog.held():
        fuser.configure(cache_dir=folder, tune_seconds=float(seconds))
        chosen = [name for name in CASES if any(word in name for word in words or [""])]
        rows = [measure(name, *CASES[name]) for name in chosen]
        backlog.abandon()
    print(table(["Program", "Default", "Candidates", "Edits kept", "Speed"], rows))
