// Runs one call of a variant: its checks, its buffers and its steps.
#include "runtime.h"

#define INLINE_WORDS 1024

// In picoseconds. Shorter runs keep the GIL, as taking it back could cost more than they do.
#define WORK_WITHOUT_GIL WORK_PER_THREAD

typedef struct {
    char *data;        // NULL for an empty buffer
    PyObject *object;  // its array, once one is needed
} Slot;

typedef struct {
    const Variant *variant;
    const Arguments *arguments;
    Value *registers, *operands;
    Slot *slots;
} Call;

// Buffers

// Gives false if the size overflows. A negative extent is a product that has already wrapped.
static bool find_layout(const Call *call, const Buffer *buffer, Layout *layout) {
    layout->dtype = buffer->dtype;
    layout->rank = buffer->shape.count;
    int64_t bytes = 1 << dtypes[buffer->dtype].shift;
    bool empty = false;
    for (int axis = 0; axis < layout->rank; axis++) {
        int64_t size = layout->shape[axis] = call->registers[buffer->shape.items[axis]].integer;
        layout->strides[axis] = call->registers[buffer->strides.items[axis]].integer;
        if (size == 0) empty = true;
        else if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return false;
    }
    layout->bytes = empty ? 0 : bytes;
    return true;
}

static char *address_of(const Call *call, int number) {
    static _Alignas(64) char nothing[256];
    const Buffer *buffer = &call->variant->buffers[number];
    char *data = call->slots[buffer->storage == VIEW ? buffer->source : number].data;
    if (!data) return nothing;
    if (buffer->storage != VIEW) return data;
    int64_t offset = call->registers[buffer->offset].integer * (1 << dtypes[buffer->dtype].shift);
    return (char *)((uintptr_t)data + offset);
}

static PyObject *object_of(Call *call, int number);

static PyObject *new_view(Call *call, int number, const Layout *layout) {
    const Buffer *buffer = &call->variant->buffers[number];
    PyObject *base = object_of(call, buffer->source);
    if (!base) return NULL;
    if (call->arguments->torch)
        return view_of_tensor(base, layout, call->registers[buffer->offset].integer);
    return view_of_array(base, layout, address_of(call, layout->bytes ? number : buffer->source));
}

// Gives a borrowed reference, and allocates the buffer if this is its first use.
static PyObject *object_of(Call *call, int number) {
    const Buffer *buffer = &call->variant->buffers[number];
    Slot *slot = &call->slots[number];
    if (buffer->storage == ARGUMENT) return call->arguments->items[buffer->source].object;
    if (slot->object) return slot->object;
    Layout layout;
    if (!find_layout(call, buffer, &layout))
        return PyErr_Format(PyExc_MemoryError, "The size of an array overflows 64 bits.");
    if (buffer->storage == VIEW) return slot->object = new_view(call, number, &layout);
    char *data = NULL;
    slot->object = (call->arguments->torch ? new_tensor : new_array)(&layout, &data);
    if (slot->object && layout.bytes) slot->data = data;
    return slot->object;
}

// Buffers that Python sees come and go with the GIL held, and the others between launches.

static int acquire_objects(Call *call, const Step *step) {
    for (Py_ssize_t i = 0; i < step->acquire.count; i++) {
        int number = step->acquire.items[i];
        if (call->variant->buffers[number].storage == OBJECT && !object_of(call, number)) return -1;
    }
    return 0;
}

static void release_objects(Call *call, const Step *step) {
    for (Py_ssize_t i = 0; i < step->release.count; i++)
        Py_CLEAR(call->slots[step->release.items[i]].object);
}

static bool acquire_memory(Call *call, const Step *step) {
    for (Py_ssize_t i = 0; i < step->acquire.count; i++) {
        int number = step->acquire.items[i];
        const Buffer *buffer = &call->variant->buffers[number];
        if (buffer->storage != MEMORY) continue;
        Layout layout;
        if (!find_layout(call, buffer, &layout)) return false;
        if (layout.bytes && !(call->slots[number].data = allocate_block(layout.bytes)))
            return false;
    }
    return true;
}

static void release_memory(Call *call, int number) {
    if (call->variant->buffers[number].storage != MEMORY) return;
    free_block(call->slots[number].data);
    call->slots[number].data = NULL;
}

// Steps

static bool is_due(const Call *call, const Step *step) {
    return call->registers[step->when].integer && call->registers[step->tasks].integer > 0;
}

static int64_t work_of(const Call *call, const Step *step) {
    // An estimate that wrapped was huge. The bound keeps sums of these from wrapping.
    uint64_t work = call->registers[step->work].integer;
    return Py_MIN(work, UINT64_C(1) << 44);
}

