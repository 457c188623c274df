// The type `Variant`: a plan, read from the tables that loader.py makes and has checked.
#include "runtime.h"

static int to_list(PyObject *bytes, void *address) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) return 0;
    *(List *)address = (List){(const int32_t *)data, size / sizeof(int32_t)};
    return 1;
}

static int parse_program(PyObject *row, Program *program) {
    const char *constants;
    Py_ssize_t bytes;
    List code;
    if (!PyArg_ParseTuple(row, "y#O&nnO&O&", &constants, &bytes, to_list, &code, &program->leaves,
                          &program->guarding, to_list, &program->guards, to_list, &program->checks))
        return 0;
    program->instructions = (const Instruction *)code.items;
    program->constants = bytes / sizeof(Value);
    program->count = code.count * sizeof(int32_t) / sizeof(Instruction);
    program->registers = PyMem_Calloc(program->constants + program->count, sizeof(Value));
    if (!program->registers) {
        PyErr_NoMemory();
        return 0;
    }
    memcpy(program->registers, constants, bytes);
    return 1;
}

static int parse_parameter(PyObject *row, void *address) {
    Parameter *parameter = address;
    return PyArg_ParseTuple(row, "iiipLL", &parameter->dtype, &parameter->rank, &parameter->widest,
                            &parameter->written, &parameter->lowest, &parameter->highest);
}

static int parse_buffer(PyObject *row, void *address) {
    Buffer *buffer = address;
    return PyArg_ParseTuple(row, "iiiiO&O&", &buffer->storage, &buffer->dtype, &buffer->source,
                            &buffer->offset, to_list, &buffer->shape, to_list, &buffer->strides);
}

static int parse_step(PyObject *row, void *address) {
    Step *step = address;
    return PyArg_ParseTuple(row, "O&O&O&O&iiiiO!", to_list, &step->operands, to_list,
                            &step->results, to_list, &step->acquire, to_list, &step->release,
                            &step->when, &step->tasks, &step->work, &step->scratch, &PyTuple_Type,
                            &step->failures);
}

static void *parse_rows(PyObject *rows, size_t size, int (*parse)(PyObject *, void *)) {
    char *items = PyMem_Calloc(PyTuple_GET_SIZE(rows), size);
    if (!items) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rows); i++) {
        if (!parse(PyTuple_GET_ITEM(rows, i), items + i * size)) {
            PyMem_Free(items);
            return NULL;
        }
    }
    return items;
}

static PyObject *variant_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Variant *self = (Variant *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->tables = Py_NewRef(args);
    PyObject *parameters, *program, *buffers, *steps;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!O&", &PyTuple_Type, &parameters, &PyTuple_Type, &program,
                          &PyTuple_Type, &self->messages, &PyTuple_Type, &buffers, &PyTuple_Type,
                          &steps, to_list, &self->results) ||
        !parse_program(program, &self->program) ||
        !(self->parameters = parse_rows(parameters, sizeof(Parameter), parse_parameter)) ||
        !(self->buffers = parse_rows(buffers, sizeof(Buffer), parse_buffer)) ||
        !(self->steps = parse_rows(steps, sizeof(Step), parse_step))) {
        Py_DECREF(self);
        return NULL;
    }
    self->parameter_count = PyTuple_GET_SIZE(parameters);
    self->buffer_count = PyTuple_GET_SIZE(buffers);
    self->unlinked = self->step_count = PyTuple_GET_SIZE(steps);
    for (Py_ssize_t i = 0; i < self->step_count; i++)
        self->most_operands = Py_MAX(self->most_operands, self->steps[i].operands.count / 2);
    return (PyObject *)self;
}

static int variant_traverse(Variant *self, visitproc visit, void *arg) {
    Py_VISIT(self->links);
    return 0;
}

