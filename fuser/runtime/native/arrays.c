// Reads and makes NumPy arrays, and reads CuPy's.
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
    if (!strncmp(name, "ml_dtypes.", 10)) name += 10;
    for (int dtype = BFLOAT16; dtype < DTYPE_COUNT; dtype++)
        if (!strcmp(name, dtypes[dtype].name)) return dtype;
    return -1;
}

// Gives false if a stride splits an element.
static bool set_layout(Input *input, int dtype, int rank, const int64_t *shape,
                       const int64_t *byte_strides) {
    input->dtype = dtype;
    input->rank = rank;
    input->shape = shape;
    input->strides = byte_strides;
    input->stride_shift = dtypes[dtype].shift;
    input->empty = has_no_elements(rank, shape);
    int64_t steps = 0;
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] > 1) steps |= byte_strides[axis];
    return input->empty || !(steps & ((1 << input->stride_shift) - 1));
}

int read_array(Argument *argument) {
    PyArrayObject *array = (PyArrayObject *)argument->object;
    int dtype = dtype_of(PyArray_DESCR(array));
    if (dtype < 0 || !PyArray_ISALIGNED(array) || PyArray_ISBYTESWAPPED(array)) return 0;
    argument->kind = NUMPY;
    argument->input->data = PyArray_BYTES(array);
    return set_layout(argument->input, dtype, PyArray_NDIM(array), PyArray_DIMS(array),
                      PyArray_STRIDES(array));
}

// CuPy has no C interface, so its arrays are read through their attributes.

PyObject *cupy_type;
static struct {
    PyObject *data, *ptr, *device_id, *dtype, *shape, *strides;
} names;

static int64_t read_number(PyObject *object, PyObject *name) {
    PyObject *number = PyObject_GetAttr(object, name);
    int64_t value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

int find_cupy_data(PyObject *array, char **data, int *gpu) {
    PyObject *pointer = PyObject_GetAttr(array, names.data);
    if (!pointer) return -1;
    *data = (char *)read_number(pointer, names.ptr);
    if (!PyErr_Occurred()) *gpu = read_number(pointer, names.device_id);
    Py_DECREF(pointer);
    return PyErr_Occurred() ? -1 : 0;
}

static int read_sizes(PyObject *array, PyObject *name, int64_t *sizes) {
    PyObject *tuple = PyObject_GetAttr(array, name);
    Py_ssize_t count = tuple ? Py_MIN(PyTuple_Size(tuple), NPY_MAXDIMS) : -1;
    for (Py_ssize_t i = 0; i < count; i++) sizes[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
    Py_XDECREF(tuple);
    return PyErr_Occurred() ? -1 : count;
}

int read_cupy_array(Argument *argument) {
    PyObject *array = argument->object, *descr = PyObject_GetAttr(array, names.dtype);
    if (!descr) return -1;
    bool is_native = PyArray_DescrCheck(descr) && PyDataType_ISNOTSWAPPED((PyArray_Descr *)descr);
    int dtype = is_native ? dtype_of((PyArray_Descr *)descr) : -1;
    Py_DECREF(descr);
    if (dtype < 0) return 0;

    int64_t sizes[2 * NPY_MAXDIMS];
    int rank = read_sizes(array, names.shape, sizes);
    if (rank < 0 || read_sizes(array, names.strides, sizes + rank) < 0 ||
        find_cupy_data(array, &argument->input->data, &argument->gpu) < 0)
        return -1;
    Py_XSETREF(argument->export, PyBytes_FromStringAndSize((char *)sizes, 2 * rank * sizeof *sizes));
    if (!argument->export) return -1;
    const int64_t *kept = (const int64_t *)PyBytes_AS_STRING(argument->export);
    argument->kind = CUPY;
    return set_layout(argument->input, dtype, rank, kept, kept + rank) && is_aligned(argument->input);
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
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    bool interned = INTERN(data) && INTERN(ptr) && INTERN(device_id) && INTERN(dtype) &&
                    INTERN(shape) && INTERN(strides);
    return pool_handler && interned ? 0 : -1;
}

static PyObject *make_array(const Layout *layout, char *data, int flags) {
    static PyObject *descrs[DTYPE_COUNT];
    PyObject **descr = &descrs[layout->dtype];
    const Dtype *dtype = &dtypes[layout->dtype];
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
