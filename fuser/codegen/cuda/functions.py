"""A `Function` as CUDA has it: of scalars, and by the GPU's own means where those are better."""

from __future__ import annotations

import functools

from fuser.codegen.definitions import fill
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.kernel.expressions import Apply, Const, Expr, Function, Prim, Symbol

_ACROSS_LANES = ("shuffle", "extract", "lane")
# NVIDIA builds these on the GPU's instructions, and holds them to 2 ULP.
_LIBRARY = {"exp": "expf", "exp_nonpositive": "expf", "log": "logf", "tanh": "tanhf", "erf": "erff"}
_EXTREMES = {"running_max": "max", "running_min": "min"}


def library_name(function: Function) -> str | None:
    return _LIBRARY.get(function.name) if function.body.dtype is DataType.Float else None


def own_body(function: Function) -> str | None:
    if function.name in _EXTREMES and function.body.dtype is DataType.Float:
        return fill("cuda/extreme.j2", op=_EXTREMES[function.name])
    return None


@functools.cache
def _parameter(position: int, name: str, dtype: DataType) -> Symbol:
    """Shared, so that the bodies of equal functions are one interned value."""
    return Symbol(dtype, 1, name)


_known: dict[tuple[str, tuple[Symbol, ...], Expr], Function] = {}


@functools.cache
def scalar_form(function: Function) -> Function | None:
    """None if the function moves values between lanes."""
    parameters = tuple(_parameter(n, p.name, p.dtype) for n, p in enumerate(function.parameters))
    scalar: dict[Expr, Expr] = dict(zip(function.parameters, parameters, strict=True))
    for value in postorder([function.body], lambda value: value.children):
        operands = tuple(scalar[child] for child in value.children)
        match value:
            case Const():
                scalar[value] = Const(value.dtype, 1, value.value)
            case Prim() if value.op in _ACROSS_LANES:
                return None
            case Prim() if value.op in ("splat", "any"):
                scalar[value] = operands[0]
            case Prim():
                scalar[value] = Prim(value.dtype, 1, value.op, operands, value.detail)
            case Apply():
                inner = scalar_form(value.function)
                if inner is None:
                    return None
                scalar[value] = Apply(value.dtype, 1, inner, operands)
    body = scalar[function.body]
    names = tuple((scalar[value], name) for value, name in function.names if value in scalar)
    fresh = Function(function.name, parameters, body, function.comment, names)
    return _known.setdefault((function.name, parameters, body), fresh)
