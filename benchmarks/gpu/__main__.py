"""Everything that needs a GPU, in under ten minutes: checks, kernels, row lengths and training.

Each figure is stored as it is measured, and docs/cuda.md is written from the stored figures.
"""

import argparse
import itertools
import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import checks, kernels, report, training
from fuser.tools.workloads import WORKLOADS

PAGE = checks.ROOT / "docs/cuda.md"
RESULTS = checks.ROOT / "benchmarks/gpu.json"
# No measurement starts later than this. Training stops at the same time.
TOTAL_SECONDS = 560
PARTS = ("checks", "kernels", "rows", "training")


def measurements(deadline):
    """The part, the name and the function of each."""
    for name, workload in WORKLOADS.items():
        yield "kernels", name, partial(kernels.measure, workload, workload.large)
    dtypes = ("bfloat16", "float32")
    for case in itertools.product(kernels.ROW_KERNELS, dtypes, kernels.ROW_LENGTHS):
        yield "rows", "{}, {}, {:,}".format(*case), partial(kernels.measure_rows, *case)
    for case in itertools.product(training.MODELS, training.BACKENDS):
        yield (
            "training",
            ", ".join(case),
            lambda case=case: training.measure(*case, deadline - time.monotonic()),
        )


def run(results, only, path):
    def store():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")

    deadline = time.monotonic() + TOTAL_SECONDS
    if "checks" in only:
        results["checks"] |= checks.run_all()
        store()
    for part, name, measure in measurements(deadline):
        if part not in only and name not in only:
            continue
        results["checks"].pop(name, None)
        results[part].pop(name, None)
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("out of time")
            results[part][name] = measure()
        except Exception as error:  # the other figures are still worth having
            results["checks"][name] = f"failed: {error}"
        print(f"{name}: {results[part].get(name) or results['checks'][name]}", flush=True)
        store()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*PARTS, *WORKLOADS],
        metavar="NAME",
        help=f"run these workloads or parts ({', '.join(PARTS)}), and keep the other figures",
    )
    parser.add_argument("--page", action="store_true", help="only write the page, with no GPU")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    if not options.page:
        # Without nvidia-smi every test would skip, and so seem to pass.
        if not (torch.cuda.is_available() and shutil.which("nvidia-smi")):
            parser.exit(2, "This needs an NVIDIA GPU, nvidia-smi, and a build of torch for CUDA.\n")
        machine = {"format": 2, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        if not options.only or not machine.items() <= results.items():
            results = machine | {part: {} for part in PARTS}
        run(results, options.only or PARTS, options.results)
    PAGE.write_text(report.fill(PAGE.read_text(), results))
    print(report.render(results))
    return 0 if set(results.get("checks", {}).values()) <= {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
