// Reads and makes torch tensors, through DLPack and the callables that torch_tensors.py binds.
#include "runtime.h"

#include "dlpack.h"

static struct {
    // These are set last, since other threads take them to mean that the rest are there.
    PyObject *_Atomic tensor_type, *_Atomic parameter_type;
    PyObject *dtypes;
    PyObject *is_neg, *is_conj, *to_dlpack, *from_dlpack, *empty, *view, *written, *thread_count;
    PyObject *storage_address, *is_grad_enabled, *count_modes, *requires_grad, *is_tracing;
    // The globals of two modules, each with the name of the one that says whether it is in use.
    PyObject *profiler, *profiler_flag, *forward_ad, *forward_level;
    // Where a storage says that it can be resized, and by which allocator. NULL if unknown.
    Py_ssize_t resizable_at, allocator_at;
    void *allocator;
    const DLExchangeApi *api;
} torch;

PyObject *bind_torch(PyObject *module, PyObject *args, PyObject *keywords) {
    static char *names[] = {"tensor_type", "parameter_type", "dtypes", "is_neg", "is_conj",
                            "to_dlpack", "from_dlpack", "empty", "view", "written",
                            "thread_count", "exchange_api", "share_threads",
                            "storage_address", "storage_fields", "is_grad_enabled", "count_modes",
                            "requires_grad", "profiler", "forward_ad", "is_tracing", NULL};
    PyObject *tensor_type, *parameter_type, *capsule;
    int share_threads;
    Py_ssize_t allocator;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "$OOO!OOOOOOOOOpO(nnn)OOO(O!U)(O!U)O", names, &tensor_type, &parameter_type,
            &PyTuple_Type, &torch.dtypes, &torch.is_neg, &torch.is_conj, &torch.to_dlpack,
            &torch.from_dlpack, &torch.empty, &torch.view, &torch.written, &torch.thread_count,
            &capsule, &share_threads, &torch.storage_address, &torch.resizable_at,
            &torch.allocator_at, &allocator, &torch.is_grad_enabled, &torch.count_modes,
            &torch.requires_grad, &PyDict_Type, &torch.profiler, &torch.profiler_flag, &PyDict_Type,
            &torch.forward_ad, &torch.forward_level, &torch.is_tracing))
        return NULL;
    torch.allocator = (void *)allocator;
    if (!PyDict_Copy(keywords)) return NULL;  // which keeps them for the life of the process
    torch.api = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const DLExchangeApi *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (api->major == 1 && api->tensor_from_object) torch.api = api;
    }
    if (share_threads) share_openmp_threads();
    torch.parameter_type = parameter_type;
    torch.tensor_type = tensor_type;
    Py_RETURN_NONE;
}

bool is_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == torch.tensor_type || type == torch.parameter_type;
}

// The shape and strides last as long as the tensor and `*capsule`, which may stay NULL.
static int export_tensor(PyObject *object, DLTensor *tensor, PyObject **capsule) {
    if (torch.api) return torch.api->tensor_from_object(object, tensor) ? -1 : 0;
    Py_XSETREF(*capsule, PyObject_CallOneArg(torch.to_dlpack, object));
    DLManagedTensor *managed = *capsule ? PyCapsule_GetPointer(*capsule, "dltensor") : NULL;
    if (!managed) return -1;
    *tensor = managed->tensor;
    return 0;
}

static const uint8_t dlpack_codes[DTYPE_COUNT] = {
    [BOOL] = DL_BOOL,
    [INT8 ... INT64] = DL_INT,
    [UINT8 ... UINT64] = DL_UINT,
    [FLOAT16] = DL_FLOAT,
    [BFLOAT16] = DL_BFLOAT,
    [FLOAT32 ... FLOAT64] = DL_FLOAT,
    [COMPLEX64 ... COMPLEX128] = DL_COMPLEX,
    [FLOAT8_E4M3FN] = DL_FLOAT8_E4M3FN,
    [FLOAT8_E5M2] = DL_FLOAT8_E5M2,
};

static int gpu_of(const DLTensor *tensor) {
    return tensor->device_type == DL_CUDA ? tensor->device_id : NO_GPU;
}

