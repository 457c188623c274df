// Runs a launch on as many threads as its work deserves. Safe without the GIL.
#pragma once

#include "jobs.h"

void init_threads(void);
// Each count is 0 if unset. `preferred` overrides PyTorch's count, and `fallback` does not.
// Without any of the three, the limit is the caller's affinity, up to `quota`.
void set_thread_limits(int preferred, int fallback, int quota);
void share_openmp_threads(void);
// `torch_threads` is PyTorch's count in a call on its tensors, and otherwise 0.
Outcome run_launch(const Launch *launch, int torch_threads);

// What a loaded bundle is given for its threads. See `fuser_parallel_for` in its header.
int thread_limit(int torch_threads);
void parallel_for(void *pool, int32_t count, void (*work)(void *job, int32_t i), void *job);
