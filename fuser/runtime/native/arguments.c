// Reads the arguments of a call.
#include "runtime.h"

#include "dlpack.h"

const DtypeFacts dtypes[DTYPE_COUNT] = {
    [BOOL] = {"bool", 0, DL_BOOL},
    [INT8] = {"int8", 0, DL_INT},
    [INT16] = {"int16", 1, DL_INT},
    [INT32] = {"int32", 2, DL_INT},
    [INT64] = {"int64", 3, DL_INT},
    [UINT8] = {"uint8", 0, DL_UINT},
    [UINT16] = {"uint16", 1, DL_UINT},
    [UINT32] = {"uint32", 2, DL_UINT},
    [UINT64] = {"uint64", 3, DL_UINT},
    [FLOAT16] = {"float16", 1, DL_FLOAT},
    [BFLOAT16] = {"bfloat16", 1, DL_BFLOAT},
    [FLOAT32] = {"float32", 2, DL_FLOAT},
    [FLOAT64] = {"float64", 3, DL_FLOAT},
    [COMPLEX64] = {"complex64", 3, DL_COMPLEX},
    [COMPLEX128] = {"complex128", 4, DL_COMPLEX},
};

static int read_integer(Argument *argument) {
    int overflow;
    argument->integer = PyLong_AsLongLongAndOverflow(argument->object, &overflow);
    argument->real = (double)argument->integer;
    argument->kind = PyBool_Check(argument->object) ? BOOLEAN : INTEGER;
    if (!overflow) return 1;

    argument->integer = (int64_t)PyLong_AsUnsignedLongLong(argument->object);
    argument->width = PyErr_Occurred() ? FITS_NEITHER : FITS_UINT64;
    PyErr_Clear();
    argument->real = PyLong_AsDouble(argument->object);
    if (PyErr_Occurred()) argument->real = overflow * INFINITY;
    PyErr_Clear();
    return 1;
}

static int read_directly(Argument *argument) {
    PyObject *object = argument->object;
    if (PyArray_CheckExact(object)) return read_array(argument);
    if (is_tensor(object)) return read_tensor(argument);
    argument->integer = 0;
    argument->imag = 0;
    argument->width = FITS_INT64;
    if (PyLong_Check(object)) return read_integer(argument);
    if (PyFloat_Check(object)) {
        argument->kind = REAL;
        argument->real = PyFloat_AS_DOUBLE(object);
    } else if (PyArray_IsScalar(object, Float)) {
        argument->kind = REAL;
        argument->real = PyFloat_AsDouble(object);
    } else if (PyComplex_Check(object)) {
        argument->kind = COMPLEX;
        argument->real = PyComplex_RealAsDouble(object);
        argument->imag = PyComplex_ImagAsDouble(object);
    } else {
        return 0;
    }
    return 1;
}

static int read_adapted(Argument *argument, Py_ssize_t position) {
    PyObject *pair = PyObject_CallFunction(hooks.adapt, "On", argument->given, position);
    if (!pair) return -1;
    Py_SETREF(argument->object, Py_NewRef(PyTuple_GET_ITEM(pair, 0)));
    argument->copied = PyTuple_GET_ITEM(pair, 1) == Py_True;
    Py_DECREF(pair);
    int status = read_directly(argument);
    if (status == 0) argument->kind = UNSUPPORTED;
    return status;
}

static bool is_sequence(PyObject *object) { return PyList_Check(object) || PyTuple_Check(object); }

static void append(Arguments *arguments, PyObject *object) {
    Argument *argument = &arguments->items[arguments->count++];
    argument->given = Py_NewRef(object);
    argument->object = Py_NewRef(object);
    argument->export = NULL;
    argument->copied = false;
}

// Runs no Python code, so the lists cannot change under it.
static int flatten(PyObject *inputs, Arguments *arguments) {
    PyObject **items = PySequence_Fast_ITEMS(inputs);
    Py_ssize_t count = Py_SIZE(inputs), total = 0;
    for (Py_ssize_t i = 0; i < count; i++) total += is_sequence(items[i]) ? Py_SIZE(items[i]) : 1;
    if (total > INLINE_ARGUMENTS && !(arguments->items = PyMem_New(Argument, total))) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!is_sequence(items[i])) {
            append(arguments, items[i]);
            continue;
        }
        for (Py_ssize_t j = 0; j < Py_SIZE(items[i]); j++)
            append(arguments, PySequence_Fast_ITEMS(items[i])[j]);
    }
    return 0;
}

