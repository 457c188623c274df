// A row reduction kernel: (T0) -> (T7)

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
#define FOR_LANES(n) _Pragma("unroll") for (int k = 0; k < n; k++)
#define RETURN_LANES(V, value) V r; FOR_LANES(V::size) r[k] = value; return r

typedef Vec<float, 4> f32x4;
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
typedef Vec<bool, 4> boolx4;
typedef Vec<int32_t, 4> i32x4;
extern __shared__ __align__(16) char scratch[];

INLINE index_t lesser(index_t a, index_t b) { return a < b ? a : b; }

// The first `count` lanes, in one access if they are all there and aligned.
INLINE f32x4 load_f32x4(const float *p, int count) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        return *(const f32x4 *)p;
    }
    f32x4 v = {};
    FOR_LANES(4) if (k < count) v[k] = p[k];
    return v;
}

INLINE f32x4 splat_f32x4(float a) { RETURN_LANES(f32x4, a); }

INLINE boolx4 operator<(i32x4 a, int32_t b) { RETURN_LANES(boolx4, a[k] < b); }

INLINE f32x4 select_f32x4(boolx4 a, f32x4 b, float c) { RETURN_LANES(f32x4, a[k] ? b[k] : c); }

INLINE float max_f32(float a, float b) { return a > b ? a : b; }

// The larger, or NaN if either is.
INLINE float running_max_f32(float best, float x) {
    return __int_as_float(__float_as_int(max_f32(x, best)) | (x != x ? -1 : 0));
}

INLINE f32x4 running_max_f32x4(f32x4 a, f32x4 b) {
    RETURN_LANES(f32x4, running_max_f32(a[k], b[k]));
}

// The threads of this warp that share a row, and so take the same branches.
INLINE unsigned row_mask() {
    if (blockDim.x >= 32) {
        return 0xffffffffu;
    }
    return ((1u << blockDim.x) - 1) << threadIdx.y * blockDim.x % 32;
}

INLINE float join_max_f32(float a, float b) { return running_max_f32(a, b); }

INLINE void max_into_f32(float &x, float y) { x = join_max_f32(x, y); }

// The max over a row's threads, for each of them.
INLINE float max_across_row_f32(float x) {
    const unsigned mask = row_mask(), width = blockDim.x < 32 ? blockDim.x : 32;
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (unsigned distance = width / 2; distance > 0; distance /= 2) {
        max_into_f32(x, __shfl_xor_sync(mask, x, distance));
    }
    if (blockDim.x > 32) {
        float *const x_of = (float *)scratch;
        __syncthreads();  // The last exchange has been read.
        if (lane == 0) {
            x_of[warp] = x;
        }
        __syncthreads();
        x = lane < blockDim.x / 32 ? x_of[lane] : -INFINITY;
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            max_into_f32(x, __shfl_xor_sync(mask, x, distance));
        }
    }
    return x;
}

// Each pick is a lane of `a` followed by `b`.
template <int... picks, typename V> INLINE V shuffle(V a, V b) {
    return {(picks < V::size ? a : b)[picks % V::size]...};
}

// The max of the lanes, taken in pairs.
INLINE float max_of_lanes_f32x4(f32x4 x) {
    const f32x4 v0 = running_max_f32x4(x, shuffle<2, 3, 0, 1>(x, x));
    return running_max_f32x4(v0, shuffle<1, 0, 3, 2>(v0, v0))[0];
}

INLINE f32x4 operator-(f32x4 a, float b) { RETURN_LANES(f32x4, a[k] - b); }

INLINE int32_t shl_i32(int32_t a, int32_t b) { return (uint32_t)a << (b & 31); }

// exp(x) = 2^(n + 63) exp(r) / 2^63 for x <= 0, where x = n ln 2 + r.
INLINE float exp_nonpositive_f32(float x) {
    const float clamped = max_f32(-131.69797f, x);
    const float shifted = fmaf(clamped, 1.442695f, 12583102.0f);
    const float n = shifted - 12583102.0f;
    const float r = fmaf(n, -1.4286068e-06f, fmaf(n, -0.69314575f, clamped));
    const float v0 = fmaf(8.987623e-22f, r, 4.5426073e-21f);
    const float v1 = fmaf(fmaf(v0, r, 1.8071101e-20f), r, 5.4209185e-20f);
    const float exp_r = fmaf(fmaf(v1, r, 1.08420185e-19f), r, 1.0842022e-19f);
    const float scale = __int_as_float(shl_i32(__float_as_int(shifted), 23));
    return exp_r * scale;
}

