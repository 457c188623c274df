// A row reduction kernel: (T0) -> (T7)

#include <stdbool.h>
#include <stdint.h>

typedef union fuser_argument { void *pointer; int64_t integer; double real; } fuser_argument;
#define INLINE static inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
typedef float f32x8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t mask8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(4)));
typedef long long llongx4 __attribute__((vector_size(32)));

INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return b == 0 ? 0 : a / b + (a % b > 0);
}

INLINE f32x8 splat_f32x8(float x) {
    return (f32x8){x, x, x, x, x, x, x, x};
}

INLINE f32x8 load_f32x8(const float *p) {
    return *(const f32x8 *)p;
}

INLINE f32x8 max_f32x8(f32x8 a, f32x8 b) {
    return __builtin_ia32_maxps256(a, b);
}

// The larger, or NaN if either is.
INLINE f32x8 running_max_f32x8(f32x8 best, f32x8 x) {
    const i32x8 v0 = (i32x8)(x != x);
    return (f32x8)((i32x8)max_f32x8(x, best) | v0);
}

INLINE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE i32x8 splat_i32x8(int32_t x) {
    return (i32x8){x, x, x, x, x, x, x, x};
}

// A mask of the first `count` lanes.
INLINE mask8 first_of_8(int64_t count) {
    return (i32x8){0, 1, 2, 3, 4, 5, 6, 7} < splat_i32x8((int32_t)count);
}

INLINE f32x8 load_first_f32x8(const float *p, int64_t count) {
    return (f32x8)__builtin_ia32_maskloadd256((const void *)p, (i32x8)first_of_8(count));
}

INLINE f32x8 select_f32x8(mask8 mask, f32x8 a, f32x8 b) {
    return __builtin_ia32_blendvps256(b, a, (f32x8)mask);
}

INLINE f32x8 swap4_f32x8(f32x8 x) {
    return __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
}

INLINE f32x8 swap2_f32x8(f32x8 x) {
    return __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
}

INLINE f32x8 swap1_f32x8(f32x8 x) {
    return __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6);
}

// The max of the lanes, taken in pairs.
INLINE float max_of_lanes_f32x8(f32x8 x) {
    const f32x8 v0 = running_max_f32x8(x, swap4_f32x8(x));
    const f32x8 v1 = running_max_f32x8(v0, swap2_f32x8(v0));
    const f32x8 v2 = running_max_f32x8(v1, swap1_f32x8(v1));
    return v2[0];
}

INLINE f32x8 fma_f32x8(f32x8 a, f32x8 b, f32x8 c) {
#if __has_builtin(__builtin_elementwise_fma)
    return __builtin_elementwise_fma(a, b, c);
#else
    return __builtin_ia32_vfmaddps256(a, b, c);
#endif
}

// exp(x) = 2^(n + 64) exp(r) / 2^64 for x <= 0, where x = n ln 2 + r.
INLINE f32x8 exp_nonpositive_f32x8(f32x8 x) {
    const f32x8 clamped = max_f32x8(splat_f32x8(-132.39111f), x);
    const f32x8 shifted = fma_f32x8(clamped, splat_f32x8(1.442695f), splat_f32x8(12583103.0f));
    const f32x8 n = shifted - 12583103.0f;
    const f32x8 v0 = fma_f32x8(n, splat_f32x8(-0.69314575f), clamped);
    const f32x8 r = fma_f32x8(n, splat_f32x8(-1.4286068e-06f), v0);
    const f32x8 v1 = fma_f32x8(splat_f32x8(4.4938117e-22f), r, splat_f32x8(2.2713037e-21f));
    const f32x8 v2 = fma_f32x8(v1, r, splat_f32x8(9.035551e-21f));
    const f32x8 v3 = fma_f32x8(v2, r, splat_f32x8(2.7104592e-20f));
    const f32x8 v4 = fma_f32x8(v3, r, splat_f32x8(5.4210092e-20f));
    const f32x8 exp_r = fma_f32x8(v4, r, splat_f32x8(5.421011e-20f));
    const f32x8 scale = (f32x8)((i32x8)shifted << 23);
    return exp_r * scale;
}

INLINE void store_f32x8(float *p, f32x8 x) {
    *(f32x8 *)p = x;
}

INLINE void store_first_f32x8(float *p, f32x8 x, int64_t count) {
    if (count == 8) {
        *(f32x8 *)p = x;
    }
    if (count & 4) {
        __builtin_memcpy(p, &x, 4 * sizeof *p);
        p += 4;
        x = swap4_f32x8(x);
    }
    if (count & 2) {
        __builtin_memcpy(p, &x, 2 * sizeof *p);
        p += 2;
        x = swap2_f32x8(x);
    }
    if (count & 1) {
        *p = x[0];
    }
}

