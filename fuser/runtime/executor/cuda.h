// Launches through NVIDIA's driver, version 12 or later. Its entry points are found at run time,
// so nothing needs CUDA to build or to start.
#pragma once

#include <dlfcn.h>
#include <stdio.h>

#include "steps.h"

// These follow NVIDIA's cuda.h. Every handle is a pointer, and a result of 0 is success.

enum { CUDA_NOT_READY = 600, CUDA_ASSERTION_FAILED = 710 };
enum { CUDA_STATIC_SHARED = 1, CUDA_MOST_DYNAMIC_SHARED = 8, CUDA_ANY_CLUSTER_SIZE = 14 };
enum { CUDA_MOST_SHARED_OF_DEVICE = 97, CUDA_CLUSTER_SHAPE = 4, CUDA_DEVICE_OF_POINTER = 9 };

typedef struct {
    int id;
    _Alignas(8) unsigned value[16];
} CudaAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    CudaAttribute *attributes;
    unsigned attribute_count;
} CudaLaunch;

#define CUDA_FUNCTIONS(X)                                                                      \
    X(cuInit, unsigned)                                                                        \
    X(cuGetErrorString, int, const char **)                                                    \
    X(cuDeviceGet, int *, int)                                                                 \
    X(cuDeviceGetAttribute, int *, int, int)                                                   \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                  \
    X(cuCtxGetDevice, int *)                                                                   \
    X(cuCtxPushCurrent_v2, void *)                                                             \
    X(cuCtxPopCurrent_v2, void **)                                                             \
    X(cuLibraryLoadData, void **, const void *, void *, void *, unsigned, void *, void *, unsigned) \
    X(cuLibraryGetKernel, void **, void *, const char *)                                       \
    X(cuKernelGetAttribute, int *, int, void *, int)                                           \
    X(cuKernelSetAttribute, int, int, void *, int)                                             \
    X(cuLaunchKernelEx, const CudaLaunch *, void *, void **, void **)                          \
    X(cuPointerGetAttribute, void *, int, char *)                                              \
    X(cuMemAlloc_v2, char **, size_t)                                                          \
    X(cuMemFree_v2, char *)                                                                    \
    X(cuMemAllocAsync, char **, size_t, void *)                                                \
    X(cuMemFreeAsync, char *, void *)                                                          \
    X(cuMemHostAlloc, int **, size_t, unsigned)                                                \
    X(cuMemcpyDtoHAsync_v2, void *, const char *, size_t, void *)                              \
    X(cuStreamQuery, void *)                                                                   \
    X(cuStreamGetId, void *, unsigned long long *)                                             \
    X(cuStreamIsCapturing, void *, int *)                                                      \
    X(cuStreamGetCaptureInfo_v2, void *, int *, uint64_t *, void **, void *, void *)           \
    X(cuThreadExchangeStreamCaptureMode, int *)                                                \
    X(cuUserObjectCreate, void **, void *, void (*)(void *), unsigned, unsigned)               \
    X(cuGraphRetainUserObject, void *, void *, unsigned, unsigned)

typedef struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
} Driver;

static inline const char *cuda_error(const Driver *driver, int result) {
    const char *text = NULL;
    driver->cuGetErrorString(result, &text);
    return text ? text : "an unknown error";
}

