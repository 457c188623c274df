// A row reduction kernel: (T0) -> (T7)

#include <stdbool.h>
#include <stdint.h>

#ifndef __clang__
// Interleave the turns of unrolled loops. Never take 0 - x for -x, or (float)(int)x for trunc(x).
#pragma GCC optimize("schedule-insns", "sched-pressure", "rounding-math", "trapping-math")
#endif

#if !defined(__clang__) && __GNUC__ < 12  // It shuffles only into vectors as long as the operands.
#define __builtin_shufflevector(x, y, ...) ({ __auto_type a_ = (x); __auto_type b_ = (y); \
    typedef __typeof__((a_ != b_)[0]) Pick, Picks __attribute__((vector_size(sizeof a_))); \
    typedef __typeof__(a_[0]) Lane, Out __attribute__((vector_size(sizeof((Lane[]){__VA_ARGS__})))); \
    const union { Pick each[2 * sizeof a_ / sizeof(Lane)]; Picks two[2]; } p_ = { {__VA_ARGS__} }; \
    (union { __typeof__(a_) two[2]; Out wanted; }){ \
        {__builtin_shuffle(a_, b_, p_.two[0]), __builtin_shuffle(a_, b_, p_.two[1])} }.wanted; })
#endif

typedef union fuser_argument { void *pointer; int64_t integer; double real; } fuser_argument;
#define INLINE static inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
typedef float f32x8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t mask8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(4)));
typedef long long llongx4 __attribute__((vector_size(32)));
typedef float f32x4 __attribute__((vector_size(16), aligned(4)));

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
#ifdef __clang__
    __asm__("" : "+x"(a));  // or it takes this for a maximum, and mixes up 0 and -0
#endif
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

// exp(x) = 2^(n + 63) exp(r) / 2^63 for x <= 0, where x = n ln 2 + r.
INLINE f32x8 exp_nonpositive_f32x8(f32x8 x) {
    const f32x8 clamped = max_f32x8(splat_f32x8(-131.69797f), x);
    const f32x8 shifted = fma_f32x8(clamped, splat_f32x8(1.442695f), splat_f32x8(12583102.0f));
    const f32x8 n = shifted - 12583102.0f;
    const f32x8 v0 = fma_f32x8(n, splat_f32x8(-0.69314575f), clamped);
    const f32x8 r = fma_f32x8(n, splat_f32x8(-1.4286068e-06f), v0);
    const f32x8 v1 = fma_f32x8(splat_f32x8(8.987623e-22f), r, splat_f32x8(4.5426073e-21f));
    const f32x8 v2 = fma_f32x8(v1, r, splat_f32x8(1.8071101e-20f));
    const f32x8 v3 = fma_f32x8(v2, r, splat_f32x8(5.4209185e-20f));
    const f32x8 v4 = fma_f32x8(v3, r, splat_f32x8(1.08420185e-19f));
    const f32x8 exp_r = fma_f32x8(v4, r, splat_f32x8(1.0842022e-19f));
    const f32x8 scale = (f32x8)((i32x8)shifted << 23);
    return exp_r * scale;
}

