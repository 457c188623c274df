"""`numpy.linalg` as calls between kernels. They gain nothing, but where Python cannot be had."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.ufuncs import convert
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.values import Instance
from fuser.ir import library

_SignAndLog = type(np.linalg.slogdet(np.eye(1)))


def _of_matrices(original: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def rule(*args: Any, **options: Any) -> Any:
            if not current().is_whole:
                refuse(f"`{original.__name__}` runs in Python. Call it before or after any loop")
            if not arrays.holds_array((*args, *options.values())):
                return original(*numbers.fixed(args), **options)
            return function(*args, **options)

        implements(original)(rule)

    return register


def _floats(*values: Any) -> list[Array]:
    given = [*map(as_array, values)]
    dtype = np.result_type(*(np.float64 if x.dtype.kind in "biu" else x.dtype for x in given))
    if dtype not in (np.float32, np.float64):
        refuse(f"`linalg` has no rule for {dtype}")
    return [Array(convert(x, dtype)) for x in given]


@_of_matrices(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    matrix, given = _floats(a, b)
    columns = given[:, None] if given.ndim == 1 else given
    if matrix.ndim < 2 or columns.ndim < 2:
        raise ValueError("solve needs a matrix, and a vector or a matrix")
    if matrix.ndim > 2 or columns.ndim > 2:
        batch = np.broadcast_arrays(matrix[..., :1, :1], columns[..., :1, :1])[0].shape[:-2]
        matrix, columns = (
            as_array(np.broadcast_to(x, (*batch, *x.shape[-2:]))) for x in (matrix, columns)
        )
    found = Array(library.solve(current().b, matrix.read(), columns.read()))
    return Array(found[..., 0].read()) if given.ndim == 1 else found


@_of_matrices(np.linalg.inv)
def _inv(a: Any) -> Array:
    return Array(library.of_matrix(current().b, "inv", _floats(a)[0].read()))


@_of_matrices(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: bool = False) -> Array:
    (x,) = _floats(a)
    lower = Array(library.of_matrix(current().b, "cholesky", (x.mT if upper else x).read()))
    return Array(lower.mT.read()) if upper else lower


@_of_matrices(np.linalg.slogdet)
def _slogdet(a: Any) -> Instance:
    parts = library.slogdet(current().b, _floats(a)[0].read())
    return Instance(_SignAndLog, tuple(map(arrays.result, parts)))


@_of_matrices(np.linalg.det)
def _det(a: Any) -> Any:
    sign, logarithm = map(arrays.result, library.slogdet(current().b, _floats(a)[0].read()))
    return sign * np.exp(logarithm)
