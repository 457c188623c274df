// The module `fuser.runtime._native`. _native.pyi describes it.
#define FUSER_IMPORTS_NUMPY
#include "runtime.h"
#include "waves.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#ifdef __x86_64__
#include "../executor/cpus.h"
#endif

PyObject *InputError, *InternalError, *ToolchainError;
struct Hooks hooks;
bool limits_are_stale = true, has_nvtx_tool;
#ifdef Py_GIL_DISABLED
PyMutex shared_lock;
#endif

static PyObject *bind_hooks(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOOO", &hooks.adapt, &hooks.numpy_dtype, &hooks.select_device,
                          &hooks.limits))
        return NULL;
    Py_INCREF(args);  // for the life of the process
    Py_RETURN_NONE;
}

static PyObject *bind_cupy(PyObject *module, PyObject *type) {
    Py_XSETREF(cupy_type, Py_NewRef(type));
    Py_RETURN_NONE;
}

static PyObject *count_unbound_cpus(PyObject *module, PyObject *unused) {
    cpu_set_t cpus;
    return PyLong_FromLong(unbound_cpus(&cpus) ? CPU_COUNT(&cpus) : 0);
}

int refresh_limits(void) {
    PyObject *limits = PyObject_CallNoArgs(hooks.limits);
    int preferred, fallback, quota;
    Py_ssize_t pool, briefly;
    bool parsed = limits && PyArg_ParseTuple(limits, "iiinn", &preferred, &fallback, &quota, &pool,
                                             &briefly);
    Py_XDECREF(limits);
    limits_are_stale = !parsed;
    if (!parsed) return -1;
    set_thread_limits(preferred, fallback, quota);
    set_pool_limits(pool, briefly);
    return 0;
}

static void after_fork(void) {
    // A worker process often sets its own limits.
    limits_are_stale = true;
#ifdef Py_GIL_DISABLED
    // It may have been handed to a waiting thread, which the fork stopped before it could go on.
    shared_lock = (PyMutex){0};
#endif
}

static PyObject *forget_limits(PyObject *module, PyObject *unused) {
    limits_are_stale = true;
    Py_RETURN_NONE;
}

static PyObject *assume_cache(PyObject *module, PyObject *bytes) {
    const int64_t before = cache_bytes, wanted = PyLong_AsLongLong(bytes);
    if (PyErr_Occurred()) return NULL;
    cache_bytes = wanted;
    return PyLong_FromLongLong(before);
}

static PyObject *describe(PyObject *module, PyObject *inputs) {
    Arguments arguments;
    PyObject *list = read_arguments(inputs, &arguments) == 0 ? PyList_New(arguments.count) : NULL;
    for (Py_ssize_t i = 0; list && i < arguments.count; i++) {
        const Argument *argument = &arguments.items[i];
        PyObject *pair = Py_BuildValue("ON", argument->given, describe_argument(argument));
        if (pair) PyList_SET_ITEM(list, i, pair);
        else Py_CLEAR(list);
    }
    release_arguments(&arguments);
    return list;
}

// Builds of Python for older systems, such as conda's, have no os.memfd_create.
static PyObject *memory_file(PyObject *module, PyObject *unused) {
    const unsigned close_on_exec = 1;
    long descriptor = syscall(SYS_memfd_create, "fuser-kernel", close_on_exec);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

// ctypes would do, but it never unloads a library, and takes time to import.

static void close_library(PyObject *capsule) { dlclose(PyCapsule_GetPointer(capsule, "library")); }

static PyObject *open_library(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "s", &path)) return NULL;
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) return PyErr_Format(PyExc_OSError, "%s", dlerror());
    return PyCapsule_New(handle, "library", close_library);
}

static PyObject *find_symbol(PyObject *module, PyObject *args) {
    PyObject *capsule;
    const char *name;
    if (!PyArg_ParseTuple(args, "Os", &capsule, &name)) return NULL;
    void *handle = PyCapsule_GetPointer(capsule, "library");
    if (!handle) return NULL;
    void *address = dlsym(handle, name);
    if (!address) return PyErr_Format(InternalError, "The library has no function '%s'.", name);
    return PyLong_FromVoidPtr(address);
}

static PyObject *supported_isas(PyObject *module, PyObject *unused) {
#if defined(__x86_64__)
    if (best_isa() == ISA_SSE2) return Py_BuildValue("(s)", "sse2");
    if (best_isa() == ISA_AVX2) return Py_BuildValue("(ss)", "avx2", "sse2");
    return Py_BuildValue("(sss)", "avx512", "avx2", "sse2");
#elif defined(__aarch64__)
    return Py_BuildValue("(s)", "neon");
#else
#error "fuser runs on x86-64 and AArch64"
#endif
}

