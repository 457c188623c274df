// Each thread starts on its own share of the tasks, which is the same in every launch and so may
// still be in its cache. Then it helps with the others, so a thread that is late delays nobody.
#include "jobs.h"

#include <pthread.h>

#include "blocks.h"

#define KEPT_SCRATCH (1 << 20)
// In picoseconds. A smaller chunk costs more to move to another core than to wait for, and a
// larger one holds up the call if its thread loses the core.
#define LEAST_CHUNK_WORK 2000000
#define MOST_CHUNK_WORK 250000000
// A helper gives up after this many empty shares, or 64 threads would make 4,096 visits.
#define MOST_EMPTY_VISITS 8

// Scratch

static pthread_key_t scratch_key;

void init_jobs(void) { pthread_key_create(&scratch_key, free_block); }

static void *take_scratch(int64_t bytes) {
    static _Alignas(64) char nothing[64];
    if (bytes <= 0) return nothing;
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

// Floating-point modes. fegetenv and fesetenv also move the x87's state, and take 150 ns.

#if defined(__x86_64__)
static uint64_t float_modes(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_modes(uint64_t modes) { __builtin_ia32_ldmxcsr(modes); }
#else
static uint64_t float_modes(void) {
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}
static void set_float_modes(uint64_t modes) { __asm__ volatile("msr fpcr, %0" : : "r"(modes)); }
#endif

// Tasks

int32_t run_alone(const Launch *launch) {
    void *scratch = take_scratch(launch->scratch);
    if (!scratch) return OUT_OF_MEMORY;
    int32_t status = launch->kernel(launch->arguments, 0, launch->tasks, scratch);
    return_scratch(scratch, launch->scratch);
    return status;
}

void divide_tasks(Job *job, const Launch *launch, int threads) {
    // What a kernel touched last is what a cache still holds, so the next one starts from there.
    static _Thread_local bool backward;
    job->backward = backward = !backward;
    job->launch = *launch;
    job->threads = threads;
    job->float_modes = float_modes();
    int64_t work_per_task = larger(1, launch->work / launch->tasks);
    job->least_chunk = larger(1, LEAST_CHUNK_WORK / work_per_task);
    job->most_chunk = larger(1, MOST_CHUNK_WORK / work_per_task);
    atomic_init(&job->status, 0);
    int64_t each = launch->tasks / threads, extra = launch->tasks % threads;
    for (int64_t i = 0, begin = 0; i < threads; i++) {
        Share *share = &job->shares[i];
        atomic_init(&share->taken, 0);
        share->begin = begin;
        begin += share->count = each + (i < extra);
    }
}

// Chunks shrink toward the end of a share, so that threads end together after few of them.
static int32_t empty_share(const Job *job, Share *share, void *scratch) {
    int32_t status = 0;
    for (int64_t left; !status && (left = share->count - share->taken) > 0;) {
        int64_t chunk = larger(job->least_chunk, smaller(left / 4, job->most_chunk));
        int64_t taken = atomic_fetch_add(&share->taken, chunk);
        chunk = smaller(chunk, share->count - taken);
        if (chunk <= 0) break;
        int64_t begin = share->begin + (job->backward ? share->count - taken - chunk : taken);
        status = job->launch.kernel(job->launch.arguments, begin, begin + chunk, scratch);
    }
    return status;
}

void work_on(Job *job, int thread) {
    uint64_t own_modes = float_modes();
    set_float_modes(job->float_modes);
    void *scratch = take_scratch(job->launch.scratch);
    int32_t status = scratch ? 0 : OUT_OF_MEMORY;
    int visits_left = thread ? MOST_EMPTY_VISITS : MOST_THREADS;
    for (int i = 0; i < job->threads && visits_left && !status; i++) {
        Share *share = &job->shares[(thread + i) % job->threads];
        if (share->taken < share->count) status = empty_share(job, share, scratch);
        else visits_left--;
    }
    if (status) job->status = status;
    return_scratch(scratch, job->launch.scratch);
    set_float_modes(own_modes);
}
