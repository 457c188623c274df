"""The edits that a search is offered, and its test of a gain."""

import numpy as np
import pytest

from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.evaluate_scalars import evaluator
from fuser.pipeline import compile_fusion
from fuser.settings import Options
from fuser.targets import Cpu, Gpu
from fuser.tools.workloads import WORKLOADS
from fuser.tuning.frontier import Frontier
from fuser.tuning.race import race
from tests.tuning.rigging import define

CPU = Cpu("avx2")


def offered(fd, inputs, target):
    """The legal edits of the first kernel, by name."""
    arguments = describe(inputs)
    made = compile_fusion(fusion_of(fd), arguments, target, Options())
    frontier = Frontier(made, 0, target, evaluator(arguments), 1.0)
    return {edit.name: edit.script for edit in iter(frontier.next, None)}


def of_workload(name, shape, target):
    return offered(WORKLOADS[name].define(), WORKLOADS[name].make_inputs(shape), target)


@pytest.mark.parametrize(
    ("name", "target", "wanted"),
    [
        ("softmax", CPU, ["bypass", "no prefetch", "compute again", "run as row_bands", "turns"]),
        ("column_sum", CPU, ["chunk of i1 × 2", "tile of i0 / 2", "other order"]),
        ("bias_gelu", Gpu(), ["along x × 2,", "along x × 0.5,", "2 lanes", "tasks of a block"]),
        ("softmax", Gpu(), ["along x × 0.5,", "cluster × 2", "hold no input", "run as pass1"]),
        ("column_sum", Gpu(), ["x × 2, along y × 0.5", "run as columns", "turns of i1 / 2"]),
    ],
)
def test_each_kind_of_edit_is_legal_somewhere(name, target, wanted):
    names = "\n".join(of_workload(name, (500, 500), target))
    assert [words for words in wanted if words not in names] == [], names


def test_a_band_changes_with_its_unrolling_and_its_rows():
    x, w = np.ones((100, 700), np.float32), np.ones((700, 300), np.float32)
    fd = define(lambda fd, x, w: fd.ops.relu(fd.ops.matmul(x, w)), x, w)
    edits = offered(fd, [x, w], CPU)
    script = edits["bands: a tile of 4 rows by 3 vectors"]
    factors = {call.arguments.get("label"): call.arguments.get("factor") for call in script}
    assert (factors["band"], factors["tile"]) == (24, 4)
    assert {call.arguments.get("turns") for call in script} == {None, 3}
    assert all(any(words in name for name in edits) for words in ("layer", "chunk", "columns"))


def test_no_edit_makes_a_long_sum_coarser():
    long, short = (of_workload("row_sum", (64, length), CPU) for length in (50_000, 500))
    assert "run as row_bands" in short and "run as row_bands" not in long
    assert "rows: block of i1 × 2" in long and "rows: block of i1 × 4" not in long
    columns = of_workload("column_sum", (50_000, 64), CPU)
    assert "chunks: block of i5 × 2" in columns and "chunks: block of i5 × 4" not in columns


@pytest.mark.parametrize(("ratio", "fewest", "most"), [(1.0, 0, 4), (0.99, 0, 8), (0.8, 180, 200)])
def test_a_race_tells_a_gain_from_noise(ratio, fewest, most):
    rng = np.random.default_rng(0)

    def noisy(seconds):
        return lambda: seconds * rng.lognormal(0, 0.05) * (3 if rng.random() < 0.05 else 1)

    assert fewest <= sum(race(noisy(1), noisy(ratio), 17).wins for _ in range(200)) <= most
