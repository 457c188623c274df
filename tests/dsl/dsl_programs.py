"""Short ways to define a program for given arrays, and to run it."""

import numpy as np

from fuser import DataType, FusionDefinition
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import reference

NUMBERS = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double}


def define(program, *inputs, static=False):
    """`program` takes `fd.ops` and a value for each input. Axes of size 1 broadcast."""
    with FusionDefinition() as fd:
        values = [
            fd.define_scalar(NUMBERS[type(x)])
            if type(x) in NUMBERS
            else fd.define_tensor(
                [n if static or n == 1 else -1 for n in x.shape], dtype=DataType(x.dtype.name)
            )
            for x in inputs
        ]
        outputs = program(fd.ops, *values)
        for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
            fd.add_output(output)
    return fd


def run(program, *inputs, static=False):
    return define(program, *inputs, static=static).execute(inputs)


def interpret(fd, inputs):
    """Run the recorded IR op by op, which costs no compilation."""
    return reference.evaluate(fusion_of(fd), inputs)


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def assert_close(got, want, tolerance=1e-5):
    """Lists of outputs. Shapes must be equal, and so must all but floats."""
    assert len(got) == len(want)
    for ours, theirs in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert ours.shape == theirs.shape
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            wide = np.complex128 if ours.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), tolerance, tolerance)


def assert_equal(got, want):
    assert_close(got, want, tolerance=0)
