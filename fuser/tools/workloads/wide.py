"""The wide set: training, convolutional and indexing operators beyond the core set."""

from functools import partial

import numpy as np

from fuser.tools.workloads import formulas, programs
from fuser.tools.workloads.core import MATRIX, PER_COLUMN, ROW_RSTD, on_matrix
from fuser.tools.workloads.workload import Operand, Workload

_PER_CHANNEL = Operand("c")
_CHANNEL_STATISTICS = [Operand("c", between=(-0.1, 0.1)), Operand("c", between=(0.5, 1.5))]

_on_images = partial(Workload, axes="nchw", medium=(8, 64, 32, 32), large=(32, 256, 64, 64))


def _batch_norms(order: str, layout: str) -> tuple[Workload, Workload]:
    images, channel = Operand(layout), layout.index("c")
    forward = _on_images(
        name=f"batch_norm_{order}",
        title=f"batch norm, channels {order}",
        inputs=[images, _PER_CHANNEL, _PER_CHANNEL],
        outputs=[images, _PER_CHANNEL, _PER_CHANNEL],
        program=partial(programs.batch_norm, channel=channel),
        formula=partial(formulas.batch_norm, channel=channel),
    )
    backward = _on_images(
        name=f"batch_norm_backward_{order}",
        title=f"batch norm backward, channels {order}",
        inputs=[images, images, _PER_CHANNEL, *_CHANNEL_STATISTICS],
        outputs=[images, _PER_CHANNEL, _PER_CHANNEL],
        program=partial(programs.batch_norm_backward, channel=channel),
        formula=partial(formulas.batch_norm_backward, channel=channel),
    )
    return forward, backward


_WORKLOADS = (
    *_batch_norms("first", "nchw"),
    *_batch_norms("last", "nhwc"),
    _on_images(
        name="group_norm",
        title="group norm",
        inputs=[Operand("nchw"), _PER_CHANNEL, _PER_CHANNEL],
        outputs=[Operand("nchw")],
        program=programs.group_norm,
        formula=formulas.group_norm,
    ),
    on_matrix(
        name="softmax_backward",
        title="softmax backward",
        inputs=[MATRIX, Operand("rc", between=(0, 0.002))],
        outputs=[MATRIX],
        program=programs.softmax_backward,
        formula=lambda dy, y: y * (dy - (dy * y).sum(1, keepdims=True)),
    ),
    on_matrix(
        name="rms_norm_backward",
        title="RMS norm backward",
        inputs=[MATRIX, MATRIX, PER_COLUMN, ROW_RSTD],
        outputs=[MATRIX, PER_COLUMN],
        program=programs.rms_norm_backward,
        formula=formulas.rms_norm_backward,
    ),
    on_matrix(
        name="gelu_backward",
        title="GELU backward + bias gradient",
        inputs=[MATRIX, MATRIX, PER_COLUMN],
        outputs=[MATRIX, PER_COLUMN],
        program=programs.gelu_backward,
        formula=formulas.gelu_backward,
    ),
    # The mask is an input, so that every library computes the same, checkable, result.
    on_matrix(
        name="dropout_layer_norm",
        title="dropout (given mask) + residual + layer norm",
        inputs=[MATRIX, Operand("rc", "bool"), MATRIX, PER_COLUMN, PER_COLUMN],
        outputs=[MATRIX],
        program=programs.dropout_layer_norm,
        formula=lambda x, keep, skip, weight, bias: formulas.layer_norm(
            x * keep * formulas.KEEP_SCALE + skip, weight, bias
        ),
    ),
    Workload(
        name="causal_softmax",
        title="scale + causal mask + softmax",
        axes="bhs",
        medium=(1, 8, 256),
        large=(2, 16, 1024),
        inputs=[Operand("bhss")],
        outputs=[Operand("bhss")],
        program=programs.causal_softmax,
        formula=formulas.causal_softmax,
    ),
    # The table has a row for each token, so that its size is the number of bytes gathered.
    on_matrix(
        name="embedding_layer_norm",
        title="embedding + layer norm",
        inputs=[Operand("r", "int64", indexes="r"), MATRIX, PER_COLUMN, PER_COLUMN],
        outputs=[MATRIX],
        program=programs.embedding_layer_norm,
        formula=lambda tokens, table, weight, bias: formulas.layer_norm(
            table[tokens], weight, bias
        ),
    ),
    _on_images(
        name="permute",
        title="permute NCHW to NHWC",
        inputs=[Operand("nchw")],
        outputs=[Operand("nhwc")],
        program=programs.permute,
        formula=lambda x: x.transpose(0, 2, 3, 1),
    ),
    on_matrix(
        name="full_sum",
        title="full sum",
        inputs=[MATRIX],
        outputs=[Operand("")],
        program=programs.full_sum,
        formula=np.sum,
    ),
    on_matrix(
        name="cumsum",
        title="row-wise cumsum",
        inputs=[MATRIX],
        outputs=[MATRIX],
        program=programs.cumsum,
        formula=lambda x: x.cumsum(1),
    ),
)

WIDE = {workload.name: workload for workload in _WORKLOADS}
