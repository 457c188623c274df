// A row reduction kernel: (T0) -> (T7)

#define INLINE static __device__ __forceinline__
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef int32_t index_t;
extern __shared__ __align__(16) char scratch[];
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif

// The neighbouring elements that one thread works on.
template <typename T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vec {
    static constexpr int size = N;
    T lanes[N];
    __device__ T &operator[](int k) { return lanes[k]; }
    __device__ T operator[](int k) const { return lanes[k]; }
    template <typename U> __device__ void operator+=(U other) { *this = *this + other; }
    template <typename U> __device__ void operator*=(U other) { *this = *this * other; }
};
// A statement for each lane k. With loops, even unrolled ones, compiling takes several times longer.
#define LANE(number, n, ...) if constexpr (constexpr int k = number; k < n) { __VA_ARGS__; }
#define FOR_LANES(...) do { \
    LANE(0, __VA_ARGS__) LANE(1, __VA_ARGS__) LANE(2, __VA_ARGS__) LANE(3, __VA_ARGS__) \
    LANE(4, __VA_ARGS__) LANE(5, __VA_ARGS__) LANE(6, __VA_ARGS__) LANE(7, __VA_ARGS__) } while (0)
#define RETURN_LANES(V, value) V r; FOR_LANES(V::size, r[k] = value); return r

typedef Vec<float, 4> f32x4;

// A power of two.
INLINE unsigned cluster_size() {
    #if __CUDA_ARCH__ >= 900
    return __clusterSizeInBlocks();
    #else
    return 1;
    #endif
}

INLINE unsigned cluster_index() { return blockIdx.x >> (31 - __clz(cluster_size())); }

INLINE unsigned cluster_count() { return gridDim.x >> (31 - __clz(cluster_size())); }

INLINE unsigned cluster_rank() { return blockIdx.x & (cluster_size() - 1); }

INLINE index_t lesser(index_t a, index_t b) { return a < b ? a : b; }

// Starts a copy to shared memory, which takes no registers while it is under way.
INLINE void fetch_aligned_f32x4(float *held, const float *p) {
    #if __CUDA_ARCH__ >= 800
    const uint32_t place = __cvta_generic_to_shared(held);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(place), "l"(p) : "memory");
    #else
    *(f32x4 *)held = *(const f32x4 *)p;
    #endif

}

INLINE void await_fetches() {
    #if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" : : : "memory");
    asm volatile("cp.async.wait_group 0;" : : : "memory");
    #endif
}

INLINE f32x4 load_aligned_f32x4(const float *p) { return *(const f32x4 *)p; }

// The larger, or NaN if either is.
INLINE float running_max_f32(float best, float x) {
    #if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(best) : "f"(best), "f"(x));
    return best;
    #else
    return x != x || x > best ? x : best;
    #endif
}

// The max of the lanes, taken in pairs.
INLINE float max_of_lanes_f32x4(f32x4 x) {
    const float v0 = running_max_f32(x[0], x[1]);
    return running_max_f32(v0, running_max_f32(x[2], x[3]));
}

INLINE float min_f32(float a, float b) { return a < b ? a : b; }

