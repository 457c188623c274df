"""Reshape, decomposed into merges and splits with no knowledge of run-time sizes.

[a, b, 768] to [-1, 12, 64]:  a and b merge; 768 splits.
[a, b, c] to [a, s, t]:       a passes through; b and c merge, and split again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise

from fuser.ir import nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind, IterDomain, Merge, Resize, Split, Transform
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, ZERO, Scalar, ScalarOp
from fuser.ir.sizes import SizeLike, compute, known, product

# The size to infer is None.
Sizes = Sequence[Scalar | None]

# A product with more factors than this is treated as one opaque factor.
_MAX_FACTORS = 64


def reshape(b: Builder, x: TensorView, shape: Sequence[SizeLike]) -> TensorView:
    """One size may be the constant -1. A size given at run time cannot be negative."""
    b.check_rank(len(shape))
    given = [b.size("reshape", size) for size in shape]
    new = [None if known(size) == -1 else b.extent("reshape", size) for size in given]
    if new.count(None) > 1:
        b.fail("reshape: only one size can be -1.")
    if ZERO in new or ZERO in x.shape:
        return views.full(b, _completed(b, x, x.shape, new), 0, x.dtype)
    if tuple(new) == x.shape:
        return x

    old_dims = [dim for dim, size in enumerate(x.shape) if size is not ONE]
    new_dims = [dim for dim, size in enumerate(new) if size is not ONE]
    groups = independent_parts([x.shape[dim] for dim in old_dims], [new[dim] for dim in new_dims])
    if None not in new and not same_count(x.shape, given):
        _completed(b, x, x.shape, new)

    root = b.like(x.logical)
    transforms: list[Transform] = []
    made: dict[int, IterDomain] = {}
    extents = list(new)
    for old_part, new_part in groups:
        sources, dims = [root[dim] for dim in old_dims[old_part]], new_dims[new_part]
        wanted = [new[dim] for dim in dims]
        if wanted == [None] and sources and new[dims[0] + 1 : dims[0] + 2] == [ONE]:
            dims, wanted = [dims[0], dims[0] + 1], [None, ONE]
        group = [size for size in wanted if size is not None]
        if None in wanted:
            group = _completed(b, x, [axis.extent for axis in sources], wanted)
        for dim, extent in zip(dims, group, strict=True):
            extents[dim] = extent
        if sources and dims:
            made.update(zip(dims, _regroup(b, sources, group, transforms), strict=True))
    logical = [made.get(dim) or b.axis(ONE) for dim in range(len(new))]
    result = b.tensor(nodes.RESHAPE, x.dtype, [x], root, transforms, logical)
    # Run-time sizes that no old axis feeds are 1, unless the tensor is empty.
    return views.expand(b, result, extents, "reshape")


def _completed(b: Builder, x: TensorView, old: Sequence[Scalar], new: Sizes) -> list[Scalar]:
    """`new` with its missing size worked out, and a check that it holds `old`'s elements."""
    given = [size for size in new if size is not None]
    have, want = product(old), product(given)
    shape = ", ".join(f"{{{dim + 1}}}" for dim in range(x.ndim))
    start = f"reshape: a tensor of shape ({shape})"
    if len(given) == len(new):
        fits = sizes.all_of(sizes.equal(have, want), _no_overflow(given))
        b.check(fits, f"{start} cannot become one of {{0}} elements.", want, *x.shape)
        return given
    if not given:
        return [have]
    fits = compute("gt", want, 0)
    if want is not ONE:
        divides = compute("eq", compute("remainder", have, want), 0)
        fits = sizes.all_of(fits, divides, _no_overflow(given))
    b.check(fits, f"{start} leaves no size for -1 beside a factor of {{0}}.", want, *x.shape)
    return [compute("ceildiv", have, want) if size is None else size for size in new]


def _no_overflow(shape: Sequence[Scalar]) -> Scalar:
    """Whether the product is exact, so that huge sizes cannot wrap around to the right count."""
    steps, total = [], ONE
    for size in shape:
        if total is not ONE and size is not ONE:
            exact = compute("eq", compute("div", compute("mul", total, size), size), total)
            steps.append(sizes.any_of(compute("eq", size, 0), exact))
        total = size if total is ONE else compute("mul", total, size)
    return sizes.all_of(*steps)


def same_count(a: Sequence[Scalar], b: Sequence[Scalar]) -> bool:
    """Whether two shapes hold equally many elements, whatever the run-time sizes."""
    return _factors(a) == _factors(b)


def _factors(shape: Sequence[Scalar]) -> Hashable:
    coefficient, symbols = 1, Counter[Scalar]()
    for size in shape:
        pending, budget = [size], _MAX_FACTORS
        while pending:
            factor = pending.pop()
            if (value := known(factor)) is not None:
                coefficient *= value
            elif isinstance(factor, ScalarOp) and factor.op == "mul" and budget:
                pending += factor.operands
                budget -= 1
            else:
                symbols[factor] += 1
    return coefficient, frozenset(symbols.items())


def _cuts(old: Sequence[Scalar], new: Sizes) -> list[tuple[int, int]]:
    """Each (i, j) such that old[:i] and new[:j] certainly hold equally many elements."""
    prefixes = {_factors(old[:i]): i for i in range(1, len(old) + 1)}
    cuts, taken = [(0, 0)], []
    for size in new:
        if size is None:
            break
        taken.append(size)
        if (i := prefixes.get(_factors(taken), 0)) > cuts[-1][0]:
            cuts.append((i, len(taken)))
    return cuts


def independent_parts(old: Sequence[Scalar], new: Sizes) -> list[tuple[slice, slice]]:
    """Divide both shapes into runs that are reshaped independently."""
    cuts = _cuts(old, new)
    i, j = cuts[-1]
    from_right = _cuts(old[i:][::-1], new[j:][::-1])
    cuts += [(len(old) - i, len(new) - j) for i, j in reversed(from_right)]
    return [(slice(a[0], z[0]), slice(a[1], z[1])) for a, z in pairwise(cuts) if a != z]


def _regroup(
    b: Builder, sources: list[IterDomain], extents: list[Scalar], transforms: list[Transform]
) -> list[IterDomain]:
    """Merge `sources` into one axis, and split that into axes of `extents`."""
    whole = sources[0]
    if len(sources) == len(extents) == 1:
        if whole.extent is extents[0]:
            return [whole]
        result = b.axis(extents[0])
        transforms.append(Resize(whole, result, ZERO, ONE))
        return [result]
    for inner in sources[1:]:
        if inner is sources[-1] and len(extents) == 1:
            merged = b.axis(extents[0])
        else:
            merged = b.axis(compute("mul", whole.extent, inner.extent), AxisKind.ITERATION)
        transforms.append(Merge(whole, inner, merged))
        whole = merged
    inners = []
    for count in range(len(extents) - 1, 0, -1):
        outer = b.axis(product(extents[:count]), AxisKind.ITERATION if count > 1 else None)
        inners.append(b.axis(extents[count]))
        transforms.append(Split(whole, outer, inners[-1]))
        whole = outer
    return [whole, *reversed(inners)]
