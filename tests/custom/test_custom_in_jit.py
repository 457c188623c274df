import runpy
from pathlib import Path

import numpy as np
import pytest

import fuser
from fuser.errors import FuserError

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_op.py"
rng = np.random.default_rng(0)


def test_custom_op_in_a_jitted_function():
    rms_norm = runpy.run_path(EXAMPLE)["rms_norm"]

    @fuser.jit
    def block(x, weight, epsilon):
        return np.tanh(rms_norm(x + 1, weight, epsilon=epsilon)) * 2

    counts = []
    for shape, epsilon in [((3, 5), 0.5), ((40, 77), 0.5), ((3, 5), 2.0)]:
        x, weight = (rng.standard_normal(size, np.float32) for size in (shape, shape[1]))
        total = x.astype(float) + 1
        normal = total / np.sqrt(np.mean(total**2, 1, keepdims=True) + epsilon)
        expected = 2 * np.tanh(normal * weight)
        np.testing.assert_allclose(block(x, weight, epsilon), expected, atol=2e-6)
        counts.append(fuser.stats().compilations)
    assert len(set(counts)) == 1
    kinds = [segment.kind for segment in block.inspect(x, weight, 0.5).segments]
    assert kinds == ["pointwise", "custom call", "pointwise"]
    with pytest.raises(FuserError, match="a row has 5 elements, but the weight has 4"):
        block(x, weight[:4], 0.5)


def test_numbers_several_results_and_an_update():
    @fuser.custom_op
    def fill(ctx, x, count, value):
        return {"filled": x, "head": (x.dtype, [count])}

    @fill.register("python")
    def handler(ctx):
        (x, count, value), (filled, head) = ctx.operands, ctx.results
        head[...] = x[:count]
        filled[:count] = value

    @fuser.jit
    def step(x, count, value):
        filled, head = fill(x, count, value)
        x[...] = fill(filled, len(x) // 4, 9)[0] + x
        return head

    for count, value in [(3, 0.5), (5, -1.5), (4, np.float32(2))]:
        x, expected = np.arange(8.0), np.arange(8.0)
        expected[:count], expected[:2] = value, 9
        np.testing.assert_array_equal(step(x, count, value), np.arange(count))
        np.testing.assert_array_equal(x, expected + np.arange(8))
