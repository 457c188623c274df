// Every kernel calls its entry points by the same few names, so the linker gets these.
#define elements first_kernel1_elements
#define short_rows first_kernel1_short_rows

// A pointwise kernel: (T0) -> (T1)

#include <stdbool.h>
#include <stdint.h>

typedef union fuser_argument { void *pointer; int64_t integer; double real; } fuser_argument;
#define INLINE static inline __attribute__((always_inline))
typedef double f64x2 __attribute__((vector_size(16), aligned(8)));

INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return b == 0 ? 0 : a / b + (a % b > 0);
}

INLINE int64_t max_i64(int64_t a, int64_t b) {
    return b < a ? a : b;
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

INLINE f64x2 load_strided_f64x2(const double *p, int64_t stride) {
    return (f64x2){p[0 * stride], p[1 * stride]};
}

INLINE void store_f64x2(double *p, f64x2 x) {
    *(f64x2 *)p = x;
}

INLINE f64x2 load_strided_first_f64x2(const double *p, int64_t stride, int64_t count) {
    f64x2 v = {0};
    for (int k = 0; k < count; k++) {
        v[k] = p[k * stride];
    }
    return v;
}

INLINE void store_first_f64x2(double *p, f64x2 x, int64_t count) {
    if (count == 2) {
        *(f64x2 *)p = x;
    }
    if (count & 1) {
        *p = x[0];
    }
}

INLINE void store_strided_f64x2(double *p, f64x2 x, int64_t stride) {
#pragma GCC unroll 2
    for (int k = 0; k < 2; k++) {
        p[k * stride] = x[k];
    }
}

INLINE void store_strided_first_f64x2(double *p, f64x2 x, int64_t stride, int64_t count) {
    for (int k = 0; k < count; k++) {
        p[k * stride] = x[k];
    }
}

// Runs if 1 < T0.size[1].
static int32_t elements_tasks(
    const double *restrict T0, double *restrict T1, int64_t i0, int64_t i1,
    int64_t T0_stride0, int64_t T0_stride1, double s2, int64_t begin, int64_t end) {
    const int64_t tiles = ceil_div(i1, 4096);
    const int64_t band_size = ceil_div(4096, max_i64(i1, 1));
    const bool stream = 0x1000000 < i0 * i1 * 8;
    for (int64_t task = begin; task < end; task++) {
        const int64_t band = div_i64(task, tiles);
        const int64_t tile = mod_i64(task, tiles);
        const int64_t i_start = band * band_size;
        const int64_t i_stop = min_i64(band_size + i_start, i0);
        const int64_t j_start = tile * 4096;
        const int64_t j_stop = min_i64(j_start + 4096, i1);
        for (int64_t i = i_start; i < i_stop; i++) {
            const int64_t row = i * T0_stride0;
            const int64_t row_1 = i * i1;
            int64_t j = j_start;
            for (; j + 2 <= j_stop; j += 2) {
                // scale.py:3
                const f64x2 t1 = load_strided_f64x2(&T0[row + j * T0_stride1], T0_stride1) * s2;
                store_f64x2(&T1[row_1 + j], t1);
            }
            if (j < j_stop) {
                const int64_t count = j_stop - j;
                const f64x2 t1 = load_strided_first_f64x2(&T0[row + j * T0_stride1], T0_stride1, count) * s2;
                store_first_f64x2(&T1[row_1 + j], t1, count);
            }
        }
    }
    (void)stream;
    return 0;
}

int32_t elements(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    return elements_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, arguments[4].integer, arguments[5].integer, arguments[6].real,
        begin, end);
}

// Runs if T0.size[1] <= 1.
static int32_t short_rows_tasks(
    const double *restrict T0, double *restrict T1, int64_t i0, int64_t i1,
    int64_t T0_stride0, int64_t T0_stride1, double s2, int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t i_start = tile * 256;
        const int64_t i_stop = min_i64(i_start + 256, i0);
        int64_t i = i_start;
        for (; i + 2 <= i_stop; i += 2) {
            const int64_t offset = i * T0_stride0;
            const int64_t offset_1 = i * i1;
            for (int64_t j = 0; j < i1; j++) {
                const int64_t row = j * T0_stride1;
                // scale.py:3
                store_strided_f64x2(&T1[offset_1 + j], load_strided_f64x2(&T0[offset + row], T0_stride0) * s2, i1);
            }
        }
        if (i < i_stop) {
            const int64_t offset = i * T0_stride0;
            const int64_t count = i_stop - i;
            const int64_t offset_1 = i * i1;
            for (int64_t j = 0; j < i1; j++) {
                const int64_t row = j * T0_stride1;
                const f64x2 t1 = load_strided_first_f64x2(&T0[offset + row], T0_stride0, count) * s2;
                store_strided_first_f64x2(&T1[offset_1 + j], t1, i1, count);
            }
        }
    }
    return 0;
}

int32_t short_rows(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    return short_rows_tasks(
        arguments[0].pointer, arguments[1].pointer, arguments[2].integer,
        arguments[3].integer, arguments[4].integer, arguments[5].integer, arguments[6].real,
        begin, end);
}
