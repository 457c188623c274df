// Runs a kernel's tasks on as many threads as its work deserves. Safe without the GIL.
#pragma once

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
    int64_t tasks, work, scratch;
    int torch_threads;  // PyTorch's thread count in a call on its tensors, and otherwise 0
} Launch;

// In picoseconds: the least work that repays another thread.
#define WORK_PER_THREAD 6000000
#define OUT_OF_MEMORY INT32_MIN

void init_threads(void);
// Either count is 0 if unset. `preferred` overrides PyTorch's count, and `fallback` does not.
void set_thread_limits(int preferred, int fallback);
void share_openmp_threads(void);
// Gives 0, a failure code of the kernel, or OUT_OF_MEMORY.
int32_t run_launch(const Launch *launch);

// What a loaded bundle is given for its threads. See `fuser_parallel_for` in its header.
int most_threads(void);
void parallel_for(void *pool, int32_t count, void (*work)(void *job, int32_t i), void *job);
