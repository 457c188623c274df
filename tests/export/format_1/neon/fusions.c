// The bundle's fusions for neon: checks, sizes and launches. The kernels are in files beside it.
//
// This file needs none of the kernels' instructions, so it can refuse a CPU that lacks them.
#include "../first.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef __aarch64__
#error "These sources are for aarch64."
#endif
#ifdef __FAST_MATH__
#error "-ffast-math would change the results."
#endif

// Checking a call

#define HELPER __attribute__((unused)) static
#define COUNT(array) ((int32_t)(sizeof(array) / sizeof *(array)))
#define SIZES(...) ((const int64_t[]){__VA_ARGS__})
#define TRY(expression)                            \
    do {                                           \
        const fuser_status outcome = (expression); \
        if (outcome != FUSER_OK) return outcome;   \
    } while (0)

// Sizes in bytes stop growing here, so that no sum of two can wrap.
#define TOO_MANY_BYTES (INT64_C(1) << 61)

typedef enum { BOOLEAN, INTEGER, REAL, COMPLEX } category;

static const struct {
    const char *name;
    category category;
    int64_t itemsize, alignment, lowest, highest;
} dtypes[] = {
    [FUSER_BOOL] = {"bool", BOOLEAN, 1, 1, 0, 1},
    [FUSER_INT8] = {"int8", INTEGER, 1, 1, INT8_MIN, INT8_MAX},
    [FUSER_INT16] = {"int16", INTEGER, 2, 2, INT16_MIN, INT16_MAX},
    [FUSER_INT32] = {"int32", INTEGER, 4, 4, INT32_MIN, INT32_MAX},
    [FUSER_INT64] = {"int64", INTEGER, 8, 8, INT64_MIN, INT64_MAX},
    [FUSER_UINT8] = {"uint8", INTEGER, 1, 1, 0, UINT8_MAX},
    [FUSER_UINT16] = {"uint16", INTEGER, 2, 2, 0, UINT16_MAX},
    [FUSER_UINT32] = {"uint32", INTEGER, 4, 4, 0, UINT32_MAX},
    [FUSER_UINT64] = {"uint64", INTEGER, 8, 8, 0, INT64_MAX},
    [FUSER_FLOAT16] = {"float16", REAL, 2, 2, 0, 0},
    [FUSER_BFLOAT16] = {"bfloat16", REAL, 2, 2, 0, 0},
    [FUSER_FLOAT32] = {"float32", REAL, 4, 4, 0, 0},
    [FUSER_FLOAT64] = {"float64", REAL, 8, 8, 0, 0},
    [FUSER_COMPLEX64] = {"complex64", COMPLEX, 8, 4, 0, 0},
    [FUSER_COMPLEX128] = {"complex128", COMPLEX, 16, 8, 0, 0},
};

// What a fusion takes as one input.
typedef struct {
    fuser_dtype dtype;
    int32_t rank;
    bool written;
} parameter;

// The addresses from a tensor's first byte to just past its last.
typedef struct {
    uintptr_t begin, end;
} span;

HELPER int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
HELPER int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

__attribute__((format(printf, 3, 4))) static fuser_status fail(
    fuser_call *call, fuser_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(call->message, sizeof call->message, format, values);
    va_end(values);
    return status;
}

static bool is_dtype(fuser_dtype dtype) { return (uint32_t)dtype < (uint32_t)COUNT(dtypes); }

static bool is_empty(const fuser_value *tensor) {
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0) return true;
    return false;
}

// A negative size is a product that has wrapped.
static int64_t bytes_of(int64_t itemsize, int32_t rank, const int64_t *shape) {
    int64_t bytes = itemsize;
    bool empty = false;
    for (int32_t axis = 0; axis < rank; axis++) {
        if (shape[axis] == 0) empty = true;
        else if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes))
            return TOO_MANY_BYTES;
    }
    return empty ? 0 : smaller(bytes, TOO_MANY_BYTES);
}

