// Which instruction sets an x86 CPU runs. In a build by zig, __builtin_cpu_supports always says no.
#pragma once

#include <cpuid.h>
#include <stdbool.h>

typedef enum { ISA_SSE2 = 1, ISA_AVX2, ISA_AVX512 } Isa;

static inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static inline Isa ask_for_isa(void) {
    unsigned a, b, c, d, basic = 0, extended = 0, saved = 0;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid_count(7, 0, &a, &extended, &c, &d);
    // The registers that the system keeps across a switch of threads.
    enum { YMM = 0x06, ZMM = 0xe6 };
    if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, YMM) || !has_all(basic, bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(extended, bit_AVX2 | bit_BMI | bit_BMI2))
        return ISA_SSE2;
    const unsigned avx512 = bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
    return has_all(saved, ZMM) && has_all(extended, avx512) ? ISA_AVX512 : ISA_AVX2;
}

// In a virtual machine, asking takes many microseconds.
static inline Isa best_isa(void) {
    static _Atomic int known;
    if (!known) known = ask_for_isa();
    return (Isa)known;
}
