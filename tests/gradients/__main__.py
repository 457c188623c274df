"""Checks the gradients of the random programs with seeds from `first` to `last`."""

import argparse
import traceback
from collections import Counter

import numpy as np
import torch

from tests.gradients.trials import trial

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("last", type=int)
parser.add_argument("--kind", choices=["straight", "loops", "python"], default="straight")
parser.add_argument("--compiled", action="store_true", help="run kernels, not the IR's evaluator")
options = parser.parse_args()
torch.set_num_threads(1)
np.seterr(all="ignore")

counts, wrong = Counter(), []
for seed in range(options.first, options.last):
    try:
        judged = +trial(options.kind, seed, options.compiled)
        counts.update(judged, judged=bool(judged.keys() - {"refused"}))
    except Exception:
        wrong.append(seed)
        print(f"Seed {seed}:\n{traceback.format_exc(-5)}", flush=True)
    if (done := seed + 1 - options.first) % 50 == 0 or seed + 1 == options.last:
        print(f"{done} programs, {dict(counts)}; wrong: {wrong}", flush=True)
raise SystemExit(bool(wrong))
