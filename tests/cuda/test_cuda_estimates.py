"""The estimates: right for kernels that can be counted by hand, and on target for ours."""

import json

import pytest

from benchmarks import estimates
from fuser import FusionDefinition, custom_op
from fuser.tools.workloads import WORKLOADS

pytest.importorskip("cuda.bindings")

# These miss the target, but stay below the 10 that an H100 can issue. docs/cuda.md says why.
MISSES = {("layer_norm", length): 8.5 for length in (64, 1001, 50257)} | {("cross_entropy", 64): 9}
# Each pass down columns reads them again.
REREADS = {"batch_norm_last": 2.1, "batch_norm_backward_last": 1.7}


# Each thread loads `loads` elements, does `work` dependent additions, and stores one element.
COUNTED = """
const int64_t i = blockIdx.x * blockDim.x + threadIdx.x, n = (int64_t)gridDim.x * blockDim.x;
const float4 *const from = (const float4 *)x;
float4 v = from[i];
#pragma unroll
for (int k = 1; k < LOADS; k++) {
    const float4 w = from[k * n + i];
    v = {v.x + w.x, v.y + w.y, v.z + w.z, v.w + w.w};
}
#pragma unroll 1
for (int k = 0; k < (int)work / 100; k++) {
    #pragma unroll
    for (int step = 0; step < 100; step++) v.x += v.y;
}
((float4 *)y)[i] = v;
"""


def counted(loads, work, scratch=0):
    @custom_op
    def summed(ctx, x):
        return {"y": (x.dtype, x.shape[1:])}

    @summed.register("cuda")
    def in_cuda(ctx):
        body = COUNTED.replace("LOADS", str(loads))
        return ctx.kernel(body, tasks=4096, block=256, scratch=scratch, values={"work": work})

    try:
        with FusionDefinition() as fd:
            fd.add_output(summed(fd.define_tensor([-1, -1])))
        return fd.inspect([((loads, 4096 * 256 * 4), "float32")], "cuda", assembly=True)
    finally:
        summed.remove()


def estimate_of(report):
    return report.kernels[0].resources[0].estimate


def test_the_figures_of_a_kernel_that_can_be_counted():
    idle, busy = estimate_of(counted(2, 0)), estimate_of(report := counted(2, 1000))
    assert (idle.bytes_moved, idle.wide_share, idle.limiter) == (3 * 2**24, 1, "memory")
    assert (idle.resident_threads, idle.bytes_in_flight) == (2048, 2048 * 32)
    # The loop adds a few instructions to each hundred.
    assert 1000 < (busy.instructions_per_byte - idle.instructions_per_byte) * 48 < 1060
    assert busy.limiter == "instructions" and "Estimated for an H100" in str(report)
    (written,) = json.loads(report.to_json())["kernels"][0]["resources"]
    assert written["estimate"]["limiter"] == "instructions"


def test_shared_memory_leaves_few_threads():
    estimate = estimate_of(counted(1, 0, scratch=100 << 10))
    assert (estimate.resident_threads, estimate.bytes_in_flight) == (512, 512 * 16)
    assert estimate.limiter == "resident threads"
    assert estimate_of(counted(1, 0, scratch=40 << 10)).limiter == "bytes in flight"


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_meets_the_targets(name):
    for function, estimate, traffic in estimates.rows_of(WORKLOADS[name], WORKLOADS[name].large):
        assert estimate.limiter == "memory", (function, estimate)
        assert estimate.wide_share > 0.9 and 0.95 < traffic < REREADS.get(name, 1.1)


@pytest.mark.parametrize("name", estimates.ROW_KERNELS)
def test_rows_of_any_length_are_read_once_by_wide_accesses(name):
    for length in estimates.LENGTHS:
        rows = estimates.rows_of(estimates.ROW_KERNELS[name], estimates.row_shape(length))
        _, estimate, traffic = rows[0]
        if (name, length) in MISSES:
            assert estimate.instructions_per_byte < MISSES[name, length]
            assert estimate.bytes_in_flight >= 32 << 10
        else:
            assert estimate.limiter == "memory", (length, estimate)
        assert estimate.wide_share > 0.97 and traffic < (1.15 if length == 64 else 1.05)


@pytest.mark.parametrize(("name", "shape"), [("softmax", (4, 2**22)), ("cumsum", (1, 2**24))])
def test_a_few_long_rows_fill_the_device(name, shape):
    for _, estimate, traffic in estimates.rows_of(WORKLOADS[name], shape):
        assert estimate.bytes_in_flight >= 32 << 10 and traffic < 1.55
