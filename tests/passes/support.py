import numpy as np

from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import reference
from fuser.ir.evaluate_scalars import evaluator
from fuser.passes import optimize
from fuser.settings import Options


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


def stages(fd, inputs, **options):
    """The IR after each pass, by the pass's name."""
    fusion, seen = fusion_of(fd), {}
    optimize(fusion, reference.describe(fusion, inputs), Options(**options), seen.__setitem__)
    return seen


def optimized(fd, inputs, **options):
    return list(stages(fd, inputs, **options).values())[-1]


def serves(fusion, inputs):
    value = evaluator(reference.describe(fusion, inputs))
    return all(value(guard.condition) for guard in fusion.guards)