INLINE f32x4 exp_nonpositive_f32x4(f32x4 a) { RETURN_LANES(f32x4, exp_nonpositive_f32(a[k])); }

INLINE f32x4 operator+(f32x4 a, f32x4 b) { RETURN_LANES(f32x4, a[k] + b[k]); }

INLINE float join_sum_f32(float a, float b) { return a + b; }

INLINE void sum_into_f32(float &x, float y) { x = join_sum_f32(x, y); }

// The sum over a row's threads, for each of them.
INLINE float sum_across_row_f32(float x) {
    const unsigned mask = row_mask(), width = blockDim.x < 32 ? blockDim.x : 32;
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (unsigned distance = width / 2; distance > 0; distance /= 2) {
        sum_into_f32(x, __shfl_xor_sync(mask, x, distance));
    }
    if (blockDim.x > 32) {
        float *const x_of = (float *)scratch;
        __syncthreads();  // The last exchange has been read.
        if (lane == 0) {
            x_of[warp] = x;
        }
        __syncthreads();
        x = lane < blockDim.x / 32 ? x_of[lane] : 0.0f;
        for (unsigned distance = 16; distance > 0; distance /= 2) {
            sum_into_f32(x, __shfl_xor_sync(mask, x, distance));
        }
    }
    return x;
}

// The sum of the lanes, taken in pairs.
INLINE float sum_of_lanes_f32x4(f32x4 x) {
    const f32x4 v0 = x + shuffle<2, 3, 0, 1>(x, x);
    return (v0 + shuffle<1, 0, 3, 2>(v0, v0))[0];
}

INLINE void store_f32x4(float *p, int count, f32x4 v) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        *(f32x4 *)p = v;
    } else {
        FOR_LANES(4) if (k < count) p[k] = v[k];
    }
}

INLINE f32x4 operator/(f32x4 a, float b) { RETURN_LANES(f32x4, a[k] / b); }

INLINE index_t ceil_div(index_t a, index_t b) { return b == 0 ? 0 : a / b + (a % b > 0); }

// What rounding takes from `part` in `total + part`; 0 if that is not finite.
INLINE float lost_in_sum_f32(float total, float part) {
    const float v0 = part - (total + part - total);
    return v0 - v0 == 0.0f ? v0 : 0.0f;
}

INLINE f32x4 lost_in_sum_f32x4(f32x4 a, f32x4 b) {
    RETURN_LANES(f32x4, lost_in_sum_f32(a[k], b[k]));
}