// What rounding takes from `part` in `total + part`; 0 if that is not finite.
INLINE f32x8 lost_in_sum_f32x8(f32x8 total, f32x8 part) {
    const f32x8 v0 = part - (total + part - total);
    return select_f32x8(v0 - v0 == 0.0f, v0, splat_f32x8(0.0f));
}

// The sum of the lanes, taken in pairs.
INLINE float sum_of_lanes_f32x8(f32x8 x) {
    const f32x8 v0 = x + swap4_f32x8(x);
    const f32x8 v1 = v0 + swap2_f32x8(v0);
    return (v1 + swap1_f32x8(v1))[0];
}

INLINE void store_streaming_f32x8(float *p, f32x8 x, bool stream) {
    if (stream && (uintptr_t)p % 32 == 0) {
#ifdef __clang__
        __builtin_nontemporal_store((llongx4)x, (llongx4 *)p);
#else
        __builtin_ia32_movntdq256((llongx4 *)p, (llongx4)x);
#endif
    } else {
        *(f32x8 *)p = x;
    }
}

INLINE f32x8 load_strided_f32x8(const float *p, int64_t stride) {
    return (f32x8){
        p[0 * stride], p[1 * stride], p[2 * stride], p[3 * stride], p[4 * stride], p[5 * stride],
        p[6 * stride], p[7 * stride]};
}

INLINE void store_strided_f32x8(float *p, f32x8 x, int64_t stride) {
#pragma GCC unroll 8
    for (int k = 0; k < 8; k++) {
        p[k * stride] = x[k];
    }
}

INLINE f32x8 load_strided_first_f32x8(const float *p, int64_t stride, int64_t count) {
    f32x8 v = {0};
    for (int k = 0; k < count; k++) {
        v[k] = p[k * stride];
    }
    return v;
}

INLINE void store_strided_first_f32x8(float *p, f32x8 x, int64_t stride, int64_t count) {
    for (int k = 0; k < count; k++) {
        p[k * stride] = x[k];
    }
}

// Runs if 24 < T0.size[1].
static int32_t rows_tasks(
    const float *restrict T0, float *restrict T7, int64_t i0, int64_t i1, int64_t begin,
    int64_t end, char *restrict scratch) {
    float *const T4_row = (float *)scratch;
    const int64_t blocks = ceil_div(i1, 256);
    const int64_t cached_stop = 0x1000000 < i0 * (i1 * 4) ? 0 : i1;
    for (int64_t i = begin; i < end; i++) {
        f32x8 t1_acc[4];
        t1_acc[0] = t1_acc[1] = t1_acc[2] = t1_acc[3] = splat_f32x8(-INFINITY);
        const int64_t row = i * i1;
        int64_t j = 0;
        for (; j + 32 <= i1; j += 32) {
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                // test_goldens.py:24
                t1_acc[u] = running_max_f32x8(t1_acc[u], load_f32x8(&T0[row + j + u * 8]));
            }
        }
        for (; j < i1; j += 8) {
            const int64_t count = min_i64(i1 - j, 8);
            const mask8 in_range = first_of_8(count);
            const f32x8 t0 = load_first_f32x8(&T0[row + j], count);
            const f32x8 v0 = select_f32x8(in_range, t0, splat_f32x8(-INFINITY));
            t1_acc[0] = running_max_f32x8(t1_acc[0], v0);
        }
        const f32x8 v0 = running_max_f32x8(t1_acc[0], t1_acc[1]);
        const f32x8 v1 = running_max_f32x8(v0, running_max_f32x8(t1_acc[2], t1_acc[3]));
        const float t1 = max_of_lanes_f32x8(v1);
        f32x8 t5_total = splat_f32x8(0.0f);
        f32x8 t5_acc = splat_f32x8(0.0f);
        const int64_t row_1 = i1 + row;
        for (int64_t block = 0; block < blocks; block++) {
            const int64_t j_start = block * 256;
            const int64_t j_stop = min_i64(j_start + 256, i1);
            #pragma GCC unroll 2
            for (j = j_start; j + 8 <= j_stop; j += 8) {
                __builtin_prefetch(&T0[row_1 + j]);
                const f32x8 t4 = exp_nonpositive_f32x8(load_f32x8(&T0[row + j]) - t1);
                t5_acc += t4;  // test_goldens.py:25
                store_f32x8(&T4_row[j], t4);  // test_goldens.py:24
            }
            if (j < j_stop) {
                const int64_t count = j_stop - j;
                const mask8 in_range = first_of_8(count);
                const f32x8 t4 = exp_nonpositive_f32x8(load_first_f32x8(&T0[row + j], count) - t1);
                t5_acc += select_f32x8(in_range, t4, splat_f32x8(0.0f));
                store_first_f32x8(&T4_row[j], t4, count);
            }
            const f32x8 v2 = lost_in_sum_f32x8(t5_total, t5_acc);
            t5_total += t5_acc;  // test_goldens.py:25
            t5_acc = v2;
        }
        const float t5 = sum_of_lanes_f32x8(t5_total);
        #pragma GCC unroll 4
        for (j = 0; j + 8 <= cached_stop; j += 8) {
            store_f32x8(&T7[row + j], load_f32x8(&T4_row[j]) / t5);
        }
        for (; j + 8 <= i1; j += 8) {
            store_streaming_f32x8(&T7[row + j], load_f32x8(&T4_row[j]) / t5, true);
        }
        if (j < i1) {
            const int64_t count = i1 - j;
            store_first_f32x8(&T7[row + j], load_first_f32x8(&T4_row[j], count) / t5, count);
        }
    }
    __builtin_ia32_sfence();  // Streaming stores are not ordered with others.
    return 0;
}

