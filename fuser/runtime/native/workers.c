#define _GNU_SOURCE
#include "workers.h"

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "blocks.h"

#define MOST_THREADS 256
#define KEPT_SCRATCH (1 << 20)
#define WORK_PER_CHUNK 4000000
#define MOST_CHUNKS_PER_SHARE 32
#define SPIN_NANOSECONDS 150000

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Scratch

static pthread_key_t scratch_key;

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

// Sharing tasks. Each thread starts on its own share, which is the same in every call and so may
// still be in its cache. Then it helps with the others, so a thread that is late delays nobody.

typedef struct {
    const Launch *launch;
    int threads;
    int64_t chunk;
    fenv_t environment;  // rounding and flushing must not depend on who runs a task
    _Atomic int32_t status;
    struct {
        _Alignas(64) _Atomic int64_t next;
        int64_t end;
    } shares[MOST_THREADS];
} Job;

static void divide(Job *job, const Launch *launch, int threads) {
    job->launch = launch;
    job->threads = threads;
    int64_t each = launch->tasks / threads, extra = launch->tasks % threads;
    int64_t chunks = larger(1, launch->work / threads / WORK_PER_CHUNK);
    job->chunk = (each - 1) / smaller(chunks, MOST_CHUNKS_PER_SHARE) + 1;
    fegetenv(&job->environment);
    atomic_init(&job->status, 0);
    for (int64_t i = 0, begin = 0; i < threads; i++) {
        atomic_init(&job->shares[i].next, begin);
        begin += each + (i < extra);
        job->shares[i].end = begin;
    }
}

static void work_on(Job *job, int thread) {
    const Launch *launch = job->launch;
    void *scratch = take_scratch(launch->scratch);
    int32_t status = scratch ? 0 : OUT_OF_MEMORY;
    for (int i = 0; i < job->threads && !status; i++) {
        int share = (thread + i) % job->threads;
        _Atomic int64_t *next = &job->shares[share].next;
        int64_t end = job->shares[share].end;
        while (!status && *next < end) {
            int64_t begin = atomic_fetch_add(next, job->chunk);
            if (begin >= end) break;
            int64_t stop = smaller(begin + job->chunk, end);
            status = launch->kernel(launch->arguments, begin, stop, scratch);
        }
    }
    if (status) job->status = status;
    return_scratch(scratch, launch->scratch);
}

// Our own workers

enum { IDLE, ASLEEP, POSTED, RUNNING };

typedef struct {
    _Alignas(64) _Atomic int state;
    Job *job;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Worker;

static Worker workers[MOST_THREADS];  // number 0 stands for the caller
static int thread_count = 1;
static atomic_flag workers_taken = ATOMIC_FLAG_INIT;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Whether the state changed within a short spin. Yielding lets BLAS's threads have the core.
static bool spin_while(Worker *worker, int state) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int i = 0; i < 64; i++) {
            if (worker->state != state) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        }
        sched_yield();
    } while (nanoseconds() < deadline);
    return false;
}

static bool change_state(Worker *worker, int from, int to) {
    return atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void *serve(void *argument) {
    Worker *worker = argument;
    for (;;) {
        if (change_state(worker, POSTED, RUNNING)) {
            fesetenv(&worker->job->environment);
            work_on(worker->job, worker - workers);
            worker->state = IDLE;
        } else if (!spin_while(worker, IDLE) && change_state(worker, IDLE, ASLEEP)) {
            pthread_mutex_lock(&worker->lock);
            while (worker->state == ASLEEP) pthread_cond_wait(&worker->wake, &worker->lock);
            pthread_mutex_unlock(&worker->lock);
        }
    }
    return NULL;
}

// If the system refuses a thread, the others take its share.
static void start_workers(int threads) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);  // signals are for Python's threads
    for (; thread_count < threads; thread_count++) {
        Worker *worker = &workers[thread_count];
        worker->state = IDLE;
        pthread_mutex_init(&worker->lock, NULL);
        pthread_cond_init(&worker->wake, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, worker)) break;
        pthread_setname_np(thread, "fuser");
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void run_on_workers(Job *job) {
    if (thread_count < job->threads) start_workers(job->threads);
    Worker *end = workers + smaller(thread_count, job->threads);
    for (Worker *worker = workers + 1; worker < end; worker++) {
        worker->job = job;
        if (atomic_exchange(&worker->state, POSTED) == ASLEEP) {
            // Once we have had the lock, the worker has either seen POSTED or begun to wait.
            pthread_mutex_lock(&worker->lock);
            pthread_mutex_unlock(&worker->lock);
            pthread_cond_signal(&worker->wake);
        }
    }
    work_on(job, 0);
    for (Worker *worker = workers + 1; worker < end; worker++) {
        if (change_state(worker, POSTED, IDLE) || spin_while(worker, RUNNING)) continue;
        while (worker->state == RUNNING) nanosleep(&(struct timespec){0, 20000}, NULL);
    }
}

