"""The core set: the operators that lie between a transformer's matrix products."""

from functools import partial

from fuser.tools.workloads import formulas, programs
from fuser.tools.workloads.workload import Operand, Workload

# Rows that no vector divides, very short rows, very few rows, and one step of decoding.
AWKWARD_SHAPES = ((1000, 1001), (262144, 3), (65536, 17), (4, 1 << 22), (1, 4096))

MATRIX, PER_COLUMN = Operand("rc"), Operand("c")
ROW_RSTD = Operand("r1", between=(0.5, 1.5))
_HALF_MATRIX = Operand("rc", "bfloat16")

on_matrix = partial(Workload, axes="rc", medium=(512, 1024), large=(8192, 4096))
_on_heads = partial(Workload, axes="bhsd", medium=(2, 8, 512, 64), large=(8, 32, 1024, 128))

_WORKLOADS = (
    on_matrix(
        name="bias_gelu",
        title="bias + tanh GELU",
        inputs=[MATRIX, PER_COLUMN],
        outputs=[MATRIX],
        program=programs.bias_gelu,
        formula=formulas.bias_gelu,
    ),
    on_matrix(
        name="silu_mul",
        title="silu(a) * b",
        inputs=[MATRIX, MATRIX],
        outputs=[MATRIX],
        program=programs.silu_mul,
        formula=formulas.silu_mul,
    ),
    _on_heads(
        name="add_alpha",
        title="a + alpha * b, broadcast over heads",
        inputs=[Operand("bhsd"), Operand("b1sd")],
        outputs=[Operand("bhsd")],
        program=programs.add_alpha,
        formula=lambda a, b: a + formulas.ALPHA * b,
    ),
    on_matrix(
        name="softmax",
        title="softmax",
        inputs=[MATRIX],
        outputs=[MATRIX],
        program=programs.softmax,
        formula=formulas.softmax,
    ),
    on_matrix(
        name="layer_norm",
        title="layer norm",
        inputs=[MATRIX, PER_COLUMN, PER_COLUMN],
        outputs=[MATRIX],
        program=programs.layer_norm,
        formula=formulas.layer_norm,
    ),
    on_matrix(
        name="residual_rms_norm",
        title="residual add + RMS norm",
        inputs=[MATRIX, MATRIX, PER_COLUMN],
        outputs=[MATRIX, MATRIX],
        program=programs.residual_rms_norm,
        formula=lambda x, skip, weight: (x + skip, formulas.rms_norm(x + skip, weight)),
    ),
    on_matrix(
        name="layer_norm_backward",
        title="layer norm backward",
        inputs=[MATRIX, MATRIX, PER_COLUMN, Operand("r1", between=(-0.1, 0.1)), ROW_RSTD],
        outputs=[MATRIX, PER_COLUMN, PER_COLUMN],
        program=programs.layer_norm_backward,
        formula=formulas.layer_norm_backward,
    ),
    on_matrix(
        name="column_sum",
        title="column sum",
        inputs=[MATRIX],
        outputs=[PER_COLUMN],
        program=programs.column_sum,
        formula=lambda x: x.sum(0),
    ),
    on_matrix(
        name="row_sum",
        title="row sum",
        inputs=[MATRIX],
        outputs=[Operand("r")],
        program=programs.row_sum,
        formula=lambda x: x.sum(1),
    ),
    on_matrix(
        name="transpose_add",
        title="a + b.T",
        inputs=[MATRIX, Operand("cr")],
        outputs=[MATRIX],
        program=programs.transpose_add,
        formula=lambda a, b: a + b.T,
    ),
    _on_heads(
        name="rope",
        title="RoPE",
        inputs=[Operand("bhsd"), Operand("sd", between=(-1, 1)), Operand("sd", between=(-1, 1))],
        outputs=[Operand("bhsd")],
        program=programs.rope,
        formula=formulas.rope,
    ),
    on_matrix(
        name="cross_entropy",
        title="cross-entropy",
        inputs=[MATRIX, Operand("r", "int64", indexes="c")],
        outputs=[Operand("")],
        program=programs.cross_entropy,
        formula=formulas.cross_entropy,
    ),
    on_matrix(
        name="rms_norm_bf16",
        title="RMS norm, bfloat16",
        inputs=[_HALF_MATRIX, Operand("c", "bfloat16")],
        outputs=[_HALF_MATRIX],
        program=programs.rms_norm_bf16,
        formula=formulas.rms_norm,
    ),
    on_matrix(
        name="silu_mul_bf16",
        title="silu(a) * b, bfloat16",
        inputs=[_HALF_MATRIX, _HALF_MATRIX],
        outputs=[_HALF_MATRIX],
        program=programs.silu_mul_bf16,
        formula=formulas.silu_mul,
    ),
)

CORE = {workload.name: workload for workload in _WORKLOADS}
