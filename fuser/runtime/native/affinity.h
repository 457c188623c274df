// Asked to bind its threads, OpenMP binds the main one to one core, which others then inherit.
#pragma once

#include <sched.h>
#include <stdbool.h>

// Whether that is the caller's affinity. If so, `cpus` gets all that OpenMP has. Safe without the GIL.
bool unbound_cpus(cpu_set_t *cpus);
