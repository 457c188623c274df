// Launches that wait, to go through their arrays together. Safe without the GIL.
#pragma once

#include "../executor/tasks.h"

typedef struct Waves Waves;
// Runs some of a launch's tasks.
typedef Outcome Runner(Run *run, const Launch *launch);

// The size of the last cache.
extern int64_t cache_bytes;

void init_waves(void);
// Runs the launch at hand now, or leaves it in `*waves`, which the caller must free.
Outcome run_or_hold(Waves **waves, Run *run, const Step *step, Runner *runner, int torch_threads);
// Whether a launch that waits will write to this buffer's memory.
bool will_write(const Waves *waves, const Run *run, int buffer);
Outcome run_held(Waves *waves, Run *run);
