"""`python -m tests.jit.generated`: compare `jit` with plain Python on generated functions."""

import argparse
import collections
import faulthandler
import sys

from fuser.frontends.jit import raising
from tests.jit.generated.trials import shrunk, trial
from tests.jit.generated.writing import Writer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=5000)
parser.add_argument("--seed", type=int, default=0, help="that of the first function")
parser.add_argument(
    "--compile-every",
    type=int,
    default=25,
    metavar="N",
    help="one in N gets kernels, and the others the NumPy evaluator (default: 25; 0 for none)",
)
options = parser.parse_args()
raising.IS_DEBUGGING = True
faulthandler.enable()
counts = collections.Counter()
for seed in range(options.seed, options.seed + options.count):
    source = Writer(seed).function()
    is_compiled = bool(options.compile_every) and seed % options.compile_every == 0
    try:
        has_flow, has_python = trial(source, seed, is_compiled)
    except Exception:
        counts["failed"] += 1
        print(f"Seed {seed} fails:", *shrunk(source, seed, is_compiled), sep="\n", flush=True)
        continue
    counts.update(passed=1, compiled=is_compiled, with_flow=has_flow, partly_in_python=has_python)
print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()))
sys.exit(bool(counts["failed"]))
