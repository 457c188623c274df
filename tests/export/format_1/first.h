// Fusions exported by fuser 0.1.0.
//
// To run one: fill in a fuser_call with the inputs, call the fusion's _shapes function, give each
// output its memory and the call its workspace, and call the _run function. Nothing here
// allocates. Any number of threads may make calls at once, each with its own fuser_call.
#ifndef FIRST_BUNDLE_H
#define FIRST_BUNDLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Bundles of one format share these definitions, so a program can link several.
#ifndef FUSER_BUNDLE_FORMAT_1
#define FUSER_BUNDLE_FORMAT_1

#define FUSER_API __attribute__((visibility("default")))
#define FUSER_MAX_RANK 32
#define FUSER_MESSAGE_BYTES 1024
// The rank of an input that is a number, and no tensor.
#define FUSER_NUMBER (-1)

typedef enum fuser_status {
    FUSER_OK,                 // success
    FUSER_BAD_ARGUMENT,       // a wrong count, dtype, rank, number, address or output
    FUSER_BAD_SIZE,           // the sizes or strides fail one of the fusion's checks
    FUSER_BAD_INDEX,          // an index is out of range, and the outputs are unfinished
    FUSER_UNSUPPORTED,        // the call is valid, but needs a variant that was not exported
    FUSER_SMALL_WORKSPACE,    // the workspace is missing or too small
    FUSER_TOO_LARGE,          // a size in bytes overflows
    FUSER_WRONG_CPU,          // this CPU lacks the bundle's instructions
    FUSER_NOT_FOUND,          // no kernel has this name and a key that fits
    FUSER_DUPLICATE,          // the name and key are registered already
    FUSER_TABLE_FULL,         // the registry has reached its capacity
} fuser_status;

typedef enum fuser_dtype {
    FUSER_BOOL,
    FUSER_INT8,
    FUSER_INT16,
    FUSER_INT32,
    FUSER_INT64,
    FUSER_UINT8,
    FUSER_UINT16,
    FUSER_UINT32,
    FUSER_UINT64,
    FUSER_FLOAT16,
    FUSER_BFLOAT16,
    FUSER_FLOAT32,
    FUSER_FLOAT64,
    FUSER_COMPLEX64,
    FUSER_COMPLEX128,
} fuser_dtype;

// A tensor, whose strides count elements, or a number.
typedef struct fuser_value {
    fuser_dtype dtype;
    int32_t rank;
    void *data;  // the element whose indices are all 0
    int64_t shape[FUSER_MAX_RANK], strides[FUSER_MAX_RANK];
    int64_t integer;    // a number of a boolean or integer dtype
    double real, imag;  // any other number
} fuser_value;

// Calls work(job, i) for each i in [0, count), on any threads, and returns when all have returned.
typedef void fuser_parallel_for(
    void *pool, int32_t count, void (*work)(void *job, int32_t i), void *job);

typedef struct fuser_call {
    const fuser_value *inputs;
    fuser_value *outputs;
    int32_t input_count, output_count;
    void *workspace;  // of any alignment
    size_t workspace_bytes;
    // Optional. The size of the workspace depends on `threads`, so set these first.
    fuser_parallel_for *parallel_for;
    void *pool;
    int32_t threads;
    char message[FUSER_MESSAGE_BYTES];  // why the call failed
} fuser_call;

typedef enum fuser_mode {
    FUSER_SHAPES,  // set workspace_bytes, and all of each output but its data
    FUSER_RUN,
} fuser_mode;

typedef fuser_status fuser_kernel(fuser_call *call, fuser_mode mode);

// A key spells the dtype of each input tensor and its axes from outermost to innermost in memory,
// such as "float32[0,1] float32[0]". A fallback's key is NULL.
typedef struct fuser_entry {
    const char *name;
    const char *key;
    fuser_kernel *kernel;
} fuser_entry;

// The inputs to go with a call. A tensor is row-major, and `shape` has `rank` sizes.

__attribute__((unused)) static inline fuser_value fuser_tensor(
    const void *data, fuser_dtype dtype, int32_t rank, const int64_t *shape) {
    fuser_value tensor = {dtype, rank, (void *)(uintptr_t)data, {0}, {0}, 0, 0, 0};
    uint64_t stride = 1;
    for (int32_t axis = rank - 1; axis >= 0 && axis < FUSER_MAX_RANK; axis--) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = (int64_t)stride;
        stride *= (uint64_t)shape[axis];
    }
    return tensor;
}

__attribute__((unused)) static inline fuser_value fuser_integer(int64_t integer) {
    fuser_value number = {FUSER_INT64, FUSER_NUMBER, NULL, {0}, {0}, integer, 0, 0};
    return number;
}

__attribute__((unused)) static inline fuser_value fuser_real(double real) {
    fuser_value number = {FUSER_FLOAT64, FUSER_NUMBER, NULL, {0}, {0}, 0, real, 0};
    return number;
}

// The memory that an output needs, once its shape is known.
__attribute__((unused)) static inline size_t fuser_bytes(const fuser_value *tensor) {
    static const unsigned char itemsizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
    size_t bytes = itemsizes[tensor->dtype];
    for (int32_t axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

#endif

// scale
//   input 0: float64 tensor of shape (?, ?)
//   input 1: float64 number
//   output 0: float64 tensor of shape (?, ?)
FUSER_API fuser_status first_scale_shapes(fuser_call *call);
FUSER_API fuser_status first_scale_run(fuser_call *call);

// The kernel whose key fits the call's inputs, else the fallback. If there is neither it gives
// NULL, and the call's message lists the keys that there are.
FUSER_API const fuser_entry *first_find(const char *name, fuser_call *call);

// The whole table.
FUSER_API const fuser_entry *first_entries(size_t *count);

// Adds a kernel, while no other thread uses the bundle. The strings are not copied.
FUSER_API fuser_status first_register(fuser_entry entry);

#ifdef __cplusplus
}
#endif

#endif
