// Evaluates a plan's register program. `Instruction` in plan.py defines the operations.
#include "runtime.h"

static int64_t divide(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
static int64_t modulo(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

// Whether truncating a / b rounds it up, or down.
static bool rounds_up(int64_t a, int64_t b) { return modulo(a, b) && (a < 0) != (b < 0); }
static bool rounds_down(int64_t a, int64_t b) { return modulo(a, b) && (a < 0) == (b < 0); }

static int64_t power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == -1 && exponent % 2 ? -1 : base == 1 || base == -1;
    int64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

static int64_t saturate(double x) {
    return x != x ? 0 : x >= 0x1p63 ? INT64_MAX : x < -0x1p63 ? INT64_MIN : (int64_t)x;
}

// Each row: the name, the field of the result, and its value. Leaves read `argument`.
#define LEAVES(X)                                                         \
    X(size, integer, argument->shape[instruction->b])                     \
    X(stride, integer, stride_of(argument, instruction->b))               \
    X(int_argument, integer, argument->integer)                           \
    X(float_argument, real, argument->real)                               \
    X(imag_argument, real, argument->imag)                                \
    X(overlap, integer, arguments_overlap(argument, &arguments[instruction->b]))

// The others read their first two operands as the integers a and b, or the doubles x and y.
#define OPERATIONS(X)                                                     \
    X(add, integer, a + b)                                                \
    X(sub, integer, a - b)                                                \
    X(mul, integer, a * b)                                                \
    X(minimum, integer, a < b ? a : b)                                    \
    X(maximum, integer, a > b ? a : b)                                    \
    X(div, integer, divide(a, b))                                         \
    X(mod, integer, modulo(a, b))                                         \
    X(floor_divide, integer, divide(a, b) - rounds_up(a, b))              \
    X(remainder, integer, modulo(a, b) + (rounds_up(a, b) ? b : 0))       \
    X(ceildiv, integer, divide(a, b) + rounds_down(a, b))                 \
    X(eq, integer, a == b)                                                \
    X(ne, integer, a != b)                                                \
    X(lt, integer, a < b)                                                 \
    X(le, integer, a <= b)                                                \
    X(and, integer, a & b)                                                \
    X(or, integer, a | b)                                                 \
    X(xor, integer, a ^ b)                                                \
    X(shift_left, integer, (uint64_t)b < 64 ? (uint64_t)a << b : 0)       \
    X(shift_right, integer, a >> ((uint64_t)b < 64 ? b : 63))             \
    X(pow, integer, power(a, b))                                          \
    X(fadd, real, x + y)                                                  \
    X(fsub, real, x - y)                                                  \
    X(fmul, real, x * y)                                                  \
    X(fdiv, real, x / y)                                                  \
    X(fpow, real, pow(x, y))                                              \
    X(feq, integer, x == y)                                               \
    X(flt, integer, x < y)                                                \
    X(fle, integer, x <= y)                                               \
    X(fsqrt, real, sqrt(x))                                               \
    X(ffloor, real, floor(x))                                             \
    X(fceil, real, ceil(x))                                               \
    X(fround32, real, (float)x)                                           \
    X(where, integer, a ? b : registers[instruction->c].integer)          \
    X(to_float, real, (double)a)                                          \
    X(to_int, integer, saturate(x))

#define OPCODE(name, field, value) OP_##name,
#define NAME(name, field, value) #name,
#define CASE(name, field, value) case OP_##name: result.field = (value); break;

enum { LEAVES(OPCODE) OPERATIONS(OPCODE) };
const char *const opcode_names[] = {LEAVES(NAME) OPERATIONS(NAME) NULL};

// Gives whether any leaf differs from the last call's.
static bool read_leaves(Program *program, const Argument *arguments) {
    Value *values = program->registers + program->constants;
    int64_t difference = 0;
    for (Py_ssize_t i = 0, count = program->leaves; i < count; i++) {
        const Instruction *instruction = &program->instructions[i];
        const Argument *argument = &arguments[instruction->a];
        Value result = {0};
        switch (instruction->op) { LEAVES(CASE) }
        difference |= result.integer ^ values[i].integer;
        values[i] = result;
    }
    return difference != 0;
}

static void compute(Program *program, Py_ssize_t begin, Py_ssize_t end) {
    Value *registers = program->registers, *values = registers + program->constants;
    for (Py_ssize_t i = begin; i < end; i++) {
        const Instruction *instruction = &program->instructions[i];
        Value first = registers[instruction->a], second = registers[instruction->b], result = {0};
        int64_t a = first.integer, b = second.integer;
        double x = first.real, y = second.real;
        switch (instruction->op) { OPERATIONS(CASE) }
        values[i] = result;
    }
}

static Py_ssize_t first_false(const Program *program, List conditions) {
    for (Py_ssize_t i = 0; i < conditions.count; i++)
        if (!program->registers[conditions.items[i]].integer) return i;
    return -1;
}

// Gives whether the guards hold. Only then are all the registers and `failed_check` set.
bool evaluate(Program *program, const Argument *arguments) {
    if (!read_leaves(program, arguments) && program->evaluated) return program->guards_hold;
    program->evaluated = true;
    Py_ssize_t rest = program->leaves + program->guarding;
    compute(program, program->leaves, rest);
    program->guards_hold = first_false(program, program->guards) < 0;
    if (program->guards_hold) {
        compute(program, rest, program->count);
        program->failed_check = first_false(program, program->checks);
    }
    return program->guards_hold;
}
