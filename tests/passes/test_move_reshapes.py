"""Moving reshapes changes no value, in random programs that are dense with them."""

import random

import numpy as np

from fuser import DataType, FusionDefinition
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.reference import evaluate
from tests.passes.support import stages

SHAPES = [(2, 6, 4), (12, 4), (2, 24), (2, 3, 8), (2, 2, 3, 4), (2, 1, 6, 4), (48,), (4, 3, 4)]


def record(fd, seed):
    """Integers, so that the order of a sum does not matter."""
    choose, ops = random.Random(seed), fd.ops
    inputs = []

    def tensor(shape):
        fixed = choose.random() < 0.3
        inputs.append(np.random.default_rng(seed).integers(-9, 9, shape))
        return fd.define_tensor([n if fixed or n == 1 else -1 for n in shape], dtype=DataType.Int)

    values = [(tensor(SHAPES[0]), SHAPES[0])]
    for _ in range(choose.randrange(4, 14)):
        x, shape = choose.choice(values[-2:])
        dim = choose.randrange(len(shape))
        match choose.choice("RRRRrrrrbbvpsc"):
            case "R":
                like, shape = choose.choice([*values, *((None, each) for each in SHAPES)])
                sizes = list(shape) if like is None else like.shape()
                if choose.random() < 0.3:
                    sizes[choose.randrange(len(sizes))] = -1
                x = ops.reshape(x, sizes)
            case "r":
                reduce = choose.choice([ops.sum, ops.max, ops.argmax])
                x = x - reduce(x, list(range(len(shape)))[dim:][: choose.randint(1, 3)], True)
            case "b":
                x = x * tensor([choose.choice([1, n]) for n in shape])
            case "v":
                x = x + choose.choice([y for y, other in values if other == shape])
            case "p":
                order = choose.sample(range(len(shape)), len(shape))
                x, shape = ops.permute(x, order), tuple(shape[axis] for axis in order)
            case "s":
                x = ops.cumsum(x, dim)
            case "c":
                before = (slice(None),) * dim
                x = ops.cat([x[(*before, slice(1, None))], x[(*before, slice(1))]], dim)
        values.append((x, shape))
    for x, _ in [values[-1], choose.choice(values)]:
        fd.add_output(x)
    return inputs


def test_values_stay_the_same():
    moved = 0
    for seed in range(150):
        with FusionDefinition() as fd:
            inputs = record(fd, seed)
        seen = stages(fd, inputs)
        moved += seen["move_reshapes"] is not seen["dead_code"]
        actual, expected = (evaluate(f, inputs) for f in (seen["move_reshapes"], fusion_of(fd)))
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, f"seed {seed}", strict=True)
    assert moved >= 25
