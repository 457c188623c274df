#define _GNU_SOURCE
#include "workers.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include "affinity.h"
#include "background.h"

// How long a thread spins before it starts to offer its core to others, such as BLAS's threads.
#define SELFISH_NANOSECONDS 5000
// In picoseconds: a launch that is shorter is over before a sleeping worker can repay its waking.
#define WORK_WORTH_WAKING 100000000
// Each thread starts this many others, so that no one of them makes 63 system calls.
#define FAN_OUT 8

enum { IDLE, ASLEEP, POSTED, RUNNING };

typedef struct Worker Worker;

typedef struct {
    Job job;
    Worker *members[MOST_THREADS];  // by thread number; number 0 is the caller, and has none
} Crew;

struct Worker {
    CACHE_LINES _Atomic int state;
    int thread;
    Crew *crew;
    const Value *arguments;
    pthread_mutex_t lock;
    pthread_cond_t wake;
};

static Worker workers[MOST_THREADS - 1];

static struct {
    pthread_mutex_t lock;
    int started;
    bool hired[MOST_THREADS - 1];
} roster = {.lock = PTHREAD_MUTEX_INITIALIZER};

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Whether the state changed within a short spin.
static bool spin_while(Worker *worker, int state) {
    for (int64_t start = nanoseconds(), waited = 0; waited < SPIN_NANOSECONDS;) {
        for (int i = 0; i < 64; i++) {
            if (worker->state != state) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#else
            __asm__ volatile("isb");
#endif
        }
        waited = nanoseconds() - start;
        if (waited > SELFISH_NANOSECONDS) sched_yield();
    }
    return false;
}

static bool change_state(Worker *worker, int from, int to) {
    return atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void post(Crew *crew, int thread) {
    Worker *worker = crew->members[thread];
    worker->crew = crew;
    worker->thread = thread;
    worker->arguments = crew->job.launch.arguments;
    if (atomic_exchange(&worker->state, POSTED) == ASLEEP) {
        // Once we have had the lock, the worker has either seen POSTED or begun to wait.
        pthread_mutex_lock(&worker->lock);
        pthread_mutex_unlock(&worker->lock);
        pthread_cond_signal(&worker->wake);
    }
}

// A worker that has not begun is called off, as its tasks are another's by now.
static void await(const Job *job, Worker *worker) {
    if (worker->state == POSTED && change_state(worker, POSTED, IDLE)) return;
    if (spin_while(worker, RUNNING)) return;
    while (worker->state == RUNNING) doze(job);
}

static void take_part(Crew *crew, int thread) {
    int first = thread * FAN_OUT + 1, end = smaller(first + FAN_OUT, crew->job.threads);
    for (int i = first; i < end; i++) post(crew, i);
    work_on(&crew->job, thread);
    for (int i = first; i < end; i++) await(&crew->job, crew->members[i]);
}

static void *serve(void *argument) {
    Worker *worker = argument;
    for (;;) {
        if (change_state(worker, POSTED, RUNNING)) {
            // These are in the caller's cache, and would otherwise be fetched one after another.
            __builtin_prefetch(worker->arguments);
            __builtin_prefetch(&worker->crew->job.shares[worker->thread], 1);
            take_part(worker->crew, worker->thread);
            worker->state = IDLE;
        }
        if (!spin_while(worker, IDLE) && change_state(worker, IDLE, ASLEEP)) {
            pthread_mutex_lock(&worker->lock);
            while (worker->state == ASLEEP) pthread_cond_wait(&worker->wake, &worker->lock);
            pthread_mutex_unlock(&worker->lock);
        }
    }
    return NULL;
}

static bool start_worker(void) {
    Worker *worker = &workers[roster.started];
    worker->state = IDLE;
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->wake, NULL);
    pthread_t thread;
    bool started = start_thread(&thread, serve, worker);
    if (started) {
        cpu_set_t cpus;
        if (unbound_cpus(&cpus)) pthread_setaffinity_np(thread, sizeof cpus, &cpus);
        pthread_setname_np(thread, "fuser");
        pthread_detach(thread);
        roster.hired[roster.started++] = false;
    }
    return started;
}

// Takes the lowest workers that are free, so that a lone caller always gets the same ones. Gives
// the count of threads, which is short if other callers have the rest or the system refuses one.
static int hire(Crew *crew, int wanted, int limit, bool may_wake) {
    int threads = 1;
    pthread_mutex_lock(&roster.lock);
    for (int i = 0; i < limit - 1 && threads < wanted; i++) {
        if (i == roster.started && !(may_wake && start_worker())) break;
        if (roster.hired[i] || (!may_wake && workers[i].state == ASLEEP)) continue;
        roster.hired[i] = true;
        crew->members[threads++] = &workers[i];
    }
    pthread_mutex_unlock(&roster.lock);
    return threads;
}

static void dismiss(const Crew *crew) {
    pthread_mutex_lock(&roster.lock);
    for (int i = 1; i < crew->job.threads; i++) roster.hired[crew->members[i] - workers] = false;
    pthread_mutex_unlock(&roster.lock);
}

Outcome run_on_workers(const Launch *launch, int threads, int limit) {
    // After a recent launch another is likely to follow, and to find the workers still awake.
    static _Thread_local int64_t last_end;
    bool may_wake =
        launch->work >= WORK_WORTH_WAKING || nanoseconds() - last_end < SPIN_NANOSECONDS;
    Crew crew;
    Outcome outcome;
    threads = hire(&crew, threads, limit, may_wake);
    if (threads == 1) {
        outcome = run_alone(launch);
    } else {
        start_job(&crew.job, launch, threads);
        take_part(&crew, 0);
        dismiss(&crew);
        outcome = crew.job.outcome;
    }
    last_end = nanoseconds();
    return outcome;
}

// A child has none of its parent's threads.
static void forget_workers(void) {
    pthread_mutex_init(&roster.lock, NULL);
    roster.started = 0;
}

void init_workers(void) { pthread_atfork(NULL, NULL, forget_workers); }
