// Works out a plan's sizes and conditions. Build with -fwrapv, as its integers wrap.
#pragma once

#include <math.h>

#include "inputs.h"

static inline int64_t divide(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
static inline int64_t modulo(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

// Whether truncating a / b rounds it up, or down.
static inline bool rounds_up(int64_t a, int64_t b) { return modulo(a, b) && (a < 0) != (b < 0); }
static inline bool rounds_down(int64_t a, int64_t b) { return modulo(a, b) && (a < 0) == (b < 0); }

static inline int64_t power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == -1 && exponent % 2 ? -1 : base == 1 || base == -1;
    int64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

static inline int64_t saturate(double x) {
    return x != x ? 0 : x >= 0x1p63 ? INT64_MAX : x < -0x1p63 ? INT64_MIN : (int64_t)x;
}

// Each row: the name, the field of the result, and its value. Leaves read `input`.
#define LEAVES(X)                                                         \
    X(size, integer, input->shape[instruction->b])                        \
    X(stride, integer, stride_of(input, instruction->b))                  \
    X(int_argument, integer, input->integer)                              \
    X(float_argument, real, input->real)                                  \
    X(imag_argument, real, input->imag)                                   \
    X(misalignment, integer, (uintptr_t)input->data % 16)                 \
    X(overlap, integer, spans_meet(span_of(input), span_of(&inputs[instruction->b])))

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
#define CASE(name, field, value) case OP_##name: result.field = (value); break;

enum { LEAVES(OPCODE) OPERATIONS(OPCODE) OP_constant, OP_variable };

static inline void set_constants(const Plan *plan, Value *registers) {
    for (int32_t i = 0; i < plan->first_guarding; i++)
        registers[i] = i < plan->first_leaf ? plan->instructions[i].constant : (Value){0};
}

// Gives whether any register has changed.
static inline bool read_leaves(const Plan *plan, Value *registers, const Input *inputs) {
    int64_t difference = 0;
    for (int32_t i = plan->first_leaf, end = plan->first_guarding; i < end; i++) {
        const Instruction *instruction = &plan->instructions[i];
        const Input *input = &inputs[instruction->a];
        Value result = {0};
        switch (instruction->op) { LEAVES(CASE) }
        difference |= result.integer ^ registers[i].integer;
        registers[i] = result;
    }
    return difference != 0;
}

static inline void compute_one(const Plan *plan, Value *registers, int32_t i) {
    const Instruction *instruction = &plan->instructions[i];
    Value first = registers[instruction->a], second = registers[instruction->b], result = {0};
    int64_t a = first.integer, b = second.integer;
    double x = first.real, y = second.real;
    switch (instruction->op) { OPERATIONS(CASE) }
    registers[i] = result;
}

static inline void compute(const Plan *plan, Value *registers, int32_t begin, int32_t end) {
    for (int32_t i = begin; i < end; i++) compute_one(plan, registers, i);
}

// The place in the list of the first condition that does not hold, or -1.
static inline int32_t first_false(const Value *registers, List conditions) {
    for (int32_t i = 0; i < conditions.count; i++)
        if (!registers[conditions.items[i]].integer) return i;
    return -1;
}
