// The AVX-512 builtins that kernels use, in plain C, after the pseudocode in Intel's manual.
// With these, source written for AVX-512 runs on a CPU that has only AVX2 and F16C.
#include <stdint.h>

#define LANES(v) (int)(sizeof(v) / sizeof((v)[0]))
#define EXPECT(condition) ((condition) ? (void)0 : __builtin_trap())

// Lane j is `value` where bit j of k is set, and lane j of `rest` elsewhere.
#define MASKED(rest, k, value) ({ \
    __auto_type r_ = (rest); \
    const uint64_t k_ = (k); \
    for (int j = 0; j < LANES(r_); j++) if (k_ >> j & 1) r_[j] = (value); \
    r_; })
// The same for an instruction with a rounding operand, where 4 means "as MXCSR says".
#define ROUNDED(rest, k, mode, value) (EXPECT((mode) == 4), MASKED(rest, k, value))
#define LIBM(name, x, ...) \
    _Generic((x), float: __builtin_##name##f((x), ##__VA_ARGS__), \
                  double: __builtin_##name((x), ##__VA_ARGS__))

#define MIN(a, b, rest, k, mode) ROUNDED(rest, k, mode, a[j] < b[j] ? a[j] : b[j])
#define MAX(a, b, rest, k, mode) ROUNDED(rest, k, mode, a[j] > b[j] ? a[j] : b[j])
#define SQRT(a, rest, k, mode) ROUNDED(rest, k, mode, LIBM(sqrt, a[j]))
#define FMA(a, b, c, k, mode) ROUNDED(a, k, mode, LIBM(fma, a[j], b[j], c[j]))
#define SCALEF(a, b, rest, k) MASKED(rest, k, LIBM(ldexp, a[j], (int)__builtin_floor((b)[j])))
// Bits 7 to 4 of the immediate are the fraction bits to keep, and bit 2 would defer to MXCSR.
#define RNDSCALE(a, imm, rest, k, mode) (EXPECT(((imm) & 0xf4) == 0), ROUNDED(rest, k, mode, \
    (imm) % 4 == 0 ? LIBM(rint, a[j]) : (imm) % 4 == 1 ? LIBM(floor, a[j]) : \
    (imm) % 4 == 2 ? LIBM(ceil, a[j]) : LIBM(trunc, a[j])))
#define SIGNS(size, v) ({ \
    uint64_t k_ = 0; \
    _Static_assert(sizeof(v) == 64 && sizeof((v)[0]) == size, "wrong vector"); \
    for (int j = 0; j < LANES(v); j++) k_ |= (uint64_t)((v)[j] < 0) << j; \
    k_; })
#define LOAD(T, bits, p, rest, k) (EXPECT(8 * sizeof(rest) == bits && sizeof((rest)[0]) == sizeof(T)), \
    MASKED(rest, k, ((const T *)(p))[j]))
#define STORE(T, bits, p, v, k) ({ \
    const uint64_t k_ = (k); \
    EXPECT(8 * sizeof(v) == bits && sizeof((v)[0]) == sizeof(T)); \
    for (int j = 0; j < LANES(v); j++) if (k_ >> j & 1) ((T *)(p))[j] = (v)[j]; })

typedef short model_shorts __attribute__((vector_size(16)));
typedef long long model_words __attribute__((vector_size(64)));
typedef float model_floats __attribute__((vector_size(16)));

static inline float model_from_half(short bits) {
    model_floats result;
    __asm__("vcvtph2ps %1, %0" : "=x"(result) : "x"((model_shorts){bits}));
    return result[0];
}

