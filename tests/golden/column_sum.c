// A two-stage reduction kernel: (T0) -> (T1)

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
typedef float f32x8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t mask8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(4)));
typedef float f32x4 __attribute__((vector_size(16), aligned(4)));
typedef long long llongx4 __attribute__((vector_size(32)));

INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return b == 0 ? 0 : a / b + (a % b > 0);
}

INLINE int64_t div_i64(int64_t a, int64_t b) {
    return b == 0 ? 0 : b == -1 ? -a : a / b;
}

INLINE int64_t mod_i64(int64_t a, int64_t b) {
    return b == 0 || b == -1 ? 0 : a % b;
}

INLINE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE void store_f32x8(float *p, f32x8 x) {
    *(f32x8 *)p = x;
}

INLINE f32x8 splat_f32x8(float x) {
    return (f32x8){x, x, x, x, x, x, x, x};
}

INLINE f32x8 load_f32x8(const float *p) {
    return *(const f32x8 *)p;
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

// What rounding takes from `part` in `total + part`; 0 if that is not finite.
INLINE f32x8 lost_in_sum_f32x8(f32x8 total, f32x8 part) {
    const f32x8 v0 = part - (total + part - total);
    return select_f32x8(v0 - v0 == 0.0f, v0, splat_f32x8(0.0f));
}

INLINE f32x8 swap4_f32x8(f32x8 x) {
    return __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
}

INLINE f32x8 swap2_f32x8(f32x8 x) {
    return __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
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

INLINE f32x8 swap1_f32x8(f32x8 x) {
    return __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6);
}

// The sum of the lanes, taken in pairs.
INLINE float sum_of_lanes_f32x8(f32x8 x) {
    const f32x8 v0 = x + swap4_f32x8(x);
    const f32x8 v1 = v0 + swap2_f32x8(v0);
    return (v1 + swap1_f32x8(v1))[0];
}

// What rounding takes from `part` in `total + part`; 0 if that is not finite.
INLINE float lost_in_sum_f32(float total, float part) {
    const float v0 = part - (total + part - total);
    return v0 - v0 == 0.0f ? v0 : 0.0f;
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

// Runs if not (T0.size[0] <= 16 or T0.size[0] * T0.size[1] <= 4096) and 7 < T0.size[1].
static int32_t chunks_tasks(
    const float *restrict T0, float *restrict T1_partial, int64_t i0, int64_t i1,
    int64_t chunk_size, int64_t begin, int64_t end, char *restrict scratch) {
    float *const T1_acc = (float *)scratch;
    const int64_t tiles = ceil_div(i1, 2048);
    for (int64_t task = begin; task < end; task++) {
        const int64_t chunk = div_i64(task, tiles);
        const int64_t tile = mod_i64(task, tiles);
        const int64_t i_start = tile * 2048;
        const int64_t i_stop = min_i64(i_start + 2048, i1);
        for (int64_t i = i_start; i < i_stop; i += 8) {
            store_f32x8(&T1_acc[i - i_start], splat_f32x8(0.0f));  // test_goldens.py:29
        }
        const int64_t chunk_start = chunk * chunk_size;
        const int64_t chunk_stop = min_i64(chunk_size + chunk_start, i0);
        const int64_t row = chunk * i1;
        for (int64_t block = chunk_start; block < chunk_stop; block += 32) {
            const int64_t next_block = block + 32;
            const int64_t block_stop = min_i64(next_block, chunk_stop);
            for (int64_t band = block; band < block_stop; band += 4) {
                const int64_t next_band = band + 4;
                const int64_t j_stop = min_i64(next_band, block_stop);
                const int64_t whole_stop = j_stop - band == 4 ? i_stop : i_start;
                int64_t i = i_start;
                for (; i <= whole_stop - 8; i += 8) {
                    const int64_t offset = i - i_start;
                    #pragma GCC unroll 4
                    for (int64_t u = 0; u < 4; u++) {
                        const int64_t j = band + u;
                        const int64_t row_1 = j * i1;
                        const f32x8 v0 = load_f32x8(&T1_acc[offset]) + load_f32x8(&T0[i + row_1]);
                        store_f32x8(&T1_acc[offset], v0);
                    }
                }
                for (; i < i_stop; i += 8) {
                    const int64_t offset = i - i_start;
                    const int64_t count = min_i64(i_stop - i, 8);
                    const mask8 in_range = first_of_8(count);
                    for (int64_t j = band; j < j_stop; j++) {
                        const int64_t row_1 = j * i1;
                        const f32x8 t0 = load_first_f32x8(&T0[i + row_1], count);
                        const f32x8 v0 = select_f32x8(in_range, t0, splat_f32x8(0.0f));
                        store_f32x8(&T1_acc[offset], load_f32x8(&T1_acc[offset]) + v0);
                    }
                }
            }
            const bool is_first = block == chunk_start;
            int64_t i = i_start;
            for (; i <= i_stop - 8; i += 8) {
                const int64_t offset = row + i;
                const f32x8 t1 = is_first ? splat_f32x8(0.0f) : load_f32x8(&T1_partial[offset]);
                const int64_t offset_1 = i - i_start;
                const f32x8 v0 = load_f32x8(&T1_acc[offset_1]);
                store_f32x8(&T1_partial[offset], t1 + v0);
                store_f32x8(&T1_acc[offset_1], lost_in_sum_f32x8(t1, v0));
            }
            if (i < i_stop) {
                const int64_t offset = row + i;
                const int64_t count = i_stop - i;
                const f32x8 t1 = is_first ? splat_f32x8(0.0f) : load_first_f32x8(&T1_partial[offset], count);
                const int64_t offset_1 = i - i_start;
                const f32x8 v0 = load_first_f32x8(&T1_acc[offset_1], count);
                store_first_f32x8(&T1_partial[offset], t1 + v0, count);
                store_first_f32x8(&T1_acc[offset_1], lost_in_sum_f32x8(t1, v0), count);
            }
        }
    }
    return 0;
}

int32_t chunks(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    return chunks_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, arguments[4].integer, begin, end, scratch);
}

// Runs if not (T0.size[0] <= 16 or T0.size[0] * T0.size[1] <= 4096) and T0.size[1] <= 7.
static int32_t short_rows_tasks(
    const float *restrict T0, float *restrict T1_partial, int64_t i0, int64_t i1,
    int64_t chunk_size, int64_t begin, int64_t end, char *restrict scratch) {
    float *const T1_acc = (float *)scratch;
    float *const T0_tile = (float *)(scratch + ceil_div(i1 * 8 + 7, 16) * 64);
    const mask8 mask = (i32x8){0, 1, 2, 3, 4, 5, 6, 7} == 0;
    for (int64_t chunk = begin; chunk < end; chunk++) {
        for (int64_t i = 0; i < i1; i++) {
            store_f32x8(&T1_acc[i * 8], splat_f32x8(0.0f));  // test_goldens.py:29
        }
        const int64_t chunk_start = chunk * chunk_size;
        const int64_t chunk_stop = min_i64(chunk_size + chunk_start, i0);
        const int64_t offset = chunk * i1;
        for (int64_t block = chunk_start; block < chunk_stop; block += 256) {
            const int64_t corner = block * i1;
            const int64_t next_block = block + 256;
            const int64_t i_stop = min_i64(next_block, chunk_stop);
            const int64_t width = i_stop - block;
            load_transposed_f32(T0_tile, 272, &T0[corner], i1, i1, width);
            int64_t i = block;
            for (; i <= i_stop - 32; i += 32) {
                int64_t offset_1[4];
                #pragma GCC unroll 4
                for (int64_t u = 0; u < 4; u++) {
                    offset_1[u] = i + u * 8;
                }
                for (int64_t j = 0; j < i1; j++) {
                    const int64_t offset_2 = j * 8;
                    #pragma GCC unroll 4
                    for (int64_t u = 0; u < 4; u++) {
                        const f32x8 t0 = load_f32x8(&T0_tile[j * 272 - block + offset_1[u]]);
                        store_f32x8(&T1_acc[offset_2], load_f32x8(&T1_acc[offset_2]) + t0);
                    }
                }
            }
            for (; i < i_stop; i += 8) {
                const int64_t count = min_i64(i_stop - i, 8);
                const mask8 in_range = first_of_8(count);
                for (int64_t j = 0; j < i1; j++) {
                    const int64_t offset_1 = j * 8;
                    const f32x8 t0 = load_f32x8(&T0_tile[j * 272 - block + i]);
                    const f32x8 v0 = select_f32x8(in_range, t0, splat_f32x8(0.0f));
                    store_f32x8(&T1_acc[offset_1], load_f32x8(&T1_acc[offset_1]) + v0);
                }
            }
            const bool is_first = block == chunk_start;
            for (i = 0; i < i1; i++) {
                const int64_t offset_1 = offset + i;
                const float t1 = is_first ? 0.0f : T1_partial[offset_1];
                const int64_t offset_2 = i * 8;
                const float v0 = sum_of_lanes_f32x8(load_f32x8(&T1_acc[offset_2]));
                const float v1 = lost_in_sum_f32(t1, v0);
                const f32x8 v2 = select_f32x8(mask, splat_f32x8(v1), splat_f32x8(0.0f));
                T1_partial[offset_1] = t1 + v0;
                store_f32x8(&T1_acc[offset_2], v2);
            }
        }
    }
    return 0;
}

int32_t short_rows(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    return short_rows_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, arguments[4].integer, begin, end, scratch);
}

