// What CUDA gives a kernel, for a host compiler. The emulator includes this before the source.

struct dim3 { unsigned x, y, z; };
struct Place { dim3 thread, block, threads, blocks; unsigned cluster; };

extern "C" {
Place emulated_place() __attribute__((const));
char (*emulated_scratch())[] __attribute__((const));
void emulated_barrier(int line);
void emulated_cluster_barrier(bool waits, int line);
void *__cluster_map_shared_rank(const void *p, unsigned rank);
void emulated_copy(unsigned place, const void *source, int bytes);
void emulated_commit();
void emulated_wait(int groups_left);
float emulated_error(double exact, float bound);
unsigned long long emulated_shuffle(unsigned mask, unsigned long long bits, int source, int line);
}

#define threadIdx (emulated_place().thread)
#define blockIdx (emulated_place().block)
#define blockDim (emulated_place().threads)
#define gridDim (emulated_place().blocks)
#define scratch (*emulated_scratch())
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulated_barrier(__LINE__)
#define __shfl_xor_sync(mask, x, distance) shuffled(mask, x, lane_id() ^ (distance), __LINE__)
#define __shfl_up_sync(mask, x, distance, width) \
    shuffled(mask, x, lane_id() % (width) < (distance) ? lane_id() : lane_id() - (distance), __LINE__)

#define __cluster_barrier_arrive() emulated_cluster_barrier(false, __LINE__)
#define __cluster_barrier_wait() emulated_cluster_barrier(true, __LINE__)
#define __clusterSizeInBlocks() (emulated_place().cluster)
#define __clusterRelativeBlockRank() (blockIdx.x % __clusterSizeInBlocks())
#define __clz(x) __builtin_clz(x)
#define __cvta_generic_to_shared(p) ((const char *)(p) - scratch)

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
double exp(double), exp2(double), log(double), tanh(double);
unsigned short __nv_float2half_rn(float);
}

// CUDA's functions and approximate instructions stray as far as their stated bounds allow.
#define expf(x) emulated_error(exp(x), 2)
#define logf(x) emulated_error(log(x), 1)
#define tanhf(x) emulated_error(tanh(x), 2)
#define erff(x) emulated_error(erf(x), 2)

// Threads change only at barriers, so any update is atomic.
typedef unsigned long long Word;
static inline void atomicAdd(Word *p, Word x) { *p += x; }
static inline void atomicMax(Word *p, Word x) { *p = *p < x ? x : *p; }

// emulator.py turns each `asm` into a call of one of these, with the instruction's operands.
namespace ptx {
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }
static inline unsigned bfloat16(float x) {
    const unsigned bits = __float_as_int(x), low = bits & 0xffff, high = bits >> 16;
    return x != x ? 0x7fff : high + (low > 0x8000 || (low == 0x8000 && high % 2));
}
static inline void ex2_approx_ftz_f32(float &d, float a) {
    d = flushed(emulated_error(exp2(flushed(a)), 2));
}
static inline void rcp_approx_ftz_f32(float &d, float a) {
    d = flushed(emulated_error(1.0 / flushed(a), 1));
}
static inline void max_NaN_f32(float &d, float a, float b) { d = a != a || a > b ? a : b; }
static inline void min_NaN_f32(float &d, float a, float b) { d = a != a || a < b ? a : b; }
static inline void cvt_rn_bf16x2_f32(unsigned &d, float a, float b) {
    d = bfloat16(a) << 16 | bfloat16(b);
}
static inline void cvt_rn_f16x2_f32(unsigned &d, float a, float b) {
    d = (unsigned)__nv_float2half_rn(a) << 16 | __nv_float2half_rn(b);
}
static inline void cp_async_ca_shared_global(unsigned place, const void *p, int bytes) {
    emulated_copy(place, p, bytes);
}
static inline void cp_async_cg_shared_global(unsigned place, const void *p, int bytes) {
    emulated_copy(place, p, bytes == 16 ? 16 : 0);
}
static inline void cp_async_commit_group() { emulated_commit(); }
static inline void cp_async_wait_group(int left) { emulated_wait(left); }
}

// Each parameter is the start of its 8 bytes, as the driver has it.
template <typename... T> static void unpack(void (*kernel)(T...), const long long *arguments) {
    struct InOrder { InOrder(void (*kernel)(T...), T... values) { kernel(values...); } };
    InOrder{kernel, *(const T *)arguments++...};
}
#define ENTRY(kernel) \
    extern "C" void enter_##kernel(const long long *arguments) { unpack(kernel, arguments); }
