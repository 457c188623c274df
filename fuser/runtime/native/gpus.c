// Each GPU that Python has opened: its driver, its kernels and the memory kept for temporaries.
// All of this needs the GIL.
#include "runtime.h"

// Past this, a temporary comes from the caller's library, which can reclaim it when memory is short.
#define MOST_KEPT_BYTES (64 << 20)
#define LEAST_BLOCK_BYTES 4096
// In any other mode, an allocation would spoil a capture that another thread has begun.
#define RELAXED 2

static Gpu *_Atomic gpus;

// Blocks. A stream runs its kernels in order, so the next launch on it may have one at once.

static char *take_block(Gpu *gpu, unsigned long long stream, int64_t bytes) {
    if (bytes > MOST_KEPT_BYTES) return NULL;
    // Powers of two, so that sizes that creep up do not use up the room.
    bytes = INT64_C(1) << (64 - __builtin_clzll(larger(bytes, LEAST_BLOCK_BYTES) - 1));
    for (GpuBlock *block = gpu->blocks; block < gpu->blocks + gpu->block_count; block++) {
        if (block->taken || block->stream != stream || block->bytes != bytes) continue;
        block->taken = true;
        return block->data;
    }
    if (gpu->block_count == MOST_GPU_BLOCKS || gpu->kept_bytes + bytes > MOST_KEPT_BYTES)
        return NULL;
    int mode = RELAXED;
    char *data = NULL;
    gpu->driver.cuThreadExchangeStreamCaptureMode(&mode);
    int result = gpu->driver.cuMemAlloc_v2(&data, bytes);
    gpu->driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (result) return NULL;
    gpu->blocks[gpu->block_count++] = (GpuBlock){data, bytes, stream, true};
    gpu->kept_bytes += bytes;
    return data;
}

char *take_gpu_block(Gpu *gpu, unsigned long long stream, int64_t bytes) {
    lock_shared();
    char *data = take_block(gpu, stream, bytes);
    unlock_shared();
    return data;
}

void return_gpu_block(Gpu *gpu, const char *data) {
    lock_shared();
    for (GpuBlock *block = gpu->blocks; block < gpu->blocks + gpu->block_count; block++)
        if (block->data == data) block->taken = false;
    unlock_shared();
}

// With unified addresses, every context's kernels can read it at the host's address.
void allocate_stop(Gpu *gpu) {
    enum { PORTABLE = 1, MAPPED = 2 };
    int mode = RELAXED;
    gpu->driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (gpu->driver.cuMemHostAlloc(&gpu->stop, sizeof(int), PORTABLE | MAPPED)) gpu->stop = NULL;
    else *gpu->stop = 0;
    gpu->driver.cuThreadExchangeStreamCaptureMode(&mode);
}

int64_t kept_gpu_bytes(void) {
    int64_t bytes = 0;
    for (const Gpu *gpu = gpus; gpu; gpu = gpu->next) bytes += gpu->kept_bytes;
    return bytes;
}

// The driver waits for the kernels that use a block, and meanwhile other threads may take some.
void free_gpu_blocks(void) {
    for (Gpu *gpu = gpus; gpu; gpu = gpu->next) {
        char *unused[MOST_GPU_BLOCKS];
        int count = 0, kept = 0;
        lock_shared();
        for (const GpuBlock *block = gpu->blocks; block < gpu->blocks + gpu->block_count; block++) {
            if (block->taken) {
                gpu->blocks[kept++] = *block;
            } else {
                unused[count++] = block->data;
                gpu->kept_bytes -= block->bytes;
            }
        }
        gpu->block_count = kept;
        unlock_shared();
        bool pushed;
        if (!count || enter_context(&gpu->driver, gpu->device, &gpu->primary_context, &pushed))
            continue;
        PyThreadState *saved = PyEval_SaveThread();
        while (count) gpu->driver.cuMemFree_v2(unused[--count]);
        PyEval_RestoreThread(saved);
        leave_context(&gpu->driver, pushed);
    }
}

// What Python calls

static int to_gpu(PyObject *capsule, void *address) {
    return (*(Gpu **)address = PyCapsule_GetPointer(capsule, "gpu")) != NULL;
}

static PyObject *refuse(const Gpu *gpu, int result) {
    return PyErr_Format(PyExc_OSError, "%s", cuda_error(&gpu->driver, result));
}