// Runs if not (T0.size[0] <= 16 or T0.size[0] * T0.size[1] <= 4096).
static int32_t combine_tasks(
    const float *restrict T1_partial, float *restrict T1, int64_t i1, int64_t chunks,
    int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * 256;
        const int64_t i_stop = min_i64(i_start + 256, i1);
        int64_t i = i_start;
        for (; i <= i_stop - 32; i += 32) {
            f32x8 t1_total[4];
            f32x8 t1_acc[4];
            int64_t offset[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                t1_total[u] = splat_f32x8(0.0f);
                t1_acc[u] = splat_f32x8(0.0f);
                offset[u] = i + u * 8;
            }
            for (int64_t block = 0; block < chunks; block += 8) {
                const int64_t next_block = block + 8;
                const int64_t j_stop = min_i64(next_block, chunks);
                for (int64_t j = block; j < j_stop; j++) {
                    const int64_t row = j * i1;
                    #pragma GCC unroll 4
                    for (int64_t u = 0; u < 4; u++) {
                        // test_goldens.py:29
                        t1_acc[u] += load_f32x8(&T1_partial[offset[u] + row]);
                    }
                }
                if (next_block < chunks) {
                    #pragma GCC unroll 4
                    for (int64_t u = 0; u < 4; u++) {
                        const f32x8 v0 = lost_in_sum_f32x8(t1_total[u], t1_acc[u]);
                        t1_total[u] += t1_acc[u];
                        t1_acc[u] = v0;
                    }
                }
            }
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const f32x8 t1 = t1_total[u] + t1_acc[u];
                store_f32x8(&T1[offset[u]], t1);
            }
        }
        for (; i < i_stop; i += 8) {
            f32x8 t1_total = splat_f32x8(0.0f);
            f32x8 t1_acc = splat_f32x8(0.0f);
            const int64_t count = min_i64(i_stop - i, 8);
            for (int64_t block = 0; block < chunks; block += 8) {
                const int64_t next_block = block + 8;
                const int64_t j_stop = min_i64(next_block, chunks);
                for (int64_t j = block; j < j_stop; j++) {
                    const int64_t row = j * i1;
                    t1_acc += load_first_f32x8(&T1_partial[i + row], count);
                }
                if (next_block < chunks) {
                    const f32x8 v0 = lost_in_sum_f32x8(t1_total, t1_acc);
                    t1_total += t1_acc;
                    t1_acc = v0;
                }
            }
            const f32x8 t1 = t1_total + t1_acc;
            store_first_f32x8(&T1[i], t1, count);
        }
    }
    return 0;
}

