"""Each of the emulator's detections, on a kernel that is right but for one planted mistake."""

import functools

import ml_dtypes
import numpy as np
import pytest

from tests.cuda.emulator import Fault, Module

# Each block reverses its 64 numbers through shared memory, and adds neighbours by a shuffle.
SOURCE = """
struct alignas(16) Four { int lanes[4]; };
extern __shared__ char scratch[];
extern "C" __global__ void __launch_bounds__(64) reverse(int *x, int *y, int mistake) {
    int *const shared = (int *)scratch;
    const unsigned t = threadIdx.x, first = blockIdx.x * 64, pitch = mistake == 1 ? 32 : 1;
    const Four four = *(const Four *)(x + first + t / 4 * 4 + (mistake == 2));
    if (mistake != 3 || t != 9) shared[t * pitch] = four.lanes[t % 4];
    __syncthreads();
    if (mistake == 4 && t < 32) __syncthreads();
    if (mistake == 4 && t >= 32) __syncthreads();
    int value = shared[(63 - t) * pitch];
    if (mistake != 7 || t != 3) value += __shfl_xor_sync(mistake == 8 ? 0xffff : ~0u, value, 1);
    y[first + t + (mistake == 9)] = value + (mistake == 10 ? x[128] : 0);
    if (mistake == 11) shared[64 * 32] = value;
    if (mistake == 5) x[first + t] = y[first + 63 - t];
    if (mistake == 6) y[first + t] = value * 0x7fffffff;
}
"""
MISTAKES = {
    2: "misaligned access",
    3: "shared memory that nobody wrote",
    4: "divergent barrier",
    7: "divergent shuffle",
    8: "mask leaves out",
    9: "out-of-bounds store",
    10: "out-of-bounds load",
    11: "out-of-bounds store",
    5: "results depend on the threads' order",
    6: "signed overflow",
}
# The second exchange overwrites what slower threads have yet to read, unless a barrier is between.
TWICE = """
extern __shared__ char scratch[];
extern "C" __global__ void __launch_bounds__(64) twice(int *y, int barriers, int threads) {
    int *const shared = (int *)scratch;
    shared[threadIdx.x] = threadIdx.x;
    __syncthreads();
    y[threadIdx.x] = shared[63 - threadIdx.x];
    if (barriers > 1 && threadIdx.x < threads) __syncthreads();
    if (threadIdx.x < threads) shared[threadIdx.x] = 0;
}
"""
# Each block fetches 32 numbers, and gives its first to the other block of its cluster.
SHARING = """
extern __shared__ char scratch[];
extern "C" __global__ void __launch_bounds__(8) share(const int *x, int *y, int mistake) {
    int *const row = (int *)scratch, *const given = row + 32;
    const unsigned t = threadIdx.x, rank = __clusterRelativeBlockRank();
    const unsigned place = __cvta_generic_to_shared(row + 4 * t + (mistake == 1));
    const int *const p = x + blockIdx.x * 32 + 4 * t + (mistake == 2) + 4 * (mistake == 3);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(place), "l"(p) : "memory");
    if (mistake != 4) asm volatile("cp.async.commit_group;" : : : "memory");
    if (mistake != 5) asm volatile("cp.async.wait_group 0;" : : : "memory");
    const int own = row[mistake == 6 ? 0 : 4 * t];
    if (t == 0) *given = 0;
    if (mistake != 7) __cluster_barrier_arrive();
    if (mistake != 7) __cluster_barrier_wait();
    int *const theirs = (int *)__cluster_map_shared_rank(given, mistake == 8 ? 2 : 1 - rank);
    if (t == 0) *theirs = own;
    if (mistake == 9 && rank == 1) return;
    if (mistake != 10 && mistake != 11) __cluster_barrier_arrive();
    if (mistake != 10) __cluster_barrier_wait();
    if (t == 0) y[blockIdx.x] = mistake == 12 ? *theirs : *given;
}
"""
SHARING_MISTAKES = {
    1: "misaligned cp.async",
    2: "misaligned cp.async",
    3: "out-of-bounds load",
    4: "missing wait",
    5: "missing wait",
    6: "missing (wait|barrier)",
    7: "may not have started",
    8: "no block of the cluster has rank 2",
    9: "a block ends while another waits",
    10: "missing cluster barrier",
    11: "do not alternate",
    12: "may have ended",
}
ARITHMETIC = """
extern "C" __global__ void __launch_bounds__(1) each(const float *x, float *y, Word *n, int wrong) {
    const int i = blockIdx.x;
    const float a = x[i], one = 1;
    unsigned pair;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y[8 * i]) : "f"(a));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y[8 * i + 1]) : "f"(a));
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(y[8 * i + 2]) : "f"(one), "f"(a));
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(y[8 * i + 3]) : "f"(one), "f"(a));
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(one));
    y[8 * i + 4] = __int_as_float(pair);
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(one));
    y[8 * i + 5] = __int_as_float(pair);
    atomicAdd(n, i);
    if (wrong) n[1] = i; else atomicMax(n + 1, i);
}
"""
module = functools.cache(Module)


