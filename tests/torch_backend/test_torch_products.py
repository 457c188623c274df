"""Whichever form of a product that stays with PyTorch is the fastest, it gives eager's result."""

import itertools
import time

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.frontends.torch_backend import products
from fuser.frontends.torch_backend.products import forms, timing
from tests.torch_backend.harness import check, compiled, stayed

pytestmark = pytest.mark.usefixtures("library_products")
evaluated = pytest.mark.usefixtures("evaluated")

DECODE_STEP = forms.Product(torch.float32, 1, 512, 1024, False, True, True)


@pytest.fixture(autouse=True)
def _two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def prefer(monkeypatch):
    """Has a form win wherever it applies, however small the product. Gives a list of its wins."""

    def prefer(name):
        wins = []

        def fastest(_, product):
            found = [form for form in forms.forms_for(product) if form.name == name]
            wins.extend(found)
            return found[0] if found else forms.EAGER

        if "oneDNN" in name and not torch.backends.mkldnn.is_available():
            pytest.skip("this PyTorch has no oneDNN")
        monkeypatch.setattr(products, "_SMALL", 1)
        monkeypatch.setattr(timing.Timer, "fastest", fastest)
        return wins

    return prefer


def matrix(rows, columns, transposed):
    return torch.randn(columns, rows).t() if transposed else torch.randn(rows, columns)


@evaluated
def test_every_layout(prefer):
    wins = prefer("oneDNN")
    xs = [matrix(1, 6, False), matrix(3, 6, False), matrix(3, 6, True), torch.randn(20, 9)[:, 2:8]]
    ws = [matrix(6, 10, False), matrix(6, 10, True), matrix(6, 7, True), matrix(6, 1, True)]

    def function(xs, ws, bias):
        pairs = list(itertools.product(xs, ws))
        return [x @ w for x, w in pairs], [torch.addmm(bias[: w.shape[1]], x, w) for x, w in pairs]

    report = check(function, xs, ws, torch.randn(10))
    assert wins
    # The report speaks of the user's ops.
    assert report.fused == 0
    assert {each.op: each.calls for each in report.stayed} == {"aten.mm": 16, "aten.addmm": 16}


@evaluated
def test_training_sees_changed_weights(prefer):
    def gradients(function):
        y = function(x, w)
        return y, torch.autograd.grad(y.relu_().sum(), [x, w])

    def function(x, w):
        return F.linear(F.linear(x, w).tanh() @ w, w)

    wins = prefer("oneDNN")
    x, w = torch.randn(1, 6, requires_grad=True), torch.randn(8, 6, requires_grad=True)
    ours, _ = compiled(function)
    for _ in range(2):
        torch.testing.assert_close(gradients(ours), gradients(function))
        w.data.mul_(-0.5)  # this leaves no trace in the tensor's version
    assert wins


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_widened_product_is_rounded_once(dtype, prefer):
    wins = prefer("widened")
    operands = [torch.randint(-40, 40, shape).to(dtype) for shape in ((9, 300), (7, 300), (7,))]
    exact = F.linear(*(each.double() for each in operands))
    assert torch.equal(compiled(F.linear)[0](*operands), exact.to(dtype))
    assert wins


@evaluated
def test_other_products_are_left_alone(prefer):
    def function(x, n, z):
        scaled = torch.addmm(x[0], x, x, beta=2, alpha=3)
        return scaled, torch.addmm(x, x, x), x[:, :2] @ x[::2], x[:0] @ x, n @ n, z @ z

    wins = prefer("oneDNN")
    x = torch.randn(4, 4)
    check(function, x, (9 * x).long(), x * 1j)
    torch.use_deterministic_algorithms(True)
    try:
        check(lambda x: x @ x, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not wins


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_real_race(dtype):
    def function(x, w):
        with torch.autocast("cpu", dtype, enabled=dtype is torch.bfloat16):
            return F.linear(x, w)

    # Sums of these are exact in any order.
    x, w = torch.randint(2, (2, 512)).float(), torch.randint(2, (600, 512)).float()
    assert stayed([check(function, x, w)]) == {"aten.mm": "a matrix product"}


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Gives the winner if the named forms take these times, and the others a second."""

    def race(seconds, busy=False):
        monkeypatch.setattr(timing, "_seconds", lambda form, *_: seconds.get(form.name, 1))
        monkeypatch.setattr(time, "thread_time", (lambda: 0) if busy else time.perf_counter)
        return timing.Timer(DECODE_STEP.weight_bytes).fastest(DECODE_STEP).name

    monkeypatch.setattr(timing, "_UNDISTURBED", 1e-9)
    monkeypatch.setattr(fuser.settings, "cache_dir", lambda: tmp_path)
    return race


def test_the_winner_is_remembered(race):
    assert race({"oneDNN": 0.8}) == "oneDNN"
    assert race({"eager": 0.1}) == "oneDNN"


def test_a_near_tie_goes_to_eager(race):
    assert race({"oneDNN": 0.98}) == "eager"


def test_a_busy_machine_runs_the_race_on_one_thread_and_keeps_nothing(race):
    assert race({"oneDNN": 0.01}, busy=True) == "oneDNN"
    assert torch.get_num_threads() == 2
    assert race({"eager": 0.5}) == "eager"


@evaluated
def test_the_report_says_that_the_machine_was_busy(monkeypatch, tmp_path):
    monkeypatch.setattr(fuser.settings, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(timing, "_waiting", itertools.count(step=100).__next__)
    threads, seconds = set(), timing._seconds
    monkeypatch.setattr(
        timing, "_seconds", lambda *given: threads.add(torch.get_num_threads()) or seconds(*given)
    )
    report = check(torch.mm, torch.ones(2, 512), torch.ones(512, 600))
    assert "[2, 512] @ [512, 600] was timed on one thread" in str(report)
    assert threads == {1, 2}


@pytest.mark.parametrize("sizes", [(128, 768, 50257), (10**6, 2, 8), (1, 1, 10**9), (9999,) * 3])
def test_a_large_product_is_timed_on_a_part(sizes):
    part = timing._shrunk(forms.Product(torch.float32, *sizes, False, False, False))
    assert 0 < part.rows * part.depth * part.columns <= 1 << 29
    assert part.weight_bytes <= 1 << 24
