"""Jitted functions in `inspect`, in bundles and on torch's tensors."""

import json
import pickle

import numpy as np
import pytest

import fuser
from tests.export.bundles import build
from tests.jit.against_numpy import assert_same, random

WEIGHTS = np.array([0.25, 0.5, 0.25])


def smooth(u, steps, rate, edge="fixed"):
    for turn in range(steps):  # noqa: B007
        mean = WEIGHTS[0] * u[:-2] + WEIGHTS[1] * u[1:-1] + WEIGHTS[2] * u[2:]
        change = np.sqrt(rate) * (mean - u[1:-1])
        u[1:-1] += change
        if edge == "fixed" and abs(change).max() < 1 / len(u) ** 2:
            break
    return u * 2, turn


def spectrum(x):
    x *= 2
    for k in range(100):
        x = np.fft.fft(x * k + 1).real
    return np.tanh(x) + 1


def test_inspect_shows_the_whole_function():
    x, first = random(8), spectrum.__code__.co_firstlineno
    with np.errstate(all="ignore"):
        report = fuser.jit(spectrum).inspect(x)
    assert_same(x, random(8))
    (loop,) = (each for each in report.stretches if each.is_loop)
    assert loop.line == first + 2
    assert "`fft` runs in Python" in loop.cause
    assert "tanh" in report.pieces[-1].kernels[0].source
    assert "this loop stays in Python" in str(report)
    assert "this loop stays in Python" in report.to_html()
    assert len(json.loads(report.to_json())["pieces"]) == len(report.pieces)


def test_inspect_says_why_nothing_compiled():
    report = fuser.jit(lambda x: np.linalg.inv(x)).inspect(np.eye(2))
    assert not report.kernels
    assert "`inv` runs in Python" in str(report)
    assert "`inv` runs in Python" in report.to_html()


def test_a_bundle_holds_a_function_that_compiles_whole(tmp_path):
    fuser.export(
        {"smooth": fuser.jit(smooth)}, tmp_path, examples={"smooth": [[random(9), 3, 0.5]]}
    )
    bundled = fuser.load(build(tmp_path))["smooth"]
    for size, steps, rate in (9, 3, 0.5), (14, 500, 0.9):
        ours, theirs = random(size), random(size)
        doubled, turn = bundled.execute([ours, steps, rate])
        assert_same([doubled, int(turn), ours], [*smooth(theirs, steps, rate), theirs])


def test_export_names_what_keeps_a_function_from_compiling(tmp_path):
    with pytest.raises(fuser.FuserError, match=r"test_jit_tools.py:\d+: `fft` runs in Python"):
        fuser.export({"f": fuser.jit(spectrum)}, tmp_path, examples={"f": [[random(8)]]})
    with pytest.raises(fuser.FuserError, match="Give the arguments of a call"):
        fuser.export({"f": fuser.jit(smooth)}, tmp_path)


def test_strictness_survives_pickling():
    with pytest.raises(fuser.FuserError, match="stays in Python"):
        pickle.loads(pickle.dumps(fuser.jit(spectrum, strict=True)))(random(8))


def test_a_write_to_a_tensor_reaches_it_and_autograd():
    torch = pytest.importorskip("torch")
    weight, x = torch.ones(9, dtype=torch.float64, requires_grad=True), torch.tensor(random(9))
    loss = (weight * x).sum()
    total = fuser.jit(lambda x: np.linalg.svd(x[None] * 2 + 1)[1])
    assert isinstance(total(x), torch.Tensor)
    loss.backward(retain_graph=True)
    expected = random(9)
    assert_same(fuser.jit(smooth)(x, 2, 0.5)[0].numpy(), smooth(expected, 2, 0.5)[0])
    assert_same(x.numpy(), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
