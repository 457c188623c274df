// What the files of the extension share. Those with headers of their own know nothing of Python.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL fuser_numpy_api
#ifndef FUSER_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "blocks.h"
#include "threads.h"

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "fuser needs a 64-bit machine");

// module.c

extern PyObject *InputError, *InternalError;

// The Python functions that take the rare paths. hooks.py describes them.
extern struct Hooks {
    PyObject *adapt, *numpy_dtype, *select_device, *limits;
} hooks;

extern bool limits_are_stale;
int refresh_limits(void);

// arguments.c

enum { BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64,
       FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, DTYPE_COUNT };

typedef struct {
    const char *name;
    int shift;  // log2 of the item size
    int dlpack_code;
} DtypeFacts;
extern const DtypeFacts dtypes[DTYPE_COUNT];

// Numbers come first, in the order of `Category` in dtypes.py.
typedef enum { BOOLEAN, INTEGER, REAL, COMPLEX, ARRAY, TENSOR, UNSUPPORTED } Kind;

typedef struct {
    PyObject *given;   // what the caller passed
    PyObject *object;  // what is read: the same, or a stand-in that `adapt` made
    PyObject *export;  // a DLPack capsule that owns shape and strides, or NULL
    Kind kind;
    int dtype, rank;
    int stride_shift;  // NumPy counts strides in bytes
    bool empty, copied;
    enum { FITS_INT64, FITS_UINT64, FITS_NEITHER } width;
    const int64_t *shape, *strides;
    char *data;
    int64_t integer;
    double real, imag;
} Argument;

#define INLINE_ARGUMENTS 24

typedef struct {
    Argument *items;
    Py_ssize_t count;
    bool numpy, torch;  // whether any item is of that kind
    Argument inline_items[INLINE_ARGUMENTS];
} Arguments;

static inline int64_t stride_of(const Argument *argument, int axis) {
    return argument->strides[axis] >> argument->stride_shift;
}

// `release_arguments` must follow, even after a failure.
int read_arguments(PyObject *inputs, Arguments *arguments);
void release_arguments(Arguments *arguments);
bool arguments_overlap(const Argument *a, const Argument *b);
int check_writable(const Argument *argument, Py_ssize_t position);
PyObject *describe_argument(const Argument *argument);
PyObject *tuple_of_sizes(const int64_t *sizes, int count);

// arrays.c and tensors.c

typedef struct {
    int dtype, rank;
    int64_t bytes;
    int64_t shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
} Layout;

// Readers give 1 on success, 0 if the object needs `adapt`, and -1 on an error.
int init_arrays(void);
int read_array(Argument *argument);
PyObject *new_array(const Layout *layout, char **data);
PyObject *view_of_array(PyObject *base, const Layout *layout, char *data);

PyObject *bind_torch(PyObject *module, PyObject *args, PyObject *keywords);
bool is_tensor(PyObject *object);
int read_tensor(Argument *argument);
PyObject *new_tensor(const Layout *layout, char **data);
// Gives 1 and its data if the tensor has this layout, 0 if it has not, and -1 on an error.
int tensor_fits(PyObject *object, const Layout *layout, char **data);
PyObject *view_of_tensor(PyObject *base, const Layout *layout, int64_t offset);
int mark_tensor_written(PyObject *tensor);
int torch_thread_count(void);

// variant.c: a plan in the form that loader.py gives it. Lists point into `Variant.tables`.

typedef struct {
    const int32_t *items;
    Py_ssize_t count;
} List;

typedef struct {
    int dtype, rank;  // rank is -1 for a number
    int widest;       // the widest kind of number that converts
    int written;
    long long lowest, highest;
} Parameter;

typedef struct {
    int32_t op, a, b, c;
} Instruction;

// Registers hold the constants, and then one value for each instruction. The instructions are
// the leaves, then those that guards need, then the rest. All are kept from the last call.
typedef struct {
    const Instruction *instructions;
    Py_ssize_t constants, leaves, guarding, count;
    List guards, checks;
    Value *registers;
    bool evaluated, guards_hold;
    Py_ssize_t failed_check;  // or -1
} Program;

typedef enum { ARGUMENT, OBJECT, MEMORY, VIEW } Storage;

typedef struct {
    int storage, dtype, source, offset;
    List shape, strides;
} Buffer;

typedef enum { BUFFER_OPERAND, INTEGER_OPERAND, REAL_OPERAND } OperandKind;

typedef struct {
    Kernel kernel;       // a launch has this once it is linked,
    PyObject *function;  // and a library call this
    List operands;       // (OperandKind, number) pairs
    List results;
    List acquire, release;  // the buffers first needed here, and those last needed here
    int when, tasks, work, scratch;
    PyObject *failures;
} Step;

typedef struct {
    PyObject_HEAD
    PyObject *tables, *links;
    PyObject *messages;  // for each check, (message, registers)
    Program program;
    Parameter *parameters;
    Buffer *buffers;
    Step *steps;
    Py_ssize_t parameter_count, buffer_count, step_count, most_operands;
    Py_ssize_t unlinked;  // launches whose code is not there yet
    List results;
} Variant;

extern PyTypeObject VariantType, LauncherType;

bool variant_can_run(Variant *variant, const Arguments *arguments);

// dispatch.c

extern PyTypeObject ScriptType, DispatcherType;

// program.c

extern const char *const opcode_names[];
bool evaluate(Program *program, const Argument *arguments);

// call.c

// Must follow `variant_can_run` with no Python code in between.
// `targets` is NULL, or as for `Launcher.fill`.
PyObject *run_variant(Variant *variant, const Arguments *arguments, PyObject *targets);
