"""Standalone scripts that rebuild a definition and call it on inputs of a given layout."""

from __future__ import annotations

import platform
from collections.abc import Sequence

import numpy as np

from fuser._version import __version__
from fuser.arguments import Argument, TensorInfo
from fuser.frontends.dsl.recording import source

_MAKE_ARRAY = '''\
rng = np.random.default_rng(0)


def make_array(shape, strides, dtype):
    """Strides count elements. Integers are 0 or 1, so that they can serve as indices."""
    reach = [max(size - 1, 0) * stride for size, stride in zip(shape, strides)]
    count = 1 + sum(map(abs, reach))
    kind = np.dtype(dtype).kind
    values = rng.integers(0, 2, count) if kind in "biu" else rng.standard_normal(count)
    if kind == "c":
        values = values + 1j * rng.standard_normal(count)
    memory = values.astype(dtype)
    start = -sum(step for step in reach if step < 0) * memory.itemsize
    return np.ndarray(shape, dtype, memory, start, [stride * memory.itemsize for stride in strides])
'''


def repro_script(function: str, arguments: Sequence[Argument] | None) -> str:
    """`function` is the source of `nvfuser_fusion`."""
    dtypes = {a.dtype for a in arguments or () if isinstance(a, TensorInfo)}
    imports = ["import ml_dtypes"] * any(not dtype.is_in_numpy for dtype in dtypes)
    imports += ["import numpy as np", ""] * bool(dtypes)
    lines = [
        f"# fuser {__version__}",
        f"# NumPy {np.__version__}, Python {platform.python_version()}, {platform.machine()}",
        *imports,
        "from fuser import DataType, FusionDefinition",
        "\n",
        function,
        "",
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if arguments is not None:
        lines += ["", _MAKE_ARRAY] * bool(dtypes)
        lines += ["", "inputs = [", *(f"    {_argument(a)}," for a in arguments), "]"]
        lines.append("outputs = fd.execute(inputs)")
    return "\n".join(lines) + "\n"


def _argument(argument: Argument) -> str:
    if not isinstance(argument, TensorInfo):
        return source(argument)
    name = argument.dtype.value
    dtype = f'"{name}"' if argument.dtype.is_in_numpy else f"ml_dtypes.{name}"
    return f"make_array({argument.shape}, {argument.strides}, {dtype})"
