import sys

import numpy as np

from fuser import DataType, FusionDefinition

rng = np.random.default_rng(0)


def define(function, *inputs, written=None):
    """With `written`, the first result goes into the input at that position."""
    with FusionDefinition() as fd:
        values = [
            fd.define_tensor([-1] * x.ndim, dtype=DataType(x.dtype.name))
            if isinstance(x, np.ndarray)
            else fd.define_scalar(DataType.Int if isinstance(x, int) else DataType.Double)
            for x in inputs
        ]
        results = function(fd.ops, *values)
        for number, result in enumerate(results if isinstance(results, tuple) else [results]):
            fd.add_output(result, values[written] if number == 0 and written is not None else None)
    return fd


def run(function, *inputs):
    """The results, which must be the NumPy evaluator's too."""
    results = define(function, *inputs).validate(inputs)
    return results[0] if len(results) == 1 else results


def here():
    """The line of the call, as an error names it."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
