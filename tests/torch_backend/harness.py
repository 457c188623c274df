"""Runs the back end beside eager PyTorch."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fuser.frontends.torch_backend import backend
from fuser.ir.reference import evaluate
from fuser.runtime.arrays.torch_tensors import as_numpy, as_tensor


class Evaluated:
    """Stands in for an `Executable`: the NumPy evaluator runs the fusion, so nothing compiles."""

    def __init__(self, fusion, is_watched):
        self.fusion = fusion

    def prepare(self, inputs):
        pass

    def launch(self, inputs, device=None):
        with np.errstate(all="ignore"):
            arrays = evaluate(self.fusion, [*map(as_numpy, inputs)])
        return [*map(_to_torch, arrays, self.fusion.results)]


def _to_torch(array, result):
    outermost_first = sorted(range(array.ndim), key=lambda axis: -result.stride_order[axis])
    dtype = getattr(torch, array.dtype.name)
    values = as_tensor(array)
    return torch.empty_permuted(array.shape, outermost_first, dtype=dtype).copy_(values)


def evaluating(on=True):
    return mock.patch.object(backend, "Executable", Evaluated) if on else contextlib.nullcontext()


def compiled(function, **keywords):
    """The compiled function, and the list that its graphs' reports go to."""
    reports = []
    options = {"report": reports.append}
    return torch.compile(function, backend="fuser", options=options, **keywords), reports


def stayed(reports):
    return {each.op: each.reason for report in reports for each in report.stayed}


def strides_that_matter(tensor):
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in axes if size > 1 and tensor.numel()]


def assert_matches(actual, expected, **tolerances):
    """Values, dtypes, shapes and strides."""
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor):
            assert strides_that_matter(ours) == strides_that_matter(theirs)


def check(function, *inputs, **keywords):
    """Compare one call with eager's, and give the report of its one graph."""
    ours, reports = compiled(function, fullgraph=True, **keywords)
    assert_matches(ours(*inputs), function(*inputs))
    (report,) = reports
    return report
