"""The loop domain is the only source of loops: transform it at random, and results hold."""

import random
import re

import numpy as np
import pytest
from compiling import assert_close, compiled, define, numpy_softmax, randn, softmax

from fuser import pipeline
from fuser.errors import ScheduleError
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import worth_keeping
from fuser.scheduling.replay import new_sketch


def shifted(ops, x, y):
    flipped = ops.reshape(ops.permute(y, [2, 1, 0]), x.shape())
    return ops.pad(ops.tanh(x), [2, -2, -1, 1]) + flipped


def numpy_shifted(x, y):
    padded = np.pad(np.tanh(x), [(0, 0), (0, 1), (2, 0)])[:, 1:, :-2]
    return padded + y.T.reshape(x.shape)


PROGRAMS = {
    "views": (shifted, numpy_shifted),
    "softmax": (lambda ops, x, y: softmax(ops, x * y), lambda x, y: numpy_softmax(x * y)),
    "two_inner_axes": (
        lambda ops, x, y: y - ops.sum(x * x, [1, 2], keepdim=True),
        lambda x, y: y - (x * x).sum((1, 2), keepdims=True),
    ),
}


def transform_at_random(sketch, domain, rng):
    for _ in range(rng.randint(1, 4) if domain.leaves else 0):
        step = rng.choice(["split", "merge", "reorder"]) if len(domain.leaves) > 1 else "split"
        if step == "split":
            sketch.split(rng.choice(domain.leaves), rng.choice([1, 2, 3, 5, 32]))
        elif step == "merge":
            sketch.merge(*rng.sample(domain.leaves, 2))
        else:
            sketch.reorder(*rng.sample(domain.leaves, len(domain.leaves)))


def planned(segment, storage, cpu):
    sketch = new_sketch(segment, storage, cpu, {})
    sketch.plan("random", keep=worth_keeping(segment, {}))
    return sketch


def random_scheduler(rng):
    def schedule_at_random(*arguments):
        sketch = planned(*arguments)
        domains = [nest.domain for nest in sketch.nests if nest.domain.leaves]
        for domain in [sketch.outer, *domains]:
            transform_at_random(sketch, domain, rng)
        sketch.parallelize(sketch.outer.leaves[0], Parallel.TASK)
        try:
            for domain in domains or [sketch.outer]:
                if rng.random() < 0.5:
                    sketch.vectorize(domain.leaves[-1])
            return [sketch.finish()]
        except ScheduleError:
            return schedule_at_random(*arguments)

    return schedule_at_random


def test_lanes_that_stride_over_a_kept_row_are_masked(monkeypatch, tmp_path):
    def strided(*arguments):
        sketch = planned(*arguments)
        for domain in (nest.domain for nest in sketch.nests if nest.domain.leaves):
            sketch.split(domain.leaves[0], 32)
            sketch.reorder(*reversed(domain.leaves))
            sketch.vectorize(domain.leaves[-1])
        sketch.parallelize(sketch.outer.leaves[0], Parallel.TASK)
        return [sketch.finish()]

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "schedule_for_cpu", strided)
    x = randn(3, 37)
    fd = define(softmax, x)
    assert_close(fd.execute([x])[0], numpy_softmax(x.astype("f8")))
    stores = re.findall(r"(store_\w+)\(&T\d+_row", fd._executable.variants[0].plan.sources[0].text)
    assert any("strided_first" in name for name in stores)


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_splits_merges_and_reorders_change_the_source_but_not_the_results(
    name, monkeypatch, tmp_path
):
    program, reference = PROGRAMS[name]
    examples = randn(3, 7, 11), randn(3, 7, 11, seed=1)
    sources = {compiled(define(program, *examples), *examples).kernels[0].source}
    for seed in range(12):
        # The cache knows a plan by its program, so each schedule needs a cache of its own.
        monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / str(seed)))
        monkeypatch.setattr(pipeline, "schedule_for_cpu", random_scheduler(random.Random(seed)))
        fd = define(program, *examples)
        for shape in [(3, 7, 11), (2, 3, 37), (5, 1, 4)]:
            x, y = randn(*shape), randn(*shape, seed=1)
            assert_close(fd.execute([x, y])[0], reference(x.astype("f8"), y.astype("f8")))
        (variant,) = fd._executable.variants
        sources.add(variant.plan.sources[0].text)
    assert len(sources) >= 12
