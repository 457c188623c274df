// Runs the fusions of fusions.py with no Python. Given a file's name, it writes the results there.
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fused.h"

enum { ROWS = 300, COLUMNS = 1001, THREADS = 4 };

// A real program would hand the work to the pool that it has.

typedef struct {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t i;
} task;

static void *run_task(void *opaque) {
    const task *one = opaque;
    one->work(one->job, one->i);
    return NULL;
}

static void parallel_for(void *pool, int32_t count, void (*work)(void *, int32_t), void *job) {
    (void)pool;
    pthread_t threads[THREADS];
    task tasks[THREADS];
    for (int32_t i = 1; i < count; i++) {
        tasks[i] = (task){work, job, i};
        if (pthread_create(&threads[i], NULL, run_task, &tasks[i]) != 0) abort();
    }
    work(job, 0);
    for (int32_t i = 1; i < count; i++) pthread_join(threads[i], NULL);
}

static uint64_t fingerprint(const fuser_value *tensor) {
    uint64_t total = 0;
    for (size_t i = 0; i < fuser_bytes(tensor) / 4; i++) {
        uint32_t word;
        memcpy(&word, (const char *)tensor->data + 4 * i, 4);
        total += word * (2 * (uint64_t)i + 1);
    }
    return total;
}

static int run(const char *name, const fuser_value *inputs, int32_t count, FILE *file) {
    fuser_value output = {0};
    fuser_call call = {
        .inputs = inputs,
        .input_count = count,
        .outputs = &output,
        .output_count = 1,
        .parallel_for = parallel_for,
        .threads = THREADS,
    };
    // fused_softmax_shapes and fused_softmax_run would do the lookup themselves.
    const fuser_entry *entry = fused_find(name, &call);
    fuser_status status = entry ? entry->kernel(&call, FUSER_SHAPES) : FUSER_NOT_FOUND;
    if (status == FUSER_OK) {
        output.data = malloc(fuser_bytes(&output));
        call.workspace = malloc(call.workspace_bytes);
        status = entry->kernel(&call, FUSER_RUN);
    }
    if (status == FUSER_OK) {
        printf("%s %016" PRIx64 "\n", name, fingerprint(&output));
        if (file) fwrite(output.data, 1, fuser_bytes(&output), file);
    } else {
        fprintf(stderr, "%s: %s\n", name, call.message);
    }
    free(output.data);
    free(call.workspace);
    return status != FUSER_OK;
}

int main(int argc, char **argv) {
    static float x[ROWS * COLUMNS];
    for (int64_t i = 0; i < ROWS * COLUMNS; i++) x[i] = (float)(i * 37 % 1009 - 500) / 64;
    const int64_t shape[] = {ROWS, COLUMNS};
    const fuser_value inputs[] = {fuser_tensor(x, FUSER_FLOAT32, 2, shape), fuser_real(0.1)};

    FILE *file = argc > 1 ? fopen(argv[1], "wb") : NULL;
    const int failed = run("softmax", inputs, 1, file) || run("center", inputs, 2, file);
    if (file) fclose(file);
    return failed;
}
