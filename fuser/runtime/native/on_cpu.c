// The CPU as the executor's device.
#include "runtime.h"

#include "waves.h"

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
    Waves *waves;
    // What went wrong in launches that were held, where no step could give it.
    Outcome late;
} OnCpu;

static void take_gil(OnCpu *cpu) {
    if (cpu->call.saved) PyEval_RestoreThread(cpu->call.saved);
    cpu->call.saved = NULL;
    cpu->work_with_gil = 0;
    while (cpu->lingering_count) Py_DECREF(cpu->lingering[--cpu->lingering_count]);
}

static Outcome catch_up(OnCpu *cpu) {
    if (cpu->waves && !cpu->late) cpu->late = run_held(cpu->waves, &cpu->call.run);
    return cpu->late;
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
    if (run->memory[number]) catch_up(cpu);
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
    if (catch_up((OnCpu *)run)) return ((OnCpu *)run)->late;
    take_gil((OnCpu *)run);
    return call_function((Call *)run, step);
}

static Outcome read_element(Run *run, void *element, const char *address, int bytes) {
    OnCpu *cpu = (OnCpu *)run;
    if (will_write(cpu->waves, run, run->step->operands.items[1])) catch_up(cpu);
    memcpy(element, address, bytes);
    return cpu->late;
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
    if (cpu->call.saved || (cpu->work_with_gil += work) < WORK_WITHOUT_GIL) return DONE;
    return release_gil(cpu);
}

static Outcome run_part(Run *run, const Launch *launch) {
    OnCpu *cpu = (OnCpu *)run;
    cpu->call.unwatched_work += launch->work;
    const Outcome outcome = run_launch(launch, cpu->torch_threads);
    return outcome ? outcome : look_out(&cpu->call);
}

static Outcome launch(Run *run, const Step *step) {
    OnCpu *cpu = (OnCpu *)run;
    const Outcome outcome = cpu->late ? cpu->late : spend(cpu, work_of(run, step));
    if (outcome) return outcome;
    if (step->itinerary.count || cpu->waves)
        return run_or_hold(&cpu->waves, run, step, run_part, cpu->torch_threads);
    const Launch launch = launch_of(run, step);
    return run_part(run, &launch);
}

static Outcome turn(Run *run) {
    ((Call *)run)->unwatched_work += WORK_OF_TURN;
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
    // Even after a failed check, since the writes before it stand.
    if (!cpu.call.stopped && catch_up(&cpu)) outcome = cpu.late;
    free(cpu.waves);
    cpu.waves = NULL;
    take_gil(&cpu);
    for (int i = 0; outcome && i < run->plan->buffer_count; i++)
        if (run->plan->buffers[i].storage == TEMPORARY) release(run, i);
    call->run = *run;
    // A handler's exception stands, whatever else went wrong meanwhile.
    return cpu.call.stopped ? REPORTED : outcome;
}
