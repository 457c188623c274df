"""Verdicts on results and on times. The times come from a simulated machine."""

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

from fuser.executable import describe
from fuser.tools.diffbench import formats, timing
from fuser.tools.diffbench.comparison import Comparison, Outcome, Trouble
from fuser.tools.diffbench.intervals import Spread, median_interval
from fuser.tools.diffbench.records import Record
from fuser.tools.diffbench.results import compare_results
from fuser.tools.diffbench.sessions import Subject
from fuser.tools.diffbench.values import ValueFolder

F = np.float32


def record(store, inputs, outputs):
    def saved(values):
        return list(map(store.save, values, describe(values)))

    return Record("f", saved(inputs), outputs=saved(outputs))


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        (F([1, np.nan]), F([1, np.nan]), "same bits"),
        (F([0.0]), F([-0.0]), "within tolerance"),
        (F([1, 1, 1e-9, np.inf]), F([1.000001, 1, -1e-7, np.inf]), "within tolerance"),
        (F([1, 1]), F([1, 1.001]), "different"),
        (F([1e-20, 1e-20]), F([1e-20, 2e-20]), "different"),
        (F([1, 1, -3e38]), F([1, 2, -3e38]), "different"),
        (F([1, np.nan]), F([1, 1]), "different"),
        (F([np.inf]), F([-np.inf]), "different"),
        (np.array(1.0), np.array(1 + 1e-9), "different"),
        (np.array([2**60]), np.array([2**60 + 1]), "different"),
        (np.array([1j]), np.array([-1j]), "different"),
        (
            np.array([1], ml_dtypes.bfloat16),
            np.array([1.008], ml_dtypes.bfloat16),
            "within tolerance",
        ),
        (F([1]), np.array([1.0]), "different"),
        (F([1, 1]), F([[1, 1]]), "different"),
    ],
)
def test_results(base, head, verdict, tmp_path):
    store = ValueFolder(tmp_path)
    records = (record(store, [2.5], [F([7]), output]) for output in (base, head))
    change = compare_results(*records, store, None)
    assert change.verdict == verdict
    assert verdict == "same bits" or change.detail.startswith("Output 1 ")


def test_results_are_compared_only_for_equal_inputs(tmp_path):
    store, x = ValueFolder(tmp_path), F([[1, 2], [3, 4]])
    base = record(store, [x], [x])
    for inputs, verdict in [([np.asfortranarray(x)], "same bits"), ([x.T], "not compared")]:
        assert compare_results(base, record(store, inputs, [x]), store, None).verdict == verdict


@pytest.mark.parametrize(
    "values",
    [
        [np.arange(12.0).reshape(3, 4)[::-1, ::2]],
        [np.broadcast_to(F([1, 2]), (3, 2)), F([])],
        [True, 3, 2.5, 1j],
    ],
)
def test_the_store_keeps_values_and_strides(values, tmp_path):
    store = ValueFolder(tmp_path)
    for value, argument in zip(values, describe(values), strict=True):
        loaded = store.load(store.save(value, argument))
        np.testing.assert_array_equal(loaded, value, strict=True)
        assert not np.size(value) or np.asarray(loaded).strides == np.asarray(value).strides


@pytest.mark.parametrize("count", [6, 16, 24, 96])
def test_the_interval_of_a_median_is_the_narrowest_that_covers_95_percent(count):
    _, low, high = median_interval(range(count))
    assert low + high == count - 1
    assert stats.binom.cdf(low, count, 0.5) <= 0.025 < stats.binom.cdf(low + 1, count, 0.5)


def test_the_interval_of_a_mean_is_students():
    ratios = [0.9, 1.1, 1.3, 1.0, 1.2, 0.95, 1.05]
    expected = np.exp(stats.ttest_1samp(np.log(ratios), 0).confidence_interval())
    assert Spread.of([ratios]).interval(ratios)[1:] == pytest.approx(expected, rel=1e-3)


class Machine:
    """A session whose times have heavy-tailed noise, and a bias that lasts as a process does."""

    def __init__(self, rng, factors, first_bias=1.0):
        self.rng, self.factors, self.bias = rng, factors, first_bias

    def send(self, request, fusion, **fields):
        noise = np.exp(0.02 * self.rng.standard_t(3)) * (3 if self.rng.random() < 0.02 else 1)
        self.reply = {"seconds": self.factors.get(fusion, 1) * self.bias * noise}

    def receive(self):
        return self.reply

    def close(self):
        self.bias = 1.0


def pairs_on(base, head, count=14):
    return [
        timing.TimedPair(*(Subject(Record("f", []), side, n) for side in (base, head)))
        for n in range(count)
    ]


def changed(changes):
    return {n: c.verdict for n, c in enumerate(changes) if c.verdict != "no clear change"}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("factors", "first_bias", "expected"),
    [({}, 1, {}), ({}, 1.1, {}), ({3: 1.15, 5: 0.8, 7: 1.02}, 1, {3: "slower", 5: "faster"})],
)
def test_call_times(seed, factors, first_bias, expected):
    rng = np.random.default_rng(seed)
    pairs = pairs_on(Machine(rng, {}), Machine(rng, factors, first_bias))
    assert changed(timing.time_calls(pairs, 0.05, 1, lambda *_: None)) == expected


@pytest.mark.parametrize("count", [1, 3, 14])
@pytest.mark.parametrize(("factors", "expected"), [({}, {}), ({0: 4}, {0: "slower"})])
def test_compile_times(count, factors, expected):
    rng = np.random.default_rng(1)
    pairs = pairs_on(Machine(rng, {}), Machine(rng, factors), count)
    for pair in pairs:
        timing.compile_once(pair.subjects)
    assert changed(timing.time_compiles(pairs, lambda *_: None)) == expected


def test_names_stay_text_in_markdown():
    markdown_it = pytest.importorskip("markdown_it")
    name = "<script>a|b*/ `é` [x](y) \\"
    outcome = Outcome(name, None, Record(name, []), "head only")
    problem = Trouble("head", name, "```\n<script>")
    comparison = Comparison(name, "b", "c", "M", 1, 0.05, False, [outcome], [problem])
    html = markdown_it.MarkdownIt().enable("table").render(formats.to_markdown(comparison))
    assert "<script>" not in html
    assert "<td>&lt;script&gt;a|b*/ `é` [x](y) \\</td>" in html
