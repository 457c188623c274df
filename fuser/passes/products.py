"""Write a matrix product as a multiplication and a sum, where our code beats a library's.

Before:  T2 = matmul(T0, T1);  T3 = relu(T2)
After:   T4 = mul(broadcast(T0), broadcast(T1));  T2 = sum(T4, 1);  T3 = relu(T2)

What is around it then fuses. A large product that nothing could fuse with stays a call.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.contractions import DTYPES, is_slight, suits_tiles
from fuser.analysis.layout import is_view, view_chain
from fuser.dtypes import DataType
from fuser.ir import views
from fuser.ir.editor import Editor
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.library import product_as_code
from fuser.ir.nodes import Call, Fusion, Input, Pointwise, TensorView
from fuser.ir.reshape import reshape
from fuser.ir.rewrite import rewrite
from fuser.ir.scalars import FALSE, ONE, TRUE, Scalar, rewriter
from fuser.ir.sizes import all_of, any_of, compute, equal, product

# From this many multiplications in one matrix, a library's blocking outweighs its call.
_LARGE = 1 << 24
# So many matrices with sides this short, or so many rows of one, repay a kernel for their sizes.
_MANY, _SMALL, _TALL = 64, 8, 1024


class Product(NamedTuple):
    """A batch of [rows, depth] @ [depth, columns]."""

    dtype: DataType
    batch: Scalar
    rows: Scalar
    depth: Scalar
    columns: Scalar
    # Whether an operand is a cast, which a library would need stored.
    widens: bool
    # Whether other work comes just before it or after it, as a bias does.
    has_neighbour: bool

    def as_vector(self, is_gpu: bool) -> Scalar:
        """When it is code with no tiles. Memory sets the pace."""
        if self.dtype.compute not in DTYPES or not (self.widens or self._is_ours(is_gpu)):
            return FALSE
        return any_of(equal(self.rows, ONE), equal(self.columns, ONE))

    def as_small(self, is_gpu: bool) -> Scalar:
        """When it is code for its very sizes, with lanes across the batch or the long side."""
        short, long = (compute(op, self.rows, self.columns) for op in ("minimum", "maximum"))
        in_batch = all_of(
            compute("le", _MANY, self.batch),
            *(compute("le", n, _SMALL) for n in (long, self.depth)),
        )
        is_tall = all_of(compute("le", _TALL, long), is_slight(short, self.depth))
        return any_of(in_batch, is_tall) if self._is_ours(is_gpu) else FALSE

    def is_code(self, is_gpu: bool) -> Scalar:
        return any_of(self.as_small(is_gpu), self.in_tiles(is_gpu), self.as_vector(is_gpu))

    def in_tiles(self, is_gpu: bool) -> Scalar:
        if not self._is_ours(is_gpu):
            return FALSE
        sides = self.rows, self.columns
        # No library multiplies integers quickly.
        gains = self.has_neighbour or not self.dtype.is_float
        return all_of(
            suits_tiles(sides, self.depth, (self.batch, *sides)),
            TRUE if gains else compute("lt", product([*sides, self.depth]), _LARGE),
        )

    def _is_ours(self, is_gpu: bool) -> bool:
        """Libraries have instructions for 16 bits, and tensor cores."""
        return not is_gpu and self.dtype in DTYPES


def products_as_code(fusion: Fusion, evaluate: Evaluate, is_gpu: bool) -> Fusion:
    # Sizes that disagree must not become constants. The failed check will name them.
    if evaluate and not all(evaluate(check.condition) for check in fusion.checks):
        return fusion
    tensors = fusion.without_dead_code().tensors()
    work = {t for t in tensors if not is_view(t) and not isinstance(t.op, Call | Input)}
    followed = {view_chain(operand)[0] for tensor in work for operand in tensor.producers}
    assume, chosen, fixed = Assumptions(evaluate), set[int](), dict[Scalar, Scalar]()
    for tensor in filter(is_matrix_product, tensors):
        x, y, *bias = tensor.producers
        rows, columns = _sides(tensor)
        bases = [view_chain(each)[0] for each in (x, y)]
        widens = any(base.op == Pointwise("cast") for base in bases)
        has_neighbour = bool(bias) or tensor in followed or not work.isdisjoint(bases)
        batches = zip(x.shape[-3::-1], y.shape[-3::-1], strict=False)
        if not evaluate and any(a is not b and ONE not in (a, b) for a, b in batches):
            continue
        batch = product(tensor.shape[:-2] if y.ndim > 2 else ())
        sizes = batch, product(rows), x.shape[-1], columns
        found = Product(tensor.dtype, *sizes, widens, has_neighbour)
        subject = f"the product at {tensor.where}"
        if not assume.holds(found.is_code(is_gpu), subject, "of a size to fuse"):
            continue
        # A call stretches a batch axis of size 1 as it runs, and code must know which.
        for pair in zip(x.shape[-3::-1], y.shape[-3::-1], strict=False):
            if ONE not in pair and not assume.holds(equal(*pair), subject, "of equal batches"):
                ones = [n for n in pair if assume.holds(equal(n, ONE), subject, "stretched")]
                fixed |= dict.fromkeys(ones, ONE)
        chosen.add(tensor.name)
        if assume.holds(found.as_small(is_gpu), subject, "of small matrices"):
            for side in (rows, (found.depth,), (columns,)):
                if assume.holds(compute("le", product(side), _SMALL), subject, "short on a side"):
                    fixed |= {size: assume.value(size, subject) for size in side}
        elif ONE not in (found.rows, columns):
            for side in (rows, (columns,)):
                if assume.holds(equal(product(side), ONE), subject, "with a vector"):
                    fixed |= dict.fromkeys(side, ONE)
    b = Editor(fusion)

    def rule(tensor: TensorView) -> TensorView:
        b.line = tensor.where
        return replace(_as_code(b, tensor), name=tensor.name) if tensor.name in chosen else tensor

    if chosen:
        fusion = rewrite(fusion, rule, rewriter(lambda size: fixed.get(size, size)))
    return replace(fusion, guards=(*fusion.guards, *assume.guards))


def is_matrix_product(tensor: TensorView) -> bool:
    return isinstance(tensor.op, Call) and tensor.op.name in ("matmul", "linear")


def _sides(tensor: TensorView) -> tuple[tuple[Scalar, ...], Scalar]:
    """The sizes of its rows, which are all that share one matrix, and of its columns."""
    x, y, *_ = tensor.producers
    return x.shape[:-1] if y.ndim <= 2 else x.shape[-2:-1], tensor.shape[-1] if y.ndim > 1 else ONE


def _as_code(b: Editor, tensor: TensorView) -> TensorView:
    x, *others = (
        views.as_broadcast(b, each, [n for n in range(each.ndim - 2) if each.shape[n] is ONE], "")
        for each in tensor.producers
    )
    tensor = replace(tensor, operands=(x, *others))
    rows, columns = _sides(tensor)
    if sum(size is not ONE for size in rows) < 2 or columns is ONE:
        return product_as_code(b, tensor)
    matrix = reshape(b, x, [product(rows), x.shape[-1]])
    return reshape(b, product_as_code(b, replace(tensor, operands=(matrix, *others))), tensor.shape)
