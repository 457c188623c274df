"""The short exponential is used only where its operand cannot be positive."""

import numpy as np
import pytest

import fuser

SHORT = {
    "rows": lambda x, y: x - x.max(axis=1, keepdims=True),
    "columns": lambda x, y: x - x.max(axis=0),
    "all": lambda x, y: x - x.max(),
    "size": lambda x, y: -np.abs(x),
    "square": lambda x, y: -0.5 * x * x,
    "distance": lambda x, y: -((x - y) ** 2 + y * y) / 8,
}
GENERAL = {
    "other axis": lambda x, y: x - x.max(axis=1),
    "other tensor": lambda x, y: x - y.max(axis=1, keepdims=True),
    "other rows": lambda x, y: x - x.max(axis=1, keepdims=True)[::-1],
    "minimum": lambda x, y: x - x.min(axis=1, keepdims=True),
    "reversed": lambda x, y: x.max(axis=1, keepdims=True) - x,
    "product": lambda x, y: -x * y,
    "transposed": lambda x, y: -x * x.T,
    "cube": lambda x, y: -x * x * x,
    "mixed sum": lambda x, y: -(np.abs(x) + -np.abs(y)),
    "negative divisor": lambda x, y: -np.abs(x) / -2,
}


@pytest.mark.parametrize("name", [*SHORT, *GENERAL])
def test_only_a_proof_shortens_the_exponential(name):
    exponent = (SHORT | GENERAL)[name]
    x, y = np.random.default_rng(0).normal(0, 30, (2, 19, 19)).astype(np.float32)
    function = fuser.jit(lambda x, y: np.exp(exponent(x, y)))
    sources = "".join(kernel.source for kernel in function.inspect(x, y).kernels)
    assert ("exp_nonpositive" in sources) == (name in SHORT)