static span span_of(const fuser_value *tensor) {
    if (tensor->rank == FUSER_NUMBER || !tensor->data || is_empty(tensor)) return (span){0, 0};
    const int64_t itemsize = dtypes[tensor->dtype].itemsize;
    span all = {(uintptr_t)tensor->data, (uintptr_t)tensor->data + itemsize};
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        const int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * itemsize;
        *(reach < 0 ? &all.begin : &all.end) += reach;
    }
    return all;
}

static bool meet(span a, span b) {
    return a.begin < a.end && b.begin < b.end && a.begin < b.end && b.begin < a.end;
}

HELPER int64_t overlap(const fuser_value *a, const fuser_value *b) {
    return meet(span_of(a), span_of(b));
}

// Elements are distinct if each axis steps past all that the axes of smaller stride reach.
static bool may_overlap_itself(const fuser_value *tensor) {
    for (int32_t axis = 0; axis < tensor->rank && !is_empty(tensor); axis++) {
        const int64_t stride = larger(tensor->strides[axis], -tensor->strides[axis]);
        int64_t reach = 0;
        for (int32_t other = 0; other < tensor->rank; other++) {
            const int64_t step = larger(tensor->strides[other], -tensor->strides[other]);
            if (other != axis && step <= stride) reach += (tensor->shape[other] - 1) * step;
        }
        if (tensor->shape[axis] != 1 && stride <= reach) return true;
    }
    return false;
}

static bool has_memory(const fuser_value *tensor) {
    const uintptr_t address = (uintptr_t)tensor->data;
    return is_empty(tensor) || (address && address % dtypes[tensor->dtype].alignment == 0);
}

static bool holds(fuser_dtype dtype, const fuser_value *number) {
    if (dtypes[number->dtype].category > dtypes[dtype].category) return false;
    if (dtypes[dtype].category > INTEGER) return true;
    if (number->dtype == FUSER_UINT64 && number->integer < 0) return dtype == FUSER_UINT64;
    return dtypes[dtype].lowest <= number->integer && number->integer <= dtypes[dtype].highest;
}

HELPER double real_of(const fuser_value *number) {
    if (dtypes[number->dtype].category > INTEGER) return number->real;
    if (number->dtype == FUSER_UINT64) return (double)(uint64_t)number->integer;
    return (double)number->integer;
}

HELPER double imag_of(const fuser_value *number) {
    return dtypes[number->dtype].category == COMPLEX ? number->imag : 0;
}

static fuser_status check_input(fuser_call *call, fuser_mode mode, int32_t i, parameter wanted) {
    const fuser_value *input = &call->inputs[i];
    const char *const name = dtypes[wanted.dtype].name;
    if (wanted.rank == FUSER_NUMBER) {
        if (input->rank == FUSER_NUMBER && is_dtype(input->dtype) && holds(wanted.dtype, input))
            return FUSER_OK;
        return fail(call, FUSER_BAD_ARGUMENT, "Input %d must be a number that %s can hold.", i, name);
    }
    if (input->dtype != wanted.dtype || input->rank != wanted.rank)
        return fail(call, FUSER_BAD_ARGUMENT, "Input %d must be a tensor of dtype %s and rank %d.",
                    i, name, wanted.rank);
    if (bytes_of(dtypes[input->dtype].itemsize, input->rank, input->shape) == TOO_MANY_BYTES)
        return fail(call, FUSER_BAD_ARGUMENT, "Input %d has a negative or impossible size.", i);
    if (wanted.written && may_overlap_itself(input))
        return fail(call, FUSER_BAD_ARGUMENT,
                    "The fusion writes to input %d, but its strides let elements overlap.", i);
    if (mode == FUSER_RUN && !has_memory(input))
        return fail(call, FUSER_BAD_ARGUMENT, "The data of input %d is null or unaligned.", i);
    return FUSER_OK;
}

