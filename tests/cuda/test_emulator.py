"""Each of the emulator's detections, on a kernel that is right but for one planted mistake."""

import functools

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
