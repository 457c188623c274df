// One call of a variant: its checks, the arrays that Python sees, and its results.
#include "runtime.h"

#define INLINE_WORDS 1024

// Arrays

Outcome allocate_array(Call *call, int number, const Layout *layout) {
    const Place *place = &call->variant->place;
    char *data = NULL;
    PyObject *array = place->object                    ? new_gpu_array(place, layout, &data)
                      : call->arguments->kind == TORCH ? new_tensor(layout, &data)
                                                       : new_array(layout, &data);
    if (!array) return REPORTED;
    objects_of(call)[number] = array;
    call->run.memory[number] = layout->bytes ? data : NOTHING;
    return DONE;
}

static PyObject *operand_tuple(Call *call, List pairs);

// Takes over `values`.
static void raise_input_error(PyObject *message, PyObject *values) {
    // A lone tuple is taken as the argument list.
    PyObject *text = values ? PyObject_CallMethod(message, "format", "O", values) : NULL;
    if (text) PyErr_SetObject(InputError, text);
    Py_XDECREF(values);
    Py_XDECREF(text);
}

static void raise_outcome(Call *call, Outcome outcome) {
    if (outcome == REPORTED) return;
    if (outcome == TOO_LARGE)
        return PyErr_SetString(PyExc_MemoryError, "The size of an array overflows 64 bits.");
    if (outcome == OUT_OF_MEMORY)
        return PyErr_SetString(PyExc_MemoryError, "Cannot allocate a fusion's temporary memory.");
    const Step *step = call->run.step;
    PyObject *failures = PyTuple_GET_ITEM(call->variant->failures, step - call->run.plan->steps);
    if (outcome < 0 || outcome > PyTuple_GET_SIZE(failures))
        PyErr_Format(InternalError, "A kernel returned the unknown status %d.", (int)outcome);
    else
        raise_input_error(PyTuple_GET_ITEM(failures, outcome - 1),
                          step->kind == CHECK ? operand_tuple(call, step->operands)
                                              : tuple_of_sizes(call->run.watch.values, 4));
}

static PyObject *object_of(Call *call, int number);

static PyObject *new_view(Call *call, int number, const Layout *layout) {
    const Buffer *buffer = &call->run.plan->buffers[number];
    const Place *place = &call->variant->place;
    PyObject *base = object_of(call, buffer->source);
    if (!base) return NULL;
    int64_t offset = integer_in(&call->run, buffer->offset);
    if (place->object)
        return PyObject_CallFunction(
            place->view, "OONNL", base, PyTuple_GET_ITEM(place->dtypes, layout->dtype),
            tuple_of_sizes(layout->shape, layout->rank),
            tuple_of_sizes(layout->strides, layout->rank), (long long)offset);
    if (call->arguments->kind == TORCH) return view_of_tensor(base, layout, offset);
    char *data = address_of(&call->run, layout->bytes ? number : buffer->source);
    return view_of_array(base, layout, data);
}

// Gives a borrowed reference, and allocates the buffer if this is its first use.
static PyObject *object_of(Call *call, int number) {
    const Buffer *buffer = &call->run.plan->buffers[number];
    if (buffer->storage == ARGUMENT) return call->arguments->items[buffer->source].object;
    if (objects_of(call)[number]) return objects_of(call)[number];
    Layout layout;
    Outcome outcome = find_layout(&call->run, number, &layout);
    if (outcome) raise_outcome(call, outcome);
    else if (buffer->storage == VIEW) objects_of(call)[number] = new_view(call, number, &layout);
    else allocate_array(call, number, &layout);
    return objects_of(call)[number];
}

// Library calls