// PyTorch's workers. They spin after each of its ops, so ours would only compete with them.

static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} openmp;
static atomic_bool has_openmp, forked;

void share_openmp_threads(void) {
    if (has_openmp) return;
    openmp.parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    openmp.thread_number = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
    has_openmp = openmp.parallel && openmp.thread_number;
}

static void serve_in_team(void *argument) {
    Job *job = argument;
    int thread = openmp.thread_number();
    if (thread >= job->threads) return;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&job->environment);
    work_on(job, thread);
    fesetenv(&own);
}

// Choosing

static _Atomic int preferred_threads, fallback_threads;

void set_thread_limits(int preferred, int fallback) {
    preferred_threads = preferred;
    fallback_threads = fallback;
}

static int thread_limit(const Launch *launch) {
    int limit = preferred_threads;
    if (!limit) limit = launch->torch_threads;
    if (!limit) limit = fallback_threads;
    if (!limit) {
        cpu_set_t cpus;  // the call fails only on a machine too large for the set
        limit = sched_getaffinity(0, sizeof cpus, &cpus) ? MOST_THREADS : CPU_COUNT(&cpus);
    }
    return smaller(limit, MOST_THREADS);
}

static int32_t run_alone(const Launch *launch) {
    void *scratch = take_scratch(launch->scratch);
    if (!scratch) return OUT_OF_MEMORY;
    int32_t status = launch->kernel(launch->arguments, 0, launch->tasks, scratch);
    return_scratch(scratch, launch->scratch);
    return status;
}

__attribute__((noinline)) static int32_t run_together(const Launch *launch, int threads) {
    Job job;
    divide(&job, launch, threads);
    if (threads <= launch->torch_threads && has_openmp && !forked) {
        // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        openmp.parallel(serve_in_team, &job, launch->torch_threads, 0);
    } else if (atomic_flag_test_and_set(&workers_taken)) {
        return run_alone(launch);  // another caller is already keeping the cores busy
    } else {
        run_on_workers(&job);
        atomic_flag_clear(&workers_taken);
    }
    return job.status;
}

int32_t run_launch(const Launch *launch) {
    int64_t threads = smaller(launch->tasks, launch->work / WORK_PER_THREAD);
    if (threads > 1) threads = smaller(threads, thread_limit(launch));
    return threads > 1 ? run_together(launch, threads) : run_alone(launch);
}

int most_threads(void) { return thread_limit(&(Launch){0}); }

typedef struct {
    void (*work)(void *job, int32_t i);
    void *job;
} Loop;

static int32_t run_loop(const Value *arguments, int64_t begin, int64_t end, void *scratch) {
    const Loop *loop = arguments->pointer;
    for (int64_t i = begin; i < end; i++) loop->work(loop->job, (int32_t)i);
    return 0;
}

void parallel_for(void *pool, int32_t count, void (*work)(void *job, int32_t i), void *job) {
    Value loop = {.pointer = &(Loop){work, job}};
    int64_t enough = (int64_t)count * WORK_PER_THREAD;
    run_launch(&(Launch){.kernel = run_loop, .arguments = &loop, .tasks = count, .work = enough});
}

// A child has none of its parent's threads. GNU OpenMP would wait for them for ever.
static void forget_threads(void) {
    forked = true;
    thread_count = 1;
    atomic_flag_clear(&workers_taken);
}

void init_threads(void) {
    pthread_key_create(&scratch_key, free_block);
    pthread_atfork(NULL, NULL, forget_threads);
}
