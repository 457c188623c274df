"""Matrix products and custom ops, which are calls, and products of vectors, which fuse."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.shapes import moveaxis
from fuser.frontends.jit.rules.ufuncs import convert, store
from fuser.frontends.jit.trace import current, refuse
from fuser.ir import library, sizes


def _require_equal(ours: Any, theirs: Any) -> None:
    message = "the axes to sum over have sizes {0} and {1}."
    current().b.check(sizes.equal(ours, theirs), message, ours, theirs)


@implements("custom op")
def _custom_call(op: Any, /, *operands: Any, **attributes: Any) -> Any:
    def operand(value: Any) -> Any:
        if not numbers.is_number(value):
            return as_array(value).read()
        kind = np.asarray(numbers.example(value)).dtype.kind
        if kind == "i":
            return numbers.as_size(value)
        dtypes = {"f": DataType.Double, "c": DataType.ComplexDouble}
        return numbers.as_scalar(value, dtypes.get(kind, DataType.Int))

    fixed = {name: numbers.fixed(value) for name, value in attributes.items()}
    results = [*map(Array, op.build(current().b, [*map(operand, operands)], fixed))]
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.matmul)
def _matmul(x1: Any, x2: Any, out: Any = None) -> Array:
    x, y = as_array(x1), as_array(x2)
    if out is not None and (out.ndim != max(x.ndim, y.ndim) - (min(x.ndim, y.ndim) == 1)):
        refuse("a product has no rule for this `out`")
    dtype = np.result_type(x.dtype, y.dtype)
    if x.ndim == y.ndim == 1 and dtype != np.float16:
        _require_equal(x.extents[0], y.extents[0])
        return store(as_array(np.sum(np.multiply(x, y), dtype=dtype)), out)
    product = library.matmul(current().b, convert(x, dtype), convert(y, dtype))
    return store(arrays.result(product), out)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Array:
    x, y = as_array(a), as_array(b)
    if not x.ndim or not y.ndim:
        return as_array(np.multiply(Array(x.read()), Array(y.read())))
    return _matmul(x, y) if y.ndim <= 2 else _tensordot(x, y, (-1, -2))


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    x, y, axes = as_array(a), as_array(b), numbers.fixed(axes)
    if numbers.is_number(axes):
        axes = range(-axes, 0), range(axes)
    ours, theirs = (np.atleast_1d(side).tolist() for side in axes)
    count = len(ours)
    x, y = moveaxis(x, ours, range(x.ndim - count, x.ndim)), moveaxis(y, theirs, range(count))
    rows, columns = x.shape[: x.ndim - count], y.shape[count:]
    for pair in zip(x.extents[len(rows) :], y.extents, strict=False):
        _require_equal(*pair)
    inner = numbers.product(y.shape[:count])
    x, y = x.reshape(numbers.product(rows), inner), y.reshape(inner, numbers.product(columns))
    return as_array(_matmul(x, y).reshape((*rows, *columns)))


@implements(np.inner)
def _inner(a: Any, b: Any) -> Array:
    x, y = as_array(a), as_array(b)
    return _dot(x, y if y.ndim < 2 or not x.ndim else y.mT)


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Array:
    x = as_array(a).ravel()
    return _matmul(np.conj(x) if x.dtype.kind == "c" else x, as_array(b).ravel())


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    x, y = (moveaxis(as_array(each), axis, -1) for each in (x1, x2))
    _require_equal(x.extents[-1], y.extents[-1])
    product: Any = np.multiply(np.conj(x) if x.dtype.kind == "c" else x, y)
    return np.sum(product, -1, product.dtype)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    x, y = (each[(*[None] * (rank - each.ndim), ...)] for each in map(as_array, (a, b)))
    product = x[(slice(None), None) * rank] * y[(None, slice(None)) * rank]
    return product.copy().reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])[()]


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(as_array(a).ravel()[:, None], as_array(b).ravel(), out=out)


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    x, y = (moveaxis(as_array(each), axis, -1) for each in (a, b))
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        refuse("`cross` has a rule only for vectors of 3 elements")
    pairs = (1, 2), (2, 0), (0, 1)
    parts: list[Any] = [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in pairs]
    return np.stack(parts, operator.index(axis))


@implements(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    """A product and a sum, which fuse. A plain product of two matrices is a call instead."""
    if type(subscripts) is not str:
        refuse("`einsum` has a rule only for subscripts in a string")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = [as_array(each) for each in operands]
    names = given.split(",")
    widths = [x.ndim - len(name.replace("...", "")) for x, name in zip(terms, names, strict=True)]
    # Digits name the axes of an ellipsis.
    batch = "0123456789"[: max(widths)]
    names = [n.replace("...", batch[len(batch) - w :]) for n, w in zip(names, widths, strict=True)]
    every = "".join(names)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in every if c.isalpha() and every.count(c) == 1))
    wanted = wanted.replace("...", batch)
    if [len(name) for name in names] != [x.ndim for x in terms] or set(wanted) - set(every):
        raise ValueError(f"einsum: the subscripts {subscripts!r} do not fit the operands")
    if len(terms) == 2 and (contracted := _as_matrices(terms, names, wanted)) is not None:
        return contracted
    letters = "".join(dict.fromkeys(wanted + every))
    if optimize and len(letters) > max(len(wanted), *map(len, names)):
        refuse(
            "NumPy's own routine is quicker for an `einsum` that it may turn into matrix products"
        )
    if len(terms) == 1 and set(wanted) == set(every):
        refuse("an `einsum` that sums nothing gives a view")
    dtype = np.result_type(*(x.dtype for x in terms))
    product: Any = None
    for x, name in zip(terms, names, strict=True):
        while repeated := next((c for c in name if name.count(c) > 1), ""):
            first, last = name.index(repeated), name.rindex(repeated)
            _require_equal(x.extents[first], x.extents[last])
            x = as_array(np.diagonal(Array(x.read()), 0, first, last))
            name = name[:first] + name[first + 1 : last] + name[last + 1 :] + repeated
        term = x.transpose([name.index(c) for c in letters if c in name]).astype(dtype)
        term = term[tuple(slice(None) if c in name else None for c in letters)]
        product = term if product is None else product * term
    return np.sum(product, tuple(range(len(wanted), len(letters))), dtype)


def _as_matrices(terms: list[Array], names: list[str], wanted: str) -> Array | None:
    """The einsum, if it sums just the axes that the two share, and leaves some to each."""
    (x, y), (ours, theirs) = terms, names
    shared = [c for c in ours if c in theirs]
    free = [c for c in ours + theirs if c not in shared]
    is_plain = sorted(free) == sorted(wanted) and all(len(set(n)) == len(n) for n in names)
    if not is_plain or not 0 < len(shared) < min(x.ndim, y.ndim):
        return None
    axes = [ours.index(c) for c in shared], [theirs.index(c) for c in shared]
    # einsum stretches an axis of size 1, and a matrix product does not.
    if any(x.shape[i] != y.shape[j] for i, j in zip(*axes, strict=True)):
        return None
    return Array(_tensordot(x, y, axes).transpose([free.index(c) for c in wanted]).read())