def span(array):
    return range(array.ctypes.data, array.ctypes.data + array.nbytes)


def reverse(mistake, threads=64):
    x, y = np.arange(256, dtype=np.int32)[:128], np.zeros(256, np.int32)[:128]
    arguments = [x.ctypes.data, y.ctypes.data, mistake]
    launch = module(SOURCE).launch
    return y, launch("reverse", 2, (threads, 1), 64 * 32 * 4, arguments, [span(x), span(y)])


def test_the_kernel_without_a_mistake():
    y, conflicts = reverse(0)
    pairs = np.arange(128).reshape(2, 64)[:, ::-1].reshape(64, 2).sum(1)
    np.testing.assert_array_equal(y, pairs.repeat(2))
    assert conflicts == 1


def test_bank_conflicts_are_counted():
    assert reverse(1)[1] == 32


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught(mistake):
    with pytest.raises(Fault, match=MISTAKES[mistake]):
        reverse(mistake)


def test_a_missing_barrier_and_one_that_some_threads_skip():
    y = np.zeros(64, np.int32)

    def twice(barriers, threads):
        module(TWICE).launch(
            "twice", 1, (64, 1), 256, [y.ctypes.data, barriers, threads], [span(y)]
        )

    with pytest.raises(Fault, match="missing barrier: two threads race"):
        twice(1, 64)
    with pytest.raises(Fault, match="divergent barrier"):
        twice(2, 40)
    twice(2, 64)
    np.testing.assert_array_equal(y, np.arange(64)[::-1])


def test_a_block_past_its_launch_bounds():
    with pytest.raises(Fault, match="cannot be launched"):
        reverse(0, threads=96)


def share(mistake, blocks=4, cluster=2):
    x, y = np.arange(128, dtype=np.int32), np.zeros(4, np.int32)
    arguments, regions = [x.ctypes.data, y.ctypes.data, mistake], [span(x), span(y)]
    module(SHARING).launch("share", blocks, (8, 1), 144, arguments, regions, cluster=cluster)
    return y


def test_a_cluster_exchanges_what_it_has_fetched():
    assert share(0).tolist() == [32, 0, 96, 64]
    with pytest.raises(Fault, match="in clusters of 2"):
        share(0, blocks=3)


@pytest.mark.parametrize("mistake", SHARING_MISTAKES)
def test_a_mistake_with_a_copy_or_a_cluster_is_caught(mistake):
    with pytest.raises(Fault, match=SHARING_MISTAKES[mistake]):
        share(mistake)


def arithmetic(x, mistake=0):
    y, n = np.zeros((len(x), 8), np.float32), np.zeros(2, np.uint64)
    arguments = [x.ctypes.data, y.ctypes.data, n.ctypes.data, mistake]
    module(ARITHMETIC).launch("each", len(x), (1, 1), 0, arguments, [*map(span, (x, y, n))])
    return y, n


def test_approximate_instructions_are_as_bad_as_they_may_be():
    x = np.linspace(1.01, 20, 300, dtype=np.float32)
    y, _ = arithmetic(x)
    for column, exact, bound in [(0, np.exp2(x.astype(float)), 2), (1, 1 / x.astype(float), 1)]:
        ulps = (y[:, column] - exact) / np.spacing(exact.astype(np.float32))
        assert -bound <= ulps.min() < 0.2 - bound and bound - 0.2 < ulps.max() <= bound
    # So a kernel that needs subnormal numbers from them is caught.
    y, _ = arithmetic(np.array([-130, 2.0**127, 2.0**-127], np.float32))
    assert (y[0, 0], y[1, 1], y[2, 1]) == (0, 0, np.inf)


def test_extremes_keep_nan_and_pairs_round_to_even():
    x = np.array([np.nan, 3, -np.inf, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 7e4, 1e-40], np.float32)
    y, _ = arithmetic(x)
    np.testing.assert_array_equal(y[:, 2:4].T, [np.maximum(x, 1), np.minimum(x, 1)])
    for column, dtype in [(4, ml_dtypes.bfloat16), (5, np.float16)]:
        low, high = y[:, column].copy().view(dtype).astype(np.float32).reshape(-1, 2).T
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal([low, high], [x.astype(dtype).astype(float), [1] * 8])


def test_a_store_in_place_of_an_atomic_is_caught():
    assert arithmetic(np.ones(5, np.float32))[1].tolist() == [10, 4]
    with pytest.raises(Fault, match="depend on the threads' order"):
        arithmetic(np.ones(5, np.float32), mistake=1)


def test_an_instruction_that_it_does_not_know_is_refused():
    with pytest.raises(AssertionError, match="lg2_approx_ftz_f32"):
        Module(ARITHMETIC.replace("ex2", "lg2"))