static fuser_status check_call(fuser_call *call, fuser_mode mode, const parameter *parameters,
                               int32_t inputs, int32_t outputs) {
    if (!call) return FUSER_BAD_ARGUMENT;
    if (call->input_count != inputs || call->output_count != outputs)
        return fail(call, FUSER_BAD_ARGUMENT,
                    "The fusion has %d inputs and %d outputs, but the call has %d and %d.", inputs,
                    outputs, call->input_count, call->output_count);
    if ((inputs && !call->inputs) || (outputs && !call->outputs))
        return fail(call, FUSER_BAD_ARGUMENT, "The call's inputs or outputs are null.");
    for (int32_t i = 0; i < inputs; i++) TRY(check_input(call, mode, i, parameters[i]));
    return FUSER_OK;
}

// An output that a plan makes.
typedef struct {
    fuser_dtype dtype;
    int32_t rank;
    const int64_t *shape, *strides;
} layout;

static void describe_output(fuser_value *output, layout made) {
    output->dtype = made.dtype;
    output->rank = made.rank;
    for (int32_t axis = 0; axis < made.rank; axis++) {
        output->shape[axis] = made.shape[axis];
        output->strides[axis] = made.strides[axis];
    }
}

static bool overlaps_any(span memory, const fuser_value *values, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (meet(memory, span_of(&values[i]))) return true;
    return false;
}

static fuser_status check_output(fuser_call *call, int32_t i, layout made) {
    const fuser_value *output = &call->outputs[i];
    bool fits = output->dtype == made.dtype && output->rank == made.rank;
    for (int32_t axis = 0; fits && axis < made.rank; axis++) {
        const bool any_stride = made.shape[axis] == 1 || is_empty(output);
        fits = output->shape[axis] == made.shape[axis] &&
               (any_stride || output->strides[axis] == made.strides[axis]);
    }
    if (!fits)
        return fail(call, FUSER_BAD_ARGUMENT,
                    "Output %d does not have the dtype, shape and strides for these inputs.", i);
    if (!has_memory(output))
        return fail(call, FUSER_BAD_ARGUMENT, "The data of output %d is null or unaligned.", i);
    const span memory = span_of(output);
    if (overlaps_any(memory, call->inputs, call->input_count) ||
        overlaps_any(memory, call->outputs, i))
        return fail(call, FUSER_BAD_ARGUMENT, "Output %d overlaps an input or an output.", i);
    return FUSER_OK;
}

// Launching kernels

#define CACHE_LINE 64
// In picoseconds: the least work that repays another thread, and that between two looks at a share.
#define WORK_PER_THREAD 6000000
#define WORK_PER_CHUNK 4000000
#define MOST_CHUNKS_PER_SHARE 32

typedef union fuser_argument { void *pointer; int64_t integer; double real; } fuser_argument;
typedef int32_t routine(const fuser_argument *arguments, int64_t begin, int64_t end, void *scratch);

typedef struct {
    routine *routine;
    int64_t tasks, work, scratch;
} launch;

// Where a call's temporaries lie, and after them each thread's share and scratch.
typedef struct {
    int64_t temporary_bytes;
    char *temporaries, *threads;
} workspace;

// An address for what is empty. An index that is about to be refused may still reach it.
HELPER _Alignas(CACHE_LINE) char nothing[256];

HELPER void *data_of(const fuser_value *tensor) {
    return is_empty(tensor) ? nothing : tensor->data;
}

HELPER void *shifted(void *data, int64_t elements, int64_t itemsize) {
    return data == nothing ? data : (void *)((uintptr_t)data + elements * itemsize);
}