static int dtype_of(const DLTensor *tensor) {
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (dlpack_codes[dtype] == tensor->code && 8 << dtypes[dtype].shift == tensor->bits)
            return tensor->lanes == 1 ? dtype : -1;
    return -1;
}

// Takes a new reference, or NULL after an error.
static int is_true(PyObject *answer) {
    int yes = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return yes;
}

static int ask(PyObject *question, PyObject *tensor) {
    return is_true(PyObject_CallOneArg(question, tensor));
}

int read_tensor(Argument *argument) {
    DLTensor tensor;
    if (export_tensor(argument->object, &tensor, &argument->export) < 0) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
        PyErr_Clear();  // `adapt` says what is wrong with it
        return 0;
    }
    int dtype = dtype_of(&tensor);
    if (tensor.device_type != DL_CPU && tensor.device_type != DL_CUDA) return 0;
    if (dtype < 0 || tensor.rank > NPY_MAXDIMS) return 0;
    if (tensor.rank && !tensor.strides) return 0;

    // DLPack ignores the flags that say the stored values are yet to be negated or conjugated.
    int lazy = ask(torch.is_neg, argument->object);
    if (!lazy && tensor.code == DL_COMPLEX) lazy = ask(torch.is_conj, argument->object);
    if (lazy) return lazy < 0 ? -1 : 0;

    argument->kind = TORCH;
    argument->gpu = gpu_of(&tensor);
    Input *input = argument->input;
    input->dtype = dtype;
    input->rank = tensor.rank;
    input->shape = tensor.shape;
    input->strides = tensor.strides;
    input->stride_shift = 0;
    input->empty = has_no_elements(tensor.rank, tensor.shape);
    input->data = (char *)((uintptr_t)tensor.data + tensor.byte_offset);
    // Weights mapped from a safetensors file can start at any byte. x86-64 and AArch64 load and
    // store there, so we use them in place as torch does, and do not copy them on every call.
    return (input->empty || tensor.data) && (argument->gpu == NO_GPU || is_aligned(input));
}

bool is_profiled(void) {
    return torch.tensor_type &&
           PyDict_GetItemWithError(torch.profiler, torch.profiler_flag) == Py_True;
}

int torch_is_watching(const Arguments *arguments) {
    PyObject *level = PyDict_GetItemWithError(torch.forward_ad, torch.forward_level);
    if (level && PyLong_AsLong(level) >= 0) return 1;
    int has_modes = is_true(PyObject_CallNoArgs(torch.count_modes));
    if (!has_modes) has_modes = is_true(PyObject_CallNoArgs(torch.is_tracing));
    if (has_modes) return has_modes;
    descrgetfunc get = Py_TYPE(torch.requires_grad)->tp_descr_get;
    for (Py_ssize_t i = 0; i < arguments->count; i++) {
        if (arguments->items[i].kind != TORCH) continue;
        PyObject *answer = get(torch.requires_grad, arguments->items[i].given, NULL);
        int needs = is_true(answer);
        if (needs) return needs < 0 ? -1 : is_true(PyObject_CallNoArgs(torch.is_grad_enabled));
    }
    return 0;
}

int find_tensor_data(PyObject *object, char **data, int *gpu) {
    DLTensor tensor;
    PyObject *capsule = NULL;
    int status = export_tensor(object, &tensor, &capsule);
    if (status == 0) {
        bool has_data = tensor.data && (tensor.device_type == DL_CPU || gpu_of(&tensor) != NO_GPU);
        *data = has_data ? (char *)tensor.data + tensor.byte_offset : NULL;
        *gpu = gpu_of(&tensor);
    }
    Py_XDECREF(capsule);
    return status;
}

typedef struct {
    DLManagedTensor managed;
    int64_t sizes[];  // the shape, then the strides
} PooledTensor;

// torch may call this on any thread, without the GIL.
static void delete_pooled(DLManagedTensor *managed) {
    free_block(managed->tensor.data);
    free(managed);
}

static void delete_unless_taken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        delete_pooled(PyCapsule_GetPointer(capsule, "dltensor"));
}