static int32_t launch_step(Call *call, const Step *step, int torch_threads) {
    if (!acquire_memory(call, step)) return OUT_OF_MEMORY;
    int32_t status = 0;
    if (is_due(call, step)) {
        const int32_t *pair = step->operands.items;
        for (Py_ssize_t i = 0; i < step->operands.count / 2; i++, pair += 2) {
            if (pair[0] == BUFFER_OPERAND) call->operands[i].pointer = address_of(call, pair[1]);
            else call->operands[i] = call->registers[pair[1]];
        }
        Launch launch = {
            .kernel = step->kernel,
            .arguments = call->operands,
            .tasks = call->registers[step->tasks].integer,
            .work = work_of(call, step),
            .scratch = call->registers[step->scratch].integer,
        };
        status = run_launch(&launch, torch_threads);
    }
    for (Py_ssize_t i = 0; i < step->release.count; i++)
        release_memory(call, step->release.items[i]);
    return status;
}

static void raise_failure(const Step *step, int32_t status) {
    if (status == OUT_OF_MEMORY)
        PyErr_SetString(PyExc_MemoryError, "Cannot allocate a fusion's temporary memory.");
    else if (status > 0 && status <= PyTuple_GET_SIZE(step->failures))
        PyErr_SetObject(InputError, PyTuple_GET_ITEM(step->failures, status - 1));
    else
        PyErr_Format(InternalError, "A kernel returned the unknown status %d.", (int)status);
}

static int run_launches(Call *call, const Step *begin, const Step *end) {
    int64_t work = 0;
    for (const Step *step = begin; step < end; step++)
        if (is_due(call, step)) work += work_of(call, step);
    bool heavy = work >= WORK_WITHOUT_GIL;
    int torch_threads = heavy && call->arguments->torch ? torch_thread_count() : 0;
    if (torch_threads < 0) return -1;

    PyThreadState *state = heavy ? PyEval_SaveThread() : NULL;
    int32_t status = 0;
    const Step *step = begin;
    while (step < end && !(status = launch_step(call, step, torch_threads))) step++;
    if (heavy) PyEval_RestoreThread(state);

    if (status) raise_failure(step, status);
    return status ? -1 : 0;
}

static PyObject *operand_object(Call *call, OperandKind kind, int number) {
    if (kind == BUFFER_OPERAND) return Py_XNewRef(object_of(call, number));
    if (kind == REAL_OPERAND) return PyFloat_FromDouble(call->registers[number].real);
    return PyLong_FromLongLong(call->registers[number].integer);
}

static PyObject *operand_tuple(Call *call, List pairs) {
    PyObject *tuple = PyTuple_New(pairs.count / 2);
    for (Py_ssize_t i = 0; tuple && i < pairs.count / 2; i++) {
        PyObject *item = operand_object(call, pairs.items[2 * i], pairs.items[2 * i + 1]);
        if (item) PyTuple_SET_ITEM(tuple, i, item);
        else Py_CLEAR(tuple);
    }
    return tuple;
}

