// The warm call of a jitted function. A `Script` fetches what one trace read, checks what it
// assumed, launches it and builds its result. fuser/frontends/jit/script.py describes the steps.
#include "runtime.h"

typedef enum {
    CONSTANT, GLOBAL, CELL, COPY, ATTRIBUTE, ITEM, CALL, TUPLE, APART, INHERITED, CONTEXT, CODE, RESULT
} Action;
typedef enum { ANYTHING, IS, EQUALS, HAS_TYPE, HAS_LENGTH, IS_LIKE, IS_NOT, IS_BELOW } Test;

#define MOST_OPERANDS 8
#define INLINE_SLOTS 128
#define MOST_SCRIPTS 256
#define CONTIGUITY (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS)

typedef struct {
    int action, test;
    List operands;
    PyObject *object, *expected;  // borrowed from `Script.rows`
} Line;

// Slots hold the arguments, and then one value for each line.
typedef struct {
    PyObject_HEAD
    PyObject *rows, *names, *rescue;
    Line *lines;
    Py_ssize_t arguments, guarding, count, result;
} Script;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *scripts;  // a list, with the last one used in front
    Py_ssize_t served;
} Dispatcher;

static void find_bounds(PyArrayObject *array, char **low, char **high) {
    *low = PyArray_BYTES(array);
    *high = *low + PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp size = PyArray_DIM(array, axis);
        if (size == 0) {
            *low = *high = NULL;
            return;
        }
        npy_intp reach = (size - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? low : high) += reach;
    }
}

// Whether the first array's span meets that of no other. Earlier lines tested their types.
static bool lies_apart(PyObject **slots, List operands) {
    char *low, *high, *other_low, *other_high;
    find_bounds((PyArrayObject *)slots[operands.items[0]], &low, &high);
    for (Py_ssize_t i = 1; i < operands.count; i++) {
        find_bounds((PyArrayObject *)slots[operands.items[i]], &other_low, &other_high);
        if (low < other_high && other_low < high) return false;
    }
    return true;
}

static PyObject *gather(PyObject **slots, List operands) {
    PyObject *tuple = PyTuple_New(operands.count);
    for (Py_ssize_t i = 0; tuple && i < operands.count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(slots[operands.items[i]]));
    return tuple;
}

static PyObject *call(PyObject *function, PyObject **slots, List operands) {
    if (operands.count > MOST_OPERANDS) {
        PyObject *tuple = gather(slots, operands);
        PyObject *result = tuple ? PyObject_Call(function, tuple, NULL) : NULL;
        Py_XDECREF(tuple);
        return result;
    }
    PyObject *values[MOST_OPERANDS];
    for (Py_ssize_t i = 0; i < operands.count; i++) values[i] = slots[operands.items[i]];
    return PyObject_Vectorcall(function, values, operands.count, NULL);
}

// Takes over `value`.
static PyObject *or_absent(PyObject *value) { return value ? value : Py_NewRef(Py_NotImplemented); }

// With no GIL, another thread could free a borrowed value before we had a reference of our own.
#ifdef Py_GIL_DISABLED
static PyObject *find_global(PyObject *globals, PyObject *name) {
    PyObject *value;
    if (PyDict_GetItemRef(globals, name, &value) < 0) PyErr_Clear();
    return value;
}
#define find_inherited _PyType_LookupRef
#else
#define find_global(globals, name) Py_XNewRef(PyDict_GetItem(globals, name))
#define find_inherited(type, name) Py_XNewRef(_PyType_Lookup(type, name))
#endif

static PyObject *judge_context(PyObject *variable, PyObject *judge) {
    PyObject *value;
    if (PyContextVar_Get(variable, Py_True, &value) < 0) return NULL;
    if (value != Py_True) Py_SETREF(value, PyObject_CallOneArg(judge, value));
    return value;
}

static PyObject *perform(const Line *line, PyObject **slots) {
    PyObject *object = line->object;
    PyObject *first = line->operands.count ? slots[line->operands.items[0]] : NULL;
    switch (line->action) {
    case CONSTANT: return Py_NewRef(object);
    case GLOBAL:
        return or_absent(find_global(PyTuple_GET_ITEM(object, 0), PyTuple_GET_ITEM(object, 1)));
    case CELL: return or_absent(PyCell_Get(object));
    case ATTRIBUTE: return PyObject_GetAttr(first, object);
    case ITEM: return PyObject_GetItem(first, object);
    case CALL: return call(object, slots, line->operands);
    case TUPLE: return gather(slots, line->operands);
    case CODE:
        return or_absent(PyFunction_Check(first) ? Py_NewRef(PyFunction_GET_CODE(first)) : NULL);
    case RESULT: return Py_XNewRef(PyList_GetItem(first, PyLong_AsSsize_t(object)));
    case INHERITED: return or_absent(find_inherited((PyTypeObject *)first, object));
    case CONTEXT: return judge_context(PyTuple_GET_ITEM(object, 0), PyTuple_GET_ITEM(object, 1));
    default: return PyBool_FromLong(lies_apart(slots, line->operands));
    }
}

