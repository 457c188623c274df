// The type `Launcher`: finds the variant that serves a call, or asks Python for one.
#include "runtime.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *miss;
    PyObject *explain;  // may reword the InputError of a call that ran
    PyObject *detour;   // takes the calls that a profiler or torch has to hear of
    int is_watched;     // whether that includes autograd and tracing
    PyObject *variants;  // a list that only grows, with the last one used in front
} Launcher;

// What a call asks for besides its inputs. Each is NULL or false if it does not.
typedef struct {
    PyObject *device, *targets;
    PyObject *place;  // in which the arrays are taken to lie
    bool is_entered;  // whether the caller has made that place ready
    bool may_detour;
} Request;

static bool is_in_place(const Place *place, const Arguments *arguments, PyObject *chosen) {
    if (chosen) return place->object == chosen;
    if (arguments->mixed) return false;
    if (!place->object) return arguments->gpu == NO_GPU;
    return place->number == arguments->gpu && place->kind == (int)arguments->kind;
}

static Variant *find_variant(Launcher *self, const Arguments *arguments, PyObject *place) {
    PyObject **variants = PySequence_Fast_ITEMS(self->variants);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self->variants); i++) {
        PyObject *variant = variants[i];
        if (!is_in_place(&((Variant *)variant)->place, arguments, place) ||
            !variant_can_run((Variant *)variant, arguments))
            continue;
        for (; i > 0; i--) variants[i] = variants[i - 1];
        variants[0] = variant;
        return (Variant *)variant;
    }
    return NULL;
}