INLINE float ex2_f32(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

INLINE f32x4 ex2_f32x4(f32x4 a) { RETURN_LANES(f32x4, ex2_f32(a[k])); }

INLINE f32x4 operator*(f32x4 a, float b) { RETURN_LANES(f32x4, a[k] * b); }

INLINE f32x4 operator-(f32x4 a, float b) { RETURN_LANES(f32x4, a[k] - b); }

// The sum of the lanes, taken in pairs.
INLINE float sum_of_lanes_f32x4(f32x4 x) { return x[0] + x[1] + (x[2] + x[3]); }

// The threads of this warp that share a row, and so take the same branches.
INLINE unsigned row_mask() {
    if (blockDim.x >= 32) {
        return 0xffffffffu;
    }
    return ((1u << blockDim.x) - 1) << threadIdx.y * blockDim.x % 32;
}

INLINE float join_max_f32(float a, float b) { return running_max_f32(a, b); }

INLINE void max_into_f32(float &x, float y) { x = join_max_f32(x, y); }

// The max over a row's threads in all the blocks of a cluster.
INLINE float max_across_cluster_f32(float x) {
    if (blockDim.x < 32) {
        #pragma unroll 1
        for (unsigned mask = row_mask(), distance = blockDim.x / 2; distance > 0; distance /= 2) {
            max_into_f32(x, __shfl_xor_sync(mask, x, distance));
        }
        return x;
    }
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float *const x_of = (float *)scratch;
    #pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2) {
        max_into_f32(x, __shfl_xor_sync(~0u, x, distance));
    }
    if (blockDim.x > 32) {
        __syncthreads();  // The last exchange has been read.
        if (lane == 0) {
            x_of[warp] = x;
        }
        __syncthreads();
        x = lane < blockDim.x / 32 ? x_of[lane] : -INFINITY;
        #pragma unroll
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            max_into_f32(x, __shfl_xor_sync(~0u, x, distance));
        }
    }
    #if __CUDA_ARCH__ >= 900
    if (const unsigned blocks = __clusterSizeInBlocks(); blocks > 1) {
        // Every block has started, and has read its last exchange.
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
        if (threadIdx.x < blocks) {
            const unsigned rank = __clusterRelativeBlockRank();
            *(float *)__cluster_map_shared_rank(x_of + rank, threadIdx.x) = x;
        }
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
        x = lane < blocks ? x_of[lane] : -INFINITY;
        #pragma unroll
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            max_into_f32(x, __shfl_xor_sync(~0u, x, distance));
        }
    }
    #endif
    return x;
}

INLINE float join_sum_f32(float a, float b) { return a + b; }

INLINE void sum_into_f32(float &x, float y) { x = join_sum_f32(x, y); }

// The sum over a row's threads in all the blocks of a cluster.
INLINE float sum_across_cluster_f32(float x) {
    if (blockDim.x < 32) {
        #pragma unroll 1
        for (unsigned mask = row_mask(), distance = blockDim.x / 2; distance > 0; distance /= 2) {
            sum_into_f32(x, __shfl_xor_sync(mask, x, distance));
        }
        return x;
    }
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float *const x_of = (float *)scratch;
    #pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2) {
        sum_into_f32(x, __shfl_xor_sync(~0u, x, distance));
    }
    if (blockDim.x > 32) {
        __syncthreads();  // The last exchange has been read.
        if (lane == 0) {
            x_of[warp] = x;
        }
        __syncthreads();
        x = lane < blockDim.x / 32 ? x_of[lane] : 0.0f;
        #pragma unroll
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            sum_into_f32(x, __shfl_xor_sync(~0u, x, distance));
        }
    }
    #if __CUDA_ARCH__ >= 900
    if (const unsigned blocks = __clusterSizeInBlocks(); blocks > 1) {
        // Every block has started, and has read its last exchange.
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
        if (threadIdx.x < blocks) {
            const unsigned rank = __clusterRelativeBlockRank();
            *(float *)__cluster_map_shared_rank(x_of + rank, threadIdx.x) = x;
        }
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
        x = lane < blocks ? x_of[lane] : 0.0f;
        #pragma unroll
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            sum_into_f32(x, __shfl_xor_sync(~0u, x, distance));
        }
    }
    #endif
    return x;
}

// IEEE's quotients from one reciprocal, each corrected by its exact remainder.
INLINE f32x4 operator/(f32x4 a, float b) {
    bool ordinary = 0x1p-30f < b && b < 0x1p30f;
    FOR_LANES(4, ordinary &= (a[k] == 0 || 0x1p-90f < fabsf(a[k])) && fabsf(a[k]) < 0x1p90f);
    if (!ordinary) {
        RETURN_LANES(f32x4, a[k] / b);
    }
    const float inverse = 1 / b;
    RETURN_LANES(f32x4, fmaf(-fmaf(a[k] * inverse, b, -a[k]), inverse, a[k] * inverse));
}

INLINE f32x4 exp_nonpositive_f32x4(f32x4 a) { RETURN_LANES(f32x4, expf(a[k])); }

INLINE void store_aligned_f32x4(float *p, f32x4 v) { *(f32x4 *)p = v; }

