"""Everything that needs a GPU: its tests, compute-sanitizer, and then the benchmark set.

Each part has a share of ten minutes. A workload that there is no time for is listed as such.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.peers import with_torch
from fuser.tools.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
TESTS = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/cuda/test_on_gpu.py"]
TEST_SECONDS, SANITIZER_SECONDS, TOTAL_SECONDS = 120, 60, 560
# The sanitizers are slow, so they see one workload of each kind of schedule.
SANITIZED = "test_workload and (layer_norm or column_sum or transpose or rope or entropy or cumsum)"
SANITIZER_OPTIONS = (
    *("--error-exitcode", "1"),
    # cuda-bindings asks the driver for functions that it may lack. A failed launch still raises.
    *("--report-api-errors", "no"),
    # These are torch's own kernels.
    *("--kernel-name-exclude", "kernel_substring=2at6native"),
)
# The goals are for these to reach 85% of a copy's bandwidth.
STREAMING = (
    *("bias_gelu", "silu_mul", "add_alpha", "rope", "silu_mul_bf16"),
    *("softmax", "layer_norm", "residual_rms_norm", "rms_norm_bf16"),
)


def passes(command, seconds, **environment):
    variables = os.environ | environment
    with subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True) as run:
        try:
            return "passed" if run.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            # The tests are the sanitizer's child, and would share the GPU with what is timed next.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def sanitize(tool):
    if not shutil.which("compute-sanitizer"):
        return "compute-sanitizer is not on the PATH"
    command = ["compute-sanitizer", "--tool", tool, *SANITIZER_OPTIONS, *TESTS, "-k", SANITIZED]
    # Inside one of torch's large blocks, a stray access would go unseen.
    return passes(command, SANITIZER_SECONDS, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def device_seconds(call, calls=10, rounds=7):
    """The median time of a call on the device. A graph replays the calls, with no host between."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            call()
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def host_seconds(call, calls=50, rounds=7):
    """The median time to enqueue a call. So few never fill the driver's queue."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def measure(workload):
    inputs = [with_torch.to_torch(x).cuda() for x in workload.make_inputs(workload.large)]
    fd, eager = workload.define(), getattr(with_torch, workload.name)
    compiled = torch.compile(eager, fullgraph=True)
    calls = {
        "fuser": lambda: fd.execute(inputs),
        "eager": lambda: eager(*inputs),
        "torch.compile": lambda: compiled(*inputs),
    }
    for ours, theirs in zip(calls["fuser"](), as_list(calls["eager"]()), strict=True):
        ours, theirs = ours.float(), theirs.float()
        torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=1e-2 * theirs.abs().mean().item())
    source = torch.empty(
        sum(workload.bytes_moved(workload.large)) // 2, device="cuda", dtype=torch.uint8
    )
    target = torch.empty_like(source)
    device = {name: device_seconds(call) for name, call in calls.items()}
    device["copy"] = device_seconds(lambda: target.copy_(source))
    return {"device": device, "host": {name: host_seconds(call) for name, call in calls.items()}}


def summarize(rows):
    def mean_ratio(kind, a, b):
        return statistics.geometric_mean(row[kind][a] / row[kind][b] for row in rows.values())

    streaming = [rows[name]["device"] for name in STREAMING if name in rows]
    return {
        "least share of copy bandwidth, pointwise and norms (goal 0.85)": min(
            (times["copy"] / times["fuser"] for times in streaming), default=math.nan
        ),
        "speed over torch.compile (goal 1.1)": mean_ratio("device", "torch.compile", "fuser"),
        "speed over eager": mean_ratio("device", "eager", "fuser"),
        "host time over torch.compile's (goal 0.5)": mean_ratio("host", "fuser", "torch.compile"),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/gpu.json")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="time these, and test nothing")
    options = parser.parse_args()
    # Without nvidia-smi every test would skip, and so seem to pass.
    if not (torch.cuda.is_available() and shutil.which("nvidia-smi")):
        parser.exit(2, "This needs an NVIDIA GPU, nvidia-smi, and a build of torch for CUDA.\n")
    deadline = time.monotonic() + TOTAL_SECONDS
    checks, rows = {}, {}
    if not options.only:
        checks["tests"] = passes(TESTS, TEST_SECONDS)
        checks |= {tool: sanitize(tool) for tool in ("memcheck", "racecheck", "synccheck")}
    for name in options.only or WORKLOADS:
        if time.monotonic() > deadline:
            checks[name] = "out of time"
            continue
        try:
            rows[name] = measure(WORKLOADS[name])
        except Exception as error:  # the other workloads' figures are still worth having
            checks[name] = f"failed: {error}"
            continue
        times = (f"{who} {seconds * 1e6:.0f} µs" for who, seconds in rows[name]["device"].items())
        print(f"{name}: {', '.join(times)}", flush=True)

    report = {"checks": checks, "summary": summarize(rows) if rows else {}}
    print(json.dumps(report, indent=2))
    machine = {"format": 1, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.write_text(json.dumps(machine | report | {"seconds": rows}, indent=2) + "\n")
    return 0 if all(outcome == "passed" for outcome in checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
