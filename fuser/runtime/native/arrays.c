// Reads and makes NumPy arrays.
#include "runtime.h"

static int dtype_of(PyArray_Descr *descr) {
    switch (descr->type_num) {
    case NPY_BOOL: return BOOL;
    case NPY_BYTE: return INT8;
    case NPY_SHORT: return INT16;
    case NPY_INT: return INT32;
    case NPY_LONG: case NPY_LONGLONG: return INT64;
    case NPY_UBYTE: return UINT8;
    case NPY_USHORT: return UINT16;
    case NPY_UINT: return UINT32;
    case NPY_ULONG: case NPY_ULONGLONG: return UINT64;
    case NPY_HALF: return FLOAT16;
    case NPY_FLOAT: return FLOAT32;
    case NPY_DOUBLE: return FLOAT64;
    case NPY_CFLOAT: return COMPLEX64;
    case NPY_CDOUBLE: return COMPLEX128;
    }
    // Older releases of ml_dtypes leave the module out of the name.
    const char *name = descr->typeobj ? descr->typeobj->tp_name : "";
    return !strcmp(name, "ml_dtypes.bfloat16") || !strcmp(name, "bfloat16") ? BFLOAT16 : -1;
}

int read_array(Argument *argument) {
    PyArrayObject *array = (PyArrayObject *)argument->object;
    int dtype = dtype_of(PyArray_DESCR(array));
    if (dtype < 0 || !PyArray_ISALIGNED(array) || PyArray_ISBYTESWAPPED(array)) return 0;
    argument->kind = ARRAY;
    argument->dtype = dtype;
    argument->rank = PyArray_NDIM(array);
    argument->shape = PyArray_DIMS(array);
    argument->strides = PyArray_STRIDES(array);
    argument->stride_shift = dtypes[dtype].shift;
    argument->data = PyArray_BYTES(array);
    argument->empty = false;
    int64_t steps = 0;
    for (int axis = 0; axis < argument->rank; axis++) {
        argument->empty |= argument->shape[axis] == 0;
        if (argument->shape[axis] > 1) steps |= argument->strides[axis];
    }
    return argument->empty || !(steps & ((1 << argument->stride_shift) - 1));
}

// With the pool as its allocator, a result owns its data like any other array.

static void *pool_malloc(void *context, size_t bytes) { return allocate_block(bytes); }
static void pool_free(void *context, void *data, size_t bytes) { free_block(data); }

static void *pool_calloc(void *context, size_t count, size_t itemsize) {
    void *data = allocate_block(count * itemsize);
    return data ? memset(data, 0, count * itemsize) : NULL;
}

static void *pool_realloc(void *context, void *old, size_t bytes) {
    void *data = allocate_block(bytes);
    if (data && old) {
        memcpy(data, old, Py_MIN(bytes, block_capacity(old)));
        free_block(old);
    }
    return data;
}

static PyObject *pool_handler;

int init_arrays(void) {
    static PyDataMem_Handler handler = {
        "fuser", 1, {NULL, pool_malloc, pool_calloc, pool_realloc, pool_free}};
    pool_handler = PyCapsule_New(&handler, "mem_handler", NULL);
    return pool_handler ? 0 : -1;
}

static PyObject *make_array(const Layout *layout, char *data, int flags) {
    static PyObject *descrs[DTYPE_COUNT];
    PyObject **descr = &descrs[layout->dtype];
    const DtypeFacts *dtype = &dtypes[layout->dtype];
    if (!*descr && !(*descr = PyObject_CallFunction(hooks.numpy_dtype, "s", dtype->name)))
        return NULL;
    npy_intp strides[NPY_MAXDIMS];
    for (int axis = 0; axis < layout->rank; axis++)
        strides[axis] = layout->strides[axis] * (1 << dtype->shift);
    // NumPy is quicker when it chooses the strides.
    bool plain = !data && (layout->bytes == 0 || (layout->rank == 1 && layout->strides[0] == 1));
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(*descr), layout->rank,
                                layout->shape, plain ? NULL : strides, data, flags, NULL);
}

static PyObject *make_pooled_array(const Layout *layout) {
    PyObject *usual = PyDataMem_SetHandler(pool_handler);
    if (!usual) return NULL;
    PyObject *array = make_array(layout, NULL, 0);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *ours = PyDataMem_SetHandler(usual);
    Py_DECREF(usual);
    if (!ours) Py_CLEAR(array);
    Py_XDECREF(ours);
    if (type) PyErr_Restore(type, error, traceback);
    return array;
}

PyObject *new_array(const Layout *layout, char **data) {
    bool pooled = layout->bytes >= POOLED_BYTES;
    PyObject *array = pooled ? make_pooled_array(layout) : make_array(layout, NULL, 0);
    if (array) *data = PyArray_BYTES((PyArrayObject *)array);
    return array;
}

PyObject *view_of_array(PyObject *base, const Layout *layout, char *data) {
    int flags = PyArray_FLAGS((PyArrayObject *)base) & NPY_ARRAY_WRITEABLE;
    PyObject *view = make_array(layout, data, flags);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(base)) < 0) Py_CLEAR(view);
    return view;
}