static int64_t padded(int64_t bytes) {
    if (bytes < 0 || bytes >= TOO_MANY_BYTES) return TOO_MANY_BYTES;
    return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

// Gives the offset of a new block. Even an empty one has room for an element.
HELPER int64_t reserve(workspace *space, int64_t bytes) {
    const int64_t offset = space->temporary_bytes;
    space->temporary_bytes = padded(offset + larger(bytes, 1));
    return offset;
}

// An estimate that wrapped was huge.
static int64_t work_of(const launch *step) { return step->work < 0 ? INT64_MAX : step->work; }

static int64_t threads_for(const fuser_call *call, const launch *step) {
    const int64_t useful = smaller(step->tasks, work_of(step) / WORK_PER_THREAD);
    return larger(1, smaller(useful, call->parallel_for ? call->threads : 1));
}

// For FUSER_SHAPES this sets the outputs and the workspace's size. For FUSER_RUN it checks them.
static fuser_status prepare(fuser_call *call, fuser_mode mode, const layout *outputs,
                            const launch *steps, int32_t count, workspace *space) {
    int64_t for_threads = 0;
    for (int32_t i = 0; i < count; i++) {
        const int64_t threads = threads_for(call, &steps[i]);
        const int64_t each = padded(steps[i].scratch) + (threads > 1 ? CACHE_LINE : 0);
        if (steps[i].tasks > 0) for_threads = larger(for_threads, bytes_of(each, 1, &threads));
    }
    const int64_t used = space->temporary_bytes + for_threads;
    const size_t needed = used ? (size_t)used + CACHE_LINE - 1 : 0;
    if (used >= TOO_MANY_BYTES)
        return fail(call, FUSER_TOO_LARGE, "The size of the workspace overflows.");
    for (int32_t i = 0; i < call->output_count; i++) {
        const layout made = outputs[i];
        if (bytes_of(dtypes[made.dtype].itemsize, made.rank, made.shape) == TOO_MANY_BYTES)
            return fail(call, FUSER_TOO_LARGE, "The size of output %d overflows.", i);
        if (mode == FUSER_RUN) TRY(check_output(call, i, made));
        else describe_output(&call->outputs[i], made);
    }
    if (mode != FUSER_RUN) {
        call->workspace_bytes = needed;
        return FUSER_OK;
    }
    const size_t given = call->workspace ? call->workspace_bytes : 0;
    if (given < needed)
        return fail(call, FUSER_SMALL_WORKSPACE,
                    "The call needs a workspace of %zu bytes, but has %zu.", needed, given);
    const uintptr_t start = (uintptr_t)call->workspace;
    const span memory = {start, start + needed};
    if (overlaps_any(memory, call->inputs, call->input_count) ||
        overlaps_any(memory, call->outputs, call->output_count))
        return fail(call, FUSER_BAD_ARGUMENT, "The workspace overlaps an input or an output.");
    space->temporaries = used ? (char *)call->workspace + -start % CACHE_LINE : nothing;
    space->threads = space->temporaries + space->temporary_bytes;
    return FUSER_OK;
}

// Each thread starts on its own share of the tasks, which is the same in every call and so may
// still be in its cache. Then it helps with the others.

typedef struct {
    int64_t next, end;
} share;

typedef struct {
    const launch *step;
    const fuser_argument *arguments;
    char *memory;
    int64_t threads, bytes_each, chunk;
    int32_t failure;
} job;

static share *share_of(const job *all, int64_t thread) {
    return (share *)(all->memory + thread * all->bytes_each);
}

static void work_on(void *opaque, int32_t thread) {
    job *const all = opaque;
    char *const scratch = (char *)share_of(all, thread) + CACHE_LINE;
    int32_t failure = 0;
    for (int64_t i = 0; i < all->threads; i++) {
        share *const tasks = share_of(all, (thread + i) % all->threads);
        while (!failure && __atomic_load_n(&tasks->next, __ATOMIC_RELAXED) < tasks->end) {
            const int64_t begin = __atomic_fetch_add(&tasks->next, all->chunk, __ATOMIC_RELAXED);
            const int64_t end = smaller(begin + all->chunk, tasks->end);
            if (begin < end) failure = all->step->routine(all->arguments, begin, end, scratch);
        }
    }
    if (failure) __atomic_store_n(&all->failure, failure, __ATOMIC_RELAXED);
}

static int32_t run_together(fuser_call *call, job *all) {
    const launch *const step = all->step;
    const int64_t each = step->tasks / all->threads, extra = step->tasks % all->threads;
    const int64_t chunks = larger(1, work_of(step) / all->threads / WORK_PER_CHUNK);
    all->chunk = (each - 1) / smaller(chunks, MOST_CHUNKS_PER_SHARE) + 1;
    for (int64_t i = 0, begin = 0; i < all->threads; i++) {
        *share_of(all, i) = (share){begin, begin + each + (i < extra)};
        begin = share_of(all, i)->end;
    }
    call->parallel_for(call->pool, (int32_t)all->threads, work_on, all);
    return all->failure;
}

// A routine that refuses an index returns k, and failures[k - 1] says which index.
HELPER fuser_status start(fuser_call *call, const workspace *space, const launch *step,
                          const char *const *failures, const fuser_argument *arguments) {
    if (step->tasks <= 0) return FUSER_OK;
    const int64_t threads = threads_for(call, step), each = CACHE_LINE + padded(step->scratch);
    job all = {step, arguments, space->threads, threads, each, 0, 0};
    const int32_t failure = threads > 1 ? run_together(call, &all)
                                        : step->routine(arguments, 0, step->tasks, space->threads);
    return failure && failures ? fail(call, FUSER_BAD_INDEX, "%s", failures[failure - 1]) : FUSER_OK;
}

// Arithmetic on sizes. It wraps, and a zero divisor gives 0.

HELPER int64_t divide(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
HELPER int64_t modulo(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

HELPER int64_t floor_divide(int64_t a, int64_t b) {
    return divide(a, b) - (modulo(a, b) && (a < 0) != (b < 0));
}

HELPER int64_t ceil_divide(int64_t a, int64_t b) {
    return divide(a, b) + (modulo(a, b) && (a < 0) == (b < 0));
}

HELPER int64_t floor_modulo(int64_t a, int64_t b) { return b ? a - b * floor_divide(a, b) : 0; }

HELPER int64_t shift_left(int64_t a, int64_t b) {
    return (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0;
}

HELPER int64_t shift_right(int64_t a, int64_t b) { return a >> ((uint64_t)b < 64 ? b : 63); }

HELPER int64_t power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == -1 && exponent % 2 ? -1 : base == 1 || base == -1;
    int64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

HELPER int64_t saturate(double x) {
    return x != x ? 0 : x >= 0x1p63 ? INT64_MAX : x < -0x1p63 ? INT64_MIN : (int64_t)x;
}

HELPER double round_to_float(double x) { return (float)x; }

// The kernels' entry points

routine first_kernel0_elements;
routine first_kernel1_elements;
routine first_kernel1_short_rows;

// scale

static fuser_status first_scale_plan0(fuser_call *call, fuser_mode mode) {
    const fuser_value *const in = call->inputs;
    const int64_t in0_size1 = in[0].shape[1];
    const int64_t in0_stride1 = in[0].strides[1];
    const int64_t in0_size0 = in[0].shape[0];
    const int64_t in0_stride0 = in[0].strides[0];
    const bool is0 =
        (in0_size1 <= 1 || in0_stride1 == 1) && (in0_size0 <= 1 || in0_stride0 == in0_size1);
    const int64_t n1 = in0_size0 * in0_size1;
    if (!(is0 || n1 == 0))
        return fail(call, FUSER_UNSUPPORTED,
            "No exported variant serves this call. The last one assumes: T0 has "
            "strides [dense, dense] in memory order [0, 1]. Export the fusion with "
            "these inputs as an example.");

    const layout outputs[] = {
        {FUSER_FLOAT64, 2, SIZES(in0_size0, in0_size1), SIZES(in0_size1, 1)},
    };
    const launch steps[] = {
        {first_kernel0_elements, ceil_divide(n1, 4096), n1 * 370, 0},
    };
    workspace space = {0, NULL, NULL};
    TRY(prepare(call, mode, outputs, steps, 1, &space));
    if (mode != FUSER_RUN) return FUSER_OK;

    const double in1_real = real_of(&in[1]);
    TRY(start(call, &space, &steps[0], NULL, (fuser_argument[]){
        {.pointer = data_of(&call->inputs[0])}, {.pointer = data_of(&call->outputs[0])},
        {.integer = in0_size0}, {.integer = in0_size1}, {.real = in1_real}}));
    return FUSER_OK;
}

static fuser_status first_scale_plan1(fuser_call *call, fuser_mode mode) {
    const fuser_value *const in = call->inputs;

    const int64_t in0_size0 = in[0].shape[0];
    const int64_t in0_size1 = in[0].shape[1];
    const layout outputs[] = {
        {FUSER_FLOAT64, 2, SIZES(in0_size0, in0_size1), SIZES(in0_size1, 1)},
    };
    const int64_t n0 = ceil_divide(in0_size0, ceil_divide(4096, larger(in0_size1, 1)));
    const int64_t n1 = in0_size0 * in0_size1 * 370;
    const launch steps[] = {
        {first_kernel1_elements, 1 < in0_size1 ? n0 * ceil_divide(in0_size1, 4096) : 0, n1, 0},
        {first_kernel1_short_rows, in0_size1 <= 1 ? ceil_divide(in0_size0, 256) : 0, n1, 0},
    };
    workspace space = {0, NULL, NULL};
    TRY(prepare(call, mode, outputs, steps, 2, &space));
    if (mode != FUSER_RUN) return FUSER_OK;

    const int64_t in0_stride0 = in[0].strides[0];
    const int64_t in0_stride1 = in[0].strides[1];
    const double in1_real = real_of(&in[1]);
    TRY(start(call, &space, &steps[0], NULL, (fuser_argument[]){
        {.pointer = data_of(&call->inputs[0])}, {.pointer = data_of(&call->outputs[0])},
        {.integer = in0_size0}, {.integer = in0_size1}, {.integer = in0_stride0},
        {.integer = in0_stride1}, {.real = in1_real}}));
    TRY(start(call, &space, &steps[1], NULL, (fuser_argument[]){
        {.pointer = data_of(&call->inputs[0])}, {.pointer = data_of(&call->outputs[0])},
        {.integer = in0_size0}, {.integer = in0_size1}, {.integer = in0_stride0},
        {.integer = in0_stride1}, {.real = in1_real}}));
    return FUSER_OK;
}

// For float64[0,1]
static fuser_status first_scale_entry0(fuser_call *call, fuser_mode mode) {
    static const parameter parameters[] = {
        {FUSER_FLOAT64, 2, false},
        {FUSER_FLOAT64, FUSER_NUMBER, false},
    };
    TRY(check_call(call, mode, parameters, COUNT(parameters), 1));
    fuser_status status = first_scale_plan0(call, mode);
    if (status == FUSER_UNSUPPORTED) status = first_scale_plan1(call, mode);
    return status;
}

// The fallback
static fuser_status first_scale_entry1(fuser_call *call, fuser_mode mode) {
    static const parameter parameters[] = {
        {FUSER_FLOAT64, 2, false},
        {FUSER_FLOAT64, FUSER_NUMBER, false},
    };
    TRY(check_call(call, mode, parameters, COUNT(parameters), 1));
    return first_scale_plan1(call, mode);
}

// The registry

#ifndef FIRST_CAPACITY
#define FIRST_CAPACITY 18
#endif

_Static_assert(FIRST_CAPACITY >= 2, "the table must hold the bundle's own kernels");
_Static_assert(sizeof(fuser_entry) <= 3 * sizeof(void *), "an entry is three pointers");

static size_t entry_count = 2;
static fuser_entry table[FIRST_CAPACITY] = {
    {"scale", "float64[0,1]", first_scale_entry0},
    {"scale", NULL, first_scale_entry1},
};

// Gives the rest of the key if its first word describes the tensor, and otherwise NULL.
static const char *after_word(const char *key, const fuser_value *tensor) {
    if (!is_dtype(tensor->dtype) || tensor->rank < 0 || tensor->rank > FUSER_MAX_RANK) return NULL;
    const size_t length = strlen(dtypes[tensor->dtype].name);
    if (strncmp(key, dtypes[tensor->dtype].name, length) != 0 || key[length] != '[') return NULL;
    key += length + 1;
    int32_t order[FUSER_MAX_RANK];
    for (int32_t place = 0; place < tensor->rank; place++) {
        char *rest;
        const long axis = strtol(key, &rest, 10);
        if (rest == key || axis < 0 || axis >= tensor->rank) return NULL;
        order[place] = (int32_t)axis;
        key = rest + (*rest == ',');
    }
    if (*key != ']') return NULL;
    int64_t packed = 1;
    for (int32_t place = tensor->rank - 1; place >= 0 && !is_empty(tensor); place--) {
        const int64_t size = tensor->shape[order[place]];
        if (size != 1 && tensor->strides[order[place]] != packed) return NULL;
        packed *= size;
    }
    return key + 1 + (key[1] == ' ');
}

static bool fits(const char *key, const fuser_call *call) {
    for (int32_t i = 0; key && call->inputs && i < call->input_count; i++)
        if (call->inputs[i].rank != FUSER_NUMBER) key = after_word(key, &call->inputs[i]);
    return key && !*key;
}

static void append(fuser_call *call, const char *text) {
    const size_t used = strlen(call->message);
    snprintf(call->message + used, sizeof call->message - used, " \"%s\"", text);
}

static bool is_first_of_its_name(size_t i) {
    for (size_t earlier = 0; earlier < i; earlier++)
        if (strcmp(table[earlier].name, table[i].name) == 0) return false;
    return true;
}

const fuser_entry *first_find(const char *name, fuser_call *call) {
    if (!call) return NULL;
    if (!name) name = "";
    const fuser_entry *fallback = NULL;
    bool known = false;
    for (size_t i = 0; i < entry_count; i++) {
        if (strcmp(table[i].name, name) != 0) continue;
        known = true;
        if (!table[i].key) fallback = &table[i];
        else if (fits(table[i].key, call)) return &table[i];
    }
    if (fallback) return fallback;
    if (known)
        fail(call, FUSER_NOT_FOUND,
             "No kernel of \"%s\" fits these inputs, and it has no fallback. Its keys are:", name);
    else
        fail(call, FUSER_NOT_FOUND, "There is no kernel named \"%s\". The names are:", name);
    for (size_t i = 0; i < entry_count; i++) {
        if (known && strcmp(table[i].name, name) == 0) append(call, table[i].key);
        if (!known && is_first_of_its_name(i)) append(call, table[i].name);
    }
    return NULL;
}

const fuser_entry *first_entries(size_t *count) {
    if (count) *count = entry_count;
    return table;
}

fuser_status first_register(fuser_entry entry) {
    if (!entry.name || !entry.kernel) return FUSER_BAD_ARGUMENT;
    for (size_t i = 0; i < entry_count; i++) {
        const char *const key = table[i].key;
        const bool same_key = key && entry.key ? strcmp(key, entry.key) == 0 : key == entry.key;
        if (same_key && strcmp(table[i].name, entry.name) == 0) return FUSER_DUPLICATE;
    }
    if (entry_count >= FIRST_CAPACITY) return FUSER_TABLE_FULL;
    table[entry_count++] = entry;
    return FUSER_OK;
}

static fuser_status dispatch(const char *name, fuser_call *call, fuser_mode mode) {
    if (!call) return FUSER_BAD_ARGUMENT;
    const fuser_entry *const entry = first_find(name, call);
    return entry ? entry->kernel(call, mode) : FUSER_NOT_FOUND;
}

fuser_status first_scale_shapes(fuser_call *call) {
    return dispatch("scale", call, FUSER_SHAPES);
}

fuser_status first_scale_run(fuser_call *call) {
    return dispatch("scale", call, FUSER_RUN);
}
