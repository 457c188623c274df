// The address sanitizer does not see what x86's builtins touch. These macros tell it.
#include <stdint.h>

void __asan_loadN(const void *start, uintptr_t bytes);
void __asan_storeN(const void *start, uintptr_t bytes);

// A lane is on if its last byte is negative.
static void check_lanes(void (*check)(const void *, uintptr_t), const char *start,
                        const int8_t *mask, int bytes, int lane) {
    for (int at = 0; at < bytes; at += lane)
        if (mask[at + lane - 1] < 0) check(start + at, lane);
}

#define MASKED(check, builtin, lane, p, mask, ...) ({ \
    __auto_type on = mask; \
    check_lanes(check, p, (const int8_t *)&on, sizeof on, lane); \
    builtin(p, on, ##__VA_ARGS__); })
#define LOAD(...) MASKED(__asan_loadN, __VA_ARGS__)
#define STORE(...) MASKED(__asan_storeN, __VA_ARGS__)

#define __builtin_ia32_maskloadd(...) LOAD(__builtin_ia32_maskloadd, 4, __VA_ARGS__)
#define __builtin_ia32_maskloadq(...) LOAD(__builtin_ia32_maskloadq, 8, __VA_ARGS__)
#define __builtin_ia32_maskloadd256(...) LOAD(__builtin_ia32_maskloadd256, 4, __VA_ARGS__)
#define __builtin_ia32_maskloadq256(...) LOAD(__builtin_ia32_maskloadq256, 8, __VA_ARGS__)
#define __builtin_ia32_maskstored(...) STORE(__builtin_ia32_maskstored, 4, __VA_ARGS__)
#define __builtin_ia32_maskstoreq(...) STORE(__builtin_ia32_maskstoreq, 8, __VA_ARGS__)
#define __builtin_ia32_maskstored256(...) STORE(__builtin_ia32_maskstored256, 4, __VA_ARGS__)
#define __builtin_ia32_maskstoreq256(...) STORE(__builtin_ia32_maskstoreq256, 8, __VA_ARGS__)

#define __builtin_ia32_vbroadcastf128_ps256(p) \
    (__asan_loadN(p, 16), __builtin_ia32_vbroadcastf128_ps256(p))
#define __builtin_ia32_movntdq(p, x) (__asan_storeN(p, 16), __builtin_ia32_movntdq(p, x))
#define __builtin_ia32_movntdq256(p, x) (__asan_storeN(p, 32), __builtin_ia32_movntdq256(p, x))
