#define _GNU_SOURCE
#include "threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include "affinity.h"
#include "workers.h"

// Asking for the affinity is a system call, which would be half the cost of a launch.
#define AFFINITY_NANOSECONDS 10000000

// Limits

static _Atomic int preferred_threads, fallback_threads, quota_threads;
static _Thread_local struct {
    int cpus;
    int64_t expiry;
} affinity;

void set_thread_limits(int preferred, int fallback, int quota) {
    preferred_threads = preferred;
    fallback_threads = fallback;
    quota_threads = quota ? quota : MOST_THREADS;
    affinity.expiry = 0;
}

static int usable_cpus(void) {
    int64_t now = nanoseconds();
    if (now >= affinity.expiry) {
        cpu_set_t cpus;  // the call fails only on a machine too large for the set
        bool known = unbound_cpus(&cpus) || !sched_getaffinity(0, sizeof cpus, &cpus);
        affinity.cpus = known ? CPU_COUNT(&cpus) : MOST_THREADS;
        affinity.expiry = now + AFFINITY_NANOSECONDS;
    }
    return smaller(affinity.cpus, quota_threads);
}

int thread_limit(int torch_threads) {
    int limit = preferred_threads;
    if (!limit) limit = torch_threads;
    if (!limit) limit = fallback_threads;
    if (!limit) limit = usable_cpus();
    return smaller(limit, MOST_THREADS);
}

// PyTorch's threads. They spin after each of its ops, so our workers would only compete with them.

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

typedef struct {
    Job job;
    _Atomic int working;
} Team;

static void serve_in_team(void *argument) {
    Team *team = argument;
    int thread = openmp.thread_number();
    if (thread >= team->job.threads) return;
    if (!team->job.launch.watch) return work_on(&team->job, thread);
    team->working++;
    work_on(&team->job, thread);
    team->working--;
    // At OpenMP's own barrier, the caller would miss a signal.
    for (int64_t start = nanoseconds(); thread == 0 && team->working;)
        if (nanoseconds() - start > SPIN_NANOSECONDS) doze(&team->job);
}

// Not inlined, as a job would put many pages on the stack of every small call.
__attribute__((noinline)) static Outcome run_on_team(const Launch *launch, int threads, int size) {
    Team team;
    team.working = 0;
    start_job(&team.job, launch, threads);
    // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
    openmp.parallel(serve_in_team, &team, size, 0);
    return team.job.outcome;
}

// In a forked child, GNU OpenMP would wait for its parent's threads for ever.
static void forget_team(void) { forked = true; }

// Launches

Outcome run_launch(const Launch *launch, int torch_threads) {
    int64_t deserved = threads_deserved(launch);
    int limit = deserved > 1 ? thread_limit(torch_threads) : 1;
    if (limit == 1) return run_alone(launch);
    int threads = smaller(deserved, limit);
    if (threads <= torch_threads && has_openmp && !forked)
        return run_on_team(launch, threads, torch_threads);
    return run_on_workers(launch, threads, limit);
}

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
    // The bundle has judged already that each call deserves a thread.
    int64_t enough = (int64_t)count << 30;
    Launch launch = {.routine = run_loop, .arguments = &loop, .tasks = count, .work = enough};
    run_launch(&launch, 0);
}

void init_threads(void) {
    init_jobs();
    init_workers();
    pthread_atfork(NULL, NULL, forget_team);
}
