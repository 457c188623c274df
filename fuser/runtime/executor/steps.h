// Runs a plan's steps on a device, which supplies the memory and starts the kernels.
#pragma once

#include "registers.h"

#define MOST_AXES 64

// Besides these, a check that fails, or a CPU's kernel that refuses an index, gives a positive code.
typedef int32_t Outcome;
enum {
    DONE = 0,
    OUT_OF_MEMORY = -1,
    TOO_LARGE = -2,  // a size in bytes overflows
    REPORTED = -3,   // the device has noted the cause itself, which may be that it was told to stop
};

typedef struct {
    int dtype, rank;
    int64_t bytes;
    int64_t shape[MOST_AXES], strides[MOST_AXES];
} Layout;

// A device's own state follows this in a larger struct.
typedef struct {
    Watch watch;
    const Plan *plan;
    Value *registers;
    Value *operands;   // of the launch at hand
    char **memory;     // for each buffer: its data, NOTHING if it is empty, or else NULL
    void **holders;    // for each buffer, what keeps its memory alive, if the device has such things
    const Step *step;  // the last one that was started
} Run;

typedef struct {
    // Sets the buffer's memory, when a step first needs it.
    Outcome (*allocate)(Run *run, int buffer, const Layout *layout);
    void (*release)(Run *run, int buffer);
    Outcome (*launch)(Run *run, const Step *step);
    Outcome (*call_library)(Run *run, const Step *step);
    // Copies an element to the host.
    Outcome (*read)(Run *run, void *element, const char *address, int bytes);
    // Called before each further turn of a loop, so that the run can be stopped.
    Outcome (*turn)(Run *run);
} Device;

// An address for what is empty. A kernel may read its first element, and ignore what it gets.
// It is weak so that every file that includes this one means the same address.
__attribute__((weak, visibility("hidden"), aligned(64))) char fuser_nothing[256];
#define NOTHING fuser_nothing

static inline int64_t integer_in(const Run *run, int number) {
    return run->registers[number].integer;
}

// Gives -1 if the size overflows. A negative extent is a product that has already wrapped.
static inline int64_t bytes_of(int dtype, int rank, const int64_t *shape) {
    int64_t bytes = 1 << dtypes[dtype].shift;
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] == 0) empty = true;
        else if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) return -1;
    }
    return empty ? 0 : bytes;
}

static inline Outcome find_layout(const Run *run, int number, Layout *layout) {
    const Buffer *buffer = &run->plan->buffers[number];
    layout->dtype = buffer->dtype;
    layout->rank = buffer->shape.count;
    for (int axis = 0; axis < layout->rank; axis++) {
        layout->shape[axis] = integer_in(run, buffer->shape.items[axis]);
        layout->strides[axis] = integer_in(run, buffer->strides.items[axis]);
    }
    layout->bytes = bytes_of(layout->dtype, layout->rank, layout->shape);
    return layout->bytes < 0 ? TOO_LARGE : DONE;
}

static inline void start_run(Run *run, const Input *inputs) {
    for (int i = 0; i < run->plan->buffer_count; i++) {
        const Buffer *buffer = &run->plan->buffers[i];
        const Input *input = buffer->storage == ARGUMENT ? &inputs[buffer->source] : NULL;
        run->memory[i] = !input ? NULL : input->empty || !input->data ? NOTHING : input->data;
    }
}

// The buffer whose memory this one uses.
static inline int owner_of(const Plan *plan, int number) {
    return plan->buffers[number].storage == VIEW ? plan->buffers[number].source : number;
}

static inline Outcome provide(Run *run, const Device *device, int number) {
    const int owner = owner_of(run->plan, number);
    if (run->memory[owner]) return DONE;
    Layout layout;
    const Outcome outcome = find_layout(run, owner, &layout);
    return outcome ? outcome : device->allocate(run, owner, &layout);
}

static inline char *address_of(const Run *run, int number) {
    const Buffer *buffer = &run->plan->buffers[number];
    char *const data = run->memory[owner_of(run->plan, number)];
    if (buffer->storage != VIEW || data == NOTHING) return data;
    const int64_t offset = integer_in(run, buffer->offset) * (1 << dtypes[buffer->dtype].shift);
    return (char *)((uintptr_t)data + offset);
}