// Gives NULL, or why the driver cannot be used.
static inline const char *open_driver(Driver *driver, const char *path) {
    void *const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
#define FIND(name, ...) \
    if (!(driver->name = (int (*)(__VA_ARGS__))dlsym(library, #name))) return "it lacks " #name;
    CUDA_FUNCTIONS(FIND)
#undef FIND
    const int result = driver->cuInit(0);
    return result ? cuda_error(driver, result) : NULL;
}

// Kernels run in the caller's context. A thread that has none on the device borrows the primary
// one, which `*primary` keeps, until `leave_context`.
static inline int enter_context(const Driver *driver, int device, void **primary, bool *pushed) {
    int current = -1;
    *pushed = false;
    if (driver->cuCtxGetDevice(&current) == 0 && current == device) return 0;
    int result = *primary ? 0 : driver->cuDevicePrimaryCtxRetain(primary, device);
    if (!result) result = driver->cuCtxPushCurrent_v2(*primary);
    *pushed = !result;
    return result;
}

static inline void leave_context(const Driver *driver, bool pushed) {
    void *context;
    if (pushed) driver->cuCtxPopCurrent_v2(&context);
}

// Finds a kernel, and lets it use all of the device's shared memory and, if asked, any cluster.
static inline int find_cuda_kernel(const Driver *driver, void **kernel, void *library,
                                   const char *name, int device, bool clustered) {
    int most, fixed;
    int result = driver->cuLibraryGetKernel(kernel, library, name);
    if (!result) result = driver->cuDeviceGetAttribute(&most, CUDA_MOST_SHARED_OF_DEVICE, device);
    if (!result) result = driver->cuKernelGetAttribute(&fixed, CUDA_STATIC_SHARED, *kernel, device);
    if (!result)
        result = driver->cuKernelSetAttribute(CUDA_MOST_DYNAMIC_SHARED, most - fixed, *kernel, device);
    if (!result && clustered)
        result = driver->cuKernelSetAttribute(CUDA_ANY_CLUSTER_SIZE, 1, *kernel, device);
    return result;
}

static inline bool is_empty_operand(const Run *run, const Step *step, int32_t i) {
    return step->operands.items[2 * i] == BUFFER_OPERAND && run->operands[i].pointer == NOTHING;
}

// `spare` is device memory that stands in for NOTHING. For a watch, a kernel gets `stop`: NULL, or
// a flag that ends its loops.
static inline int launch_on_stream(const Driver *driver, Run *run, const Step *step, void *kernel,
                                   void *stream, char *spare, int *stop) {
    const int32_t count = step->operands.count / 2;
    if (takes_watch(step)) run->operands[count - 1].pointer = stop;
    void *parameters[count + 1];
    for (int32_t i = 0; i < count; i++) {
        if (is_empty_operand(run, step, i)) run->operands[i].pointer = spare;
        parameters[i] = &run->operands[i];
    }
    // The driver refuses the largest values, which a cast could have made small.
    const unsigned blocks = smaller(integer_in(run, step->tasks), UINT32_MAX);
    const unsigned shared_bytes = smaller(integer_in(run, step->scratch), UINT32_MAX);
    CudaAttribute cluster = {CUDA_CLUSTER_SHAPE, {integer_in(run, step->cluster), 1, 1}};
    const CudaLaunch launch = {
        .grid = {blocks, 1, 1},
        .block = {integer_in(run, step->block_x), integer_in(run, step->block_y), 1},
        .shared_bytes = shared_bytes,
        .stream = stream,
        .attributes = &cluster,
        .attribute_count = cluster.value[0] > 1,
    };
    return driver->cuLaunchKernelEx(&launch, kernel, parameters, NULL);
}

#define CANNOT_CAPTURE \
    "A graph cannot capture this fusion: the host must read a bound or a condition from the GPU."

static inline void explain_failed_step(const Driver *driver, const Run *run, int result,
                                       char *text, size_t size) {
    if (result == CUDA_ASSERTION_FAILED)
        snprintf(text, size, "An earlier kernel has stopped this GPU with an assertion, such as "
                 "that of an index out of range. Its line is on the standard error stream.");
    else if (run->step->kind != LAUNCH)
        snprintf(text, size, "The GPU has failed: %s.", cuda_error(driver, result));
    else
        snprintf(text, size, "The GPU refused a kernel of %lld blocks with %lld bytes of shared "
                 "memory each: %s.", (long long)integer_in(run, run->step->tasks),
                 (long long)integer_in(run, run->step->scratch), cuda_error(driver, result));
}
