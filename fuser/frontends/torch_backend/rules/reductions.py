"""Reductions and scans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Site, UnsupportedError, rule
from fuser.ir import composites, views
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Scalar

Dims = int | Sequence[int] | None


def _operand(site: Site, x: TensorView) -> Formula:
    """PyTorch converts to the result's dtype before it reduces."""
    return site.own(site.b.cast(x, site.dtype))


def _reduce(name: str, site: Site, x: TensorView, dims: Dims = None, keep: bool = False) -> Formula:
    return _operand(site, x).reduce(name, site.dims(x, dims), keep)


def _position(name: str, site: Site, x: TensorView, dim: int | None, keep: bool) -> Formula:
    return site.own(x).reduce(f"arg{name}", site.dims(x, dim), keep)


def _with_position(name: str, site: Site, x: TensorView, dim: int, keep: bool) -> list[Formula]:
    return [_reduce(name, site, x, dim, keep), _position(name, site, x, dim, keep)]


def _logical(
    name: str, site: Site, x: TensorView, dims: Dims = None, keep: bool = False
) -> Formula:
    # Unlike other reductions, these take an empty list of axes to mean none.
    axes = [] if dims == [] else site.dims(x, dims)
    return site.term(x, DataType.Bool).reduce(name, axes, keep)


def _scan(name: str, site: Site, x: TensorView, dim: int) -> TensorView:
    if not x.ndim:
        return x
    values = _operand(site, x).value
    return site.b.scan(
        name, _doubled(site, values) if site.dtype is DataType.Float else values, dim
    )


def _doubled(site: Site, x: TensorView) -> TensorView:
    """On the CPU, eager's scans and variances run in float64, and so overflow only at the end."""
    return site.b.cast(x, DataType.Double) if site.on_cpu else x


rule("sum sum.dim_IntList")(functools.partial(_reduce, "sum"))
rule("prod prod.dim_int")(functools.partial(_reduce, "prod"))
for _name in ("max", "min"):
    rule(f"{_name} a{_name}")(functools.partial(_reduce, _name))
    rule(f"arg{_name}")(functools.partial(_position, _name))
    rule(f"{_name}.dim")(functools.partial(_with_position, _name))
rule("any any.dim any.dims")(functools.partial(_logical, "max"))
rule("all all.dim all.dims")(functools.partial(_logical, "min"))
rule("cumsum")(functools.partial(_scan, "sum"))
rule("cumprod")(functools.partial(_scan, "prod"))


@rule("mean mean.dim")
def mean(site: Site, x: TensorView, dims: Dims = None, keep: bool = False) -> Formula:
    return site.term(x, site.dtype.widened).mean(site.dims(x, dims), keep)


@rule("var_mean.correction")
def var_mean(site: Site, x: TensorView, dims: Dims, correction: Any, keep: bool) -> list[Formula]:
    if isinstance(correction, Scalar):
        raise UnsupportedError("its correction is dynamic")
    correction = 1 if correction is None else correction
    values = _doubled(site, site.own(x).value)
    pair = composites.var_mean(site.b, values, site.dims(x, dims), correction, keep)
    return [Formula(site.b, value) for value in pair]


@rule("std_mean.correction")
def std_mean(site: Site, *arguments: Any) -> list[Formula]:
    variance, centre = var_mean(site, *arguments)
    return [variance.apply("sqrt"), centre]


@rule("var.correction")
def var(site: Site, *arguments: Any) -> Formula:
    return var_mean(site, *arguments)[0]


@rule("std.correction")
def std(site: Site, *arguments: Any) -> Formula:
    return std_mean(site, *arguments)[0]


@rule("logsumexp")
def logsumexp(site: Site, x: TensorView, dims: Dims, keep: bool) -> TensorView:
    axes, values = site.dims(x, dims), _operand(site, x)
    top = values.reduce("max", axes)
    top = top.apply("isinf").choose(0, top)
    result: TensorView = ((values - top).apply("exp").sum(axes).apply("log") + top).value
    return result if keep else views.squeeze(site.b, result, axes)


@rule("linalg_vector_norm")
def vector_norm(site: Site, x: TensorView, order: Any, dims: Dims, keep: bool) -> Formula:
    axes, values = site.dims(x, dims), _operand(site, x)
    if order == 2:
        return (values * values).sum(axes, keep).apply("sqrt")
    if order == 1:
        return values.apply("abs").sum(axes, keep)
    raise UnsupportedError("its order is neither 1 nor 2")