static PyObject *flat_inputs(const Arguments *arguments) {
    PyObject *flat = PyTuple_New(arguments->count);
    for (Py_ssize_t i = 0; flat && i < arguments->count; i++) {
        const Argument *argument = &arguments->items[i];
        PyObject *object = argument->kind == UNSUPPORTED ? argument->given : argument->object;
        PyTuple_SET_ITEM(flat, i, Py_NewRef(object));
    }
    return flat;
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static int report_miss(Launcher *self, const Arguments *arguments, PyObject *place) {
    PyObject *none = PyObject_CallFunction(self->miss, "NO", flat_inputs(arguments), or_none(place));
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static int select_device(Request *request, Arguments *arguments) {
    PyObject *place =
        PyObject_CallFunction(hooks.select_device, "ON", request->device, flat_inputs(arguments));
    if (!place) return -1;
    if (place != Py_None) request->place = place;  // places last as long as the process
    Py_DECREF(place);
    if (arguments->kind == SCALAR) arguments->kind = TORCH;
    return 0;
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

// `status` is that of reading the arguments, which fails for fake and meta tensors.
static int needs_detour(Launcher *self, const Arguments *arguments, int status) {
    if (status < 0) return self->is_watched && PyErr_ExceptionMatches(InputError) ? 1 : -1;
    if (has_nvtx_tool || is_profiled()) return 1;
    return self->is_watched && arguments->kind == TORCH ? torch_is_watching(arguments) : 0;
}

static PyObject *launch(Launcher *self, PyObject *inputs, Request request, bool may_miss) {
    if (limits_are_stale && refresh_limits() < 0) return NULL;
    Arguments arguments;
    PyObject *results = NULL;
    Variant *variant = NULL;
    bool retry = false;
    int status = read_arguments(inputs, &arguments);
    if (status == 0 && request.device) status = select_device(&request, &arguments);
    if (request.may_detour && self->detour) status = needs_detour(self, &arguments, status);
    if (status == 0) {
        lock_shared();
        if (!(variant = find_variant(self, &arguments, request.place))) unlock_shared();
        if (variant) results = run_variant(variant, &arguments, request.targets, request.is_entered);
        else if (may_miss) retry = report_miss(self, &arguments, request.place) == 0;
        else PyErr_SetString(InternalError, "No variant serves this call, even after compiling.");
    }
    release_arguments(&arguments);
    if (status > 0) {
        PyErr_Clear();
        return PyObject_CallFunctionObjArgs(self->detour, inputs, or_none(request.device),
                                            or_none(request.targets), NULL);
    }
    if (results == Py_NotImplemented) {
        Py_DECREF(results);
        return PyObject_CallFunctionObjArgs(variant->place.detour, self, inputs,
                                            or_none(request.targets), NULL);
    }
    if (!results && variant && !variant->place.object && self->explain &&
        PyErr_ExceptionMatches(InputError))
        explain_error(self, inputs);
    // Python code has run for a long time, so the arguments are read afresh.
    return retry ? launch(self, inputs, request, false) : results;
}

static PyObject *launcher_call(PyObject *self, PyObject *const *args, size_t flags,
                               PyObject *names) {
    Py_ssize_t positional = PyVectorcall_NARGS(flags);
    Py_ssize_t count = positional + (names ? PyTuple_GET_SIZE(names) : 0);
    if (positional < 1 || count > 2 ||
        (count > positional &&
         PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "device")))
        return PyErr_Format(PyExc_TypeError, "The call is launch(inputs, device=None).");
    PyObject *device = count == 2 && args[1] != Py_None ? args[1] : NULL;
    return launch((Launcher *)self, args[0], (Request){.device = device, .may_detour = true}, true);
}

static PyObject *fill(Launcher *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "The call is fill(inputs, tuple of targets).");
    return launch(self, args[0], (Request){.targets = args[1], .may_detour = true}, true);
}

static PyObject *directly(Launcher *self, PyObject *args) {
    PyObject *inputs, *device, *targets;
    if (!PyArg_ParseTuple(args, "OOO", &inputs, &device, &targets)) return NULL;
    Request request = {device == Py_None ? NULL : device, PyTuple_Check(targets) ? targets : NULL};
    return launch(self, inputs, request, true);
}

static PyObject *run_in(Launcher *self, PyObject *args) {
    PyObject *place, *inputs, *targets = Py_None;
    if (!PyArg_ParseTuple(args, "OO|O", &place, &inputs, &targets)) return NULL;
    targets = PyTuple_Check(targets) ? targets : NULL;
    return launch(self, inputs, (Request){NULL, targets, place, true}, true);
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *miss, *explain = NULL, *detour = NULL;
    int is_watched = false;
    if (!PyArg_ParseTuple(args, "O|OOp", &miss, &explain, &detour, &is_watched)) return NULL;
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = launcher_call;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;  // even past a subclass's own `__call__`
    self->miss = Py_NewRef(miss);
    self->explain = Py_XNewRef(explain);
    self->detour = Py_XNewRef(detour);
    self->is_watched = is_watched;
    if (!(self->variants = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static int launcher_traverse(Launcher *self, visitproc visit, void *arg) {
    Py_VISIT(self->miss);
    Py_VISIT(self->explain);
    Py_VISIT(self->detour);
    Py_VISIT(self->variants);
    return 0;
}

static int launcher_clear(Launcher *self) {
    Py_XSETREF(self->miss, Py_NewRef(Py_None));
    Py_CLEAR(self->explain);
    Py_CLEAR(self->detour);
    return 0;
}

static void launcher_dealloc(Launcher *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->miss);
    Py_XDECREF(self->explain);
    Py_XDECREF(self->detour);
    Py_XDECREF(self->variants);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *add(Launcher *self, PyObject *variant) {
    if (!Py_IS_TYPE(variant, &VariantType) || !((Variant *)variant)->links)
        return PyErr_Format(InternalError, "A launcher takes only linked variants.");
    lock_shared();
    int status = PyList_Append(self->variants, variant);
    unlock_shared();
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *recent(Launcher *self, PyObject *unused) {
    lock_shared();
    PyObject *first = PyList_GET_SIZE(self->variants) ? PyList_GET_ITEM(self->variants, 0) : Py_None;
    unlock_shared();
    return Py_NewRef(first);
}

static PyMethodDef methods[] = {
    {"recent", (PyCFunction)recent, METH_NOARGS},
    {"fill", (PyCFunction)(void (*)(void))fill, METH_FASTCALL},
    {"directly", (PyCFunction)directly, METH_VARARGS},
    {"add", (PyCFunction)add, METH_O},
    {"run_in", (PyCFunction)run_in, METH_VARARGS},
    {NULL},
};

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fuser.runtime._native.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
                Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = launcher_new,
    .tp_dealloc = (destructor)launcher_dealloc,
    .tp_traverse = (traverseproc)launcher_traverse,
    .tp_clear = (inquiry)launcher_clear,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Launcher, vectorcall),
    .tp_methods = methods,
};