static int contiguity(PyArrayObject *array) {
    int flags = PyArray_FLAGS(array) & CONTIGUITY;
    return flags == CONTIGUITY ? NPY_ARRAY_C_CONTIGUOUS : flags;
}

static bool is_like(PyObject *value, PyArrayObject *model) {
    if (!PyArray_CheckExact(value)) return false;
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_NDIM(array) == PyArray_NDIM(model) && contiguity(array) == contiguity(model) &&
           (PyArray_DESCR(array) == PyArray_DESCR(model) ||
            PyArray_EquivTypes(PyArray_DESCR(array), PyArray_DESCR(model)));
}

// Gives -1 on an error.
static int passes(const Line *line, PyObject *value) {
    PyObject *expected = line->expected;
    switch (line->test) {
    case IS: return value == expected;
    case IS_NOT: return value != expected;
    case IS_BELOW: {
        if (!PyLong_CheckExact(value)) return 0;
        int overflows;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflows);
        long long limit = PyLong_AsLongLong(expected);
        return !overflows && -limit < number && number < limit;
    }
    case HAS_TYPE: return (PyObject *)Py_TYPE(value) == expected;
    case IS_LIKE: return is_like(value, (PyArrayObject *)expected);
    case HAS_LENGTH: {
        Py_ssize_t length = PyObject_Size(value);
        return length < 0 ? -1 : length == PyLong_AsSsize_t(expected);
    }
    default:
        if (value == expected) return 1;
        if (Py_TYPE(value) != Py_TYPE(expected)) return 0;
        if (!PyFloat_Check(value)) return PyObject_RichCompareBool(value, expected, Py_EQ);
        // By bits: -0.0 differs from 0.0, and NaN equals itself.
        double ours = PyFloat_AS_DOUBLE(value), theirs = PyFloat_AS_DOUBLE(expected);
        return memcmp(&ours, &theirs, sizeof ours) == 0;
    }
}

// Hands the launch's error, and the call's arguments, to Python.
static PyObject *rescue(Script *script, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyObject *bound = PyMethod_New(script->rescue, error);
    Py_DECREF(type);
    Py_DECREF(error);
    Py_XDECREF(traceback);
    if (!bound) return NULL;
    Py_ssize_t positional = count - PyTuple_GET_SIZE(script->names);
    Py_SETREF(bound, PyObject_Vectorcall(bound, args, positional, names));
    return bound;
}

// Gives NULL with no error set if the script does not serve the call.
static PyObject *run(Script *script, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    if (count != script->arguments) return NULL;
    if ((names ? PyTuple_GET_SIZE(names) : 0) != PyTuple_GET_SIZE(script->names)) return NULL;
    if (names && PyObject_RichCompareBool(names, script->names, Py_EQ) <= 0) return NULL;

    PyObject *inline_slots[INLINE_SLOTS];
    Py_ssize_t total = count + script->count, done = 0;
    PyObject **slots = total <= INLINE_SLOTS ? inline_slots : PyMem_New(PyObject *, total);
    if (!slots) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) slots[i] = args[i];
    for (; done < script->count; done++) {
        const Line *line = &script->lines[done];
        // Most lines only test an argument.
        PyObject *value = slots[count + done] =
            line->action == COPY ? Py_NewRef(slots[line->operands.items[0]]) : perform(line, slots);
        if (value && (line->test == ANYTHING || passes(line, value) > 0)) continue;
        Py_XDECREF(value);
        // A new trace raises the error again, from the user's own line.
        if (done < script->guarding && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        break;
    }
    PyObject *result = done == script->count ? Py_NewRef(slots[script->result]) : NULL;
    bool needs_rescue = !result && done == script->guarding && script->rescue != Py_None;
    while (done--) Py_DECREF(slots[count + done]);
    if (slots != inline_slots) PyMem_Free(slots);
    return needs_rescue ? rescue(script, args, count, names) : result;
}