// In one access if it is aligned.
INLINE f32x4 load_f32x4(const float *p) {
    if ((uint64_t)p % alignof(f32x4) == 0) {
        return *(const f32x4 *)p;
    }
    f32x4 v = {};
    FOR_LANES(4, v[k] = p[k]);
    return v;
}

INLINE void fetch_f32x4(float *held, const float *p) {
    if ((uint64_t)p % alignof(f32x4) == 0) {
        fetch_aligned_f32x4(held, p);
    } else {
        *(f32x4 *)held = load_f32x4(p);
    }
}

INLINE void store_f32x4(float *p, f32x4 v) {
    if ((uint64_t)p % alignof(f32x4) == 0) {
        *(f32x4 *)p = v;
    } else {
        FOR_LANES(4, p[k] = v[k]);
    }
}

// What rounding takes from `part` in `total + part`; 0 if that is not finite.
INLINE float lost_in_sum_f32(float total, float part) {
    const float v0 = part - (total + part - total);
    return v0 - v0 == 0.0f ? v0 : 0.0f;
}

// The max over a row's threads, for each of them.
INLINE float max_across_row_f32(float x) {
    if (blockDim.x < 32) {
        #pragma unroll 1
        for (unsigned mask = row_mask(), distance = blockDim.x / 2; distance > 0; distance /= 2) {
            max_into_f32(x, __shfl_xor_sync(mask, x, distance));
        }
        return x;
    }
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float *const x_of = (float *)scratch;
    #pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2) {
        max_into_f32(x, __shfl_xor_sync(~0u, x, distance));
    }
    if (blockDim.x > 32) {
        __syncthreads();  // The last exchange has been read.
        if (lane == 0) {
            x_of[warp] = x;
        }
        __syncthreads();
        x = lane < blockDim.x / 32 ? x_of[lane] : -INFINITY;
        #pragma unroll
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            max_into_f32(x, __shfl_xor_sync(~0u, x, distance));
        }
    }
    return x;
}

// The sum over a row's threads, for each of them.
INLINE float sum_across_row_f32(float x) {
    if (blockDim.x < 32) {
        #pragma unroll 1
        for (unsigned mask = row_mask(), distance = blockDim.x / 2; distance > 0; distance /= 2) {
            sum_into_f32(x, __shfl_xor_sync(mask, x, distance));
        }
        return x;
    }
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float *const x_of = (float *)scratch;
    #pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2) {
        sum_into_f32(x, __shfl_xor_sync(~0u, x, distance));
    }
    if (blockDim.x > 32) {
        __syncthreads();  // The last exchange has been read.
        if (lane == 0) {
            x_of[warp] = x;
        }
        __syncthreads();
        x = lane < blockDim.x / 32 ? x_of[lane] : 0.0f;
        #pragma unroll
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            sum_into_f32(x, __shfl_xor_sync(~0u, x, distance));
        }
    }
    return x;
}

// Every vector is whole and aligned.
extern "C" __global__ void __launch_bounds__(512, 1) rows_held(
    const float *__restrict__ T0, float *__restrict__ T7, index_t i0, index_t i1,
    index_t vectors, index_t part_size) {
    float *const T0_row = (float *)(scratch + 256);
    const index_t i_start = cluster_index() * blockDim.y + threadIdx.y;
    const index_t i_step = cluster_count() * blockDim.y;
    const index_t part_start = cluster_rank() * part_size;
    const index_t vector_start = part_start + threadIdx.x;
    const index_t vector_stop = lesser(part_size + part_start, vectors);
    const index_t origin = threadIdx.y * part_size - part_start;
    for (index_t i = i_start; i < i0; i += i_step) {
        float t1_acc = -INFINITY;
        float t5_reference = -3.4028235e+38f;
        float t5_acc = 0.0f;
        const index_t row = i * i1;
        #pragma unroll 1
        for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
            const index_t j = vector * 4;
            const index_t place = (origin + vector) * 4;
            fetch_aligned_f32x4(T0_row + place, T0 + (row + j));
        }
        await_fetches();
        #pragma unroll 1
        for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
            const index_t place = (origin + vector) * 4;
            const f32x4 t0 = load_aligned_f32x4(T0_row + place);
            const float v0 = max_of_lanes_f32x4(t0);
            t1_acc = running_max_f32(t1_acc, v0);  // test_goldens.py:24
            const float v1 = min_f32(3.4028235e+38f, v0);
            const float reference = 1.0f < v0 - t5_reference ? v1 : t5_reference;
            const float v2 = sum_of_lanes_f32x4(ex2_f32x4((t0 - reference) * 1.442695f));
            // test_goldens.py:25
            t5_acc = fmaf(t5_acc, ex2_f32((t5_reference - reference) * 1.442695f), v2);
            t5_reference = reference;
        }
        const float t1 = max_across_cluster_f32(t1_acc);  // test_goldens.py:24
        // test_goldens.py:25
        const float t5 = sum_across_cluster_f32(t5_acc * expf(t5_reference - t1));
        #pragma unroll 1
        for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
            const index_t j = vector * 4;
            const index_t place = (origin + vector) * 4;
            // test_goldens.py:24, 25
            const f32x4 t7 = exp_nonpositive_f32x4(load_aligned_f32x4(T0_row + place) - t1) / t5;
            store_aligned_f32x4(T7 + (row + j), t7);
        }
    }
}

