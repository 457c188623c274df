// The greatest error of float32 kernels, against libm in double. See exhaustive.py.
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 2048 };

typedef int32_t Kernel(void *const *arguments, int64_t begin, int64_t end, void *scratch);
typedef struct { double ulps, input; } Worst;

double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// In units of the spacing of floats at the exact value. A wrong sign or special value is infinite.
static inline double error_in_ulps(float found, double exact) {
    if (isnan(exact) || isnan(found)) return isnan(exact) && isnan(found) ? 0 : INFINITY;
    if (!signbit(found) != !signbit(exact)) return INFINITY;
    if (isinf(found) && found == (float)exact) return 0;
    uint64_t bits;
    memcpy(&bits, &exact, sizeof bits);
    int64_t exponent = (int64_t)(bits >> 52 & 2047) - 1023;
    exponent = exponent < -126 ? -126 : exponent > 127 ? 127 : exponent;
    bits = (uint64_t)(1023 + 23 - exponent) << 52;
    double per_ulp;
    memcpy(&per_ulp, &bits, sizeof per_ulp);
    return fabs((isinf(found) ? copysign(0x1p128, found) : found) - exact) * per_ulp;
}

// Most blocks pass this quick test, since most floats are tiny or huge.
static int correctly_rounded(const float *found, const double *exact) {
    uint32_t differences = 0;
    for (int i = 0; i < 2 * BLOCK; i++) {
        union { float value; uint32_t bits; } a = {found[i]}, b = {exact[i]};
        uint32_t both_nan = (a.value != a.value) & (b.value != b.value);
        differences |= (a.bits ^ b.bits) & (both_nan - 1);
    }
    return !differences;
}

// Try every `step`-th size with both signs. `parity` is 1 for an even function, -1 for an odd one
// and otherwise 0; it saves half the calls of `reference`.
void measure(Kernel *const *kernels, Worst *worst, int count, double (*reference)(double),
             int parity, uint32_t step) {
    float inputs[2 * BLOCK], found[2 * BLOCK];
    double exact[2 * BLOCK];
    void *arguments[] = {inputs, found};
    for (uint64_t first = 0; first < 1ull << 31; first += (uint64_t)BLOCK * step) {
        for (int i = 0; i < BLOCK; i++) {
            uint32_t bits = first + (uint64_t)i * step;
            memcpy(&inputs[i], &bits, sizeof bits);
            inputs[BLOCK + i] = -inputs[i];
            exact[i] = reference(inputs[i]);
            exact[BLOCK + i] = parity ? parity * exact[i] : reference(-inputs[i]);
        }
        for (int k = 0; k < count; k++) {
            kernels[k](arguments, 0, 2 * BLOCK, 0);
            if (worst[k].ulps >= 0.5 && correctly_rounded(found, exact)) continue;
            for (int i = 0; i < 2 * BLOCK; i++) {
                double ulps = error_in_ulps(found[i], exact[i]);
                if (ulps > worst[k].ulps) worst[k] = (Worst){ulps, inputs[i]};
            }
        }
    }
}