static PyObject *open_gpu(PyObject *module, PyObject *args) {
    const char *path;
    int number;
    if (!PyArg_ParseTuple(args, "si", &path, &number)) return NULL;
    Gpu opened = {0}, *gpu;
    const char *problem = open_driver(&opened.driver, path);
    if (problem) return PyErr_Format(PyExc_OSError, "%s", problem);
    int result = opened.driver.cuDeviceGet(&opened.device, number);
    if (result) return refuse(&opened, result);
    if (!(gpu = PyMem_RawMalloc(sizeof *gpu))) return PyErr_NoMemory();
    *gpu = opened;
    lock_shared();
    gpu->next = gpus;
    gpus = gpu;
    unlock_shared();
    return PyCapsule_New(gpu, "gpu", NULL);
}

static PyObject *gpu_attribute(PyObject *module, PyObject *args) {
    Gpu *gpu;
    int attribute, value;
    if (!PyArg_ParseTuple(args, "O&i", to_gpu, &gpu, &attribute)) return NULL;
    int result = gpu->driver.cuDeviceGetAttribute(&value, attribute, gpu->device);
    return result ? refuse(gpu, result) : PyLong_FromLong(value);
}

static PyObject *load_cubin(PyObject *module, PyObject *args) {
    Gpu *gpu;
    const char *cubin;
    Py_ssize_t bytes;
    void *library;
    if (!PyArg_ParseTuple(args, "O&y#", to_gpu, &gpu, &cubin, &bytes)) return NULL;
    int result = gpu->driver.cuLibraryLoadData(&library, cubin, NULL, NULL, 0, NULL, NULL, 0);
    return result ? refuse(gpu, result) : PyLong_FromVoidPtr(library);
}

static PyObject *find_kernel(PyObject *module, PyObject *args) {
    Gpu *gpu;
    void *library, *kernel;
    const char *name;
    int clustered;
    if (!PyArg_ParseTuple(args, "O&Ksp", to_gpu, &gpu, &library, &name, &clustered)) return NULL;
    bool pushed;
    int result = enter_context(&gpu->driver, gpu->device, &gpu->primary_context, &pushed);
    if (!result)
        result = find_cuda_kernel(&gpu->driver, &kernel, library, name, gpu->device, clustered);
    leave_context(&gpu->driver, pushed);
    return result ? refuse(gpu, result) : PyLong_FromVoidPtr(kernel);
}

static PyObject *capture_of(PyObject *module, PyObject *args) {
    Gpu *gpu;
    void *stream, *graph;
    int status;
    uint64_t number;
    if (!PyArg_ParseTuple(args, "O&K", to_gpu, &gpu, &stream)) return NULL;
    enum { ACTIVE = 1 };
    if (gpu->driver.cuStreamGetCaptureInfo_v2(stream, &status, &number, &graph, NULL, NULL) ||
        status != ACTIVE)
        Py_RETURN_NONE;
    return Py_BuildValue("KK", (unsigned long long)number, (unsigned long long)graph);
}

// The driver ends a graph on a thread of its own, where nothing may call it or wait for the GIL.
static void set_flag(void *flag) { __atomic_store_n((char *)flag, 1, __ATOMIC_RELEASE); }

static PyObject *flag_end_of_graph(PyObject *module, PyObject *args) {
    Gpu *gpu;
    void *graph, *object;
    PyObject *flag;
    if (!PyArg_ParseTuple(args, "O&KY", to_gpu, &gpu, &graph, &flag)) return NULL;
    enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
    int result = gpu->driver.cuUserObjectCreate(&object, PyByteArray_AS_STRING(flag), set_flag, 1,
                                                NO_DESTRUCTOR_SYNC);
    if (!result) result = gpu->driver.cuGraphRetainUserObject(graph, object, 1, MOVE);
    if (result) return refuse(gpu, result);
    Py_INCREF(flag);  // a graph may outlive the interpreter
    Py_RETURN_NONE;
}

PyMethodDef gpu_functions[] = {
    {"open_gpu", open_gpu, METH_VARARGS},
    {"gpu_attribute", gpu_attribute, METH_VARARGS},
    {"load_cubin", load_cubin, METH_VARARGS},
    {"find_kernel", find_kernel, METH_VARARGS},
    {"capture_of", capture_of, METH_VARARGS},
    {"flag_end_of_graph", flag_end_of_graph, METH_VARARGS},
    {NULL},
};
