"""The tuner through each front end: what it keeps, what it leaves alone and what it reports."""

import functools
import io
import itertools
import os
import pickle
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fuser
from fuser.errors import FuserError, InputError
from fuser.plan import LibraryCall
from fuser.runtime.building.cache import Cache
from fuser.tuning import search
from fuser.tuning.bench import Bench
from tests.tuning.rigging import LONG, define, miscompiled, no_search, only, plan_of, rigged

RNG = np.random.default_rng(0)
X = RNG.standard_normal((70, 1001), np.float32)
SHORTER_BLOCKS = r"block of i1 / 2"


def row_sums():
    return define(lambda fd, x: fd.ops.sum(x * x, [1]), X)


def doubled():
    return define(lambda fd, x: x + x, X)


def code_of(fd, inputs):
    return [source.key for source in plan_of(fd, inputs).sources]


def test_a_winner_serves_its_size_class_and_no_other():
    fd = row_sums()
    default = code_of(fd, [X])
    with rigged(SHORTER_BLOCKS):
        tuning = fd.tune([X], LONG)
    assert (tuning.speedup, tuning.candidates, tuning.is_cached) == (2, 1, False)
    assert "2.00×" in str(tuning) and "fd.sched.plan(" in tuning.code
    first = fd.execute([X])[0]
    with no_search():
        for shape, is_tuned in [
            *(((70, 1001), True), ((64, 1001), False), ((128, 513), True), ((65, 1024), True)),
            *(((70, 1025), False), ((0, 600), False), ((70, 512), False), ((70, 1001), True)),
        ]:
            x = RNG.standard_normal(shape, np.float32)
            assert (code_of(fd, [x]) != default) == is_tuned, shape
            assert_allclose(fd.execute([x])[0], (x.astype(float) ** 2).sum(1), 1e-6)
    assert_array_equal(fd.execute([X])[0], first)


def test_sizes_that_a_winner_cannot_serve_get_the_default_whichever_came_first():
    def both_sums():
        return define(lambda fd, x: (fd.ops.sum(x, [1]), fd.ops.sum(x * x, [0])), X)

    even, odd = (RNG.standard_normal((rows, 300), np.float32) for rows in (40, 41))
    fd, default = both_sums(), code_of(both_sums(), [odd])
    # Rows abreast that are added up must divide the rows.
    with rigged("run as row_bands and combine"):
        assert fd.tune([even], LONG).changes
    for x in (odd, even, odd, even):
        assert (code_of(fd, [x]) == default) == (x is odd)
        assert_allclose(fd.execute([x])[1], (x.astype(float) ** 2).sum(0), 1e-6)


LATER_PROCESS = """
import sys, numpy as np, fuser
x = np.random.default_rng(1).standard_normal((100, 900), np.float32)
with fuser.FusionDefinition() as fd:
    t = fd.define_tensor([-1, -1])
    fd.add_output(fd.ops.sum(t * t, [1]))
tuning = fd.tune([x])
print(tuning.is_cached, tuning.speedup, "fuser.tuning.search" in sys.modules)
print(fd.execute([x])[0].tobytes().hex())
"""


def test_a_later_process_takes_the_winner_and_its_bits_on_any_number_of_threads():
    fd = row_sums()
    with rigged(r"block of i1 / 4"):
        fd.tune([X], LONG)
    x = np.random.default_rng(1).standard_normal((100, 900), np.float32)
    bits = fd.execute([x])[0].tobytes().hex()
    assert bits != row_sums().execute([x])[0].tobytes().hex()
    for threads in ("1", "5"):
        environment = os.environ | {"FUSER_NUM_THREADS": threads}
        command = [sys.executable, "-c", LATER_PROCESS]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.stdout.split(), done.stderr) == (["True", "2.0", "False", bits], "")


def test_another_processor_has_winners_of_its_own():
    with rigged(SHORTER_BLOCKS):
        row_sums().tune([X], LONG)
        assert row_sums().tune([X]).is_cached
        with mock.patch("fuser.tuning.job._processor", lambda: ["another"]):
            assert not row_sums().tune([X]).is_cached