static PyObject *operand_object(Call *call, OperandKind kind, int number) {
    if (kind == BUFFER_OPERAND) return Py_XNewRef(object_of(call, number));
    if (kind == REAL_OPERAND) return PyFloat_FromDouble(call->run.registers[number].real);
    return PyLong_FromLongLong(integer_in(&call->run, number));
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

Outcome call_function(Call *call, const Step *step) {
    PyObject *operands = operand_tuple(call, step->operands), *function = (PyObject *)step->code;
    PyObject *results = operands ? operand_tuple(call, step->results) : NULL;
    PyObject *none = results ? PyObject_CallFunctionObjArgs(function, operands, results, NULL) : NULL;
    Py_XDECREF(operands);
    Py_XDECREF(results);
    Py_XDECREF(none);
    return none ? DONE : REPORTED;
}

// The call

static void raise_failed_check(Call *call, PyObject *row) {
    PyObject *message = PyTuple_GET_ITEM(row, 0), *bytes = PyTuple_GET_ITEM(row, 1);
    List pairs = {(const int32_t *)PyBytes_AS_STRING(bytes), Py_SIZE(bytes) / sizeof(int32_t)};
    raise_input_error(message, operand_tuple(call, pairs));
}

static int prepare_writes(const Call *call) {
    for (Py_ssize_t i = 0; i < call->arguments->count; i++) {
        const Argument *argument = &call->arguments->items[i];
        if (!call->run.plan->parameters[i].written) continue;
        if (check_writable(argument, i) < 0) return -1;
        if (argument->kind == TORCH && mark_tensor_written(argument->given) < 0) return -1;
    }
    return 0;
}

// Whether a result has memory of its own, which no other result shares.
static bool stands_alone(const Plan *plan, int number) {
    int sharers = 0;
    for (int32_t i = 0; i < plan->results.count; i++)
        sharers += owner_of(plan, plan->results.items[i]) == number;
    return plan->buffers[number].storage == ARRAY && sharers == 1;
}

// Each target that fits takes the place of the tensor that would be allocated.
static int adopt_targets(Call *call, PyObject *targets) {
    List results = call->run.plan->results;
    if (PyTuple_GET_SIZE(targets) != results.count) {
        PyErr_SetString(InternalError, "A call needs a target or None for each result.");
        return -1;
    }
    for (Py_ssize_t i = 0; i < results.count; i++) {
        PyObject *target = PyTuple_GET_ITEM(targets, i);
        int number = results.items[i];
        Layout layout;
        if (target == Py_None || !stands_alone(call->run.plan, number) ||
            call->run.plan->buffers[number].varies || find_layout(&call->run, number, &layout) || !layout.bytes)
            continue;
        char *data;
        int fits = tensor_fits(target, &layout, call->arguments->gpu, &data);
        if (fits < 0) return -1;
        if (!fits) continue;
        objects_of(call)[number] = Py_NewRef(target);
        call->run.memory[number] = data;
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
    List results = call->run.plan->results;
    PyObject *list = PyList_New(results.count);
    for (Py_ssize_t i = 0; list && i < results.count; i++) {
        const Buffer *buffer = &call->run.plan->buffers[results.items[i]];
        PyObject *result = buffer->storage == ARGUMENT
                               ? call->arguments->items[buffer->source].given
                               : object_of(call, results.items[i]);
        if (result) PyList_SET_ITEM(list, i, Py_NewRef(result));
        else Py_CLEAR(list);
    }
    return list;
}

static PyObject *run_call(Call *call, PyObject *targets, bool is_entered) {
    const Place *place = &call->variant->place;
    void *stream = NULL;
    int is_ready = place->object ? find_stream(place, is_entered, &stream) : 1;
    if (is_ready <= 0) return is_ready ? NULL : Py_NewRef(Py_NotImplemented);
    if ((targets && adopt_targets(call, targets) < 0) || prepare_writes(call) < 0) return NULL;
    Outcome outcome = place->object ? run_on_gpu(call, stream) : run_on_cpu(call);
    if (outcome) {
        raise_outcome(call, outcome);
        return NULL;
    }
    PyObject *results = collect_results(call);
    if (results && targets && copy_to_other_targets(results, targets) < 0) Py_CLEAR(results);
    return results;
}

PyObject *run_variant(Variant *variant, const Arguments *arguments, PyObject *targets,
                      bool is_entered) {
    const Plan *plan = &variant->plan;
    size_t values = plan->register_count + plan->most_operands;
    size_t bytes = (values + 2 * plan->buffer_count) * sizeof(Value);
    Value inline_words[INLINE_WORDS];
    Value *words = bytes <= sizeof inline_words ? inline_words : PyMem_Malloc(bytes);
    // Another thread may set the variant's registers as soon as any Python code runs.
    if (words) memcpy(words, variant->registers, plan->register_count * sizeof(Value));
    int32_t failed_check = variant->failed_check;
    unlock_shared();
    if (!words) return PyErr_NoMemory();

    Call call = {
        .run.plan = plan,
        .run.registers = words,
        .run.operands = words + plan->register_count,
        .run.memory = (char **)(words + values),
        .run.holders = (void **)(words + values + plan->buffer_count),
        .variant = variant,
        .arguments = arguments,
        .thread = pthread_self(),
    };
    for (int i = 0; i < plan->buffer_count; i++) objects_of(&call)[i] = NULL;
    start_run(&call.run, arguments->inputs);

    PyObject *results = NULL;
    if (failed_check >= 0)
        raise_failed_check(&call, PyTuple_GET_ITEM(variant->messages, failed_check));
    else
        results = run_call(&call, targets, is_entered);

    for (int i = 0; i < plan->buffer_count; i++) Py_XDECREF(objects_of(&call)[i]);
    if (words != inline_words) PyMem_Free(words);
    return results;
}
