// A CPU launch's tasks, divided among threads.
//
// Each thread starts on its own share of the tasks, which is the same in every launch and so may
// still be in its cache. Then it helps with the others, so a thread that is late delays nobody.
#pragma once

#include <stdatomic.h>

#include "steps.h"

#define MOST_THREADS 256
// In picoseconds: the least work that repays another thread.
#define WORK_PER_THREAD 6000000
// A smaller chunk costs more to move to another core than to wait for, and a larger one holds up
// the call if its thread loses the core.
#define LEAST_CHUNK_WORK 2000000
#define MOST_CHUNK_WORK 250000000
// A launch of less work than this is not worth stopping.
#define WORK_WORTH_WATCHING 1000000000
// A helper gives up after this many empty shares, or 64 threads would make 4,096 visits.
#define MOST_EMPTY_VISITS 8

// Processors fetch lines in pairs, so what threads write must be this far apart.
#define CACHE_LINES _Alignas(128)

typedef int32_t Routine(const Value *arguments, int64_t begin, int64_t end, void *scratch);

typedef struct {
    Routine *routine;
    const Value *arguments;
    int64_t first, tasks, scratch, work;
    Watch *watch;  // if the launch may take long, and can be stopped
} Launch;

typedef struct {
    CACHE_LINES _Atomic int64_t taken;
    int64_t begin, count;
} Share;

typedef struct {
    Launch launch;  // a copy, so that another thread finds all of this in one fetch
    int64_t least_chunk, most_chunk;
    uint64_t float_modes;  // rounding and flushing must not depend on who runs a task
    int threads;
    bool backward;
    _Atomic Outcome outcome;
    Share shares[MOST_THREADS];
} Job;

// fegetenv and fesetenv also move the x87's state, and take 150 ns.
#if defined(__x86_64__)
static inline uint64_t float_modes(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_modes(uint64_t modes) { __builtin_ia32_ldmxcsr(modes); }
#else
static inline uint64_t float_modes(void) {
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}
static inline void set_float_modes(uint64_t modes) {
    __asm__ volatile("msr fpcr, %0" : : "r"(modes));
}
#endif

static inline Launch launch_of(Run *run, const Step *step) {
    const int64_t work = work_of(run, step);
    const bool is_watched = work >= WORK_WORTH_WATCHING || takes_watch(step);
    return (Launch){
        .routine = (Routine *)step->code,
        .arguments = run->operands,
        .tasks = integer_in(run, step->tasks),
        .scratch = integer_in(run, step->scratch),
        .work = work,
        .watch = is_watched ? &run->watch : NULL,
    };
}

static inline Outcome run_tasks(const Launch *launch, int64_t begin, int64_t end, void *scratch) {
    if (launch->watch && begin && launch->watch->is_stopped(launch->watch)) return REPORTED;
    return launch->routine(launch->arguments, launch->first + begin, launch->first + end, scratch);
}

static inline int64_t threads_deserved(const Launch *launch) {
    return larger(1, smaller(smaller(launch->tasks, launch->work / WORK_PER_THREAD), MOST_THREADS));
}

// There must be no more threads than tasks. With `backward`, each share is taken from its end.
static inline void divide_tasks(Job *job, const Launch *launch, int threads, bool backward) {
    job->launch = *launch;
    job->threads = threads;
    job->backward = backward;
    job->float_modes = float_modes();
    const int64_t work_per_task = larger(1, launch->work / launch->tasks);
    job->least_chunk = larger(1, LEAST_CHUNK_WORK / work_per_task);
    job->most_chunk = larger(1, MOST_CHUNK_WORK / work_per_task);
    atomic_init(&job->outcome, DONE);
    const int64_t each = launch->tasks / threads, extra = launch->tasks % threads;
    for (int64_t i = 0, begin = 0; i < threads; i++) {
        Share *share = &job->shares[i];
        atomic_init(&share->taken, 0);
        share->begin = begin;
        begin += share->count = each + (i < extra);
    }
}

// Chunks shrink toward the end of a share, so that threads end together after few of them.
static inline Outcome empty_share(const Job *job, Share *share, void *scratch) {
    Outcome outcome = DONE;
    for (int64_t left; !outcome && !job->outcome && (left = share->count - share->taken) > 0;) {
        int64_t chunk = larger(job->least_chunk, smaller(left / 4, job->most_chunk));
        const int64_t taken = atomic_fetch_add(&share->taken, chunk);
        chunk = smaller(chunk, share->count - taken);
        if (chunk <= 0) break;
        const int64_t begin = share->begin + (job->backward ? share->count - taken - chunk : taken);
        outcome = run_tasks(&job->launch, begin, begin + chunk, scratch);
    }
    return outcome;
}

// When thread 0 returns, every task has been taken, even if no other thread ever comes.
static inline void take_tasks(Job *job, int thread, void *scratch) {
    const uint64_t own_modes = float_modes();
    set_float_modes(job->float_modes);
    Outcome outcome = DONE;
    int visits_left = thread ? MOST_EMPTY_VISITS : MOST_THREADS;
    for (int i = 0; i < job->threads && visits_left && !outcome; i++) {
        Share *share = &job->shares[(thread + i) % job->threads];
        if (share->taken < share->count) outcome = empty_share(job, share, scratch);
        else visits_left--;
    }
    if (outcome) job->outcome = outcome;
    set_float_modes(own_modes);
}