static PyObject *get_pooled_bytes(PyObject *module, PyObject *unused) {
    return PyLong_FromSize_t(pooled_bytes() + kept_gpu_bytes());
}

static PyObject *release_pool(PyObject *module, PyObject *unused) {
    empty_pool();
    free_gpu_blocks();
    Py_RETURN_NONE;
}

static PyObject *get_parallel_for(PyObject *module, PyObject *unused) {
    if (limits_are_stale && refresh_limits() < 0) return NULL;
    return Py_BuildValue("Ki", (unsigned long long)(uintptr_t)parallel_for, thread_limit(0));
}

static PyObject *new_bytes(PyObject *module, PyObject *args) {
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "n", &bytes)) return NULL;
    Layout layout = {.dtype = UINT8, .rank = 1, .bytes = bytes, .shape = {bytes}, .strides = {1}};
    char *data = NULL;
    PyObject *array = new_array(&layout, &data);
    return array ? Py_BuildValue("NN", array, PyLong_FromVoidPtr(data)) : NULL;
}

static PyMethodDef functions[] = {
    {"bind_hooks", bind_hooks, METH_VARARGS},
    {"bind_torch", (PyCFunction)(void (*)(void))bind_torch, METH_VARARGS | METH_KEYWORDS},
    {"make_resizable", make_resizable, METH_O},
    {"bind_cupy", bind_cupy, METH_O},
    {"forget_limits", forget_limits, METH_NOARGS},
    {"describe", describe, METH_O},
    {"memory_file", memory_file, METH_NOARGS},
    {"open_library", open_library, METH_VARARGS},
    {"find_symbol", find_symbol, METH_VARARGS},
    {"supported_isas", supported_isas, METH_NOARGS},
    {"start_child", start_child, METH_VARARGS},
    {"free_child", free_child, METH_O},
    {"unbound_cpus", count_unbound_cpus, METH_NOARGS},
    {"parallel_for", get_parallel_for, METH_NOARGS},
    {"new_bytes", new_bytes, METH_VARARGS},
    {"assume_cache", assume_cache, METH_O},
    {"pooled_bytes", get_pooled_bytes, METH_NOARGS},
    {"empty_pool", release_pool, METH_NOARGS},
    {NULL},
};

static int add_number(PyObject *table, const char *name, long value) {
    PyObject *number = PyLong_FromLong(value);
    int status = number ? PyDict_SetItemString(table, name, number) : -1;
    Py_XDECREF(number);
    return status;
}

static int add_tables(PyObject *module) {
#define NAME(name, field, value) #name,
    static const char *const opcode_names[] = {LEAVES(NAME) OPERATIONS(NAME) "constant",
                                               "variable", NULL};
    PyObject *opcodes = PyDict_New(), *codes = PyDict_New();
    bool failed = PyModule_AddObjectRef(module, "OPCODES", opcodes) ||
                  PyModule_AddObjectRef(module, "DTYPES", codes);
    for (int i = 0; !failed && opcode_names[i]; i++)
        failed = add_number(opcodes, opcode_names[i], i);
    for (int i = 0; !failed && i < DTYPE_COUNT; i++) failed = add_number(codes, dtypes[i].name, i);
    Py_XDECREF(opcodes);
    Py_XDECREF(codes);
    return failed || PyModule_AddIntMacro(module, MOST_AXES) ||
           PyModule_AddIntMacro(module, TORCH) || PyModule_AddIntMacro(module, CUPY);
}

static int import_errors(void) {
    PyObject *errors = PyImport_ImportModule("fuser.errors");
    bool found = errors && (InputError = PyObject_GetAttrString(errors, "InputError")) &&
                 (InternalError = PyObject_GetAttrString(errors, "InternalError")) &&
                 (ToolchainError = PyObject_GetAttrString(errors, "ToolchainError"));
    Py_XDECREF(errors);
    return found ? 0 : -1;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "fuser.runtime._native", .m_size = -1,
        .m_methods = functions};
    if (PyArray_ImportNumPyAPI() < 0 || import_errors() < 0 || init_arrays() < 0) return NULL;
    has_nvtx_tool = getenv("NVTX_INJECTION64_PATH");
    init_memory();
    init_threads();
    init_waves();
    pthread_atfork(NULL, NULL, after_fork);
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &VariantType) ||
                   PyModule_AddType(module, &ScriptType) ||
                   PyModule_AddType(module, &DispatcherType) ||
                   PyModule_AddType(module, &LauncherType) ||
                   PyModule_AddFunctions(module, gpu_functions) || add_tables(module)))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}
