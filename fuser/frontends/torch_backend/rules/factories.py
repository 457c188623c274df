"""Ops that make a tensor from numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.fakes import expression, fake
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Kind, Site, UnsupportedError, rule
from fuser.ir import sizes, views
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Scalar
from fuser.ir.sizes import SizeLike


@rule("full", Kind.FACTORY)
def full(site: Site, shape: Sequence[SizeLike], value: Any) -> TensorView:
    return views.full(site.b, shape, value, site.dtype)


@rule("scalar_tensor", Kind.FACTORY)
def scalar_tensor(site: Site, value: Any) -> TensorView:
    return full(site, [], value)


@rule("full_like fill.Scalar")
def full_like(site: Site, x: TensorView, value: Any) -> TensorView:
    return views.full_like(site.b, x, value, site.dtype)


@rule("new_full")
def new_full(site: Site, _: TensorView, shape: Sequence[SizeLike], value: Any) -> TensorView:
    return full(site, shape, value)


for _name, _value in (("zeros", 0), ("ones", 1)):
    rule(_name, Kind.FACTORY)(functools.partial(full, value=_value))
    rule(f"{_name}_like")(functools.partial(full_like, value=_value))
    rule(f"new_{_name}")(functools.partial(new_full, value=_value))
rule("zero")(functools.partial(full_like, value=0))


@rule("arange", Kind.FACTORY)
def arange_to(site: Site, stop: Any) -> Formula:
    return arange(site, 0, stop)


@rule("arange.start arange.start_step", Kind.FACTORY)
def arange(site: Site, start: Any, stop: Any, step: Any = 1) -> Formula:
    if site.dtype is DataType.Bool:
        raise UnsupportedError("eager has no range of bools")
    length = expression(fake(site.node).shape[0])
    if not isinstance(length, int):
        if not all(map(_is_integer, (start, stop, step))):
            raise UnsupportedError("its dynamic length comes from floats")
        length = stop if start == 0 else sizes.compute("sub", stop, start)
        length = length if step == 1 else sizes.compute("ceildiv", length, step)
    return iota(site, length, start, step)


@rule("prims::iota", Kind.FACTORY)
def iota(site: Site, length: SizeLike, start: Any, step: Any) -> Formula:
    exact = not site.dtype.is_float or (_is_integer(start) and _is_integer(step))
    values = site.term(site.b.iota(length), DataType.Int if exact else DataType.Double)
    values = values if step == 1 else values * values.like(step)
    return values if start == 0 else values + values.like(start)


def _is_integer(number: Any) -> bool:
    return number.dtype.is_integer if isinstance(number, Scalar) else isinstance(number, int)
