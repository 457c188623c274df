"""The functions of `scipy.special` that are no ufuncs, and so reach no protocol."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuser.frontends.jit.arrays import as_array
from fuser.frontends.jit.registry import implements_special
from fuser.frontends.jit.rules.reductions import inexact
from fuser.frontends.jit.trace import refuse


def _finite_top(x: Any, axis: Any) -> Any:
    top = np.max(x, axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(top), top, 0)


@implements_special
def softmax(x: Any, axis: Any = None) -> Any:
    x = as_array(x)
    e = np.exp(x - np.max(x, axis, keepdims=True))
    return e / np.sum(e, axis, keepdims=True)


@implements_special
def log_softmax(x: Any, axis: Any = None) -> Any:
    x = inexact(as_array(x))
    shifted = x - _finite_top(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@implements_special
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    if b is not None or return_sign:
        refuse("`logsumexp` has no rule for weights or a sign")
    x = np.atleast_1d(inexact(as_array(a)))
    top = _finite_top(x, axis)
    total = np.log(np.sum(np.exp(x - top), axis, keepdims=True)) + top
    return (
        total if keepdims else np.squeeze(total, tuple(range(x.ndim)) if axis is None else axis)[()]
    )
