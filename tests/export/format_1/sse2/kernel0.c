// Every kernel calls its entry points by the same few names, so the linker gets these.
#define elements first_kernel0_elements

// A pointwise kernel: (T0) -> (T1)

#include <stdbool.h>
#include <stdint.h>

typedef union fuser_argument { void *pointer; int64_t integer; double real; } fuser_argument;
#define INLINE static inline __attribute__((always_inline))
typedef double f64x2 __attribute__((vector_size(16), aligned(8)));
typedef long long llongx2 __attribute__((vector_size(16)));
typedef uint64_t u64x2 __attribute__((vector_size(16), aligned(8)));

INLINE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE void store_streaming_f64x2(double *p, f64x2 x, bool stream) {
    if (stream && (uintptr_t)p % 16 == 0) {
#ifdef __clang__
        __builtin_nontemporal_store((llongx2)x, (llongx2 *)p);
#else
        __builtin_ia32_movntdq((llongx2 *)p, (llongx2)x);
#endif
    } else {
        *(f64x2 *)p = x;
    }
}

INLINE f64x2 load_f64x2(const double *p) {
    return *(const f64x2 *)p;
}

INLINE void store_first_f64x2(double *p, f64x2 x, int64_t count) {
    if (count == 2) {
        *(f64x2 *)p = x;
    }
    if (count & 1) {
        *p = x[0];
    }
}

// Read 1 to 16 bytes, in pieces that may overlap.
INLINE u64x2 read_bytes(const void *memory, int64_t count, int64_t size) {
    const uint8_t *p = memory;
    const int64_t n = count * size;
    uint64_t first = 0, last = 0;
    if (n > 8) {
        __builtin_memcpy(&first, p, 8);
        __builtin_memcpy(&last, p + n - 8, 8);
        return (u64x2){first, last >> 8 * (16 - n)};
    }
    if (n >= 4 || size >= 4) {
        __builtin_memcpy(&first, p, 4);
        __builtin_memcpy(&last, p + n - 4, 4);
        return (u64x2){first | last << 8 * (n - 4), 0};
    }
    return (u64x2){p[0] | p[n / 2] << 8 * (n / 2) | p[n - 1] << 8 * (n - 1), 0};
}

INLINE f64x2 load_first_f64x2(const double *p, int64_t count) {
    return (f64x2)read_bytes(p, count, sizeof *p);
}

static int32_t elements_tasks(
    const double *restrict T0, double *restrict T1, int64_t i0, int64_t i1, double s2,
    int64_t begin, int64_t end) {
    const int64_t v0 = i0 * i1;
    const bool stream = 0x1000000 < v0 * 8;
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * 4096;
        const int64_t i_stop = min_i64(i_start + 4096, v0);
        int64_t i = i_start;
        for (; i + 2 <= i_stop; i += 2) {
            store_streaming_f64x2(&T1[i], load_f64x2(&T0[i]) * s2, stream);  // scale.py:3
        }
        if (i < i_stop) {
            const int64_t count = i_stop - i;
            store_first_f64x2(&T1[i], load_first_f64x2(&T0[i], count) * s2, count);
        }
    }
    __builtin_ia32_sfence();  // Streaming stores are not ordered with others.
    return 0;
}

int32_t elements(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    return elements_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, arguments[4].real, begin, end);
}
