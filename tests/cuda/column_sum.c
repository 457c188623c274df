// A user's call of a bundle for a GPU. It gives NULL, or what went wrong.
#include "fused.h"

const char *column_sum(const float *x, int64_t rows, int64_t columns, float *sums, void *workspace,
                       size_t bytes, void *stream) {
    static fuser_call call;
    fuser_value in = fuser_tensor(x, FUSER_FLOAT32, 2, (int64_t[]){rows, columns}), out;
    call = (fuser_call){
        .inputs = &in, .input_count = 1, .outputs = &out, .output_count = 1, .stream = stream};
    if (fused_column_sum_shapes(&call) != FUSER_OK) return call.message;
    if (call.workspace_bytes > bytes) return "too little workspace";
    out.data = sums;
    call.workspace = workspace;
    return fused_column_sum_run(&call) == FUSER_OK ? NULL : call.message;
}
