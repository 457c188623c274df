// A GPU's stream as the executor's device. It waits only to read a number back, and for a kernel
// with a loop that may never end.
#include "runtime.h"

typedef struct {
    Call call;
    const Place *place;
    void *stream;
    // Whether temporaries may come from the GPU's own blocks, and the stream's number there.
    enum { UNKNOWN, MAY_KEEP, MAY_NOT_KEEP } keeping;
    unsigned long long stream_number;
    // Stands in for NOTHING.
    char *spare;
    PyObject *spare_array;
    unsigned turns;
} OnGpu;

static bool is_capturing(const Gpu *gpu, void *stream) {
    int status;
    return gpu->driver.cuStreamIsCapturing(stream, &status) || status;
}

static int64_t ask(PyObject *function) {
    PyObject *number = PyObject_CallNoArgs(function);
    int64_t answer = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return answer;
}

int find_stream(const Place *place, bool is_entered, void **stream) {
    if (!is_entered && ask(place->current) != place->number) return PyErr_Occurred() ? -1 : 0;
    *stream = (void *)ask(place->stream);
    if (PyErr_Occurred()) return -1;
    // CuPy's allocator would hand out memory again that a captured graph goes on writing to.
    return is_entered || place->kind != CUPY || !is_capturing(place->gpu, *stream);
}

PyObject *new_gpu_array(const Place *place, const Layout *layout, char **data) {
    PyObject *array = PyObject_CallFunction(
        place->empty, "NNO", tuple_of_sizes(layout->shape, layout->rank),
        tuple_of_sizes(layout->strides, layout->rank),
        PyTuple_GET_ITEM(place->dtypes, layout->dtype));
    if (!array || !layout->bytes) return array;
    int gpu;
    if ((place->kind == TORCH ? find_tensor_data : find_cupy_data)(array, data, &gpu) < 0)
        Py_CLEAR(array);
    return array;
}

// A graph replays at any time and on any stream, so its memory must be the library's.
static Outcome find_memory(OnGpu *on, int64_t bytes, char **data, PyObject **array) {
    Gpu *gpu = on->place->gpu;
    if (on->keeping == UNKNOWN) {
        bool may_keep = !is_capturing(gpu, on->stream) &&
                        gpu->driver.cuStreamGetId(on->stream, &on->stream_number) == 0;
        on->keeping = may_keep ? MAY_KEEP : MAY_NOT_KEEP;
    }
    if (on->keeping == MAY_KEEP && (*data = take_gpu_block(gpu, on->stream_number, bytes)))
        return DONE;
    Layout layout = {.dtype = UINT8, .rank = 1, .bytes = bytes, .shape = {bytes}, .strides = {1}};
    return (*array = new_gpu_array(on->place, &layout, data)) ? DONE : REPORTED;
}

static void give_back(OnGpu *on, char *data, PyObject **array) {
    if (*array) Py_CLEAR(*array);
    else if (data && data != NOTHING) return_gpu_block(on->place->gpu, data);
}

static Outcome allocate(Run *run, int number, const Layout *layout) {
    OnGpu *on = (OnGpu *)run;
    if (run->plan->buffers[number].storage == ARRAY)
        return allocate_array(&on->call, number, layout);
    if (layout->bytes)
        return find_memory(on, layout->bytes, &run->memory[number], &objects_of(&on->call)[number]);
    run->memory[number] = NOTHING;
    return DONE;
}

static void release(Run *run, int number) {
    OnGpu *on = (OnGpu *)run;
    give_back(on, run->memory[number], &objects_of(&on->call)[number]);
}

static Outcome fail(OnGpu *on, int result) {
    char text[256];
    explain_failed_step(&on->place->gpu->driver, &on->call.run, result, text, sizeof text);
    PyErr_SetString(result == CUDA_ASSERTION_FAILED ? InputError : ToolchainError, text);
    return REPORTED;
}

