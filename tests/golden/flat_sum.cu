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
#define FOR_LANES(n) _Pragma("unroll") for (int k = 0; k < n; k++)
#define RETURN_LANES(V, value) V r; FOR_LANES(V::size) r[k] = value; return r

typedef Vec<float, 4> f32x4;

INLINE index_t lesser(index_t a, index_t b) { return a < b ? a : b; }

INLINE f32x4 operator+(f32x4 a, f32x4 b) { RETURN_LANES(f32x4, a[k] + b[k]); }

// The first `count` lanes, in one access if they are all there and aligned.
INLINE f32x4 load_f32x4(const float *p, int count) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        return *(const f32x4 *)p;
    }
    f32x4 v = {};
    FOR_LANES(4) if (k < count) v[k] = p[k];
    return v;
}

INLINE void store_f32x4(float *p, int count, f32x4 v) {
    if (count >= 4 && (uint64_t)p % alignof(f32x4) == 0) {
        *(f32x4 *)p = v;
    } else {
        FOR_LANES(4) if (k < count) p[k] = v[k];
    }
}

extern "C" __global__ void __launch_bounds__(256) elements(
    const float *__restrict__ T0, const float *__restrict__ T1, float *__restrict__ T4,
    index_t i3, index_t i4) {
    const index_t i_start = (blockIdx.x * blockDim.x + threadIdx.x) * 4;
    const index_t i_stop = i3 * i4;
    const index_t i_step = gridDim.x * blockDim.x * 4;
    for (index_t i = i_start; i < i_stop; i += i_step) {
        const index_t count = lesser(i_stop - i, 4);
        // test_goldens.py:20
        const f32x4 t4 = load_f32x4(T0 + i, count) + load_f32x4(T1 + i, count);
        store_f32x4(T4 + i, count, t4);
    }
}
