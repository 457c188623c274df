"""Matrix products. `support` leaves to PyTorch those that fusing would not make quicker."""

from __future__ import annotations

from typing import Any

from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Site, UnsupportedError, rule
from fuser.ir import library
from fuser.ir.nodes import TensorView


@rule("mm bmm mv dot")
def product(site: Site, x: TensorView, y: TensorView) -> TensorView:
    return library.matmul(site.b, x, y)


@rule("addmm baddbmm addmv")
def product_and_bias(
    site: Site, bias: TensorView, x: TensorView, y: TensorView, beta: Any, alpha: Any
) -> Formula:
    """The product is not rounded to 16 bits before the sum."""
    if not all(isinstance(factor, int | float) and factor for factor in (alpha, beta)):
        raise UnsupportedError("a factor that may be 0 would hide a NaN")
    total = Formula(site.b, product(site, *(_wide(site, t) for t in (x, y))))
    added = site.term(bias)
    return (total if alpha == 1 else total * alpha) + (added if beta == 1 else added * beta)


def _wide(site: Site, x: TensorView) -> TensorView:
    return site.b.cast(x, x.dtype.widened)