def test_only_a_larger_budget_searches_again():
    assert "no time" in doubled().tune([X], 0).note
    assert "worth" in doubled().tune([X[:3, :9]]).note
    assert "too short" in doubled().tune([X], 1e-6).note
    with no_search():
        assert doubled().tune([X]).is_cached and doubled().tune([X], 1e-6).is_cached
    with rigged("turns"):
        assert doubled().tune([X], LONG).changes
    with no_search():
        assert doubled().tune([X], 2 * LONG).changes


def test_the_budget_ends_a_search():
    # A second passes with each check of results, of which the default has the first.
    with (
        mock.patch.object(Bench, "results", autospec=True, side_effect=Bench.results) as checks,
        mock.patch("fuser.tuning.progress.time", perf_counter=lambda: checks.call_count),
    ):
        tuning = doubled().tune([X], 4)
    assert (tuning.candidates, tuning.seconds) == (2, 3)
    with only("nothing"):
        assert not doubled().tune([X], LONG).is_cached


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "3", True])
def test_a_bad_budget_is_refused(seconds):
    with pytest.raises(InputError, match="seconds is"):
        doubled().tune([X], seconds)
    if seconds != "3":
        with pytest.raises(FuserError, match="tune_seconds"):
            fuser.configure(tune_seconds=seconds)
    with pytest.raises(TypeError, match="tune_seconds"):
        fuser.jit(tune=30)


def test_a_budget_may_be_a_number_of_numpys():
    assert doubled().tune([X], np.float32(1e-6)).note == "the budget is too short"


def test_a_gain_that_is_noise_does_not_win():
    noise = itertools.cycle([0.8, 1.1, 0.9, 0.95, 1.2])
    with rigged("turns", seconds=noise.__next__):
        tuning = doubled().tune([X], LONG)
    assert (tuning.candidates, tuning.changes, tuning.speedup) == (1, (), 1)


def test_luck_in_the_search_does_not_win_the_last_race():
    luck = itertools.chain([0.5] * search._ROUNDS, itertools.repeat(1.0))
    with rigged("turns", seconds=luck.__next__):
        assert not doubled().tune([X], LONG).changes
    assert next(luck) == 1


@pytest.mark.parametrize(
    ("make", "edit", "old", "new", "words"),
    [
        (doubled, "turns", r"t0 \+ t0", "t0 * 2.0000002f", "other results"),
        (row_sums, SHORTER_BLOCKS, r"t0 \* t0", "t0 * t0 * 1.001f", "other results"),
        # The memory that it leaves alone has held the right answer.
        (doubled, "turns", r"= begin;", "= begin + 1;", "other results"),
        (doubled, "turns", "return 0;", "return nothing;", "fails"),
    ],
    ids=["last_bit", "sum", "unwritten", "no_C"],
)
def test_a_wrong_candidate_is_reported_and_never_chosen(make, edit, old, new, words):
    fd = make()
    with rigged(edit), miscompiled(old, new), pytest.warns(RuntimeWarning, match=words) as seen:
        tuning = fd.tune([X], LONG)
    assert not tuning.changes and tuning.bugs == (str(seen[0].message),)
    assert "bug in fuser" in str(tuning) and "fd.sched.plan(" in tuning.bugs[0]
    assert code_of(fd, [X]) == code_of(make(), [X])


@pytest.mark.filterwarnings("error")
def test_sums_that_cancel_or_pick_are_no_bug():
    def unstable(fd, x):
        totals = fd.ops.sum(x, [1], keepdim=True)
        return x - totals / 1001.0, totals > 1001e4

    x = (X - X.mean(1, keepdims=True)) + np.float32(1e4)
    nudged = mock.patch.object(
        Bench, "nudged_results", autospec=True, side_effect=Bench.nudged_results
    )
    with rigged(r"block of i\d+ / 4"), nudged as spy:
        assert define(unstable, x).tune([x], LONG).changes
    assert spy.called


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("overlaps", [False, True])
def test_written_arguments_stay_as_they_are(overlaps):
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(x * 2.0 + y, alias_input=x)
    memory = X.ravel().copy()
    inputs = [memory[1:5001], memory[:5000] if overlaps else memory[::-3][:5000]]
    wanted = inputs[0] * 2 + inputs[1]
    with rigged("turns"):
        assert fd.tune(inputs, LONG).changes
    assert_array_equal(memory, X.ravel())
    fd.execute(inputs)
    assert_array_equal(inputs[0], wanted)