static PyObject *script_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Script *self = (Script *)type->tp_alloc(type, 0);
    PyObject *names, *rows, *rescue;
    if (!self || !PyArg_ParseTuple(args, "nO!O!nnO", &self->arguments, &PyTuple_Type, &names,
                                   &PyTuple_Type, &rows, &self->guarding, &self->result, &rescue))
        goto failed;
    self->rescue = Py_NewRef(rescue);
    self->names = Py_NewRef(names);
    self->rows = Py_NewRef(rows);
    self->count = PyTuple_GET_SIZE(rows);
    if (!(self->lines = PyMem_New(Line, self->count))) {
        PyErr_NoMemory();
        goto failed;
    }
    for (Py_ssize_t i = 0; i < self->count; i++) {
        Line *line = &self->lines[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(rows, i), "iOy#iO", &line->action, &line->object,
                              &line->operands.items, &line->operands.count, &line->test,
                              &line->expected))
            goto failed;
        line->operands.count /= sizeof(int32_t);
    }
    return (PyObject *)self;
failed:
    Py_XDECREF(self);
    return NULL;
}

static int script_traverse(Script *self, visitproc visit, void *arg) {
    Py_VISIT(self->rows);
    Py_VISIT(self->rescue);
    return 0;
}

static void script_dealloc(Script *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->rows);
    Py_XDECREF(self->rescue);
    Py_XDECREF(self->names);
    PyMem_Free(self->lines);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *script_run(Script *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *result = run(self, args, count, self->names);
    if (!result) return PyErr_Occurred() ? NULL : PyTuple_New(0);
    return Py_BuildValue("(N)", result);
}

static PyMethodDef script_methods[] = {
    {"run", (PyCFunction)(void (*)(void))script_run, METH_FASTCALL},
    {NULL},
};

PyTypeObject ScriptType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fuser.runtime._native.Script",
    .tp_basicsize = sizeof(Script),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = script_new,
    .tp_dealloc = (destructor)script_dealloc,
    .tp_traverse = (traverseproc)script_traverse,
    .tp_methods = script_methods,
};

static void move_to_front(PyObject *list, Py_ssize_t index) {
    if (index >= PyList_GET_SIZE(list)) return;
    PyObject **items = PySequence_Fast_ITEMS(list), *moved = items[index];
    memmove(items + 1, items, index * sizeof *items);
    items[0] = moved;
}

static PyObject *script_at(PyObject *list, Py_ssize_t index) {
    lock_shared();
    PyObject *script = index < PyList_GET_SIZE(list) ? Py_NewRef(PyList_GET_ITEM(list, index)) : NULL;
    unlock_shared();
    return script;
}

static PyObject *dispatch(PyObject *self, PyObject *const *args, size_t flags, PyObject *names) {
    PyObject *scripts = ((Dispatcher *)self)->scripts;
    Py_ssize_t count = PyVectorcall_NARGS(flags) + (names ? PyTuple_GET_SIZE(names) : 0);
    // Another thread may change the list while a script runs. At worst, that costs a trace.
    PyObject *script;
    for (Py_ssize_t i = 0; (script = script_at(scripts, i)); i++) {
        PyObject *result = run((Script *)script, args, count, names);
        lock_shared();
        ((Dispatcher *)self)->served += result != NULL;
        if (result && i) move_to_front(scripts, i);
        unlock_shared();
        Py_DECREF(script);
        if (result || PyErr_Occurred()) return result;
    }
    PyObject *miss = PyObject_GetAttrString(self, "_miss");
    PyObject *result = miss ? PyObject_Vectorcall(miss, args, flags, names) : NULL;
    Py_XDECREF(miss);
    return result;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = dispatch;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;  // even past a subclass's own `__call__`
    if (!(self->scripts = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    Py_VISIT(self->scripts);
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->scripts);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *dispatcher_add(Dispatcher *self, PyObject *script) {
    if (!Py_IS_TYPE(script, &ScriptType))
        return PyErr_Format(InternalError, "A dispatcher takes only scripts.");
    lock_shared();
    PyObject *scripts = self->scripts, *dropped = NULL;
    Py_ssize_t i = 0, count = PyList_GET_SIZE(scripts);
    while (i < count && PyList_GET_ITEM(scripts, i) != script) i++;
    int status = 0;
    if (i == MOST_SCRIPTS) {
        dropped = PyList_GET_ITEM(scripts, --i);
        PyList_SET_ITEM(scripts, i, Py_NewRef(script));
    } else if (i == count) {
        status = PyList_Append(scripts, script);
    }
    move_to_front(scripts, i);
    unlock_shared();
    Py_XDECREF(dropped);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *dispatcher_served(Dispatcher *self, PyObject *unused) {
    return PyLong_FromSsize_t(self->served);
}

static PyMethodDef dispatcher_methods[] = {
    {"_served", (PyCFunction)dispatcher_served, METH_NOARGS},
    {"_add", (PyCFunction)dispatcher_add, METH_O},
    {NULL},
};

PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fuser.runtime._native.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
                Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = dispatcher_new,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_methods = dispatcher_methods,
};