// A vector may be short or misaligned.
extern "C" __global__ void __launch_bounds__(512, 1) rows_held_ragged(
    const float *__restrict__ T0, float *__restrict__ T7, index_t i0, index_t i1,
    index_t vectors, index_t part_size, index_t max_shift) {
    float *const T0_row = (float *)(scratch + 256);
    const index_t i_start = cluster_index() * blockDim.y + threadIdx.y;
    const index_t i_step = cluster_count() * blockDim.y;
    const index_t part_start = cluster_rank() * part_size;
    const index_t vector_start = part_start + threadIdx.x;
    const index_t v0 = lesser(part_size + part_start, vectors);
    const index_t origin = threadIdx.y * part_size - part_start;
    const bool v1 = part_start == 0;
    for (index_t i = i_start; i < i0; i += i_step) {
        float t1_acc = -INFINITY;
        float t5_reference = -3.4028235e+38f;
        float t5_acc = 0.0f;
        const index_t row = i * i1;
        const index_t head = lesser(-row & max_shift, i1);
        const index_t whole_vectors = (i1 - head) >> 2;
        const index_t vector_stop = lesser(v0, whole_vectors);
        #pragma unroll 1
        for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
            const index_t j = head + vector * 4;
            const index_t place = (origin + vector) * 4;
            fetch_f32x4(T0_row + place, T0 + (row + j));
        }
        const index_t v2 = whole_vectors * 4;
        const index_t ends = v1 ? i1 - v2 : 0;
        #pragma unroll 1
        for (index_t end = threadIdx.x; end < ends; end += blockDim.x) {
            const index_t j = end < head ? end : end + v2;
            const float t0 = T0[row + j];
            t1_acc = running_max_f32(t1_acc, t0);  // test_goldens.py:24
            const float v3 = min_f32(3.4028235e+38f, t0);
            const float reference = 1.0f < t0 - t5_reference ? v3 : t5_reference;
            const float v4 = ex2_f32((t5_reference - reference) * 1.442695f);
            t5_acc = fmaf(t5_acc, v4, ex2_f32((t0 - reference) * 1.442695f));  // test_goldens.py:25
            t5_reference = reference;
        }
        await_fetches();
        #pragma unroll 1
        for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
            const index_t place = (origin + vector) * 4;
            const f32x4 t0 = load_aligned_f32x4(T0_row + place);
            const float v3 = max_of_lanes_f32x4(t0);
            t1_acc = running_max_f32(t1_acc, v3);  // test_goldens.py:24
            const float v4 = min_f32(3.4028235e+38f, v3);
            const float reference = 1.0f < v3 - t5_reference ? v4 : t5_reference;
            const float v5 = sum_of_lanes_f32x4(ex2_f32x4((t0 - reference) * 1.442695f));
            // test_goldens.py:25
            t5_acc = fmaf(t5_acc, ex2_f32((t5_reference - reference) * 1.442695f), v5);
            t5_reference = reference;
        }
        const float t1 = max_across_cluster_f32(t1_acc);  // test_goldens.py:24
        // test_goldens.py:25
        const float t5 = sum_across_cluster_f32(t5_acc * expf(t5_reference - t1));
        #pragma unroll 1
        for (index_t end = threadIdx.x; end < ends; end += blockDim.x) {
            const index_t j = end < head ? end : end + v2;
            const index_t offset = row + j;
            T7[offset] = expf(T0[offset] - t1) / t5;  // test_goldens.py:24, 25
        }
        #pragma unroll 1
        for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
            const index_t j = head + vector * 4;
            const index_t place = (origin + vector) * 4;
            const f32x4 t7 = exp_nonpositive_f32x4(load_aligned_f32x4(T0_row + place) - t1) / t5;
            store_f32x4(T7 + (row + j), t7);
        }
    }
}

