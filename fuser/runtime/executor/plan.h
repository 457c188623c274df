// A plan as tables. fuser/plan.py says what each part means, and tables.py makes and checks them.
//
// The executor is headers of static functions, with no Python in them. The extension includes them
// and so does each exported bundle, of which one program may link several.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// In the order of `Category` in dtypes.py.
typedef enum { BOOLEAN, INTEGER, REAL, COMPLEX } Category;

// In the order of a bundle's `fuser_dtype`.
enum { BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64,
       FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, FLOAT8_E4M3FN, FLOAT8_E5M2,
       DTYPE_COUNT };

typedef struct {
    const char *name;
    Category category;
    int shift;  // log2 of the item size
    int64_t lowest, highest;
} Dtype;

static const Dtype dtypes[DTYPE_COUNT] = {
    [BOOL] = {"bool", BOOLEAN, 0, 0, 1},
    [INT8] = {"int8", INTEGER, 0, INT8_MIN, INT8_MAX},
    [INT16] = {"int16", INTEGER, 1, INT16_MIN, INT16_MAX},
    [INT32] = {"int32", INTEGER, 2, INT32_MIN, INT32_MAX},
    [INT64] = {"int64", INTEGER, 3, INT64_MIN, INT64_MAX},
    [UINT8] = {"uint8", INTEGER, 0, 0, UINT8_MAX},
    [UINT16] = {"uint16", INTEGER, 1, 0, UINT16_MAX},
    [UINT32] = {"uint32", INTEGER, 2, 0, UINT32_MAX},
    [UINT64] = {"uint64", INTEGER, 3, 0, INT64_MAX},
    [FLOAT16] = {"float16", REAL, 1, 0, 0},
    [BFLOAT16] = {"bfloat16", REAL, 1, 0, 0},
    [FLOAT32] = {"float32", REAL, 2, 0, 0},
    [FLOAT64] = {"float64", REAL, 3, 0, 0},
    [COMPLEX64] = {"complex64", COMPLEX, 3, 0, 0},
    [COMPLEX128] = {"complex128", COMPLEX, 4, 0, 0},
    [FLOAT8_E4M3FN] = {"float8_e4m3fn", REAL, 0, 0, 0},
    [FLOAT8_E5M2] = {"float8_e5m2", REAL, 0, 0, 0},
};

// A register, or an argument of a kernel.
typedef union fuser_argument {
    void *pointer;
    int64_t integer;
    double real;
} Value;

// What a CPU's kernel with a loop of the user's is given. It calls `is_stopped` now and then. If it
// is the first to fail, it leaves its code here, with the values for the message.
typedef struct fuser_watch {
    bool (*is_stopped)(struct fuser_watch *);
    int32_t code;
    int64_t values[4];
} Watch;

typedef struct {
    const int32_t *items;
    int32_t count;
} List;

// The rank of a number.
#define NUMBER (-1)

typedef struct {
    int dtype, rank, written;
} Parameter;

typedef struct {
    int32_t op, a;
    union {
        struct {
            int32_t b, c;
        };
        Value constant;
    };
} Instruction;

// ARRAY is memory that the caller or a library gets to see. Only kernels see a TEMPORARY.
typedef enum { ARGUMENT, ARRAY, TEMPORARY, VIEW } Storage;

typedef struct {
    int storage, dtype, source, offset;
    List shape, strides;
    int varies;  // whether the size of its memory may change during a run
} Buffer;

typedef enum { BUFFER_OPERAND, INTEGER_OPERAND, REAL_OPERAND, WATCH_OPERAND } OperandKind;

// ASSIGN  sets the registers `results` to `operands`.
// JUMP    goes to the step `target` unless `when` holds.
// FETCH   sets its one result to the first element of its one operand.
// SWAP    trades the memory of its two operands.
// CHECK   fails unless `when` holds. Its operands go into the message.
typedef enum { LAUNCH, LIBRARY_CALL, ASSIGN, JUMP, FETCH, SWAP, CHECK, END } StepKind;

typedef struct {
    int kind;
    const void *code;       // what the device needs to run it
    List operands, results;  // (OperandKind, number) pairs
    // What comes first: the buffers whose values no step needs any more, and the stale registers.
    List release, compute;
    int when, tasks, work, scratch;
    int block_x, block_y, cluster;
    int target;
    // Of a launch that may go in waves: the tasks in a band, and then for each of its reaches an
    // operand's position, whether it is written, and the start, stop and step.
    List itinerary;
} Step;

// Instruction n sets register n. The constants come first, then the leaves, which read the inputs,
// then what the guards need, what else the inputs settle, and last what varies during a run.
// An END follows the `step_count` steps.
typedef struct {
    const Instruction *instructions;
    int32_t first_leaf, first_guarding, first_other, first_varying, register_count;
    const Parameter *parameters;
    const Buffer *buffers;
    const Step *steps;
    int32_t parameter_count, buffer_count, step_count, most_operands;
    List results;
} Plan;
