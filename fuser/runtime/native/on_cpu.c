// The CPU as the executor's device.
#include "runtime.h"

// In picoseconds. Shorter runs keep the GIL, as taking it back could cost more than they do.
#define WORK_WITHOUT_GIL WORK_PER_THREAD
#define MOST_LINGERING 32

typedef struct {
    Call call;
    int torch_threads;
    int64_t work_with_gil;
    // The arrays that were released without the GIL.
    int lingering_count;
    PyObject **lingering;
} OnCpu;

static void take_gil(OnCpu *cpu) {
    if (cpu->call.saved) PyEval_RestoreThread(cpu->call.saved);
    cpu->call.saved = NULL;
    cpu->work_with_gil = 0;
    while (cpu->lingering_count) Py_DECREF(cpu->lingering[--cpu->lingering_count]);
}

static Outcome allocate(Run *run, int number, const Layout *layout) {
    OnCpu *cpu = (OnCpu *)run;
    if (run->plan->buffers[number].storage == ARRAY) {
        if (cpu->call.saved) take_gil(cpu);
        return allocate_array(&cpu->call, number, layout);
    }
    run->memory[number] = layout->bytes ? allocate_block(layout->bytes) : NOTHING;
    return run->memory[number] ? DONE : OUT_OF_MEMORY;
}

static void release(Run *run, int number) {
    OnCpu *cpu = (OnCpu *)run;
    PyObject **array = &objects_of(&cpu->call)[number];
    if (run->plan->buffers[number].storage == TEMPORARY) {
        if (run->memory[number] != NOTHING) free_block(run->memory[number]);
    } else if (*array) {
        if (cpu->lingering_count == MOST_LINGERING) take_gil(cpu);
        if (cpu->call.saved) cpu->lingering[cpu->lingering_count++] = *array;
        else Py_DECREF(*array);
        *array = NULL;
    }
}

static Outcome launch(Run *run, const Step *step);

static Outcome call_library(Run *run, const Step *step) {
    take_gil((OnCpu *)run);
    return call_function((Call *)run, step);
}

static Outcome read_element(Run *run, void *element, const char *address, int bytes) {
    memcpy(element, address, bytes);
    return DONE;
}

static Outcome turn(Run *run);

static const Device device = {allocate, release, launch, call_library, read_element, turn};

// First gives their arrays to the launches that are sure to follow, which would need the GIL for it.
static Outcome release_gil(OnCpu *cpu) {
    Run *run = &cpu->call.run;
    for (const Step *step = run->step + 1; step->kind == LAUNCH && !step->compute.count; step++) {
        for (int32_t i = 0; is_due(run, step) && i < step->operands.count; i += 2) {
            if (step->operands.items[i] != BUFFER_OPERAND) continue;
            int owner = owner_of(run->plan, step->operands.items[i + 1]);
            const Buffer *buffer = &run->plan->buffers[owner];
            if (buffer->storage != ARRAY || buffer->varies) continue;
            Outcome outcome = provide(run, &device, owner);
            if (outcome) return outcome;
        }
    }
    if (cpu->call.arguments->kind == TORCH && (cpu->torch_threads = torch_thread_count()) < 0)
        return REPORTED;
    cpu->call.saved = PyEval_SaveThread();
    return DONE;
}

static Outcome spend(OnCpu *cpu, int64_t work) {
    cpu->call.unwatched_work += work;
    if (cpu->call.saved || (cpu->work_with_gil += work) < WORK_WITHOUT_GIL) return DONE;
    return release_gil(cpu);
}

static Outcome launch(Run *run, const Step *step) {
    OnCpu *cpu = (OnCpu *)run;
    Launch launch = launch_of(run, step);
    Outcome outcome = spend(cpu, launch.work);
    if (!outcome) outcome = run_launch(&launch, cpu->torch_threads);
    return outcome ? outcome : look_out(&cpu->call);
}

static Outcome turn(Run *run) {
    Outcome outcome = spend((OnCpu *)run, WORK_OF_TURN);
    return outcome ? outcome : look_out((Call *)run);
}

// A kernel that asks has turned out to be long, whatever its estimate.
static bool answer_kernel(Watch *watch) {
    Call *call = (Call *)watch;
    if (is_caller(call) && !call->saved) call->saved = PyEval_SaveThread();
    return is_stopped(watch);
}

Outcome run_on_cpu(Call *call) {
    PyObject *lingering[MOST_LINGERING];
    OnCpu cpu = {.call = *call, .lingering = lingering};
    Run *run = &cpu.call.run;
    run->watch.is_stopped = answer_kernel;
    Outcome outcome = run_steps(run, &device);
    take_gil(&cpu);
    for (int i = 0; outcome && i < run->plan->buffer_count; i++)
        if (run->plan->buffers[i].storage == TEMPORARY) release(run, i);
    call->run = *run;
    // A handler's exception stands, whatever else went wrong meanwhile.
    return cpu.call.stopped ? REPORTED : outcome;
}
