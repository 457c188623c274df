// The type `Variant`: a plan, read from the tables that loader.py makes and has checked.
#include "runtime.h"

static int to_list(PyObject *bytes, void *address) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) return 0;
    *(List *)address = (List){(const int32_t *)data, size / sizeof(int32_t)};
    return 1;
}

static int parse_program(PyObject *row, Variant *self) {
    Plan *plan = &self->plan;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(row, "y#iiiiO&O&", &plan->instructions, &bytes, &plan->first_leaf,
                          &plan->first_guarding, &plan->first_other, &plan->first_varying, to_list,
                          &self->guards, to_list, &self->checks))
        return 0;
    plan->register_count = bytes / sizeof(Instruction);
    if (!(self->registers = PyMem_Calloc(plan->register_count, sizeof(Value)))) {
        PyErr_NoMemory();
        return 0;
    }
    set_constants(plan, self->registers);
    return 1;
}

static int parse_parameter(PyObject *row, void *address) {
    Parameter *parameter = address;
    return PyArg_ParseTuple(row, "iip", &parameter->dtype, &parameter->rank, &parameter->written);
}

static int parse_buffer(PyObject *row, void *address) {
    Buffer *buffer = address;
    return PyArg_ParseTuple(row, "iiiiO&O&p", &buffer->storage, &buffer->dtype, &buffer->source,
                            &buffer->offset, to_list, &buffer->shape, to_list, &buffer->strides,
                            &buffer->varies);
}

static int parse_step(PyObject *row, void *address) {
    Step *step = address;
    return PyArg_ParseTuple(row, "iO&O&O&O&iiiiiiiiO&", &step->kind, to_list, &step->operands,
                            to_list, &step->results, to_list, &step->release, to_list,
                            &step->compute, &step->when, &step->tasks, &step->work, &step->scratch,
                            &step->block_x, &step->block_y, &step->cluster, &step->target, to_list,
                            &step->itinerary);
}

static int parse_place(PyObject *row, Place *place) {
    if (row == Py_None) return 1;
    PyObject *capsule, *framework, *device;
    place->object = row;
    return PyArg_ParseTuple(row, "OOiiOO!OOOOO", &framework, &device, &place->kind, &place->number,
                            &capsule, &PyTuple_Type, &place->dtypes, &place->empty, &place->view,
                            &place->stream, &place->current, &place->detour) &&
           (place->gpu = PyCapsule_GetPointer(capsule, "gpu"));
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
    Plan *plan = &self->plan;
    PyObject *parameters, *program, *buffers, *steps, *place;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O&iO!O!O", &PyTuple_Type, &parameters, &PyTuple_Type,
                          &program, &PyTuple_Type, &buffers, &PyTuple_Type, &steps, to_list,
                          &plan->results, &plan->most_operands, &PyTuple_Type, &self->messages,
                          &PyTuple_Type, &self->failures, &place) ||
        !parse_program(program, self) || !parse_place(place, &self->place) ||
        !(plan->parameters = parse_rows(parameters, sizeof(Parameter), parse_parameter)) ||
        !(plan->buffers = parse_rows(buffers, sizeof(Buffer), parse_buffer)) ||
        !(plan->steps = parse_rows(steps, sizeof(Step), parse_step))) {
        Py_DECREF(self);
        return NULL;
    }
    plan->parameter_count = PyTuple_GET_SIZE(parameters);
    plan->buffer_count = PyTuple_GET_SIZE(buffers);
    plan->step_count = PyTuple_GET_SIZE(steps) - 1;
    for (int32_t i = 0; i < plan->step_count; i++) self->unlinked += plan->steps[i].kind == LAUNCH;
    return (PyObject *)self;
}

static int variant_traverse(Variant *self, visitproc visit, void *arg) {
    Py_VISIT(self->links);
    return 0;
}

static void variant_dealloc(Variant *self) {
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->registers);
    PyMem_Free((void *)self->plan.parameters);
    PyMem_Free((void *)self->plan.buffers);
    PyMem_Free((void *)self->plan.steps);
    Py_XDECREF(self->tables);
    Py_XDECREF(self->links);
    Py_TYPE(self)->tp_free(self);
}

// Gives whether the guards hold. Only then are all the registers and `failed_check` set.
static bool evaluate(Variant *self, const Input *inputs) {
    const Plan *plan = &self->plan;
    if (!read_leaves(plan, self->registers, inputs) && self->evaluated) return self->guards_hold;
    self->evaluated = true;
    compute(plan, self->registers, plan->first_guarding, plan->first_other);
    self->guards_hold = first_false(self->registers, self->guards) < 0;
    if (self->guards_hold) {
        compute(plan, self->registers, plan->first_other, plan->first_varying);
        self->failed_check = first_false(self->registers, self->checks);
    }
    return self->guards_hold;
}