extern "C" __global__ void __launch_bounds__(256, 1) pass1_chunks(
    const float *__restrict__ T0, float *__restrict__ T1_partial,
    float *__restrict__ T5_partial, float *__restrict__ T5_reference, index_t i0, index_t i1,
    index_t vectors, index_t chunks, index_t size, index_t max_shift) {
    const index_t v0 = size * 256;
    const index_t base_step = blockDim.x * 4;
    const bool v1 = threadIdx.x == 0;
    for (index_t task = blockIdx.x; task < i0 * chunks; task += gridDim.x) {
        const index_t i = task / chunks;
        const index_t chunk = task % chunks;
        float t1_acc = -INFINITY;
        float t5_reference = -3.4028235e+38f;
        float t5_total = 0.0f;
        float t5_acc = 0.0f;
        const index_t chunk_start = chunk * size * 256;
        const index_t chunk_stop = lesser(v0 + chunk_start, vectors);
        const index_t row = i * i1;
        const index_t head = lesser(-row & max_shift, i1);
        const index_t whole_vectors = (i1 - head) >> 2;
        const index_t v2 = whole_vectors * 4;
        const index_t v3 = i1 - v2;
        for (index_t block = chunk_start; block < chunk_stop; block += 8192) {
            const index_t ends = block == 0 ? v3 : 0;
            #pragma unroll 1
            for (index_t end = threadIdx.x; end < ends; end += blockDim.x) {
                const index_t j = end < head ? end : end + v2;
                const float t0 = T0[row + j];
                t1_acc = running_max_f32(t1_acc, t0);  // test_goldens.py:24
                const float v4 = min_f32(3.4028235e+38f, t0);
                const float reference = 1.0f < t0 - t5_reference ? v4 : t5_reference;
                const float v5 = ex2_f32((t5_reference - reference) * 1.442695f);
                t5_total *= v5;  // test_goldens.py:25
                t5_acc = fmaf(t5_acc, v5, ex2_f32((t0 - reference) * 1.442695f));
                t5_reference = reference;
            }
            const index_t base_start = block + threadIdx.x;
            const index_t next_block = block + 8192;
            const index_t vector_stop = lesser(lesser(next_block, chunk_stop), whole_vectors);
            for (index_t base = base_start; base < vector_stop; base += base_step) {
                f32x4 T0_ahead[4];
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t vector = base + u * blockDim.x;
                    if (vector < vector_stop) {
                        const index_t j = head + vector * 4;
                        T0_ahead[u] = load_f32x4(T0 + (row + j));
                    }
                }
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t vector = base + u * blockDim.x;
                    if (vector_stop <= vector) {
                        break;
                    }
                    const f32x4 t0 = T0_ahead[u];
                    const float v4 = max_of_lanes_f32x4(t0);
                    t1_acc = running_max_f32(t1_acc, v4);  // test_goldens.py:24
                    const float v5 = min_f32(3.4028235e+38f, v4);
                    const float reference = 1.0f < v4 - t5_reference ? v5 : t5_reference;
                    const float v6 = ex2_f32((t5_reference - reference) * 1.442695f);
                    const float v7 = sum_of_lanes_f32x4(ex2_f32x4((t0 - reference) * 1.442695f));
                    t5_total *= v6;  // test_goldens.py:25
                    t5_acc = fmaf(t5_acc, v6, v7);
                    t5_reference = reference;
                }
            }
            if (next_block < chunk_stop) {
                const float v4 = lost_in_sum_f32(t5_total, t5_acc);
                t5_total += t5_acc;
                t5_acc = v4;
            }
        }
        const float t1 = max_across_row_f32(t1_acc);  // test_goldens.py:24
        if (v1) {
            T1_partial[chunk * i0 + i] = t1;
        }
        const float t5_shift = max_across_row_f32(t5_reference);  // test_goldens.py:25
        const float t5 = sum_across_row_f32((t5_total + t5_acc) * expf(t5_reference - t5_shift));
        if (v1) {
            const index_t offset = chunk * i0 + i;
            T5_partial[offset] = t5;
            T5_reference[offset] = t5_shift;
        }
    }
}

