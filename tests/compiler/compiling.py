"""Short ways to define a fusion from a function, and to see what the compiler makes of it."""

import numpy as np

from fuser import DataType, FusionDefinition, settings
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.targets import Cpu


def randn(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def define(program, *examples):
    """`program(ops, *tensors)` with dynamic sizes, but for the examples' axes of size 1."""
    with FusionDefinition() as fd:
        tensors = [
            fd.define_tensor([1 if n == 1 else -1 for n in x.shape], dtype=DataType(x.dtype.name))
            for x in examples
        ]
        results = program(fd.ops, *tensors)
        for result in results if isinstance(results, tuple) else [results]:
            fd.add_output(result)
    return fd


def compiled(fd, *inputs):
    return compile_fusion(fusion_of(fd), describe(inputs), Cpu("avx2"), settings.options())


def assert_close(actual, expected, tolerance=2e-6):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def softmax(ops, x, dim=-1):
    e = ops.exp(x - ops.max(x, [dim], keepdim=True))
    return e / ops.sum(e, [dim], keepdim=True)


def numpy_softmax(x, dim=-1):
    e = np.exp(x - x.max(dim, keepdims=True))
    return e / e.sum(dim, keepdims=True)
