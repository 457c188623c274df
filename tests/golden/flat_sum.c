// A pointwise kernel: (T0, T1) -> (T4)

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
typedef long long llongx4 __attribute__((vector_size(32)));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(4)));
typedef int32_t mask8 __attribute__((vector_size(32), aligned(4)));

INLINE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE f32x8 load_f32x8(const float *p) {
    return *(const f32x8 *)p;
}

INLINE void store_streaming_f32x8(float *p, f32x8 x) {
#ifdef __clang__
    __builtin_nontemporal_store((llongx4)x, (llongx4 *)p);
#else
    __builtin_ia32_movntdq256((llongx4 *)p, (llongx4)x);
#endif
}

INLINE void store_f32x8(float *p, f32x8 x) {
    *(f32x8 *)p = x;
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

static int32_t elements_tasks(
    const float *restrict T0, const float *restrict T1, float *restrict T4, int64_t i3,
    int64_t i4, int64_t begin, int64_t end) {
    const int64_t v0 = i3 * i4;
    const bool stream = 0x1000000 < v0 * 4;
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * 4096;
        const int64_t i_stop = min_i64(i_start + 4096, v0);
        int64_t i = i_start;
        for (; i <= i_stop - 32; i += 32) {
            f32x8 T4_out[4];
            #pragma GCC unroll 4
            for (int64_t u = 0; u < 4; u++) {
                const int64_t offset = i + u * 8;
                // test_goldens.py:20
                T4_out[u] = load_f32x8(&T0[offset]) + load_f32x8(&T1[offset]);
            }
            store_4_f32x8(&T4[i], T4_out, stream);
        }
        for (; i < i_stop; i += 8) {
            const int64_t count = min_i64(i_stop - i, 8);
            const f32x8 t4 = load_first_f32x8(&T0[i], count) + load_first_f32x8(&T1[i], count);
            store_first_f32x8(&T4[i], t4, count);
        }
    }
    __builtin_ia32_sfence();  // Streaming stores are not ordered with others.
    return 0;
}

int32_t elements(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    return elements_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].pointer,
        arguments[3].integer, arguments[4].integer, begin, end);
}
