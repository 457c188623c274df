// What a call is given: tensors and numbers.
#pragma once

#include "plan.h"

typedef struct {
    int rank;  // or NUMBER

    int dtype;
    int stride_shift;  // NumPy counts strides in bytes
    bool empty;
    const int64_t *shape, *strides;
    char *data;

    Category category;
    enum { FITS_INT64, FITS_UINT64, FITS_NEITHER } width;
    int64_t integer;
    double real, imag;
} Input;

static inline int64_t stride_of(const Input *tensor, int axis) {
    return tensor->strides[axis] >> tensor->stride_shift;
}

static inline bool has_no_elements(int rank, const int64_t *shape) {
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) empty |= shape[axis] == 0;
    return empty;
}

static inline bool fits_parameter(const Input *input, const Parameter *parameter) {
    if (input->rank != parameter->rank) return false;
    if (input->rank != NUMBER) return input->dtype == parameter->dtype;
    const Dtype *dtype = &dtypes[parameter->dtype];
    if (input->category > dtype->category) return false;
    if (dtype->category > INTEGER) return true;
    if (input->width != FITS_INT64) return input->width == FITS_UINT64 && parameter->dtype == UINT64;
    return dtype->lowest <= input->integer && input->integer <= dtype->highest;
}

// The addresses from a tensor's first byte to just past its last.
typedef struct {
    uintptr_t begin, end;
} Span;

static inline Span span_of(const Input *input) {
    if (input->rank == NUMBER || input->empty || !input->data) return (Span){0, 0};
    const int64_t itemsize = 1 << dtypes[input->dtype].shift;
    Span span = {(uintptr_t)input->data, (uintptr_t)input->data + itemsize};
    for (int axis = 0; axis < input->rank; axis++) {
        const int64_t reach = (input->shape[axis] - 1) * stride_of(input, axis) * itemsize;
        *(reach < 0 ? &span.begin : &span.end) += reach;
    }
    return span;
}

static inline bool spans_meet(Span a, Span b) {
    return a.begin < a.end && b.begin < b.end && a.begin < b.end && b.begin < a.end;
}

// Elements are distinct if each axis steps past all that the axes of smaller stride reach.
static inline bool may_overlap_itself(const Input *tensor) {
    for (int axis = 0; axis < tensor->rank && !tensor->empty; axis++) {
        if (tensor->shape[axis] == 1) continue;
        const int64_t stride = larger(stride_of(tensor, axis), -stride_of(tensor, axis));
        int64_t reach = 0;
        for (int other = 0; other < tensor->rank; other++) {
            const int64_t step = larger(stride_of(tensor, other), -stride_of(tensor, other));
            if (other != axis && step <= stride) reach += (tensor->shape[other] - 1) * step;
        }
        if (stride <= reach) return true;
    }
    return false;
}

// A complex number needs only the alignment of its parts.
static inline bool is_aligned(const Input *tensor) {
    const Dtype *dtype = &dtypes[tensor->dtype];
    const uintptr_t alignment = 1u << (dtype->shift - (dtype->category == COMPLEX));
    return tensor->empty || (uintptr_t)tensor->data % alignment == 0;
}
