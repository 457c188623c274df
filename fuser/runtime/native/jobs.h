// Runs tasks with scratch memory that each thread keeps. Safe without the GIL.
#pragma once

#include "../executor/tasks.h"

void init_jobs(void);
Outcome run_alone(const Launch *launch);
void start_job(Job *job, const Launch *launch, int threads);
void work_on(Job *job, int thread);
// For a thread that waits for others. If it is the caller, it must go on looking out for signals.
void doze(const Job *job);
