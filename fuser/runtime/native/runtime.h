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

#include "../executor/cuda.h"
#include "affinity.h"
#include "blocks.h"
#include "threads.h"

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "fuser needs a 64-bit machine");
_Static_assert(NPY_MAXDIMS <= MOST_AXES, "a layout must hold any array");

// module.c

extern PyObject *InputError, *InternalError, *ToolchainError;

// The Python functions that take the rare paths. hooks.py describes them.
extern struct Hooks {
    PyObject *adapt, *numpy_dtype, *select_device, *limits;
} hooks;

extern bool limits_are_stale, has_nvtx_tool;
int refresh_limits(void);

// On free-threaded Python, one lock does the GIL's job for what calls share: the lists of launchers
// and dispatchers, the registers and links of variants, and the GPUs' blocks. No Python code may
// run while it is held.
#ifdef Py_GIL_DISABLED
extern PyMutex shared_lock;
static inline void lock_shared(void) { PyMutex_Lock(&shared_lock); }
static inline void unlock_shared(void) { PyMutex_Unlock(&shared_lock); }
#else
static inline void lock_shared(void) {}
static inline void unlock_shared(void) {}
#endif

// arguments.c

// What an argument is. The first three are the libraries whose arrays a call can take.
typedef enum { NUMPY, TORCH, CUPY, SCALAR, UNSUPPORTED } Kind;

#define NO_GPU (-1)

typedef struct {
    PyObject *given;   // what the caller passed
    PyObject *object;  // what is read: the same, or a stand-in that `adapt` made
    PyObject *export;  // what owns the shape and strides, if `object` does not
    Input *input;
    Kind kind;
    int gpu;
    bool copied;
} Argument;

#define INLINE_ARGUMENTS 24

typedef struct {
    Argument *items;
    Input *inputs;
    Py_ssize_t count;
    // Those of the first array, or SCALAR and NO_GPU; and whether a later array differs.
    Kind kind;
    int gpu;
    bool mixed;
    Argument inline_items[INLINE_ARGUMENTS];
    Input inline_inputs[INLINE_ARGUMENTS];
} Arguments;

// `release_arguments` must follow, even after a failure.
int read_arguments(PyObject *inputs, Arguments *arguments);
void release_arguments(Arguments *arguments);
// Readers give 1 on success, 0 if the object needs `adapt`, and -1 on an error.
int read_directly(Argument *argument);
int check_writable(const Argument *argument, Py_ssize_t position);
PyObject *describe_argument(const Argument *argument);
PyObject *tuple_of_sizes(const int64_t *sizes, int count);

// arrays.c

int init_arrays(void);
int read_array(Argument *argument);
PyObject *new_array(const Layout *layout, char **data);
PyObject *view_of_array(PyObject *base, const Layout *layout, char *data);

extern PyObject *cupy_type;
int read_cupy_array(Argument *argument);
int find_cupy_data(PyObject *array, char **data, int *gpu);

// tensors.c

PyObject *bind_torch(PyObject *module, PyObject *args, PyObject *keywords);
bool is_tensor(PyObject *object);
int read_tensor(Argument *argument);
bool is_profiled(void);
// Whether autograd or a dispatch mode has to hear of a call on torch tensors, or -1 on an error.
int torch_is_watching(const Arguments *arguments);
PyObject *make_resizable(PyObject *module, PyObject *tensor);
int find_tensor_data(PyObject *object, char **data, int *gpu);
PyObject *new_tensor(const Layout *layout, char **data);
// Gives 1 and its data if the tensor has this layout, 0 if it has not, and -1 on an error.
int tensor_fits(PyObject *object, const Layout *layout, int gpu, char **data);
PyObject *view_of_tensor(PyObject *base, const Layout *layout, int64_t offset);
int mark_tensor_written(PyObject *tensor);
int torch_thread_count(void);

// gpus.c

typedef struct {
    char *data;
    int64_t bytes;
    unsigned long long stream;  // the number of the only stream that may use it
    bool taken;
} GpuBlock;