// Runs if T0.size[1] <= 8192.
extern "C" __global__ void __launch_bounds__(512) rows_in_registers(
    const float *__restrict__ T0, float *__restrict__ T7, index_t i0, index_t i1) {
    const index_t i_start = blockIdx.x * blockDim.y + threadIdx.y;
    const index_t i_step = gridDim.x * blockDim.y;
    for (index_t i = i_start; i < i0; i += i_step) {
        f32x4 T0_row[4];
        T0_row[0] = T0_row[1] = T0_row[2] = T0_row[3] = f32x4{};
        const index_t row = i * i1;
        #pragma unroll
        for (index_t slot = 0; slot < 4; slot++) {
            const index_t j = (slot * blockDim.x + threadIdx.x) * 4;
            if (i1 <= j) {
                break;
            }
            const index_t count = lesser(i1 - j, 4);
            T0_row[slot] = load_f32x4(T0 + row + j, count);
        }
        f32x4 t1_acc = splat_f32x4(-INFINITY);
        #pragma unroll
        for (index_t slot = 0; slot < 4; slot++) {
            const index_t j = (slot * blockDim.x + threadIdx.x) * 4;
            if (i1 <= j) {
                break;
            }
            const f32x4 t0 = T0_row[slot];
            const index_t count = lesser(i1 - j, 4);
            const boolx4 in_range = i32x4{0, 1, 2, 3} < (int32_t)count;
            const f32x4 v0 = select_f32x4(in_range, t0, -INFINITY);
            t1_acc = running_max_f32x4(t1_acc, v0);  // test_goldens.py:24
        }
        const float t1 = max_across_row_f32(max_of_lanes_f32x4(t1_acc));
        f32x4 T4_row[4];
        T4_row[0] = T4_row[1] = T4_row[2] = T4_row[3] = f32x4{};
        f32x4 t5_acc = f32x4{};
        #pragma unroll
        for (index_t slot = 0; slot < 4; slot++) {
            const index_t j = (slot * blockDim.x + threadIdx.x) * 4;
            if (i1 <= j) {
                break;
            }
            const f32x4 t0 = T0_row[slot];
            const index_t count = lesser(i1 - j, 4);
            const boolx4 in_range = i32x4{0, 1, 2, 3} < (int32_t)count;
            const f32x4 t4 = exp_nonpositive_f32x4(t0 - t1);
            t5_acc += select_f32x4(in_range, t4, 0.0f);  // test_goldens.py:25
            T4_row[slot] = t4;
        }
        const float t5 = sum_across_row_f32(sum_of_lanes_f32x4(t5_acc));
        #pragma unroll
        for (index_t slot = 0; slot < 4; slot++) {
            const index_t j = (slot * blockDim.x + threadIdx.x) * 4;
            if (i1 <= j) {
                break;
            }
            const f32x4 t4 = T4_row[slot];
            const index_t count = lesser(i1 - j, 4);
            store_f32x4(T7 + row + j, count, t4 / t5);
        }
    }
}

// Runs if 8192 < T0.size[1].
extern "C" __global__ void __launch_bounds__(512) rows(
    const float *__restrict__ T0, float *__restrict__ T7, index_t i0, index_t i1) {
    const index_t i_start = blockIdx.x * blockDim.y + threadIdx.y;
    const index_t i_step = gridDim.x * blockDim.y;
    const index_t j_start = threadIdx.x * 4;
    const index_t j_step = blockDim.x * 4;
    const index_t vectors = ceil_div(i1, 4);
    for (index_t i = i_start; i < i0; i += i_step) {
        f32x4 t1_acc = splat_f32x4(-INFINITY);
        const index_t row = i * i1;
        for (index_t j = j_start; j < i1; j += j_step) {
            const index_t count = lesser(i1 - j, 4);
            const boolx4 in_range = i32x4{0, 1, 2, 3} < (int32_t)count;
            const f32x4 t0 = load_f32x4(T0 + row + j, count);
            const f32x4 v0 = select_f32x4(in_range, t0, -INFINITY);
            t1_acc = running_max_f32x4(t1_acc, v0);  // test_goldens.py:24
        }
        const float t1 = max_across_row_f32(max_of_lanes_f32x4(t1_acc));
        f32x4 t5_total = f32x4{};
        f32x4 t5_acc = f32x4{};
        for (index_t block = 0; block < vectors; block += 16384) {
            const index_t vector_start = block + threadIdx.x;
            const index_t next_block = block + 16384;
            const index_t vector_stop = lesser(next_block, vectors);
            for (index_t vector = vector_start; vector < vector_stop; vector += blockDim.x) {
                const index_t j = vector * 4;
                const index_t count = lesser(i1 - j, 4);
                const boolx4 in_range = i32x4{0, 1, 2, 3} < (int32_t)count;
                const f32x4 t4 = exp_nonpositive_f32x4(load_f32x4(T0 + row + j, count) - t1);
                t5_acc += select_f32x4(in_range, t4, 0.0f);  // test_goldens.py:25
            }
            if (next_block < vectors) {
                const f32x4 v0 = lost_in_sum_f32x4(t5_total, t5_acc);
                t5_total += t5_acc;
                t5_acc = v0;
            }
        }
        const float t5 = sum_across_row_f32(sum_of_lanes_f32x4(t5_total + t5_acc));
        for (index_t j = j_start; j < i1; j += j_step) {
            const index_t offset = row + j;
            const index_t count = lesser(i1 - j, 4);
            // test_goldens.py:24, 25
            const f32x4 t7 = exp_nonpositive_f32x4(load_f32x4(T0 + offset, count) - t1) / t5;
            store_f32x4(T7 + offset, count, t7);
        }
    }
}