int32_t rows(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    return rows_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, begin, end, scratch);
}

// Runs if T0.size[1] <= 24.
static int32_t short_rows_tasks(
    const float *restrict T0, float *restrict T7, int64_t i0, int64_t i1, int64_t begin,
    int64_t end, char *restrict scratch) {
    float *const T0_row = (float *)scratch;
    float *const T4_row = (float *)(scratch + ceil_div(i1 * 8, 16) * 64);
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * 256;
        const int64_t i_stop = min_i64(i_start + 256, i0);
        int64_t i = i_start;
        for (; i + 8 <= i_stop; i += 8) {
            f32x8 t1_acc = splat_f32x8(-INFINITY);
            const int64_t offset = i * i1;
            for (int64_t j = 0; j < i1; j++) {
                const f32x8 t0 = load_strided_f32x8(&T0[offset + j], i1);
                t1_acc = running_max_f32x8(t1_acc, t0);  // test_goldens.py:24
                store_f32x8(&T0_row[j * 8], t0);  // test_goldens.py:40
            }
            const f32x8 t1 = t1_acc;  // test_goldens.py:24
            f32x8 t5_acc = splat_f32x8(0.0f);
            for (int64_t j = 0; j < i1; j++) {
                const int64_t offset_1 = j * 8;
                const f32x8 t4 = exp_nonpositive_f32x8(load_f32x8(&T0_row[offset_1]) - t1);
                t5_acc += t4;  // test_goldens.py:25
                store_f32x8(&T4_row[offset_1], t4);  // test_goldens.py:24
            }
            const f32x8 t5 = t5_acc;  // test_goldens.py:25
            for (int64_t j = 0; j < i1; j++) {
                store_strided_f32x8(&T7[offset + j], load_f32x8(&T4_row[j * 8]) / t5, i1);
            }
        }
        if (i < i_stop) {
            f32x8 t1_acc = splat_f32x8(-INFINITY);
            const int64_t offset = i * i1;
            const int64_t count = i_stop - i;
            for (int64_t j = 0; j < i1; j++) {
                const f32x8 t0 = load_strided_first_f32x8(&T0[offset + j], i1, count);
                t1_acc = running_max_f32x8(t1_acc, t0);
                store_f32x8(&T0_row[j * 8], t0);
            }
            const f32x8 t1 = t1_acc;
            f32x8 t5_acc = splat_f32x8(0.0f);
            for (int64_t j = 0; j < i1; j++) {
                const int64_t offset_1 = j * 8;
                const f32x8 t4 = exp_nonpositive_f32x8(load_f32x8(&T0_row[offset_1]) - t1);
                t5_acc += t4;
                store_f32x8(&T4_row[offset_1], t4);
            }
            const f32x8 t5 = t5_acc;
            for (int64_t j = 0; j < i1; j++) {
                store_strided_first_f32x8(&T7[offset + j], load_f32x8(&T4_row[j * 8]) / t5, i1, count);
            }
        }
    }
    return 0;
}

int32_t short_rows(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    return short_rows_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, begin, end, scratch);
}