def test_tensors_keep_their_values_and_versions():
    torch = pytest.importorskip("torch")
    with fuser.FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1, -1], dtype=fuser.DataType.BFloat16) for _ in range(2))
        fd.add_output(fd.ops.cast(x + y, fuser.DataType.BFloat16), alias_input=x)
    whole = torch.from_numpy(X).bfloat16()
    x, y = whole.clone()[:, 1:], torch._neg_view(whole[:, 1:]).requires_grad_()
    with rigged("turns"):
        assert fd.tune([x, y], LONG).changes
    assert torch.equal(x, whole[:, 1:]) and x._version == 0
    with torch.no_grad():
        fd.execute([x, y])
    assert not x.any()


def test_no_random_number_is_drawn():
    fd = define(lambda fd, x: x + fd.ops.uniform(0.0, 1.0, x.shape()), X)
    fuser.manual_seed(3)
    (wanted,) = fd.execute([X])
    fuser.manual_seed(3)
    with rigged("turns|unroll"):
        assert fd.tune([X], LONG).changes
    assert_array_equal(fd.execute([X])[0], wanted)


def test_a_custom_op_is_not_run():
    calls = []

    @fuser.custom_op
    def counted(context, x):
        return {"y": (x.dtype, x.shape)}

    @counted.register("python")
    def count(context):
        calls.append(context.operands[0].shape)
        context.results[0][...] = context.operands[0] + 1

    fd = define(lambda fd, x: counted(x) * 2.0, X)
    with rigged("turns"):
        assert fd.tune([X], LONG).changes
    assert not calls
    assert_array_equal(fd.execute([X])[0], (X + 1) * 2)
    index = np.arange(3)
    looks_up = define(lambda fd, x, i: fd.ops.index_select(x, counted(i), 0), X, index)
    assert "custom op" in looks_up.tune([X, index]).note and len(calls) == 1


def test_a_bad_index_is_the_calls_own_error():
    index = np.array([1, 70])
    with pytest.raises(InputError, match="70"):
        define(lambda fd, x, i: fd.ops.index_select(x, i, 0), X, index).tune([X, index])
    function = fuser.jit(lambda x, i: x[i] * 2, tune=True)
    with pytest.raises(IndexError):
        function(X, index)
    assert not Cache.current().names("tuned")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_ctrl_c_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    x = X.copy()
    function = fuser.jit(lambda x: np.add(x, 1, out=x), tune=True)
    press = functools.partial(signal.default_int_handler, signal.SIGINT, None)
    with rigged("turns", seconds=press), pytest.raises(KeyboardInterrupt):
        function(x)
    assert_array_equal(x, X)
    assert not Cache.current().names("tuned") and sys.stderr is terminal
    shown = terminal.getvalue()
    assert "Tuning add" in shown and "of 10 s" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l"), "the cursor is hidden"
    with rigged("turns"):
        function(x)
    assert_array_equal(x, X + 1)
    assert function.tunings[0].changes


def test_a_product_may_go_to_the_library():
    w = RNG.standard_normal((1001, 50), np.float32)
    fd = define(lambda fd, x, w: fd.ops.relu(fd.ops.matmul(x, w)), X, w)
    assert not any(isinstance(step, LibraryCall) for step in plan_of(fd, [X, w]).steps)
    with rigged("nothing"):
        assert fd.tune([X, w], LONG).changes == ("products are library calls",)
    assert isinstance(plan_of(fd, [X, w]).steps[0], LibraryCall)
    assert_allclose(fd.execute([X, w])[0], np.maximum(X.astype(float) @ w, 0), atol=2e-4)