static void variant_dealloc(Variant *self) {
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->program.registers);
    PyMem_Free(self->parameters);
    PyMem_Free(self->buffers);
    PyMem_Free(self->steps);
    Py_XDECREF(self->tables);
    Py_XDECREF(self->links);
    Py_TYPE(self)->tp_free(self);
}

static bool fits(const Parameter *parameter, const Argument *argument) {
    if (parameter->rank >= 0)
        return (argument->kind == ARRAY || argument->kind == TENSOR) &&
               argument->dtype == parameter->dtype && argument->rank == parameter->rank;
    if ((int)argument->kind > parameter->widest) return false;
    if (parameter->widest > INTEGER) return true;
    if (argument->width != FITS_INT64)
        return argument->width == FITS_UINT64 && parameter->dtype == UINT64;
    return argument->integer >= parameter->lowest && argument->integer <= parameter->highest;
}

static bool variant_serves(Variant *self, const Arguments *arguments) {
    if (arguments->count != self->parameter_count) return false;
    for (Py_ssize_t i = 0; i < arguments->count; i++)
        if (!fits(&self->parameters[i], &arguments->items[i])) return false;
    return evaluate(&self->program, arguments->items);
}

static bool is_picked(const Variant *self, const Step *step) {
    return !step->function && self->program.registers[step->when].integer;
}

bool variant_can_run(Variant *self, const Arguments *arguments) {
    if (!variant_serves(self, arguments)) return false;
    for (Py_ssize_t i = 0; self->unlinked && i < self->step_count; i++)
        if (!self->steps[i].kernel && is_picked(self, &self->steps[i])) return false;
    return true;
}

static PyObject *serves(Variant *self, PyObject *inputs) {
    Arguments arguments;
    PyObject *answer = NULL;
    if (read_arguments(inputs, &arguments) == 0)
        answer = PyBool_FromLong(variant_serves(self, &arguments));
    release_arguments(&arguments);
    return answer;
}

static PyObject *picks(Variant *self, PyObject *inputs) {
    Arguments arguments;
    PyObject *numbers = read_arguments(inputs, &arguments) == 0 ? PyList_New(0) : NULL;
    bool served = numbers && variant_serves(self, &arguments);
    for (Py_ssize_t i = 0; served && numbers && i < self->step_count; i++) {
        if (!is_picked(self, &self->steps[i])) continue;
        PyObject *number = PyLong_FromSsize_t(i);
        if (!number || PyList_Append(numbers, number) < 0) Py_CLEAR(numbers);
        Py_XDECREF(number);
    }
    release_arguments(&arguments);
    return numbers;
}

// Other threads may be running the steps that are linked already, so those never change.
static PyObject *link_steps(Variant *self, PyObject *links) {
    if (!PyTuple_Check(links) || PyTuple_GET_SIZE(links) != self->step_count)
        return PyErr_Format(InternalError, "A variant is linked with one entry a step.");
    if (!self->links && !(self->links = PyList_New(0))) return NULL;
    if (PyList_Append(self->links, links) < 0) return NULL;
    for (Py_ssize_t i = 0; i < self->step_count; i++) {
        Step *step = &self->steps[i];
        PyObject *link = PyTuple_GET_ITEM(links, i), *owner;
        unsigned long long address;
        if (step->kernel || step->function || link == Py_None) continue;
        if (!PyTuple_Check(link)) step->function = link;
        else if (PyArg_ParseTuple(link, "KO", &address, &owner))
            step->kernel = (Kernel)(uintptr_t)address;
        else return NULL;
        self->unlinked--;
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"serves", (PyCFunction)serves, METH_O},
    {"picks", (PyCFunction)picks, METH_O},
    {"link", (PyCFunction)link_steps, METH_O},
    {NULL},
};

PyTypeObject VariantType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fuser.runtime._native.Variant",
    .tp_basicsize = sizeof(Variant),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = variant_new,
    .tp_dealloc = (destructor)variant_dealloc,
    .tp_traverse = (traverseproc)variant_traverse,
    .tp_methods = methods,
};
