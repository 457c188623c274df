// A two-stage reduction kernel: (T0) -> (T1)

#define INLINE static __device__ __forceinline__
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef int32_t index_t;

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
extern __shared__ __align__(16) char scratch[];

INLINE index_t lesser(index_t a, index_t b) { return a < b ? a : b; }

// The first `count` lanes, in one access if they are all there and aligned.
INLINE f32x4 load_f32x4(const float *p, int count) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        return *(const f32x4 *)p;
    }
    f32x4 v = {};
    FOR_LANES(4, if (k < count) v[k] = p[k]);
    return v;
}

INLINE f32x4 operator+(f32x4 a, f32x4 b) { RETURN_LANES(f32x4, a[k] + b[k]); }

// What rounding takes from `part` in `total + part`; 0 if that is not finite.
INLINE float lost_in_sum_f32(float total, float part) {
    const float v0 = part - (total + part - total);
    return v0 - v0 == 0.0f ? v0 : 0.0f;
}

INLINE f32x4 lost_in_sum_f32x4(f32x4 a, f32x4 b) {
    RETURN_LANES(f32x4, lost_in_sum_f32(a[k], b[k]));
}

INLINE void store_f32x4(float *p, int count, f32x4 v) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        *(f32x4 *)p = v;
    } else {
        FOR_LANES(4, if (k < count) p[k] = v[k]);
    }
}

INLINE f32x4 load_aligned_f32x4(const float *p, int count) {
    f32x4 v = {};
    if (count > 0) v = *(const f32x4 *)p;
    return v;
}

INLINE float join_sum_f32(float a, float b) { return a + b; }

INLINE void sum_into_f32(float &x, float y) { x = join_sum_f32(x, y); }

// The sum over a column's threads, for the first of them.
INLINE f32x4 sum_down_column_f32x4(f32x4 x) {
    f32x4 *const x_of = (f32x4 *)scratch;
    const int place = threadIdx.y * blockDim.x + threadIdx.x;
    #pragma unroll 1
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        // Each round writes places that no earlier one reads.
        if (half <= threadIdx.y && threadIdx.y < 2 * half) {
            x_of[place] = x;
        }
        __syncthreads();
        if (threadIdx.y < half) {
            const f32x4 x_below = x_of[place + half * blockDim.x];
            FOR_LANES(4, sum_into_f32(x[k], x_below[k]));
        }
    }
    __syncthreads();
    return x;
}

INLINE void store_aligned_f32x4(float *p, int count, f32x4 v) { if (count > 0) *(f32x4 *)p = v; }

// Runs if T0.size[0] <= 16 or 540672 <= T0.size[1].
extern "C" __global__ void __launch_bounds__(256) columns(
    const float *__restrict__ T0, float *__restrict__ T1, index_t i0, index_t i1,
    index_t vectors) {
    const index_t vector_start = blockIdx.x * blockDim.x + threadIdx.x;
    const index_t vector_step = gridDim.x * blockDim.x;
    for (index_t vector = vector_start; vector < vectors; vector += vector_step) {
        const index_t i = vector * 4;
        f32x4 t1_total = f32x4{};
        f32x4 t1_acc = f32x4{};
        const index_t count = lesser(i1 - i, 4);
        for (index_t block = 0; block < i0; block += 32) {
            const index_t next_block = block + 32;
            const index_t base_stop = lesser(next_block, i0);
            for (index_t base = block; base < base_stop; base += 4) {
                f32x4 T0_ahead[4];
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t j = base + u;
                    if (j < base_stop) {
                        const index_t row = j * i1;
                        T0_ahead[u] = load_f32x4(T0 + (i + row), count);
                    }
                }
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t j = base + u;
                    if (base_stop <= j) {
                        break;
                    }
                    const f32x4 t0 = T0_ahead[u];
                    t1_acc += t0;  // test_goldens.py:29
                }
            }
            if (next_block < i0) {
                const f32x4 v0 = lost_in_sum_f32x4(t1_total, t1_acc);
                t1_total += t1_acc;
                t1_acc = v0;
            }
        }
        const f32x4 t1 = t1_total + t1_acc;
        store_f32x4(T1 + i, count, t1);
    }
}