int read_arguments(PyObject *inputs, Arguments *arguments) {
    arguments->items = arguments->inline_items;
    arguments->count = 0;
    arguments->numpy = arguments->torch = false;
    if (!is_sequence(inputs)) {
        PyErr_Format(InputError, "The inputs must be a list or a tuple, but got %s.",
                     Py_TYPE(inputs)->tp_name);
        return -1;
    }
    if (flatten(inputs, arguments) < 0) return -1;
    for (Py_ssize_t i = 0; i < arguments->count; i++) {
        Argument *argument = &arguments->items[i];
        int status = read_directly(argument);
        if (status == 0) status = read_adapted(argument, i);
        if (status < 0) return -1;
        arguments->numpy |= argument->kind == ARRAY;
        arguments->torch |= argument->kind == TENSOR;
        if (arguments->numpy && arguments->torch) {
            PyErr_Format(InputError,
                         "Argument %zd is a %s, but an earlier one is not. Pass only NumPy arrays "
                         "or only torch tensors; torch.from_numpy converts without a copy.",
                         i, argument->kind == ARRAY ? "NumPy array" : "torch tensor");
            return -1;
        }
    }
    return 0;
}

void release_arguments(Arguments *arguments) {
    for (Py_ssize_t i = 0; i < arguments->count; i++) {
        Py_DECREF(arguments->items[i].given);
        Py_DECREF(arguments->items[i].object);
        Py_XDECREF(arguments->items[i].export);
    }
    if (arguments->items != arguments->inline_items) PyMem_Free(arguments->items);
}

static void find_span(const Argument *argument, intptr_t *low, intptr_t *high) {
    int64_t itemsize = 1 << dtypes[argument->dtype].shift;
    *low = (intptr_t)argument->data;
    *high = *low + itemsize;
    for (int axis = 0; axis < argument->rank; axis++) {
        int64_t reach = (argument->shape[axis] - 1) * stride_of(argument, axis) * itemsize;
        *(reach < 0 ? low : high) += reach;
    }
}

bool arguments_overlap(const Argument *a, const Argument *b) {
    if (a->empty || b->empty) return false;
    intptr_t a_low, a_high, b_low, b_high;
    find_span(a, &a_low, &a_high);
    find_span(b, &b_low, &b_high);
    return a_low < b_high && b_low < a_high;
}

// Elements are distinct if each axis steps past all that the axes of smaller stride reach.
static bool may_overlap_itself(const Argument *argument) {
    if (argument->empty) return false;
    for (int axis = 0; axis < argument->rank; axis++) {
        if (argument->shape[axis] == 1) continue;
        int64_t stride = llabs(stride_of(argument, axis)), reach = 0;
        for (int other = 0; other < argument->rank; other++) {
            int64_t step = llabs(stride_of(argument, other));
            if (other != axis && step <= stride) reach += (argument->shape[other] - 1) * step;
        }
        if (stride <= reach) return true;
    }
    return false;
}

int check_writable(const Argument *argument, Py_ssize_t position) {
    const char *problem;
    if (argument->copied && argument->kind == ARRAY)
        problem = "it is unaligned, is byte-swapped or has a stride that splits an element";
    else if (argument->copied)
        problem = "it is unaligned, or lazily negated or conjugated";
    else if (argument->kind == ARRAY && !PyArray_ISWRITEABLE((PyArrayObject *)argument->object))
        problem = "it is read-only";
    else if (may_overlap_itself(argument))
        problem = "its strides let elements overlap";
    else
        return 0;
    PyErr_Format(InputError, "The fusion writes to argument %zd, but %s. Pass a plain copy.",
                 position, problem);
    return -1;
}

PyObject *tuple_of_sizes(const int64_t *sizes, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *size = PyLong_FromLongLong(sizes[i]);
        if (size) PyTuple_SET_ITEM(tuple, i, size);
        else Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *describe_argument(const Argument *argument) {
    switch (argument->kind) {
    case BOOLEAN: return PyBool_FromLong(argument->integer);
    case INTEGER: return PyNumber_Index(argument->object);
    case REAL: return PyFloat_FromDouble(argument->real);
    case COMPLEX: return PyComplex_FromDoubles(argument->real, argument->imag);
    case UNSUPPORTED: Py_RETURN_NONE;
    default: break;
    }
    int64_t strides[NPY_MAXDIMS];
    for (int axis = 0; axis < argument->rank; axis++) strides[axis] = stride_of(argument, axis);
    return Py_BuildValue("sNNN", dtypes[argument->dtype].name,
                         tuple_of_sizes(argument->shape, argument->rank),
                         tuple_of_sizes(strides, argument->rank),
                         PyLong_FromVoidPtr(argument->data));
}
