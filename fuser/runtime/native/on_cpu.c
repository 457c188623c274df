// The CPU as the executor's device.
#include "runtime.h"

// In picoseconds. Shorter runs keep the GIL, as taking it back could cost more than they do.
#define WORK_WITHOUT_GIL WORK_PER_THREAD

typedef struct {
    Call call;
    PyThreadState *saved;  // while the GIL is released
    int torch_threads;
    // The launches up to here have been weighed, and have the arrays that they need.
    const Step *prepared;
    // The first step whose arrays were released without the GIL, and so are still held.
    const Step *first_lingering;
} OnCpu;

static void take_gil(OnCpu *cpu) {
    if (cpu->saved) PyEval_RestoreThread(cpu->saved);
    cpu->saved = NULL;
    for (const Step *step = cpu->first_lingering; step && step < cpu->call.run.step; step++)
        for (int32_t i = 0; i < step->release.count; i++)
            Py_CLEAR(cpu->call.objects[step->release.items[i]]);
    cpu->first_lingering = NULL;
}

static Outcome allocate(Run *run, int number, const Layout *layout) {
    OnCpu *cpu = (OnCpu *)run;
    if (run->plan->buffers[number].storage == ARRAY) {
        take_gil(cpu);
        return allocate_array(&cpu->call, number, layout);
    }
    run->memory[number] = layout->bytes ? allocate_block(layout->bytes) : NOTHING;
    return run->memory[number] ? DONE : OUT_OF_MEMORY;
}

static void release(Run *run, int number) {
    OnCpu *cpu = (OnCpu *)run;
    if (run->plan->buffers[number].storage == TEMPORARY) {
        if (run->memory[number] != NOTHING) free_block(run->memory[number]);
    } else if (!cpu->saved) {
        Py_CLEAR(cpu->call.objects[number]);
    } else if (!cpu->first_lingering) {
        cpu->first_lingering = run->step;
    }
}

static Outcome launch(Run *run, const Step *step);

static Outcome call_library(Run *run, const Step *step) {
    take_gil((OnCpu *)run);
    return call_function((Call *)run, step);
}

static const Device device = {allocate, release, launch, call_library};

// Releases the GIL once for all the launches up to the next library call, if they are worth it.
static Outcome prepare_launches(OnCpu *cpu, const Step *first) {
    Run *run = &cpu->call.run;
    const Step *last = run->plan->steps + run->plan->step_count, *end = first;
    int64_t work = 0;
    for (; end < last && end->kind == LAUNCH; end++)
        if (is_due(run, end)) work += work_of(run, end);
    cpu->prepared = end;
    if (work < WORK_WITHOUT_GIL) return DONE;

    for (const Step *step = first; step < end; step++) {
        for (int32_t i = 0; is_due(run, step) && i < step->operands.count; i += 2) {
            if (step->operands.items[i] != BUFFER_OPERAND) continue;
            int owner = owner_of(run->plan, step->operands.items[i + 1]);
            if (run->plan->buffers[owner].storage != ARRAY) continue;
            Outcome outcome = provide(run, &device, owner);
            if (outcome) return outcome;
        }
    }
    if (cpu->call.arguments->kind == TORCH && (cpu->torch_threads = torch_thread_count()) < 0)
        return REPORTED;
    cpu->saved = PyEval_SaveThread();
    return DONE;
}

static Outcome launch(Run *run, const Step *step) {
    OnCpu *cpu = (OnCpu *)run;
    Outcome outcome = step < cpu->prepared ? DONE : prepare_launches(cpu, step);
    Launch launch = launch_of(run, step);
    return outcome ? outcome : run_launch(&launch, cpu->torch_threads);
}

Outcome run_on_cpu(Call *call) {
    OnCpu cpu = {.call = *call, .prepared = call->run.plan->steps};
    Run *run = &cpu.call.run;
    Outcome outcome = run_steps(run, &device);
    take_gil(&cpu);
    for (int i = 0; outcome && i < run->plan->buffer_count; i++)
        if (run->plan->buffers[i].storage == TEMPORARY) release(run, i);
    call->run.step = run->step;
    return outcome;
}
