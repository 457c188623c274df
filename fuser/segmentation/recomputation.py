"""Which values cost more to compute again for each reader than to store."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from fuser.analysis.contractions import Factoring
from fuser.analysis.indexing import is_unit
from fuser.analysis.layout import is_view, view_chain
from fuser.ir.evaluate_scalars import guesser
from fuser.ir.nodes import (
    BARRIER,
    RESHAPE,
    Call,
    Cat,
    Gather,
    Input,
    Pad,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    TensorView,
    View,
)
from fuser.ir.sizes import known
from fuser.ops.table import OPS

# In the op table's units: up to here, computing a value again beats storing it.
RECOMPUTE_COST = 8
# From here, a value is not computed again for each row that it is broadcast over, nor for
# each index that gathers it.
BROADCAST_COST = 14
# Up to here, a contraction computes an operand as it packs it.
_FACTOR_COST = 4
MAX_INLINED_OPS = 64
# Pads and cats nest tests in an index, and reshapes of permutes nest divisions.
MAX_NESTING = 4
# Each element of an inlined cat tests every piece. A longer one is stored piece by piece.
MAX_INLINED_PIECES = 4


class _Price(NamedTuple):
    """Of computing a tensor from the stored tensors behind it."""

    cost: int
    loads: int
    ops: int
    nesting: int
    # Whether it only finishes reductions, so that it can ride in their kernel for free.
    epilogue: bool


def cost_of(tensor: TensorView) -> int:
    if isinstance(tensor.op, Pointwise):
        return OPS[tensor.op.name].cost * (4 if tensor.dtype.is_complex else 1)
    if isinstance(tensor.op, Gather):
        return 4
    return 0 if is_view(tensor) else 1


def is_barrier(tensor: TensorView) -> bool:
    return tensor.op == BARRIER


def is_long_cat(tensor: TensorView) -> bool:
    return isinstance(tensor.op, Cat) and len(tensor.operands) > MAX_INLINED_PIECES


def around_contractions(
    tensors: list[TensorView], products: Mapping[TensorView, Factoring]
) -> set[TensorView]:
    """What contractions need as anchors. `tensors` has operands first.

    Tiles read a factor many times, so it is stored unless it is a few ops on inputs. What is
    gathered from a contraction's rows is taken while those are at hand.
    """
    costs: dict[TensorView, float] = {}
    following: set[TensorView] = set(products)
    required = set()
    for tensor in tensors if products else ():
        is_inlined = not isinstance(tensor.op, Reduce | Scan | Scatter | Call)
        behind = sum(costs[each] for each in tensor.producers) if is_inlined else math.inf
        costs[tensor] = cost_of(tensor) + behind if tensor.producers else 0
        if isinstance(tensor.op, Gather) and tensor.producers[0] in following:
            required.add(tensor)
        elif not following.isdisjoint(tensor.producers):
            following.add(tensor)
    bases = (
        view_chain(factor.tensor)[0] for terms in products.values() for factor in terms.factors
    )
    return required | {base for base in bases if costs[base] > _FACTOR_COST}


def choose_stored(
    tensors: list[TensorView], required: set[TensorView], inlined: Container[int] = ()
) -> set[TensorView]:
    """`required`, and the other tensors that deserve memory. `tensors` has operands first.

    Those with the `inlined` names get it only where too much has piled up behind them.
    """
    chosen = required | set(filter(is_long_cat, tensors))
    uses: Counter[TensorView] = Counter()
    for tensor in reversed(tensors):
        for operand in dict.fromkeys(tensor.producers):
            uses[operand] += uses[tensor] if is_view(tensor) and tensor not in chosen else 1

    # A view is priced through its base, which a later reader may yet choose to store.
    bases: dict[TensorView, TensorView] = {}
    prices: dict[TensorView, _Price] = {}

    count = _typical_counts()

    def for_its_cost(tensor: TensorView) -> None:
        if tensor.name not in inlined:
            chosen.add(tensor)

    def price(tensor: TensorView) -> _Price:
        base, inlined = bases[tensor], prices[tensor]
        if base not in chosen and not isinstance(base.op, Input):
            return inlined
        behind = prices[base]
        finishes = isinstance(base.op, Pointwise) and behind.epilogue
        ops, nesting = inlined.ops - behind.ops, inlined.nesting - behind.nesting
        return _Price(0, 1, ops, nesting, finishes or isinstance(base.op, Reduce))

    for tensor in tensors:
        stretched = _stretched_operands(tensor)
        for operand, innermost in stretched.items():
            cost, loads, _, _, epilogue = price(operand)
            if (cost and loads and epilogue) or (cost >= BROADCAST_COST and not innermost):
                for_its_cost(bases[operand])
        if isinstance(tensor.op, Gather):
            source = tensor.producers[0]
            # A few reads, such as one label's from each row, cost less than the whole source.
            if price(source).cost >= BROADCAST_COST and count(tensor) >= count(bases[source]):
                for_its_cost(bases[source])
        operands = {operand: price(operand) for operand in tensor.producers}
        whole = [p for operand, p in operands.items() if operand not in stretched]
        own = _Price(
            cost_of(tensor) + sum(p.cost for p in whole),
            sum(p.loads for p in whole),
            1 + sum(p.ops for p in operands.values()),
            _nesting(tensor) + max((p.nesting for p in operands.values()), default=0),
            all(p.epilogue for p in whole) and bool(whole),
        )
        shared = uses[tensor] > 1 and (own.cost > RECOMPUTE_COST or own.loads > 1)
        too_large = own.ops > MAX_INLINED_OPS or own.nesting > MAX_NESTING
        if too_large:
            chosen.add(tensor)
        elif shared and not is_view(tensor):
            for_its_cost(tensor)
        bases[tensor], prices[tensor] = tensor, own
        if is_view(tensor) and tensor not in chosen:
            (operand,) = tensor.producers
            behind = prices[operand]
            bases[tensor] = bases[operand]
            prices[tensor] = own._replace(
                ops=behind.ops + 1, nesting=behind.nesting + _nesting(tensor)
            )
    return chosen


def _typical_counts() -> Callable[[TensorView], int]:
    """Make a function that counts a tensor's elements, as if every run-time size were alike."""
    typical = guesser()
    return lambda tensor: math.prod(known(typical(size)) or 0 for size in tensor.shape)


def _nesting(tensor: TensorView) -> int:
    shuffles = tensor.op == RESHAPE and tensor.producers[0].op == View("permute")
    return 2 if shuffles else int(isinstance(tensor.op, Pad | Cat))


def _stretched_operands(tensor: TensorView) -> dict[TensorView, bool]:
    """The operands that are broadcast here, and whether along the innermost axis."""
    wide = [axis for axis in tensor.root if not is_unit(axis)]
    stretched: dict[TensorView, bool] = {}
    for number, theirs, ours in tensor.paired_axes():
        operand = tensor.operands[number]
        if is_unit(theirs) and not is_unit(ours) and isinstance(operand, TensorView):
            stretched[operand] = ours is wide[-1]
    return stretched