// When torch resizes the storage, it moves to memory of torch's own and lets go of the old.
PyObject *make_resizable(PyObject *module, PyObject *tensor) {
    if (!torch.allocator) return PyObject_CallMethod(tensor, "clone", NULL);
    PyObject *address = PyObject_CallOneArg(torch.storage_address, tensor);
    char *storage = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    if (!storage) return NULL;
    memcpy(storage + torch.allocator_at, &torch.allocator, sizeof torch.allocator);
    storage[torch.resizable_at] = true;
    return Py_NewRef(tensor);
}

static PyObject *new_pooled_tensor(const Layout *layout, char **data) {
    int rank = layout->rank;
    size_t row = rank * sizeof(int64_t);
    PooledTensor *pooled = malloc(sizeof *pooled + 2 * row);
    if (!pooled || !(*data = allocate_block(layout->bytes))) {
        free(pooled);
        return PyErr_Format(PyExc_MemoryError, "Cannot allocate a tensor of %lld bytes.",
                            (long long)layout->bytes);
    }
    pooled->managed = (DLManagedTensor){
        .tensor = {.data = *data, .device_type = DL_CPU, .rank = rank,
                   .code = dlpack_codes[layout->dtype], .bits = 8 << dtypes[layout->dtype].shift,
                   .lanes = 1,
                   .shape = memcpy(pooled->sizes, layout->shape, row),
                   .strides = memcpy(pooled->sizes + rank, layout->strides, row)},
        .deleter = delete_pooled,
    };
    PyObject *capsule = PyCapsule_New(pooled, "dltensor", delete_unless_taken);
    if (!capsule) {
        delete_pooled(&pooled->managed);
        return NULL;
    }
    PyObject *object = PyObject_CallOneArg(torch.from_dlpack, capsule);
    Py_DECREF(capsule);
    if (object) Py_SETREF(object, make_resizable(NULL, object));
    return object;
}

PyObject *new_tensor(const Layout *layout, char **data) {
    if (layout->bytes >= POOLED_BYTES && torch.allocator) return new_pooled_tensor(layout, data);
    PyObject *parts[] = {tuple_of_sizes(layout->shape, layout->rank),
                         tuple_of_sizes(layout->strides, layout->rank),
                         PyTuple_GET_ITEM(torch.dtypes, layout->dtype)};
    PyObject *object = parts[0] && parts[1] ? PyObject_Vectorcall(torch.empty, parts, 3, NULL) : NULL;
    Py_XDECREF(parts[0]);
    Py_XDECREF(parts[1]);
    if (!object || layout->bytes == 0) return object;
    int gpu;
    if (find_tensor_data(object, data, &gpu) < 0) {
        Py_CLEAR(object);
    } else if (!*data || gpu != NO_GPU) {
        PyErr_SetString(InputError, "A torch mode is active that makes tensors with no CPU data.");
        Py_CLEAR(object);
    }
    return object;
}

int tensor_fits(PyObject *object, const Layout *layout, int gpu, char **data) {
    Input tensor = {0};
    Argument argument = {.object = object, .input = &tensor};
    int fits = is_tensor(object) ? read_tensor(&argument) : 0;
    if (fits > 0) fits = tensor.dtype == layout->dtype && tensor.rank == layout->rank;
    // A GPU's kernels take their results to start on a whole vector.
    if (fits > 0) fits = argument.gpu == gpu && (gpu == NO_GPU || (uintptr_t)tensor.data % 16 == 0);
    for (int axis = 0; fits > 0 && axis < layout->rank; axis++)
        fits = tensor.shape[axis] == layout->shape[axis] &&
               (tensor.shape[axis] == 1 || tensor.strides[axis] == layout->strides[axis]);
    *data = tensor.data;
    Py_XDECREF(argument.export);
    return fits;
}

PyObject *view_of_tensor(PyObject *base, const Layout *layout, int64_t offset) {
    return PyObject_CallFunction(
        torch.view, "OONNL", base, PyTuple_GET_ITEM(torch.dtypes, layout->dtype),
        tuple_of_sizes(layout->shape, layout->rank), tuple_of_sizes(layout->strides, layout->rank),
        (long long)offset);
}

int mark_tensor_written(PyObject *tensor) { return ask(torch.written, tensor) < 0 ? -1 : 0; }

int torch_thread_count(void) {
    PyObject *count = PyObject_CallNoArgs(torch.thread_count);
    if (!count) return -1;
    int threads = PyLong_AsLong(count);
    Py_DECREF(count);
    return threads;
}
