// Reads the arguments of a call.
#include "runtime.h"

static void read_integer(PyObject *object, Input *number) {
    int overflow;
    number->integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    number->real = (double)number->integer;
    number->category = PyBool_Check(object) ? BOOLEAN : INTEGER;
    if (!overflow) return;

    number->integer = (int64_t)PyLong_AsUnsignedLongLong(object);
    number->width = PyErr_Occurred() ? FITS_NEITHER : FITS_UINT64;
    PyErr_Clear();
    number->real = PyLong_AsDouble(object);
    if (PyErr_Occurred()) number->real = overflow * INFINITY;
    PyErr_Clear();
}

int read_directly(Argument *argument) {
    PyObject *object = argument->object;
    argument->gpu = NO_GPU;
    if (PyArray_CheckExact(object)) return read_array(argument);
    if (is_tensor(object)) return read_tensor(argument);
    if ((PyObject *)Py_TYPE(object) == cupy_type) return read_cupy_array(argument);
    argument->kind = SCALAR;
    Input *number = argument->input;
    number->rank = NUMBER;
    number->category = REAL;
    number->integer = 0;
    number->imag = 0;
    number->width = FITS_INT64;
    if (PyLong_Check(object)) {
        read_integer(object, number);
    } else if (PyFloat_Check(object)) {
        number->real = PyFloat_AS_DOUBLE(object);
    } else if (PyArray_IsScalar(object, Float)) {
        number->real = PyFloat_AsDouble(object);
    } else if (PyComplex_Check(object)) {
        number->category = COMPLEX;
        number->real = PyComplex_RealAsDouble(object);
        number->imag = PyComplex_ImagAsDouble(object);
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
    if (status == 0) {
        argument->kind = UNSUPPORTED;
        argument->input->rank = NUMBER - 1;  // which no parameter has
    }
    return status;
}

static bool is_sequence(PyObject *object) { return PyList_Check(object) || PyTuple_Check(object); }

static void append(Arguments *arguments, PyObject *object) {
    Argument *argument = &arguments->items[arguments->count];
    argument->input = &arguments->inputs[arguments->count++];
    argument->given = Py_NewRef(object);
    argument->object = Py_NewRef(object);
    argument->export = NULL;
    argument->copied = false;
}

// Runs no Python code, so with a GIL the lists cannot change under it.
static int append_all(PyObject *inputs, Arguments *arguments) {
    PyObject **items = PySequence_Fast_ITEMS(inputs);
    Py_ssize_t count = Py_SIZE(inputs), total = 0;
    for (Py_ssize_t i = 0; i < count; i++) total += is_sequence(items[i]) ? Py_SIZE(items[i]) : 1;
    if (total > INLINE_ARGUMENTS) {
        if (!(arguments->items = PyMem_Malloc(total * (sizeof(Argument) + sizeof(Input))))) {
            PyErr_NoMemory();
            return -1;
        }
        arguments->inputs = (Input *)(arguments->items + total);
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

#ifdef Py_GIL_DISABLED
static int flatten(PyObject *inputs, Arguments *arguments) {
    PyObject *copy = PySequence_List(inputs);
    for (Py_ssize_t i = 0; copy && i < PyList_GET_SIZE(copy); i++) {
        if (!PyList_Check(PyList_GET_ITEM(copy, i))) continue;
        PyObject *inner = PyList_AsTuple(PyList_GET_ITEM(copy, i));
        if (!inner || PyList_SetItem(copy, i, inner) < 0) Py_CLEAR(copy);
    }
    int status = copy ? append_all(copy, arguments) : -1;
    Py_XDECREF(copy);
    return status;
}
#else
#define flatten append_all
#endif

int read_arguments(PyObject *inputs, Arguments *arguments) {
    arguments->items = arguments->inline_items;
    arguments->count = 0;
    arguments->inputs = arguments->inline_inputs;
    arguments->kind = SCALAR;
    arguments->gpu = NO_GPU;
    arguments->mixed = false;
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
        if (argument->kind >= SCALAR) continue;
        if (arguments->kind == SCALAR) {
            arguments->kind = argument->kind;
            arguments->gpu = argument->gpu;
        } else if (argument->gpu != NO_GPU || arguments->gpu != NO_GPU) {
            arguments->mixed |= argument->kind != arguments->kind || argument->gpu != arguments->gpu;
        } else if (argument->kind != arguments->kind) {
            PyErr_Format(InputError,
                         "Argument %zd is a %s, but an earlier one is not. Pass only NumPy arrays "
                         "or only torch tensors; torch.from_numpy converts without a copy.",
                         i, argument->kind == NUMPY ? "NumPy array" : "torch tensor");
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

int check_writable(const Argument *argument, Py_ssize_t position) {
    const char *problem;
    if (argument->copied && argument->kind != TORCH)
        problem = "it is unaligned, is byte-swapped or has a stride that splits an element";
    else if (argument->copied)
        problem = "it is unaligned, or lazily negated or conjugated";
    else if (argument->kind == NUMPY && !PyArray_ISWRITEABLE((PyArrayObject *)argument->object))
        problem = "it is read-only";
    else if (may_overlap_itself(argument->input))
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
    const Input *input = argument->input;
    if (argument->kind == UNSUPPORTED) Py_RETURN_NONE;
    if (argument->kind == SCALAR) {
        switch (input->category) {
        case BOOLEAN: return PyBool_FromLong(input->integer);
        case INTEGER: return PyNumber_Index(argument->object);
        case REAL: return PyFloat_FromDouble(input->real);
        case COMPLEX: return PyComplex_FromDoubles(input->real, input->imag);
        }
    }
    int64_t strides[NPY_MAXDIMS];
    for (int axis = 0; axis < input->rank; axis++) strides[axis] = stride_of(input, axis);
    return Py_BuildValue("sNNN", dtypes[input->dtype].name,
                         tuple_of_sizes(input->shape, input->rank),
                         tuple_of_sizes(strides, input->rank), PyLong_FromVoidPtr(input->data));
}
