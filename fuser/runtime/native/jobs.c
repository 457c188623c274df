#include "jobs.h"

#include <pthread.h>
#include <time.h>

#include "blocks.h"

#define KEPT_SCRATCH (1 << 20)

static pthread_key_t scratch_key;

void init_jobs(void) { pthread_key_create(&scratch_key, free_block); }

// A signal's handler may launch while the thread is in a kernel, so scratch in use is not kept.
static void *take_scratch(int64_t bytes) {
    if (bytes <= 0) return NOTHING;
    void *kept = bytes > KEPT_SCRATCH ? NULL : pthread_getspecific(scratch_key);
    if (!kept || block_capacity(kept) < (size_t)bytes) return allocate_block(bytes);
    pthread_setspecific(scratch_key, NULL);
    return kept;
}

static void return_scratch(void *scratch, int64_t bytes) {
    if (bytes <= 0 || !scratch) return;
    if (bytes > KEPT_SCRATCH) return free_block(scratch);
    free_block(pthread_getspecific(scratch_key));
    pthread_setspecific(scratch_key, scratch);
}

Outcome run_alone(const Launch *launch) {
    void *scratch = take_scratch(launch->scratch);
    Outcome outcome = scratch ? DONE : OUT_OF_MEMORY;
    int64_t chunk = launch->tasks;
    if (launch->watch) chunk = larger(1, chunk / (launch->work / WORK_WORTH_WATCHING + 1));
    for (int64_t begin = 0; begin < launch->tasks && !outcome; begin += chunk)
        outcome = run_tasks(launch, begin, smaller(launch->tasks, begin + chunk), scratch);
    return_scratch(scratch, launch->scratch);
    return outcome;
}

void doze(const Job *job) {
    nanosleep(&(struct timespec){0, 20000}, NULL);
    if (job->launch.watch) job->launch.watch->is_stopped(job->launch.watch);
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
