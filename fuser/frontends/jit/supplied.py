"""The derivative of a custom op is NumPy code. This makes a fusion of it."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.errors import DefinitionError, NoDerivativeError
from fuser.frontends.jit import tracing  # noqa: F401  (it registers the rules)
from fuser.frontends.jit.standalone import fusion_of
from fuser.ir import nodes, sizes
from fuser.ir.lines import PACKAGE
from fuser.ir.nodes import Fusion, TensorView, Value

_EXAMPLE_SIZE = 3


def _example(value: Value) -> Any:
    if not isinstance(value, TensorView):
        return 1.0 if value.dtype.is_float else _EXAMPLE_SIZE
    shape = [_EXAMPLE_SIZE if (n := sizes.known(size)) is None else n for size in value.shape]
    return np.empty(shape, value.dtype.numpy)


def trace_derivative(
    rule: Callable[..., Any], op: nodes.Call, values: Sequence[Value], wanted: Sequence[int]
) -> Fusion:
    count, attributes, numbers = len(op.results), dict(op.attributes), tuple(wanted)

    def gradients(*given: Any) -> list[Any]:
        ours, results = (given[:count], given[count : 2 * count]) if count > 1 else given[:2]
        found = rule(ours, results, *given[2 * count :], **attributes)
        listed = found if isinstance(found, (tuple, list)) else [found]
        return [listed[number] for number in numbers]

    assert isinstance(gradients, types.FunctionType)
    try:
        fusion = fusion_of(gradients, [*map(_example, values)])
    except DefinitionError as error:
        cause = str(error).partition(": ")[2] if str(error).startswith(PACKAGE) else error
        raise NoDerivativeError(
            f"{values[count].where}: the derivative of {op.name} must compile whole, and give an "  # type: ignore[union-attr]
            f"array for each of the operands {list(wanted)}. {cause}"
        ) from None
    if fusion.writes:
        raise NoDerivativeError(f"The derivative of {op.name} writes to one of its arguments.")
    return fusion