extern "C" __global__ void __launch_bounds__(256, 1) pass2_chunks(
    const float *__restrict__ T0, const float *__restrict__ T1_partial,
    const float *__restrict__ T5_partial, const float *__restrict__ T5_reference,
    float *__restrict__ T7, index_t i0, index_t i1, index_t vectors, index_t chunks,
    index_t size, index_t max_shift) {
    const index_t v0 = size * 256;
    const index_t base_step = blockDim.x * 4;
    for (index_t task = blockIdx.x; task < i0 * chunks; task += gridDim.x) {
        const index_t i = task / chunks;
        const index_t chunk = task % chunks;
        float t1_acc = -INFINITY;
        float t5_reference = -3.4028235e+38f;
        float t5_acc = 0.0f;
        #pragma unroll 1
        for (index_t j = threadIdx.x; j < chunks; j += blockDim.x) {
            const index_t offset = i + j * i0;
            t1_acc = running_max_f32(t1_acc, T1_partial[offset]);  // test_goldens.py:24
            const float v1 = T5_reference[offset];
            const float v2 = min_f32(3.4028235e+38f, v1);
            const float reference = 1.0f < v1 - t5_reference ? v2 : t5_reference;
            const float v3 = ex2_f32((v1 - reference) * 1.442695f) * T5_partial[offset];
            // test_goldens.py:25
            t5_acc = fmaf(t5_acc, ex2_f32((t5_reference - reference) * 1.442695f), v3);
            t5_reference = reference;
        }
        const float t1 = max_across_row_f32(t1_acc);  // test_goldens.py:24
        // test_goldens.py:25
        const float t5 = sum_across_row_f32(t5_acc * expf(t5_reference - t1));
        const index_t v1 = chunk * size * 256;
        const index_t row = i * i1;
        const index_t head = lesser(-row & max_shift, i1);
        const index_t whole_vectors = (i1 - head) >> 2;
        const index_t v2 = whole_vectors * 4;
        const index_t ends = v1 == 0 ? i1 - v2 : 0;
        #pragma unroll 1
        for (index_t end = threadIdx.x; end < ends; end += blockDim.x) {
            const index_t j = end < head ? end : end + v2;
            const index_t offset = row + j;
            T7[offset] = expf(T0[offset] - t1) / t5;  // test_goldens.py:24, 25
        }
        const index_t base_start = v1 + threadIdx.x;
        const index_t vector_stop = lesser(lesser(v0 + v1, vectors), whole_vectors);
        for (index_t base = base_start; base < vector_stop; base += base_step) {
            f32x4 T0_ahead[4];
            #pragma unroll
            for (index_t u = 0; u < 4; u++) {
                const index_t vector = base + u * blockDim.x;
                if (vector < vector_stop) {
                    const index_t j = head + vector * 4;
                    T0_ahead[u] = load_f32x4(T0 + (row + j));
                }
            }
            #pragma unroll
            for (index_t u = 0; u < 4; u++) {
                const index_t vector = base + u * blockDim.x;
                if (vector_stop <= vector) {
                    break;
                }
                const index_t j = head + vector * 4;
                const f32x4 t0 = T0_ahead[u];
                store_f32x4(T7 + (row + j), exp_nonpositive_f32x4(t0 - t1) / t5);
            }
        }
    }
}