// The driver's own waits are deaf to signals. `stop` is NULL, or ends the kernel that is running.
static Outcome wait_for_stream(OnGpu *on, volatile int *stop) {
    const Driver *driver = &on->place->gpu->driver;
    int result;
    on->call.saved = PyEval_SaveThread();
    while ((result = driver->cuStreamQuery(on->stream)) == CUDA_NOT_READY) {
        if (!is_stopped(&on->call.run.watch)) sched_yield();
        else if (stop) *stop = 1;
        else break;
    }
    PyEval_RestoreThread(on->call.saved);
    on->call.saved = NULL;
    if (stop) *stop = 0;
    return on->call.stopped ? REPORTED : result ? fail(on, result) : DONE;
}

// Gives NULL where no signal could reach the kernel.
static int *find_stop(OnGpu *on) {
    Gpu *gpu = on->place->gpu;
    if (!is_main_thread() || is_capturing(gpu, on->stream)) return NULL;
    if (!gpu->stop) allocate_stop(gpu);
    return gpu->stop;
}

static Outcome launch(Run *run, const Step *step) {
    OnGpu *on = (OnGpu *)run;
    for (int32_t i = 0; !on->spare && i < step->operands.count / 2; i++)
        if (is_empty_operand(run, step, i) &&
            find_memory(on, sizeof NOTHING, &on->spare, &on->spare_array))
            return REPORTED;
    const Driver *driver = &on->place->gpu->driver;
    int *stop = takes_watch(step) ? find_stop(on) : NULL;
    // The driver waits when its queue is full, perhaps for a callback that needs the GIL.
    PyThreadState *saved = PyEval_SaveThread();
    int result = launch_on_stream(driver, run, step, (void *)step->code, on->stream, on->spare, stop);
    PyEval_RestoreThread(saved);
    return result ? fail(on, result) : stop ? wait_for_stream(on, stop) : DONE;
}

static Outcome call_library(Run *run, const Step *step) { return call_function((Call *)run, step); }

static Outcome read_element(Run *run, void *element, const char *address, int bytes) {
    OnGpu *on = (OnGpu *)run;
    const Gpu *gpu = on->place->gpu;
    if (is_capturing(gpu, on->stream)) {
        PyErr_SetString(InputError, CANNOT_CAPTURE);
        return REPORTED;
    }
    if (wait_for_stream(on, NULL)) return REPORTED;
    // Into pageable memory, the copy is over when this returns.
    PyThreadState *saved = PyEval_SaveThread();
    int result = gpu->driver.cuMemcpyDtoHAsync_v2(element, address, bytes, on->stream);
    PyEval_RestoreThread(saved);
    return result ? fail(on, result) : DONE;
}

static Outcome turn(Run *run) {
    // Each launch lets other threads run, but a loop need have none.
    if (++((OnGpu *)run)->turns % 1024 == 0) PyEval_RestoreThread(PyEval_SaveThread());
    return is_stopped(&run->watch) ? REPORTED : DONE;
}

Outcome run_on_gpu(Call *call, void *stream) {
    static const Device device = {allocate, release, launch, call_library, read_element, turn};
    OnGpu on = {.call = *call, .place = &call->variant->place, .stream = stream};
    Gpu *gpu = on.place->gpu;
    bool pushed;
    int result = enter_context(&gpu->driver, gpu->device, &gpu->primary_context, &pushed);
    if (result) {
        PyErr_Format(ToolchainError, "Cannot use cuda:%d: %s.", on.place->number,
                     cuda_error(&gpu->driver, result));
        return REPORTED;
    }
    Run *run = &on.call.run;
    Outcome outcome = run_steps(run, &device);
    for (int i = 0; outcome && i < run->plan->buffer_count; i++)
        if (run->plan->buffers[i].storage == TEMPORARY) release(run, i);
    give_back(&on, on.spare, &on.spare_array);
    leave_context(&gpu->driver, pushed);
    call->run = *run;
    return outcome;
}
