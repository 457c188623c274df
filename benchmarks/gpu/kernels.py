"""Times of single kernels beside eager PyTorch, `torch.compile` and a copy of as many bytes."""

import dataclasses
import statistics
import time

import torch

from benchmarks.peers import with_torch
from fuser import DataType
from fuser.tools.workloads import WORKLOADS, programs

DEVICE = "cuda"
ROW_LENGTHS = (64, 256, 1001, 4096, 16384, 50257, 65536, 128256, 262144)
ROW_ELEMENTS = 2**26
# For each row kernel: its program, and the workload that has its operands and its peer.
ROW_KERNELS = {
    "softmax": (programs.softmax, "softmax"),
    "layer norm": (programs.layer_norm, "layer_norm"),
    "RMS norm": (programs.rms_norm, "rms_norm_bf16"),
}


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


def _as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def measure(workload, shape, with_compile=True):
    """Seconds for each contender, on the device and on the host, once the results agree."""
    inputs = [with_torch.to_torch(x).to(DEVICE) for x in workload.make_inputs(shape)]
    fd, eager = workload.define(), getattr(with_torch, workload.name)
    calls = {"fuser": lambda: fd.execute(inputs), "eager": lambda: eager(*inputs)}
    if with_compile:
        compiled = torch.compile(eager, fullgraph=True)
        calls["torch.compile"] = lambda: compiled(*inputs)
    for ours, theirs in zip(calls["fuser"](), _as_list(calls["eager"]()), strict=True):
        ours, theirs = ours.float(), theirs.float()
        torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=1e-2 * theirs.abs().mean().item())
    source = torch.empty(sum(workload.bytes_moved(shape)) // 2, device=DEVICE, dtype=torch.uint8)
    target = torch.empty_like(source)
    device = {name: device_seconds(call) for name, call in calls.items()}
    device["copy"] = device_seconds(lambda: target.copy_(source))
    return {"device": device, "host": {name: host_seconds(call) for name, call in calls.items()}}


def measure_rows(kernel, dtype, length):
    formula, name = ROW_KERNELS[kernel]
    workload = WORKLOADS[name]

    def program(ops, *tensors):
        wide = (ops.cast(tensor, DataType.Float) for tensor in tensors)
        return ops.cast(formula(ops, *wide), DataType(dtype))

    inputs, outputs = (
        [dataclasses.replace(operand, dtype=dtype) for operand in side]
        for side in (workload.inputs, workload.outputs)
    )
    typed = dataclasses.replace(workload, inputs=inputs, outputs=outputs, program=program)
    return measure(typed, (max(1, ROW_ELEMENTS // length), length), with_compile=False)
