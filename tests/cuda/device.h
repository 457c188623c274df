// What CUDA gives a kernel, for a host compiler. The emulator includes this before the source.

struct dim3 { unsigned x, y, z; };
struct Place { dim3 thread, block, threads, blocks; };

extern "C" {
Place emulated_place() __attribute__((const));
void emulated_barrier(int line);
unsigned long long emulated_shuffle(unsigned mask, unsigned long long bits, int source, int line);
}

#define threadIdx (emulated_place().thread)
#define blockIdx (emulated_place().block)
#define blockDim (emulated_place().threads)
#define gridDim (emulated_place().blocks)
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulated_barrier(__LINE__)
#define __shfl_xor_sync(mask, x, distance) shuffled(mask, x, lane_id() ^ (distance), __LINE__)
#define __shfl_up_sync(mask, x, distance, width) \
    shuffled(mask, x, lane_id() % (width) < (distance) ? lane_id() : lane_id() - (distance), __LINE__)

static inline unsigned lane_id() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

template <typename T> static T shuffled(unsigned mask, T x, int source, int line) {
    union { unsigned long long bits; T value; } both = {0};
    both.value = x;
    both.bits = emulated_shuffle(mask, both.bits, source, line);
    return both.value;
}

#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
extern "C" {
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(lgamma) UNARY(cbrt)
UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan)
BINARY(fmod) BINARY(pow) BINARY(nextafter) BINARY(hypot)
float fmaf(float, float, float);
double fma(double, double, double);
}

// Each parameter is the start of its 8 bytes, as the driver has it.
template <typename... T> static void unpack(void (*kernel)(T...), const long long *arguments) {
    struct InOrder { InOrder(void (*kernel)(T...), T... values) { kernel(values...); } };
    InOrder{kernel, *(const T *)arguments++...};
}
#define ENTRY(kernel) \
    extern "C" void enter_##kernel(const long long *arguments) { unpack(kernel, arguments); }
