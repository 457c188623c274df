// The type `Launcher`: finds the variant that serves a call, or asks Python for one.
#include "runtime.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *miss;
    PyObject *signal, *elsewhere;  // an exception, and what runs the calls that raise it
    PyObject *explain;  // may reword the InputError of a call that ran
    PyObject *variants;  // a list that only grows, with the last one used in front
} Launcher;

static Variant *find_variant(Launcher *self, const Arguments *arguments) {
    PyObject **variants = PySequence_Fast_ITEMS(self->variants);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self->variants); i++) {
        PyObject *variant = variants[i];
        if (!variant_can_run((Variant *)variant, arguments)) continue;
        for (; i > 0; i--) variants[i] = variants[i - 1];
        variants[0] = variant;
        return (Variant *)variant;
    }
    return NULL;
}

static int report_miss(Launcher *self, const Arguments *arguments) {
    PyObject *flat = PyTuple_New(arguments->count);
    if (!flat) return -1;
    for (Py_ssize_t i = 0; i < arguments->count; i++) {
        const Argument *argument = &arguments->items[i];
        PyObject *object = argument->kind == UNSUPPORTED ? argument->given : argument->object;
        PyTuple_SET_ITEM(flat, i, Py_NewRef(object));
    }
    PyObject *none = PyObject_CallOneArg(self->miss, flat);
    Py_DECREF(flat);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static int select_device(PyObject *device, Arguments *arguments) {
    bool has_tensors = arguments->numpy || arguments->torch;
    PyObject *none = PyObject_CallFunction(hooks.select_device, "Oi", device, has_tensors);
    Py_XDECREF(none);
    arguments->torch |= !has_tensors;
    return none ? 0 : -1;
}

static void explain_error(Launcher *self, PyObject *inputs) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *none = PyObject_CallFunctionObjArgs(self->explain, error, inputs, NULL);
    if (none) {
        Py_DECREF(none);
        PyErr_Restore(type, error, traceback);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

static PyObject *launch(Launcher *self, PyObject *inputs, PyObject *device, PyObject *targets,
                        bool may_miss) {
    Arguments arguments;
    PyObject *results = NULL;
    bool retry = false, ran = false;
    if (read_arguments(inputs, &arguments) == 0 &&
        (device == Py_None || select_device(device, &arguments) == 0)) {
        Variant *variant = find_variant(self, &arguments);
        ran = variant != NULL;
        if (variant) results = run_variant(variant, &arguments, targets);
        else if (may_miss) retry = report_miss(self, &arguments) == 0;
        else PyErr_SetString(InternalError, "No variant serves this call, even after compiling.");
    }
    release_arguments(&arguments);
    if (!results && !retry && !targets && self->elsewhere &&
        PyErr_ExceptionMatches(self->signal)) {
        PyErr_Clear();
        return PyObject_CallFunctionObjArgs(self->elsewhere, inputs, device, NULL);
    }
    if (!results && ran && self->explain && PyErr_ExceptionMatches(InputError))
        explain_error(self, inputs);
    // Python code has run for a long time, so the arguments are read afresh.
    return retry ? launch(self, inputs, device, targets, false) : results;
}

static PyObject *launcher_call(PyObject *self, PyObject *const *args, size_t flags,
                               PyObject *names) {
    Py_ssize_t positional = PyVectorcall_NARGS(flags);
    Py_ssize_t count = positional + (names ? PyTuple_GET_SIZE(names) : 0);
    if (positional < 1 || count > 2 ||
        (count > positional &&
         PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "device")))
        return PyErr_Format(PyExc_TypeError, "The call is launch(inputs, device=None).");
    if (limits_are_stale && refresh_limits() < 0) return NULL;
    return launch((Launcher *)self, args[0], count == 2 ? args[1] : Py_None, NULL, true);
}

static PyObject *fill(Launcher *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "The call is fill(inputs, tuple of targets).");
    if (limits_are_stale && refresh_limits() < 0) return NULL;
    return launch(self, args[0], Py_None, args[1], true);
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *miss, *signal = NULL, *elsewhere = NULL, *explain = NULL;
    if (!PyArg_ParseTuple(args, "O|OOO", &miss, &signal, &elsewhere, &explain)) return NULL;
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = launcher_call;
    self->miss = Py_NewRef(miss);
    self->signal = Py_XNewRef(signal);
    self->elsewhere = Py_XNewRef(elsewhere);
    self->explain = Py_XNewRef(explain);
    if (!(self->variants = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static int launcher_traverse(Launcher *self, visitproc visit, void *arg) {
    Py_VISIT(self->miss);
    Py_VISIT(self->signal);
    Py_VISIT(self->elsewhere);
    Py_VISIT(self->explain);
    Py_VISIT(self->variants);
    return 0;
}

static int launcher_clear(Launcher *self) {
    Py_XSETREF(self->miss, Py_NewRef(Py_None));
    Py_CLEAR(self->elsewhere);
    Py_CLEAR(self->explain);
    return 0;
}

static void launcher_dealloc(Launcher *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->miss);
    Py_XDECREF(self->signal);
    Py_XDECREF(self->elsewhere);
    Py_XDECREF(self->explain);
    Py_XDECREF(self->variants);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *add(Launcher *self, PyObject *variant) {
    if (!Py_IS_TYPE(variant, &VariantType) || !((Variant *)variant)->links)
        return PyErr_Format(InternalError, "A launcher takes only linked variants.");
    if (PyList_Append(self->variants, variant) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *serves(Launcher *self, PyObject *inputs) {
    Arguments arguments;
    PyObject *answer = NULL;
    if (read_arguments(inputs, &arguments) == 0)
        answer = PyBool_FromLong(find_variant(self, &arguments) != NULL);
    release_arguments(&arguments);
    return answer;
}

static PyObject *recent(Launcher *self, PyObject *unused) {
    bool any = PyList_GET_SIZE(self->variants) > 0;
    return Py_NewRef(any ? PyList_GET_ITEM(self->variants, 0) : Py_None);
}

static PyMethodDef methods[] = {
    {"recent", (PyCFunction)recent, METH_NOARGS},
    {"fill", (PyCFunction)(void (*)(void))fill, METH_FASTCALL},
    {"add", (PyCFunction)add, METH_O},
    {"serves", (PyCFunction)serves, METH_O},
    {NULL},
};

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fuser.runtime._native.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = launcher_new,
    .tp_dealloc = (destructor)launcher_dealloc,
    .tp_traverse = (traverseproc)launcher_traverse,
    .tp_clear = (inquiry)launcher_clear,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Launcher, vectorcall),
    .tp_methods = methods,
};
