"""The benchmark's own arithmetic and checks. Nothing here depends on how long anything takes."""

import json

import numpy as np
import pytest

from benchmarks import tables
from benchmarks.__main__ import main
from benchmarks.cases import Case
from benchmarks.checking import WrongResultError, check, store_reference
from benchmarks.results import Results, against_best
from fuser.tools.streaming import Stream

SOFTMAX = Case("softmax", (512, 1024))


@pytest.fixture
def results(tmp_path):
    results = Results(tmp_path / "results.json")
    results.start("first", {"commit": "aaa", "CPU": "Slow"})
    rounds = {"fuser": [2, 4, 10], "limit": [1, 1, 1], "NumPy": [8, 8, 80], "JAX": [1, 6, 8]}
    row = {name: {"rounds": times} for name, times in rounds.items()}
    results.add("medium", SOFTMAX, row | {"Numba": {"error": "wrong result"}}, "first")
    return results


def test_speed_is_the_median_of_ratios_within_rounds(results):
    best = against_best(results.rows("medium")[SOFTMAX])
    # The ratio of the medians would be 1.5.
    assert (best.other, best.least, best.median, best.greatest) == ("JAX", 0.5, 0.8, 1.5)


def test_page_lists_losses_failures_and_figures_from_different_runs(results):
    page = tables.fill("".join(page.read_text() for page in tables.PAGES), tables.blocks(results))
    assert tables.fill(page, tables.blocks(results)) == page
    assert all(f"<!-- begin {name} -->" in page for name in tables.BLOCKS)
    assert "| 4 s | 6 s, JAX | 0.80 (0.50 to 1.50) |" in tables.BLOCKS["losses"](results)
    assert "- Numba, softmax [512, 1024]: wrong result" in page

    results.start("second", {"commit": "bbb", "CPU": "Slow"})
    results.add("medium", SOFTMAX, {"fuser": {"rounds": [3, 3]}}, "second")
    assert tables.BLOCKS["losses"](results) == "None.\n\nMeasured at aaa on Slow; bbb on Slow."
    assert "2.00 (2.00 to 2.00) †" in tables.BLOCKS["medium"](results)


def test_another_cpu_replaces_only_the_sections_that_it_measures(results):
    results.add("large", Case("softmax", (8192, 4096)), {"fuser": {"rounds": [1]}}, "first")
    results.start("second", {"commit": "bbb", "CPU": "Quick"})
    results.add("medium", SOFTMAX, {"fuser": {"rounds": [3]}}, "second")
    assert list(results.rows("medium")[SOFTMAX]) == ["fuser"]
    assert tables.BLOCKS["medium"](results).endswith("Measured at bbb on Quick.")
    assert tables.BLOCKS["large"](results).endswith("Measured at aaa on Slow.")


@pytest.mark.parametrize("shape", [(5, 7), (1100, 1000)])
def test_wrong_results_are_refused(shape, tmp_path):
    case = Case("transpose_add", shape)
    reference = store_reference(case, tmp_path)
    a, b = case.problem.make_inputs(shape)
    right = np.ascontiguousarray(a + b.T)
    check(case, [right], reference)

    with_nan = right.copy()
    with_nan[-1, -1] = np.nan
    for wrong in a, with_nan, right[1:], np.asfortranarray(right), right.astype(float):
        with pytest.raises(WrongResultError):
            check(case, [wrong], reference)


def test_a_run_merges_into_the_results(tmp_path, capsys):
    path = tmp_path / "results.json"
    common = ["--medium", "--results", str(path), "--caches", str(tmp_path)]
    main([*common, "--only", "row_sum", "--peers", "numpy"])
    main([*common, "--only", "column_*", "--peers"])
    stored = path.read_text()
    main([*common, "--only", "row_sum", "--quick"])
    assert path.read_text() == stored
    assert "†" in capsys.readouterr().out

    timed = {
        case: [name for name, figures in row.items() if len(figures["rounds"]) >= 3]
        for case, row in json.loads(stored)["sections"]["medium"].items()
    }
    assert timed == {
        "row_sum 512x1024": ["fuser", "NumPy", "limit"],
        "column_sum 512x1024": ["fuser", "limit"],
    }


@pytest.mark.parametrize(("read", "written"), [(3 << 20, 1 << 20), (1 << 20, 3 << 20)])
def test_the_streaming_loop_writes_every_byte(read, written):
    stream = Stream(read, written, threads=2)
    stream._target.fill(7)
    assert stream.time() > 0
    assert stream._target.size == written
    assert not np.any(stream._target == 7)