// Runs if not (T0.size[0] <= 16 or 540672 <= T0.size[1]). Every vector is whole and aligned.
extern "C" __global__ void __launch_bounds__(256, 1) chunks(
    const float *__restrict__ T0, float *__restrict__ T1_partial, index_t i0, index_t i1,
    index_t tiles, index_t chunk_size, index_t chunks, index_t size) {
    const index_t task_stop = chunks * tiles;
    const index_t v0 = threadIdx.x * 4;
    const index_t base_step = blockDim.y * 4;
    const bool v1 = threadIdx.y == 0;
    for (index_t task = blockIdx.x; task < task_stop; task += gridDim.x) {
        const index_t chunk = task / tiles;
        const index_t tile = task % tiles;
        const index_t i = tile * size * 4 + v0;
        f32x4 t1_total = f32x4{};
        f32x4 t1_acc = f32x4{};
        const index_t chunk_start = chunk * chunk_size;
        const index_t chunk_stop = lesser(chunk_size + chunk_start, i0);
        const index_t count = lesser(i1 - i, 4);
        for (index_t block = chunk_start; block < chunk_stop; block += 256) {
            const index_t base_start = block + threadIdx.y;
            const index_t next_block = block + 256;
            const index_t base_stop = lesser(next_block, chunk_stop);
            for (index_t base = base_start; base < base_stop; base += base_step) {
                f32x4 T0_ahead[4];
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t j = base + u * blockDim.y;
                    if (j < base_stop) {
                        const index_t row = j * i1;
                        T0_ahead[u] = load_aligned_f32x4(T0 + (i + row), count);
                    }
                }
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t j = base + u * blockDim.y;
                    if (base_stop <= j) {
                        break;
                    }
                    const f32x4 t0 = T0_ahead[u];
                    t1_acc += t0;  // test_goldens.py:29
                }
            }
            if (next_block < chunk_stop) {
                const f32x4 v2 = lost_in_sum_f32x4(t1_total, t1_acc);
                t1_total += t1_acc;
                t1_acc = v2;
            }
        }
        const f32x4 t1 = sum_down_column_f32x4(t1_total + t1_acc);
        if (v1) {
            const index_t row = chunk * i1;
            store_aligned_f32x4(T1_partial + (row + i), count, t1);
        }
    }
}

// Runs if not (T0.size[0] <= 16 or 540672 <= T0.size[1]). A vector may be short or misaligned.
extern "C" __global__ void __launch_bounds__(256, 1) chunks_ragged(
    const float *__restrict__ T0, float *__restrict__ T1_partial, index_t i0, index_t i1,
    index_t tiles, index_t chunk_size, index_t chunks, index_t size) {
    const index_t task_stop = chunks * tiles;
    const index_t v0 = threadIdx.x * 4;
    const index_t base_step = blockDim.y * 4;
    const bool v1 = threadIdx.y == 0;
    for (index_t task = blockIdx.x; task < task_stop; task += gridDim.x) {
        const index_t chunk = task / tiles;
        const index_t tile = task % tiles;
        const index_t i = tile * size * 4 + v0;
        f32x4 t1_total = f32x4{};
        f32x4 t1_acc = f32x4{};
        const index_t chunk_start = chunk * chunk_size;
        const index_t chunk_stop = lesser(chunk_size + chunk_start, i0);
        const index_t count = lesser(i1 - i, 4);
        for (index_t block = chunk_start; block < chunk_stop; block += 256) {
            const index_t base_start = block + threadIdx.y;
            const index_t next_block = block + 256;
            const index_t base_stop = lesser(next_block, chunk_stop);
            for (index_t base = base_start; base < base_stop; base += base_step) {
                f32x4 T0_ahead[4];
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t j = base + u * blockDim.y;
                    if (j < base_stop) {
                        const index_t row = j * i1;
                        T0_ahead[u] = load_f32x4(T0 + (i + row), count);
                    }
                }
                #pragma unroll
                for (index_t u = 0; u < 4; u++) {
                    const index_t j = base + u * blockDim.y;
                    if (base_stop <= j) {
                        break;
                    }
                    const f32x4 t0 = T0_ahead[u];
                    t1_acc += t0;  // test_goldens.py:29
                }
            }
            if (next_block < chunk_stop) {
                const f32x4 v2 = lost_in_sum_f32x4(t1_total, t1_acc);
                t1_total += t1_acc;
                t1_acc = v2;
            }
        }
        const f32x4 t1 = sum_down_column_f32x4(t1_total + t1_acc);
        if (v1) {
            const index_t row = chunk * i1;
            store_f32x4(T1_partial + (row + i), count, t1);
        }
    }
}

// Runs if not (T0.size[0] <= 16 or 540672 <= T0.size[1]).
extern "C" __global__ void __launch_bounds__(256, 1) combine(
    const float *__restrict__ T1_partial, float *__restrict__ T1, index_t i1, index_t tiles,
    index_t size, index_t chunks) {
    const index_t v0 = threadIdx.x * 4;
    const bool v1 = threadIdx.y == 0;
    for (index_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const index_t i = tile * size * 4 + v0;
        f32x4 t1_total = f32x4{};
        f32x4 t1_acc = f32x4{};
        const index_t count = lesser(i1 - i, 4);
        for (index_t block = 0; block < chunks; block += 256) {
            const index_t j_start = block + threadIdx.y;
            const index_t next_block = block + 256;
            const index_t j_stop = lesser(next_block, chunks);
            #pragma unroll 1
            for (index_t j = j_start; j < j_stop; j += blockDim.y) {
                const index_t row = j * i1;
                t1_acc += load_f32x4(T1_partial + (i + row), count);  // test_goldens.py:29
            }
            if (next_block < chunks) {
                const f32x4 v2 = lost_in_sum_f32x4(t1_total, t1_acc);
                t1_total += t1_acc;
                t1_acc = v2;
            }
        }
        const f32x4 t1 = sum_down_column_f32x4(t1_total + t1_acc);
        if (v1) {
            store_f32x4(T1 + i, count, t1);
        }
    }
}