INLINE void store_f32x8(float *p, f32x8 x) {
    *(f32x8 *)p = x;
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

INLINE void store_streaming_f32x8(float *p, f32x8 x) {
#ifdef __clang__
    __builtin_nontemporal_store((llongx4)x, (llongx4 *)p);
#else
    __builtin_ia32_movntdq256((llongx4 *)p, (llongx4)x);
#endif
}

INLINE void store_4_f32x8(float *p, const f32x8 *x, bool stream) {
    if (stream && (uintptr_t)p % 32 == 0) {
        store_streaming_f32x8(p, x[0]);
        store_streaming_f32x8(p + 8, x[1]);
        store_streaming_f32x8(p + 16, x[2]);
        store_streaming_f32x8(p + 24, x[3]);
    } else {
        store_f32x8(p, x[0]);
        store_f32x8(p + 8, x[1]);
        store_f32x8(p + 16, x[2]);
        store_f32x8(p + 24, x[3]);
    }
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

INLINE int64_t max_i64(int64_t a, int64_t b) {
    return b < a ? a : b;
}

INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return b == 0 ? 0 : a / b + (a % b > 0);
}

// tile[i * pitch + j] = p[i + j * stride], for i < 4 and j < 8.
INLINE void load_block_f32(float *tile, int64_t pitch, const float *p, int64_t stride) {
    const f32x8 a0 = __builtin_shufflevector(
        *(const f32x4 *)(p + 0 * stride), *(const f32x4 *)(p + 4 * stride),
        0, 1, 2, 3, 4, 5, 6, 7);
    const f32x8 a1 = __builtin_shufflevector(
        *(const f32x4 *)(p + 1 * stride), *(const f32x4 *)(p + 5 * stride),
        0, 1, 2, 3, 4, 5, 6, 7);
    const f32x8 a2 = __builtin_shufflevector(
        *(const f32x4 *)(p + 2 * stride), *(const f32x4 *)(p + 6 * stride),
        0, 1, 2, 3, 4, 5, 6, 7);
    const f32x8 a3 = __builtin_shufflevector(
        *(const f32x4 *)(p + 3 * stride), *(const f32x4 *)(p + 7 * stride),
        0, 1, 2, 3, 4, 5, 6, 7);
    const f32x8 b0 = __builtin_shufflevector(a0, a2, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 b1 = __builtin_shufflevector(a0, a2, 2, 10, 3, 11, 6, 14, 7, 15);
    const f32x8 b2 = __builtin_shufflevector(a1, a3, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 b3 = __builtin_shufflevector(a1, a3, 2, 10, 3, 11, 6, 14, 7, 15);
    const f32x8 c0 = __builtin_shufflevector(b0, b2, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 c1 = __builtin_shufflevector(b0, b2, 2, 10, 3, 11, 6, 14, 7, 15);
    const f32x8 c2 = __builtin_shufflevector(b1, b3, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 c3 = __builtin_shufflevector(b1, b3, 2, 10, 3, 11, 6, 14, 7, 15);
    *(f32x8 *)(tile + 0 * pitch) = c0;
    *(f32x8 *)(tile + 1 * pitch) = c1;
    *(f32x8 *)(tile + 2 * pitch) = c2;
    *(f32x8 *)(tile + 3 * pitch) = c3;
}

// tile[i * pitch + j] = p[i + j * stride], for i < rows and j < columns.
static void load_transposed_f32(
    float *tile, int64_t pitch, const float *p, int64_t stride, int64_t rows,
    int64_t columns) {
    int64_t j = 0;
    if (rows > 4) {
        for (; j + 8 <= columns; j += 8) {
            // Columns are too short for the processor to see a stream in them.
            for (int64_t k = j + 16; stride > 4 * rows && k < j + 24; k++) {
                for (int64_t i = 0; i <= rows; i += 16) __builtin_prefetch(p + i + k * stride);
            }
            for (int64_t top = 0; top < rows; top += 4) {
                const int64_t i = top + 4 <= rows ? top : rows - 4;  // The last block overlaps.
                load_block_f32(tile + i * pitch + j, pitch, p + i + j * stride, stride);
            }
        }
    } else if (rows == 4 || (rows == stride && rows > 0)) {
        // A short column runs into the next ones, so the last few are left out.
        const int64_t safe = columns - 3 / rows;
        for (; j + 8 <= safe; j += 8) {
            load_block_f32(tile + j, pitch, p + j * stride, stride);
        }
    }
    for (; j < columns; j++) {
        for (int64_t i = 0; i < rows; i++) tile[i * pitch + j] = p[i + j * stride];
    }
}

// p[i + j * stride] = tile[i * pitch + j], for i < 4 and j < 8.
INLINE void store_block_f32(const float *tile, int64_t pitch, float *p, int64_t stride) {
    const f32x8 a0 = *(const f32x8 *)(tile + 0 * pitch);
    const f32x8 a1 = *(const f32x8 *)(tile + 1 * pitch);
    const f32x8 a2 = *(const f32x8 *)(tile + 2 * pitch);
    const f32x8 a3 = *(const f32x8 *)(tile + 3 * pitch);
    const f32x8 b0 = __builtin_shufflevector(a0, a2, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 b1 = __builtin_shufflevector(a0, a2, 2, 10, 3, 11, 6, 14, 7, 15);
    const f32x8 b2 = __builtin_shufflevector(a1, a3, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 b3 = __builtin_shufflevector(a1, a3, 2, 10, 3, 11, 6, 14, 7, 15);
    const f32x8 c0 = __builtin_shufflevector(b0, b2, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 c1 = __builtin_shufflevector(b0, b2, 2, 10, 3, 11, 6, 14, 7, 15);
    const f32x8 c2 = __builtin_shufflevector(b1, b3, 0, 8, 1, 9, 4, 12, 5, 13);
    const f32x8 c3 = __builtin_shufflevector(b1, b3, 2, 10, 3, 11, 6, 14, 7, 15);
    *(f32x4 *)(p + 0 * stride) = __builtin_shufflevector(c0, c0, 0, 1, 2, 3);
    *(f32x4 *)(p + 1 * stride) = __builtin_shufflevector(c1, c1, 0, 1, 2, 3);
    *(f32x4 *)(p + 2 * stride) = __builtin_shufflevector(c2, c2, 0, 1, 2, 3);
    *(f32x4 *)(p + 3 * stride) = __builtin_shufflevector(c3, c3, 0, 1, 2, 3);
    *(f32x4 *)(p + 4 * stride) = __builtin_shufflevector(c0, c0, 4, 5, 6, 7);
    *(f32x4 *)(p + 5 * stride) = __builtin_shufflevector(c1, c1, 4, 5, 6, 7);
    *(f32x4 *)(p + 6 * stride) = __builtin_shufflevector(c2, c2, 4, 5, 6, 7);
    *(f32x4 *)(p + 7 * stride) = __builtin_shufflevector(c3, c3, 4, 5, 6, 7);
}

// p[i + j * stride] = tile[i * pitch + j], for i < rows and j < columns.
static void store_transposed_f32(
    const float *tile, int64_t pitch, float *p, int64_t stride, int64_t rows,
    int64_t columns) {
    int64_t j = 0;
    if (rows > 4) {
        for (; j + 8 <= columns; j += 8) {
            for (int64_t top = 0; top < rows; top += 4) {
                const int64_t i = top + 4 <= rows ? top : rows - 4;  // The last block overlaps.
                store_block_f32(tile + i * pitch + j, pitch, p + i + j * stride, stride);
            }
        }
    } else if (rows == 4 || (rows == stride && rows > 0)) {
        // A short column runs into the next ones, so the last few are left out.
        const int64_t safe = columns - 3 / rows;
        for (; j + 8 <= safe; j += 8) {
            store_block_f32(tile + j, pitch, p + j * stride, stride);
        }
    }
    for (; j < columns; j++) {
        for (int64_t i = 0; i < rows; i++) p[i + j * stride] = tile[i * pitch + j];
    }
}

// Runs if 24 < T0.size[1] and 192 < T0.size[1].
static int32_t rows_tasks(
    const float *restrict T0, float *restrict T7, int64_t i0, int64_t i1, int64_t begin,
    int64_t end, char *restrict scratch) {
    float *const T4_row = (float *)scratch;
    const bool stream = 0x1000000 < i0 * (i1 * 4) && ((i1 & 31) == 0 || 1024 <= i1);
    for (int64_t i = begin; i < end; i++) {
        f32x8 t1_acc[4];
        t1_acc[0] = t1_acc[1] = t1_acc[2] = t1_acc[3] = splat_f32x8(-INFINITY);
        const int64_t row = i * i1;
        int64_t j = 0;
        for (; j <= i1 - 32; j += 32) {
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
        for (int64_t block = 0; block < i1; block += 256) {
            const int64_t next_block = block + 256;
            const int64_t j_stop = min_i64(next_block, i1);
            for (j = block; j <= j_stop - 32; j += 32) {
                #pragma GCC unroll 4
                for (int64_t u = 0; u < 4; u++) {
                    const int64_t offset = j + u * 8;
                    __builtin_prefetch(&T0[row_1 + offset]);
                    const f32x8 t4 = exp_nonpositive_f32x8(load_f32x8(&T0[row + offset]) - t1);
                    t5_acc += t4;  // test_goldens.py:25
                    store_f32x8(&T4_row[offset], t4);  // test_goldens.py:24
                }
            }
            for (; j < j_stop; j += 8) {
                const int64_t count = min_i64(j_stop - j, 8);
                const mask8 in_range = first_of_8(count);
                const f32x8 t4 = exp_nonpositive_f32x8(load_first_f32x8(&T0[row + j], count) - t1);
                t5_acc += select_f32x8(in_range, t4, splat_f32x8(0.0f));
                store_f32x8(&T4_row[j], t4);
            }
            if (next_block < i1) {
                const f32x8 v2 = lost_in_sum_f32x8(t5_total, t5_acc);
                t5_total += t5_acc;  // test_goldens.py:25
                t5_acc = v2;
            }
        }
        const float t5 = sum_of_lanes_f32x8(t5_total + t5_acc);
        for (j = 0; j <= i1 - 32; j += 32) {
            f32x8 T7_out[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                T7_out[u] = load_f32x8(&T4_row[j + u * 8]) / t5;
            }
            store_4_f32x8(&T7[row + j], T7_out, stream);
        }
        for (; j < i1; j += 8) {
            const int64_t count = min_i64(i1 - j, 8);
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

// Runs if 24 < T0.size[1] and T0.size[1] <= 192.
static int32_t row_bands_tasks(
    const float *restrict T0, float *restrict T7, int64_t i0, int64_t i1, int64_t begin,
    int64_t end, char *restrict scratch) {
    float *const T4_row = (float *)scratch;
    const int64_t v0 = max_i64(ceil_div(i1 + 7, 8) * 8, 8);
    for (int64_t band = begin; band < end; band++) {
        const int64_t i_start = band * 4;
        const int64_t i_stop = min_i64(i_start + 4, i0);
        const int64_t last = i_stop - 1;
        const int64_t v1 = band * v0 * 4;
        int64_t i[4];
        f32x8 t1_acc[4];
        int64_t row[4];
        #pragma GCC unroll 4
        for (int64_t u = 0; u < 4; u++) {
            i[u] = min_i64(i_start + u, last);
            t1_acc[u] = splat_f32x8(-INFINITY);
            row[u] = i[u] * i1;
        }
        int64_t j = 0;
        for (; j <= i1 - 8; j += 8) {
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                // test_goldens.py:24
                t1_acc[u] = running_max_f32x8(t1_acc[u], load_f32x8(&T0[row[u] + j]));
            }
        }
        if (j < i1) {
            const int64_t count = i1 - j;
            const mask8 in_range = first_of_8(count);
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const f32x8 t0 = load_first_f32x8(&T0[row[u] + j], count);
                const f32x8 v2 = select_f32x8(in_range, t0, splat_f32x8(-INFINITY));
                t1_acc[u] = running_max_f32x8(t1_acc[u], v2);
            }
        }
        float t1[4];
        f32x8 t5_acc[4];
        int64_t row_1[4];
        #pragma GCC unroll 4
        for (int64_t u = 0; u < 4; u++) {
            t1[u] = max_of_lanes_f32x8(t1_acc[u]);
            t5_acc[u] = splat_f32x8(0.0f);
            row_1[u] = i[u] * v0 - v1;
        }
        for (j = 0; j <= i1 - 8; j += 8) {
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const f32x8 t4 = exp_nonpositive_f32x8(load_f32x8(&T0[row[u] + j]) - t1[u]);
                t5_acc[u] += t4;  // test_goldens.py:25
                store_f32x8(&T4_row[row_1[u] + j], t4);  // test_goldens.py:24
            }
        }
        if (j < i1) {
            const int64_t count = i1 - j;
            const mask8 in_range = first_of_8(count);
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const f32x8 t4 = exp_nonpositive_f32x8(load_first_f32x8(&T0[row[u] + j], count) - t1[u]);
                t5_acc[u] += select_f32x8(in_range, t4, splat_f32x8(0.0f));
                store_f32x8(&T4_row[row_1[u] + j], t4);
            }
        }
        float t5[4];
        #pragma GCC unroll 4
        for (int64_t u = 0; u < 4; u++) {
            t5[u] = sum_of_lanes_f32x8(t5_acc[u]);  // test_goldens.py:25
        }
        for (j = 0; j <= i1 - 8; j += 8) {
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                store_f32x8(&T7[row[u] + j], load_f32x8(&T4_row[row_1[u] + j]) / t5[u]);
            }
        }
        if (j < i1) {
            const int64_t count = i1 - j;
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const f32x8 t7 = load_first_f32x8(&T4_row[row_1[u] + j], count) / t5[u];
                store_first_f32x8(&T7[row[u] + j], t7, count);
            }
        }
    }
    return 0;
}

int32_t row_bands(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    return row_bands_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, begin, end, scratch);
}

// Runs if T0.size[1] <= 24.
static int32_t short_rows_tasks(
    const float *restrict T0, float *restrict T7, int64_t i0, int64_t i1, int64_t pitch,
    int64_t begin, int64_t end, char *restrict scratch) {
    float *const T4_row = (float *)scratch;
    const int64_t v0 = ceil_div((i1 * 8 + 7) * 4, 16) * 64;
    float *const T0_tile = (float *)(scratch + v0);
    float *const T7_tile = (float *)(scratch + (v0 + ceil_div(max_i64(i1, 4) * pitch, 16) * 64));
    const int64_t v1 = ceil_div(ceil_div(1024, max_i64(i1, 1)), 32) * 32;
    const int64_t tile_size = max_i64(v1, 32);
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * tile_size;
        const int64_t corner = i_start * i1;
        const int64_t i_stop = min_i64(tile_size + i_start, i0);
        const int64_t width = i_stop - i_start;
        load_transposed_f32(T0_tile, pitch, &T0[corner], i1, i1, width);
        int64_t i = i_start;
        for (; i <= i_stop - 32; i += 32) {
            f32x8 t1_acc[4];
            int64_t offset[4];
            int64_t offset_1[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                t1_acc[u] = splat_f32x8(-INFINITY);
                offset[u] = u * 8;
                offset_1[u] = i + offset[u];
            }
            for (int64_t j = 0; j < i1; j++) {
                #pragma GCC unroll 4
                for (int64_t u = 0; u < 4; u++) {
                    const f32x8 t0 = load_f32x8(&T0_tile[j * pitch - i_start + offset_1[u]]);
                    t1_acc[u] = running_max_f32x8(t1_acc[u], t0);  // test_goldens.py:24
                }
            }
            f32x8 t1[4];
            f32x8 t5_acc[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                t1[u] = t1_acc[u];
                t5_acc[u] = splat_f32x8(0.0f);
            }
            for (int64_t j = 0; j < i1; j++) {
                #pragma GCC unroll 4
                for (int64_t u = 0; u < 4; u++) {
                    const f32x8 t3 = load_f32x8(&T0_tile[j * pitch - i_start + offset_1[u]]) - t1[u];
                    const f32x8 t4 = exp_nonpositive_f32x8(t3);
                    t5_acc[u] += t4;  // test_goldens.py:25
                    store_f32x8(&T4_row[j * 32 + offset[u]], t4);  // test_goldens.py:24
                }
            }
            f32x8 t5[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                t5[u] = t5_acc[u];  // test_goldens.py:25
            }
            for (int64_t j = 0; j < i1; j++) {
                #pragma GCC unroll 4
                for (int64_t u = 0; u < 4; u++) {
                    const f32x8 t7 = load_f32x8(&T4_row[j * 32 + offset[u]]) / t5[u];
                    store_f32x8(&T7_tile[j * pitch - i_start + offset_1[u]], t7);
                }
            }
        }
        for (; i < i_stop; i += 8) {
            f32x8 t1_acc = splat_f32x8(-INFINITY);
            for (int64_t j = 0; j < i1; j++) {
                t1_acc = running_max_f32x8(t1_acc, load_f32x8(&T0_tile[j * pitch - i_start + i]));
            }
            const f32x8 t1 = t1_acc;
            f32x8 t5_acc = splat_f32x8(0.0f);
            for (int64_t j = 0; j < i1; j++) {
                const f32x8 t4 = exp_nonpositive_f32x8(load_f32x8(&T0_tile[j * pitch - i_start + i]) - t1);
                t5_acc += t4;
                store_f32x8(&T4_row[j * 32], t4);
            }
            const f32x8 t5 = t5_acc;
            for (int64_t j = 0; j < i1; j++) {
                store_f32x8(&T7_tile[j * pitch - i_start + i], load_f32x8(&T4_row[j * 32]) / t5);
            }
        }
        store_transposed_f32(T7_tile, pitch, &T7[corner], i1, i1, width);
    }
    return 0;
}

int32_t short_rows(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    return short_rows_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, arguments[4].integer, begin, end, scratch);
}
