// What the header promises, on the bundle of examples/export. Its table has room for five.
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fused.h"

enum { ROWS = 200, COLUMNS = 301 };
static float x[ROWS * COLUMNS], y[ROWS * COLUMNS], first[ROWS * COLUMNS];
static fuser_value in[2], out;
static fuser_call call;

static void reset(int32_t inputs) {
    in[0] = fuser_tensor(x, FUSER_FLOAT32, 2, (int64_t[]){ROWS, COLUMNS});
    in[1] = fuser_real(2);
    out = fuser_tensor(y, FUSER_FLOAT32, 2, (int64_t[]){ROWS, COLUMNS});
    call = (fuser_call){.inputs = in, .input_count = inputs, .outputs = &out, .output_count = 1};
}

static void transpose(void) {
    in[0].strides[0] = 1;
    in[0].strides[1] = ROWS;
}

static fuser_status own_kernel(fuser_call *ignored, fuser_mode mode) {
    (void)ignored;
    return mode == FUSER_RUN ? FUSER_BAD_INDEX : FUSER_TOO_LARGE;
}

static void registry(void) {
    size_t count;
    const fuser_entry *table = fused_entries(&count);
    assert(count == 3 && sizeof *table == 3 * sizeof(void *));
    assert((uintptr_t)table % _Alignof(fuser_entry) == 0);

    reset(1);
    assert(strcmp(fused_find("softmax", &call)->key, "float32[0,1]") == 0);
    transpose();
    assert(fused_find("softmax", &call)->key == NULL);
    assert(!fused_find("center", &call) && strstr(call.message, "keys are: \"float32[0,1]\""));
    assert(!fused_find("other", &call) && strstr(call.message, "\"softmax\" \"center\""));
    assert(!fused_find(NULL, &call) && !fused_find("softmax", NULL));

    assert(fused_register((fuser_entry){"softmax", NULL, own_kernel}) == FUSER_DUPLICATE);
    assert(fused_register((fuser_entry){"center", "float32[0,1]", own_kernel}) == FUSER_DUPLICATE);
    assert(fused_register((fuser_entry){"center", NULL, NULL}) == FUSER_BAD_ARGUMENT);
    assert(fused_register((fuser_entry){"softmax", "float32[1,0]", own_kernel}) == FUSER_OK);
    assert(fused_register((fuser_entry){"center", "float32[9", own_kernel}) == FUSER_OK);
    assert(fused_register((fuser_entry){"center", NULL, own_kernel}) == FUSER_TABLE_FULL);
    assert(fused_softmax_shapes(&call) == FUSER_TOO_LARGE);
    assert(fused_softmax_run(&call) == FUSER_BAD_INDEX);
    assert(fused_center_run(&call) == FUSER_NOT_FOUND);
}

#define REFUSED(function, inputs, change, status, words)                  \
    do {                                                                  \
        reset(inputs);                                                    \
        call.workspace = spare, call.workspace_bytes = sizeof spare;      \
        change;                                                           \
        assert(function(&call) == status && strstr(call.message, words)); \
    } while (0)
#define BAD(change, words) REFUSED(fused_softmax_run, 1, change, FUSER_BAD_ARGUMENT, words)

static void refusals(void) {
    static char spare[1 << 18];
    assert(fused_softmax_run(NULL) == FUSER_BAD_ARGUMENT);
    BAD(call.input_count = 2, "has 1 inputs");
    BAD(call.inputs = NULL, "null");
    BAD(call.outputs = NULL, "null");
    BAD(in[0].dtype = FUSER_INT32, "dtype float32 and rank 2, not int32 and 2");
    BAD(in[0].dtype = (fuser_dtype)99, "dtype float32 and rank 2");
    BAD(in[0].rank = 1000, "dtype float32 and rank 2");
    BAD(in[0].shape[0] = -1, "negative");
    BAD(in[0].shape[0] = INT64_MAX, "impossible");
    BAD(in[0].data = NULL, "null or unaligned");
    BAD(in[0].data = (char *)x + 1, "null or unaligned");
    BAD(out.data = NULL, "output 0 is null");
    BAD(out.data = x + 5, "overlaps");
    BAD(out.shape[1] = 7, "Output 0 does not have");
    BAD(out.strides[0] = 400, "Output 0 does not have");
    BAD(call.workspace = y, "workspace overlaps");
    REFUSED(fused_softmax_run, 1, call.workspace = NULL, FUSER_SMALL_WORKSPACE, "but has 0");
    REFUSED(fused_center_run, 2, in[1] = in[0], FUSER_NOT_FOUND, "no fallback");
    REFUSED(fused_center_run, 2, in[1].dtype = FUSER_COMPLEX64, FUSER_BAD_ARGUMENT, "a number");
    for (size_t i = 0; i < ROWS * COLUMNS; i++) assert(y[i] == 0);
}

static int32_t most_threads;

static void backwards(void *pool, int32_t count, void (*work)(void *, int32_t), void *job) {
    assert(pool == &most_threads && count <= call.threads);
    if (count > most_threads) most_threads = count;
    while (count--) work(job, count);
}

// The sanitizer sees any use of memory past what was asked for.
static void run_tightly(fuser_status (*shapes)(fuser_call *), fuser_status (*run)(fuser_call *)) {
    for (int32_t threads = 0; threads < 4; threads++) {
        call.threads = threads, call.parallel_for = backwards, call.pool = &most_threads;
        assert(shapes(&call) == FUSER_OK && out.data == y && fuser_bytes(&out) == sizeof y);
        char *memory = malloc(call.workspace_bytes + 1);
        call.workspace = memory + 1;
        call.workspace_bytes--;
        assert(run(&call) == FUSER_SMALL_WORKSPACE);
        call.workspace_bytes++;
        memset(y, 0xff, sizeof y);
        assert(run(&call) == FUSER_OK && isfinite(y[0]) && isfinite(y[ROWS * COLUMNS - 1]));
        if (threads == 0) memcpy(first, y, sizeof y);
        assert(memcmp(first, y, sizeof y) == 0);
        free(memory);
    }
}

static void workspace(void) {
    for (size_t i = 0; i < ROWS * COLUMNS; i++) x[i] = (float)(i % 17) / 3;
    reset(1);
    run_tightly(fused_softmax_shapes, fused_softmax_run);
    transpose();
    run_tightly(fused_softmax_shapes, fused_softmax_run);
    reset(2);
    run_tightly(fused_center_shapes, fused_center_run);
    assert(most_threads == 3);

    reset(2);
    in[0].shape[1] = 0, in[0].data = out.data = NULL;
    assert(fused_center_shapes(&call) == FUSER_OK && fuser_bytes(&out) == 0);
    call.workspace = malloc(call.workspace_bytes);
    assert(fused_center_run(&call) == FUSER_OK);
    free(call.workspace);
}

int main(int argc, char **argv) {
    assert(argc == 2);
    if (strcmp(argv[1], "registry") == 0) registry();
    else if (strcmp(argv[1], "refusals") == 0) refusals();
    else workspace();
    puts("passed");
}
