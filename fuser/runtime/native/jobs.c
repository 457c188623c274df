#include "jobs.h"

#include <pthread.h>

#include "blocks.h"

#define KEPT_SCRATCH (1 << 20)

static pthread_key_t scratch_key;

void init_jobs(void) { pthread_key_create(&scratch_key, free_block); }

static void *take_scratch(int64_t bytes) {
    if (bytes <= 0) return NOTHING;
    if (bytes > KEPT_SCRATCH) return allocate_block(bytes);
    void *kept = pthread_getspecific(scratch_key);
    if (!kept || block_capacity(kept) < (size_t)bytes) {
        free_block(kept);
        kept = allocate_block(bytes);
        pthread_setspecific(scratch_key, kept);
    }
    return kept;
}

static void return_scratch(void *scratch, int64_t bytes) {
    if (bytes > KEPT_SCRATCH) free_block(scratch);
}

Outcome run_alone(const Launch *launch) {
    void *scratch = take_scratch(launch->scratch);
    if (!scratch) return OUT_OF_MEMORY;
    Outcome outcome = launch->routine(launch->arguments, 0, launch->tasks, scratch);
    return_scratch(scratch, launch->scratch);
    return outcome;
}

void start_job(Job *job, const Launch *launch, int threads) {
    // What a kernel touched last is what a cache still holds, so the next one starts from there.
    static _Thread_local bool backward;
    backward = !backward;
    divide_tasks(job, launch, threads, backward);
}

void work_on(Job *job, int thread) {
    void *scratch = take_scratch(job->launch.scratch);
    if (scratch) take_tasks(job, thread, scratch);
    else job->outcome = OUT_OF_MEMORY;
    return_scratch(scratch, job->launch.scratch);
}