int32_t combine(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    return combine_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, begin, end);
}

// Runs if T0.size[0] <= 16 or T0.size[0] * T0.size[1] <= 4096.
static int32_t columns_tasks(
    const float *restrict T0, float *restrict T1, int64_t i0, int64_t i1, int64_t begin,
    int64_t end) {
    const bool stream = 0x1000000 < i1 * 4;
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * 256;
        const int64_t i_stop = min_i64(i_start + 256, i1);
        int64_t i = i_start;
        for (; i <= i_stop - 32; i += 32) {
            f32x8 T1_out[4];
            f32x8 t1_total[4];
            f32x8 t1_acc[4];
            int64_t offset[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                t1_total[u] = splat_f32x8(0.0f);
                t1_acc[u] = splat_f32x8(0.0f);
                offset[u] = i + u * 8;
            }
            for (int64_t block = 0; block < i0; block += 32) {
                const int64_t next_block = block + 32;
                const int64_t j_stop = min_i64(next_block, i0);
                for (int64_t j = block; j < j_stop; j++) {
                    const int64_t row = j * i1;
                    #pragma GCC unroll 4
                    for (int64_t u = 0; u < 4; u++) {
                        t1_acc[u] += load_f32x8(&T0[offset[u] + row]);  // test_goldens.py:29
                    }
                }
                if (next_block < i0) {
                    #pragma GCC unroll 4
                    for (int64_t u = 0; u < 4; u++) {
                        const f32x8 v0 = lost_in_sum_f32x8(t1_total[u], t1_acc[u]);
                        t1_total[u] += t1_acc[u];
                        t1_acc[u] = v0;
                    }
                }
            }
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const f32x8 t1 = t1_total[u] + t1_acc[u];
                T1_out[u] = t1;
            }
            store_4_f32x8(&T1[i], T1_out, stream);
        }
        for (; i < i_stop; i += 8) {
            f32x8 t1_total = splat_f32x8(0.0f);
            f32x8 t1_acc = splat_f32x8(0.0f);
            const int64_t count = min_i64(i_stop - i, 8);
            for (int64_t block = 0; block < i0; block += 32) {
                const int64_t next_block = block + 32;
                const int64_t j_stop = min_i64(next_block, i0);
                for (int64_t j = block; j < j_stop; j++) {
                    const int64_t row = j * i1;
                    t1_acc += load_first_f32x8(&T0[i + row], count);
                }
                if (next_block < i0) {
                    const f32x8 v0 = lost_in_sum_f32x8(t1_total, t1_acc);
                    t1_total += t1_acc;
                    t1_acc = v0;
                }
            }
            const f32x8 t1 = t1_total + t1_acc;
            store_first_f32x8(&T1[i], t1, count);
        }
    }
    __builtin_ia32_sfence();  // Streaming stores are not ordered with others.
    return 0;
}

int32_t columns(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    return columns_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, begin, end);
}