#define __builtin_ia32_minps512_mask MIN
#define __builtin_ia32_minpd512_mask MIN
#define __builtin_ia32_maxps512_mask MAX
#define __builtin_ia32_maxpd512_mask MAX
#define __builtin_ia32_sqrtps512_mask SQRT
#define __builtin_ia32_sqrtpd512_mask SQRT
#define __builtin_ia32_minps512(a, b, mode) MIN(a, b, a, -1, mode)
#define __builtin_ia32_minpd512(a, b, mode) MIN(a, b, a, -1, mode)
#define __builtin_ia32_maxps512(a, b, mode) MAX(a, b, a, -1, mode)
#define __builtin_ia32_maxpd512(a, b, mode) MAX(a, b, a, -1, mode)
#define __builtin_ia32_sqrtps512(a, mode) SQRT(a, a, -1, mode)
#define __builtin_ia32_sqrtpd512(a, mode) SQRT(a, a, -1, mode)
#define __builtin_ia32_vfmaddps512_mask FMA
#define __builtin_ia32_vfmaddpd512_mask FMA
#define __builtin_ia32_rndscaleps_mask RNDSCALE
#define __builtin_ia32_rndscalepd_mask RNDSCALE
#define __builtin_ia32_scalefps256_mask SCALEF
#define __builtin_ia32_scalefps512_mask(a, b, rest, k, mode) (EXPECT(mode == 4), SCALEF(a, b, rest, k))
#define __builtin_ia32_scalefpd512_mask __builtin_ia32_scalefps512_mask
#define __builtin_ia32_cvtd2mask512(v) SIGNS(4, v)
#define __builtin_ia32_cvtq2mask512(v) SIGNS(8, v)
#define __builtin_ia32_cvttps2dq512_mask(a, rest, k, mode) \
    ROUNDED(rest, k, mode, __builtin_fabsf(a[j]) < 0x1p31f ? (int32_t)a[j] : INT32_MIN)
#define __builtin_ia32_vcvtph2ps512_mask(a, rest, k, mode) \
    ROUNDED(rest, k, mode, model_from_half((a)[j]))
#define __builtin_ia32_vcvtps2ph512_mask(a, imm, rest, k) \
    MASKED(rest, k, __builtin_ia32_vcvtps2ph((model_floats){a[j]}, imm)[0])
#define __builtin_ia32_pmovdb512_mask(a, rest, k) MASKED(rest, k, (char)(a)[j])
#define __builtin_ia32_pmuludq512_mask(a, b, rest, k) \
    MASKED(rest, k, (uint64_t)(uint32_t)(a)[2 * j] * (uint32_t)(b)[2 * j])
#define __builtin_ia32_pmuludq512(a, b) __builtin_ia32_pmuludq512_mask(a, b, (model_words){0}, -1)
#define __builtin_ia32_movntdq512(p, v) (EXPECT((uintptr_t)(p) % 64 == 0), *(p) = (v))
#define __builtin_ia32_loaddquqi128_mask(...) LOAD(int8_t, 128, __VA_ARGS__)
#define __builtin_ia32_storedquqi128_mask(...) STORE(int8_t, 128, __VA_ARGS__)
#define __builtin_ia32_loaddquhi128_mask(...) LOAD(int16_t, 128, __VA_ARGS__)
#define __builtin_ia32_storedquhi128_mask(...) STORE(int16_t, 128, __VA_ARGS__)
#define __builtin_ia32_loaddquhi256_mask(...) LOAD(int16_t, 256, __VA_ARGS__)
#define __builtin_ia32_storedquhi256_mask(...) STORE(int16_t, 256, __VA_ARGS__)
#define __builtin_ia32_loaddqusi256_mask(...) LOAD(int32_t, 256, __VA_ARGS__)
#define __builtin_ia32_storedqusi256_mask(...) STORE(int32_t, 256, __VA_ARGS__)
#define __builtin_ia32_loaddqusi512_mask(...) LOAD(int32_t, 512, __VA_ARGS__)
#define __builtin_ia32_storedqusi512_mask(...) STORE(int32_t, 512, __VA_ARGS__)
#define __builtin_ia32_loaddqudi512_mask(...) LOAD(int64_t, 512, __VA_ARGS__)
#define __builtin_ia32_storedqudi512_mask(...) STORE(int64_t, 512, __VA_ARGS__)