#define MOST_GPU_BLOCKS 256

typedef struct Gpu {
    Driver driver;
    int device;
    void *primary_context;
    GpuBlock blocks[MOST_GPU_BLOCKS];
    int block_count;
    int64_t kept_bytes;
    int *stop;  // host memory that the main thread's kernels read, once one has needed it
    struct Gpu *next;
} Gpu;

extern PyMethodDef gpu_functions[];
// Gives NULL, with no error, if the caller must find the memory elsewhere.
char *take_gpu_block(Gpu *gpu, unsigned long long stream, int64_t bytes);
void return_gpu_block(Gpu *gpu, const char *data);
void allocate_stop(Gpu *gpu);
int64_t kept_gpu_bytes(void);
void free_gpu_blocks(void);

// variant.c

// A `Place` of cuda/frameworks.py: one library's arrays on one GPU.
typedef struct {
    PyObject *object;  // NULL on a CPU
    int kind, number;
    Gpu *gpu;
    PyObject *dtypes, *empty, *view, *stream, *current, *detour;
} Place;

// A plan, from the tables that loader.py gives it. Its lists point into `tables`.
typedef struct {
    PyObject_HEAD
    Plan plan;
    Place place;
    PyObject *tables, *links;
    PyObject *messages;  // for each check, (message, registers)
    PyObject *failures;  // for each step, the messages of its codes, to be formatted
    List guards, checks;
    // These are kept from the last call.
    Value *registers;
    bool evaluated, guards_hold;
    int32_t failed_check;  // or -1
    Py_ssize_t unlinked;   // steps whose code is not there yet
} Variant;

extern PyTypeObject VariantType, LauncherType;

// Needs `lock_shared`.
bool variant_can_run(Variant *variant, const Arguments *arguments);

// dispatch.c

extern PyTypeObject ScriptType, DispatcherType;

// call.c

typedef struct {
    Run run;
    const Variant *variant;
    const Arguments *arguments;
    PyThreadState *saved;  // while the GIL is released
    // For signals.c
    pthread_t thread;
    int64_t unwatched_work, next_look;
    atomic_bool stopped;
} Call;

// For each buffer, its array, once one is needed.
static inline PyObject **objects_of(Call *call) { return (PyObject **)call->run.holders; }

// Must follow `variant_can_run` with no Python code in between, and calls `unlock_shared`. Without
// `is_entered`, it gives Py_NotImplemented for a call that must take its place's detour.
// `targets` is NULL, or as for `Launcher.fill`.
PyObject *run_variant(Variant *variant, const Arguments *arguments, PyObject *targets,
                      bool is_entered);
// These two need the GIL.
Outcome allocate_array(Call *call, int number, const Layout *layout);
Outcome call_function(Call *call, const Step *step);

// signals.c

// In picoseconds: what a turn of a loop costs the executor.
#define WORK_OF_TURN 20000

static inline bool is_caller(const Call *call) { return pthread_equal(call->thread, pthread_self()); }

// Runs Python's signal handlers if that is due, and gives whether one has raised or the launch has
// failed. Any thread of a launch may ask.
bool is_stopped(Watch *call);
bool is_main_thread(void);

// The same, but only once enough work has been done to repay a look at the clock.
static inline Outcome look_out(Call *call) {
    if (call->unwatched_work < WORK_WORTH_WATCHING / 10) return DONE;
    call->unwatched_work = 0;
    return is_stopped(&call->run.watch) ? REPORTED : DONE;
}

// on_cpu.c and on_gpu.c. Each releases the temporaries, whatever the outcome.

Outcome run_on_cpu(Call *call);
Outcome run_on_gpu(Call *call, void *stream);
// Gives 1 if a call can go straight to the stream, 0 if it needs the detour, and -1 on an error.
int find_stream(const Place *place, bool is_entered, void **stream);
PyObject *new_gpu_array(const Place *place, const Layout *layout, char **data);

// children.c
PyObject *start_child(PyObject *module, PyObject *args);
PyObject *free_child(PyObject *module, PyObject *stack);