static bool variant_serves(Variant *self, const Arguments *arguments) {
    if (arguments->count != self->plan.parameter_count) return false;
    for (Py_ssize_t i = 0; i < arguments->count; i++)
        if (!fits_parameter(&arguments->inputs[i], &self->plan.parameters[i])) return false;
    return evaluate(self, arguments->inputs);
}

static bool is_picked(const Variant *self, const Step *step) {
    return step->kind == LAUNCH &&
           (step->when >= self->plan.first_varying || self->registers[step->when].integer);
}

bool variant_can_run(Variant *self, const Arguments *arguments) {
    if (!variant_serves(self, arguments)) return false;
    for (Py_ssize_t i = 0; self->unlinked && i < self->plan.step_count; i++)
        if (!self->plan.steps[i].code && is_picked(self, &self->plan.steps[i])) return false;
    return true;
}

// A tensor is (dtype, shape, strides, address), with its sizes as the bytes of int64s.
static int read_description(PyObject *description, Input *input) {
    Argument number = {.object = description, .input = input};
    if (!PyTuple_Check(description)) return read_directly(&number);
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(description, "iy#y#K", &input->dtype, &input->shape, &bytes,
                          &input->strides, &bytes, &input->data))
        return -1;
    input->rank = bytes / sizeof(int64_t);
    input->empty = has_no_elements(input->rank, input->shape);
    return 1;
}

static PyObject *registers_for(Variant *self, PyObject *descriptions) {
    const Plan *plan = &self->plan;
    Input *inputs = PyMem_Calloc(plan->parameter_count, sizeof(Input));
    if (!inputs) return PyErr_NoMemory();
    bool fit = PyTuple_Size(descriptions) == plan->parameter_count;
    for (int i = 0; fit && i < plan->parameter_count; i++)
        fit = read_description(PyTuple_GET_ITEM(descriptions, i), &inputs[i]) > 0 &&
              inputs[i].rank == plan->parameters[i].rank;
    PyObject *bytes = NULL;
    if (fit) {
        lock_shared();
        self->evaluated = false;
        read_leaves(plan, self->registers, inputs);
        compute(plan, self->registers, plan->first_guarding, plan->register_count);
        bytes = PyBytes_FromStringAndSize((char *)self->registers,
                                          plan->register_count * sizeof(Value));
        unlock_shared();
    }
    PyMem_Free(inputs);
    return fit ? bytes : PyErr_Format(InternalError, "These arguments do not fit the plan.");
}

static PyObject *serves(Variant *self, PyObject *inputs) {
    Arguments arguments;
    PyObject *answer = NULL;
    if (read_arguments(inputs, &arguments) == 0) {
        lock_shared();
        answer = PyBool_FromLong(variant_serves(self, &arguments));
        unlock_shared();
    }
    release_arguments(&arguments);
    return answer;
}

static PyObject *picks(Variant *self, PyObject *inputs) {
    Arguments arguments;
    PyObject *numbers = read_arguments(inputs, &arguments) == 0 ? PyList_New(0) : NULL;
    lock_shared();
    bool served = numbers && variant_serves(self, &arguments);
    for (Py_ssize_t i = 0; served && numbers && i < self->plan.step_count; i++) {
        if (!is_picked(self, &self->plan.steps[i])) continue;
        PyObject *number = PyLong_FromSsize_t(i);
        if (!number || PyList_Append(numbers, number) < 0) Py_CLEAR(numbers);
        Py_XDECREF(number);
    }
    unlock_shared();
    release_arguments(&arguments);
    return numbers;
}

// Other threads may be running the steps that are linked already, so those never change.
static PyObject *add_links(Variant *self, PyObject *links) {
    if (!self->links && !(self->links = PyList_New(0))) return NULL;
    if (PyList_Append(self->links, links) < 0) return NULL;
    for (Py_ssize_t i = 0; i < self->plan.step_count; i++) {
        Step *step = (Step *)&self->plan.steps[i];
        PyObject *link = PyTuple_GET_ITEM(links, i), *owner;
        if (step->code || link == Py_None) continue;
        if (step->kind == LIBRARY_CALL) step->code = link;
        else if (!PyArg_ParseTuple(link, "KO", &step->code, &owner)) return NULL;
        else self->unlinked--;
    }
    Py_RETURN_NONE;
}

static PyObject *link_steps(Variant *self, PyObject *links) {
    if (!PyTuple_Check(links) || PyTuple_GET_SIZE(links) != self->plan.step_count)
        return PyErr_Format(InternalError, "A variant is linked with one entry a step.");
    lock_shared();
    PyObject *none = add_links(self, links);
    unlock_shared();
    return none;
}

static PyMethodDef methods[] = {
    {"registers_for", (PyCFunction)registers_for, METH_O},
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