def test_repeats_share_a_winner():
    def stack(fd, x):
        for _ in range(4):
            x = fd.ops.segment_set(x * x + 1.0) * 0.25
        return x

    fd, wanted = define(stack, X), define(stack, X).execute([X])[0]
    before = plan_of(fd, [X])
    with rigged("turns"):
        tuning = fd.tune([X], LONG)
    after = plan_of(fd, [X])
    assert len(tuning.changes) == len(after.sources) == len(before.sources) < 5
    assert not {each.key for each in after.sources} & {each.key for each in before.sources}
    assert_array_equal(fd.execute([X])[0], wanted)


def test_inspect_shows_the_winner_in_each_repeat():
    def stack(fd, x):
        for _ in range(5):
            e = fd.ops.exp(x)
            x = fd.ops.segment_set(e / fd.ops.sum(e, [1], keepdim=True))
        return x

    fd = define(stack, X)
    with rigged("turns of .* / 2"):
        assert fd.tune([X], LONG).candidates < 5
    assert ["turns=2" in kernel.code for kernel in fd.inspect([X]).kernels] == [True] * 5
    fd.execute([X[:9]])
    report = fd.inspect([X[:9]])
    assert not any("turns=2" in kernel.code for kernel in report.kernels)
    assert [each.serves for each in report.variants] == [False, True]
    assert "tuned for" in report.variants[1].cause


def test_a_winners_code_can_be_pasted():
    tuned, pasted = row_sums(), row_sums()
    with rigged(r"block of i1 / 4"):
        code = tuned.tune([X], LONG).code
    with pasted:
        exec(code, {"fd": pasted})
    assert_array_equal(pasted.execute([X])[0], tuned.execute([X])[0])
    with pytest.raises(FuserError, match="own schedule"):
        pasted.tune([X])


def test_jit_tunes_each_size_class_once_and_pickles(capfd):
    function = pickle.loads(pickle.dumps(fuser.jit(np.square, tune=True)))
    with rigged("turns"):
        for rows in (70, 65, 20, 70):
            assert_array_equal(function(X[:rows]), X[:rows] ** 2)
    assert [(each.speedup, each.is_cached) for each in function.tunings] == [(2, False)] * 2
    again = pickle.loads(pickle.dumps(function))
    with no_search():
        assert_array_equal(again(X), X**2)
    assert [each.is_cached for each in again.tunings] == [True]
    assert capfd.readouterr() == ("", "")
    assert fuser.jit(function) is function and not fuser.jit(np.square).tunings


def test_autograd_goes_through_a_tuned_definition():
    torch = pytest.importorskip("torch")
    fd, x = row_sums(), torch.from_numpy(X).requires_grad_()
    with rigged(SHORTER_BLOCKS):
        assert fd.tune([x], LONG).changes and x.grad is None
    with no_search():
        fd.execute([x])[0].sum().backward()
    assert_array_equal(x.grad, 2 * X)


@pytest.mark.filterwarnings("error")
def test_a_loop_with_kernels_inside():
    def smooth(x, turns):
        for turn in range(turns):
            x -= x.mean(0) * 0.5 + x[turn:].max()
        return x

    ours, theirs, function = X.copy(), X.copy(), fuser.jit(smooth, tune=True)
    with rigged("turns|chunk"):
        function(ours, 3)
    assert function.tunings[0].changes
    assert_allclose(ours, smooth(theirs, 3), atol=1e-5)


@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_torch_compile_shares_one_budget(mode, monkeypatch):
    torch = pytest.importorskip("torch")

    def model(x, y):
        return (x * 3).sort().values + 1, y.mul_(2)

    torch._dynamo.reset()
    monkeypatch.setenv("FUSER_TUNE_SECONDS", str(LONG))
    x, y = torch.from_numpy(X), torch.ones(5000)
    with only("turns"), mock.patch.object(search, "search", wraps=search.search) as spy:
        got = torch.compile(model, backend="fuser", mode=mode)(x, y)
    torch.testing.assert_close(got, model(x, torch.ones(5000)))
    budgets = [call.args[1] for call in spy.call_args_list]
    assert len(budgets) > 1 and sum(budgets) == pytest.approx(LONG)
    torch._dynamo.reset()
    with no_search():
        torch.compile(model, backend="fuser", options={"max_autotune": True})(x, y)
