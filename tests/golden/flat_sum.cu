// A pointwise kernel: (T0, T1) -> (T4)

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

INLINE f32x4 load_aligned_f32x4(const float *p) { return *(const f32x4 *)p; }

INLINE void store_aligned_f32x4(float *p, f32x4 v) { *(f32x4 *)p = v; }

INLINE f32x4 operator+(f32x4 a, f32x4 b) { RETURN_LANES(f32x4, a[k] + b[k]); }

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

INLINE void store_f32x4(float *p, int count, f32x4 v) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        *(f32x4 *)p = v;
    } else {
        FOR_LANES(4, if (k < count) p[k] = v[k]);
    }
}

// Every vector is whole and aligned.
extern "C" __global__ void __launch_bounds__(256) elements(
    const float *__restrict__ T0, const float *__restrict__ T1, float *__restrict__ T4,
    index_t vectors) {
    const index_t base_start = blockIdx.x * blockDim.x + threadIdx.x;
    const index_t v0 = gridDim.x * blockDim.x;
    for (index_t base = base_start; base < vectors; base += v0 * 2) {
        f32x4 T0_ahead[2];
        f32x4 T1_ahead[2];
        #pragma unroll
        for (index_t u = 0; u < 2; u++) {
            const index_t vector = base + u * v0;
            if (vector < vectors) {
                const index_t i = vector * 4;
                T0_ahead[u] = load_aligned_f32x4(T0 + i);
                T1_ahead[u] = load_aligned_f32x4(T1 + i);
            }
        }
        #pragma unroll
        for (index_t u = 0; u < 2; u++) {
            const index_t vector = base + u * v0;
            if (vectors <= vector) {
                break;
            }
            const index_t i = vector * 4;
            const f32x4 t0 = T0_ahead[u];
            const f32x4 t1 = T1_ahead[u];
            store_aligned_f32x4(T4 + i, t0 + t1);  // test_goldens.py:20
        }
    }
}

// A vector may be short or misaligned.
extern "C" __global__ void __launch_bounds__(256) elements_ragged(
    const float *__restrict__ T0, const float *__restrict__ T1, float *__restrict__ T4,
    index_t i3, index_t i4, index_t vectors) {
    const index_t base_start = blockIdx.x * blockDim.x + threadIdx.x;
    const index_t v0 = gridDim.x * blockDim.x;
    const index_t v1 = i3 * i4;
    for (index_t base = base_start; base < vectors; base += v0 * 2) {
        f32x4 T0_ahead[2];
        f32x4 T1_ahead[2];
        #pragma unroll
        for (index_t u = 0; u < 2; u++) {
            const index_t vector = base + u * v0;
            if (vector < vectors) {
                const index_t i = vector * 4;
                const index_t count = lesser(v1 - i, 4);
                T0_ahead[u] = load_f32x4(T0 + i, count);
                T1_ahead[u] = load_f32x4(T1 + i, count);
            }
        }
        #pragma unroll
        for (index_t u = 0; u < 2; u++) {
            const index_t vector = base + u * v0;
            if (vectors <= vector) {
                break;
            }
            const index_t i = vector * 4;
            const f32x4 t0 = T0_ahead[u];
            const f32x4 t1 = T1_ahead[u];
            const index_t count = lesser(v1 - i, 4);
            store_f32x4(T4 + i, count, t0 + t1);  // test_goldens.py:20
        }
    }
}