// Whether the inputs alone decide if a launch runs, and on what scale.
static inline bool is_settled(const Plan *plan, const Step *step) {
    return larger(larger(step->when, step->tasks), larger(step->work, step->scratch)) <
           plan->first_varying;
}

static inline bool takes_watch(const Step *step) {
    return step->operands.count && step->operands.items[step->operands.count - 2] == WATCH_OPERAND;
}

static inline bool is_due(const Run *run, const Step *step) {
    return integer_in(run, step->when) && integer_in(run, step->tasks) > 0;
}

// In picoseconds. An estimate that wrapped was huge, and the bound keeps sums from wrapping.
static inline int64_t work_of(const Run *run, const Step *step) {
    const uint64_t work = integer_in(run, step->work), most = UINT64_C(1) << 44;
    return work < most ? work : most;
}

static inline Outcome find_operands(Run *run, const Device *device, const Step *step) {
    const int32_t *pair = step->operands.items;
    for (int32_t i = 0; i < step->operands.count / 2; i++, pair += 2) {
        if (pair[0] != BUFFER_OPERAND) {
            run->operands[i] = pair[0] == WATCH_OPERAND ? (Value){run} : run->registers[pair[1]];
            continue;
        }
        const Outcome outcome = provide(run, device, pair[1]);
        if (outcome) return outcome;
        run->operands[i].pointer = address_of(run, pair[1]);
    }
    return DONE;
}

static inline Outcome fetch(Run *run, const Device *device, const Step *step) {
    const int dtype = run->plan->buffers[step->operands.items[1]].dtype;
    const int bytes = 1 << dtypes[dtype].shift, spare = 64 - 8 * bytes;
    union { Value value; float single; } found = {{0}};
    const Outcome outcome = device->read(run, &found, run->operands[0].pointer, bytes);
    if (dtype == FLOAT32) found.value.real = found.single;
    if (dtype == BOOL) found.value.integer = found.value.integer != 0;
    if (dtypes[dtype].lowest < 0) found.value.integer = (int64_t)((uint64_t)found.value.integer << spare) >> spare;
    run->registers[step->results.items[1]] = found.value;
    return outcome;
}

static inline void trade(void **a, void **b) {
    void *const first = *a;
    *a = *b;
    *b = first;
}

// One whose size varies may lack memory. Any other has a place of its own to hand over.
static inline Outcome swap(Run *run, const Device *device, const Step *step) {
    const int a = step->operands.items[1], b = step->operands.items[3];
    const Outcome outcome = run->plan->buffers[a].varies ? DONE : find_operands(run, device, step);
    trade((void **)&run->memory[a], (void **)&run->memory[b]);
    if (run->holders) trade(&run->holders[a], &run->holders[b]);
    return outcome;
}

static inline Outcome run_step(Run *run, const Device *device, const Step *step) {
    Outcome outcome = DONE;
    switch (step->kind) {
    case LAUNCH:
        if (!is_due(run, step)) return DONE;
        return (outcome = find_operands(run, device, step)) ? outcome : device->launch(run, step);
    case LIBRARY_CALL: return device->call_library(run, step);
    case ASSIGN:
        find_operands(run, device, step);
        for (int32_t i = 0; i < step->results.count / 2; i++)
            run->registers[step->results.items[2 * i + 1]] = run->operands[i];
        return DONE;
    case FETCH:
        return (outcome = find_operands(run, device, step)) ? outcome : fetch(run, device, step);
    case SWAP: return swap(run, device, step);
    case CHECK: return !integer_in(run, step->when);
    }
    return DONE;
}

// After a failure, the device releases what it still holds.
static inline Outcome run_steps(Run *run, const Device *device) {
    for (const Step *step = run->plan->steps;;) {
        run->step = step;
        for (int32_t i = 0; i < step->release.count; i++) {
            const int number = step->release.items[i];
            device->release(run, number);
            run->memory[number] = NULL;
        }
        for (int32_t i = 0; i < step->compute.count; i++)
            compute_one(run->plan, run->registers, step->compute.items[i]);
        if (step->kind == END) return DONE;
        const bool jumps = step->kind == JUMP && !integer_in(run, step->when);
        const Step *const next = jumps ? &run->plan->steps[step->target] : step + 1;
        const Outcome outcome = next <= step ? device->turn(run) : run_step(run, device, step);
        if (outcome) return run->watch.code ? run->watch.code : outcome;
        step = next;
    }
}
