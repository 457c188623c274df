// A launch's tasks, divided among threads. Safe without the GIL.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef union {
    void *pointer;
    int64_t integer;
    double real;
} Value;

typedef int32_t (*Kernel)(const Value *arguments, int64_t begin, int64_t end, void *scratch);

typedef struct {
    Kernel kernel;
    const Value *arguments;
    int64_t tasks, scratch;
    int64_t work;  // an estimate, in picoseconds on one core
} Launch;

#define MOST_THREADS 256
#define OUT_OF_MEMORY INT32_MIN

// Processors fetch lines in pairs, so what threads write must be this far apart.
#define CACHE_LINES _Alignas(128)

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
    _Atomic int32_t status;
    Share shares[MOST_THREADS];
} Job;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

void init_jobs(void);
// Gives 0, a failure code of the kernel, or OUT_OF_MEMORY. A job leaves the same in `status`.
int32_t run_alone(const Launch *launch);
// There must be no more threads than tasks.
void divide_tasks(Job *job, const Launch *launch, int threads);
// When thread 0 returns, every task has been taken, even if no other thread ever comes.
void work_on(Job *job, int thread);
