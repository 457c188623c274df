// fuser's own threads. Safe without the GIL.
#pragma once

#include "jobs.h"

// How long a thread waits on its core before it sleeps.
#define SPIN_NANOSECONDS 150000

void init_workers(void);
int64_t nanoseconds(void);
// Runs a launch on the caller and up to `threads - 1` workers. `limit` bounds the workers of all
// callers together in the same way.
Outcome run_on_workers(const Launch *launch, int threads, int limit);