static int call_library(Call *call, const Step *step) {
    PyObject *operands = operand_tuple(call, step->operands);
    PyObject *results = operands ? operand_tuple(call, step->results) : NULL;
    PyObject *none =
        results ? PyObject_CallFunctionObjArgs(step->function, operands, results, NULL) : NULL;
    Py_XDECREF(operands);
    Py_XDECREF(results);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static int run_steps(Call *call) {
    const Step *last = call->variant->steps + call->variant->step_count;
    for (const Step *begin = call->variant->steps, *end; begin < last; begin = end) {
        end = begin + 1;
        while (!begin->function && end < last && !end->function) end++;
        for (const Step *step = begin; step < end; step++)
            if (acquire_objects(call, step) < 0) return -1;
        if ((begin->function ? call_library(call, begin) : run_launches(call, begin, end)) < 0)
            return -1;
        for (const Step *step = begin; step < end; step++) release_objects(call, step);
    }
    return 0;
}

// The call

static void raise_failed_check(Call *call, PyObject *row) {
    PyObject *message = PyTuple_GET_ITEM(row, 0), *bytes = PyTuple_GET_ITEM(row, 1);
    List pairs = {(const int32_t *)PyBytes_AS_STRING(bytes), Py_SIZE(bytes) / sizeof(int32_t)};
    PyObject *values = operand_tuple(call, pairs);
    // A lone tuple is taken as the argument list.
    PyObject *text = values ? PyObject_CallMethod(message, "format", "O", values) : NULL;
    if (text) PyErr_SetObject(InputError, text);
    Py_XDECREF(values);
    Py_XDECREF(text);
}

static int prepare_writes(const Call *call) {
    for (Py_ssize_t i = 0; i < call->arguments->count; i++) {
        const Argument *argument = &call->arguments->items[i];
        if (!call->variant->parameters[i].written) continue;
        if (check_writable(argument, i) < 0) return -1;
        if (argument->kind == TENSOR && mark_tensor_written(argument->given) < 0) return -1;
    }
    return 0;
}

// Whether a result has memory of its own, which no other result shares.
static bool stands_alone(const Variant *variant, int number) {
    int sharers = 0;
    for (Py_ssize_t i = 0; i < variant->results.count; i++) {
        const Buffer *buffer = &variant->buffers[variant->results.items[i]];
        sharers += (buffer->storage == VIEW ? buffer->source : variant->results.items[i]) == number;
    }
    return variant->buffers[number].storage == OBJECT && sharers == 1;
}

// Each target that fits takes the place of the tensor that would be allocated.
static int adopt_targets(Call *call, PyObject *targets) {
    List results = call->variant->results;
    if (PyTuple_GET_SIZE(targets) != results.count) {
        PyErr_SetString(InternalError, "A call needs a target or None for each result.");
        return -1;
    }
    for (Py_ssize_t i = 0; i < results.count; i++) {
        PyObject *target = PyTuple_GET_ITEM(targets, i);
        int number = results.items[i];
        Layout layout;
        if (target == Py_None || !stands_alone(call->variant, number) ||
            !find_layout(call, &call->variant->buffers[number], &layout) || !layout.bytes)
            continue;
        char *data;
        int fits = tensor_fits(target, &layout, &data);
        if (fits < 0) return -1;
        if (fits) call->slots[number] = (Slot){data, Py_NewRef(target)};
    }
    return 0;
}

static int copy_to_other_targets(PyObject *results, PyObject *targets) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(targets); i++) {
        PyObject *target = PyTuple_GET_ITEM(targets, i), *result = PyList_GET_ITEM(results, i);
        if (target == Py_None || target == result) continue;
        PyObject *filled = PyObject_CallMethod(target, "copy_", "O", result);
        if (!filled || PyList_SetItem(results, i, filled) < 0) return -1;
    }
    return 0;
}

static PyObject *collect_results(Call *call) {
    List results = call->variant->results;
    PyObject *list = PyList_New(results.count);
    for (Py_ssize_t i = 0; list && i < results.count; i++) {
        const Buffer *buffer = &call->variant->buffers[results.items[i]];
        PyObject *result = buffer->storage == ARGUMENT
                               ? call->arguments->items[buffer->source].given
                               : object_of(call, results.items[i]);
        if (result) PyList_SET_ITEM(list, i, Py_NewRef(result));
        else Py_CLEAR(list);
    }
    return list;
}

PyObject *run_variant(Variant *variant, const Arguments *arguments, PyObject *targets) {
    const Program *program = &variant->program;
    Py_ssize_t registers = program->constants + program->count;
    size_t bytes = (registers + variant->most_operands) * sizeof(Value) +
                   variant->buffer_count * sizeof(Slot);
    Value inline_words[INLINE_WORDS];
    Value *words = bytes <= sizeof inline_words ? inline_words : PyMem_Malloc(bytes);
    if (!words) return PyErr_NoMemory();

    // Another thread may evaluate the program as soon as any Python code runs.
    Call call = {
        .variant = variant,
        .arguments = arguments,
        .registers = memcpy(words, program->registers, registers * sizeof(Value)),
        .operands = words + registers,
        .slots = (Slot *)(words + registers + variant->most_operands),
    };
    for (Py_ssize_t i = 0; i < variant->buffer_count; i++) {
        const Buffer *buffer = &variant->buffers[i];
        bool given = buffer->storage == ARGUMENT && !arguments->items[buffer->source].empty;
        call.slots[i] = (Slot){given ? arguments->items[buffer->source].data : NULL, NULL};
    }

    PyObject *results = NULL;
    if (program->failed_check >= 0)
        raise_failed_check(&call, PyTuple_GET_ITEM(variant->messages, program->failed_check));
    else if ((!targets || adopt_targets(&call, targets) == 0) && prepare_writes(&call) == 0 &&
             run_steps(&call) == 0)
        results = collect_results(&call);
    if (results && targets && copy_to_other_targets(results, targets) < 0) Py_CLEAR(results);

    for (Py_ssize_t i = 0; i < variant->buffer_count; i++) {
        Py_XDECREF(call.slots[i].object);
        release_memory(&call, i);
    }
    if (words != inline_words) PyMem_Free(words);
    return results;
}
