"""A segment that repeats an earlier one takes its kernel, and no other segment does."""

import numpy as np
import pytest
from compiling import assert_close, define, numpy_softmax, randn, softmax

from fuser import DataType, FuserError, FusionDefinition
from fuser.codegen import placement
from fuser.executable import check_arguments
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.settings import Options
from fuser.targets import Cpu, Gpu
from tests.fuzz.generate import generate
from tests.fuzz.programs import run

TARGETS = [Cpu("avx2"), Gpu()]


@pytest.fixture(autouse=True)
def _unlimited_lines(monkeypatch):
    """Or the width of a name would decide which values get lines of their own."""
    monkeypatch.setattr(placement, "_LINE_WIDTH", 10**6)
    monkeypatch.setattr(placement, "_BOUND_WIDTH", 10**5)


def repeats(fd, inputs, target=TARGETS[0]):
    """Count the repeats, and check the plan against one in which every segment is compiled."""
    fusion = fusion_of(fd)
    arguments = check_arguments(fusion, inputs)
    shared, plain = (
        compile_fusion(fusion, arguments, target, Options(), share=share) for share in (True, False)
    )
    is_same = shared.plan == plain.plan  # pytest would take minutes to show the difference
    assert is_same
    return sum(kernel.counterparts is not None for kernel in shared.kernels)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_twice_over(seed):
    program = generate(seed)
    with FusionDefinition() as fd:
        for _ in range(2):
            run("\n".join(map(str, program.lines)), {"fd": fd})
    inputs = program.inputs(0) + program.inputs(0)
    inputs += [0] * (len(fusion_of(fd).inputs) - len(inputs))  # the random state
    assert repeats(fd, inputs, TARGETS[seed % 2])


def layers(ops, x, *weights):
    for w in weights:
        x = ops.matmul(x, w)
        x = softmax(ops, x - ops.sum(x, [0], keepdim=True))
    return x


@pytest.mark.parametrize("target", TARGETS)
def test_layers_of_different_widths(target):
    widths = [5, 3, 70, 9, 200]
    inputs = [randn(40, 5), *map(randn, widths, widths[1:])]
    assert repeats(define(layers, *inputs), inputs, target) == 5  # the last writes a result


def test_each_layer_runs_on_its_own_sizes():
    widths = [5, 3, 70, 9, 200]
    x, *weights = inputs = [randn(40, 5), *map(randn, widths, widths[1:])]
    x = x.astype(float)
    for w in weights:
        x = x @ w
        x = numpy_softmax(x - x.sum(0, keepdims=True))
    assert_close(define(layers, *inputs).execute(inputs)[0], x, 1e-3)


X = randn(6, 6)
NEAR_MISSES = {
    "zero's sign": (lambda o, a, b: a * 0.0, lambda o, a, b: a * -0.0),
    "op": (lambda o, a, b: a + b, lambda o, a, b: a - b),
    "operands' order": (lambda o, a, b: a * b - a, lambda o, a, b: a * b - b),
    "one operand twice": (lambda o, a, b: a * b, lambda o, a, b: a * a),
    "axis": (lambda o, a, b: o.sum(a, [0]), lambda o, a, b: o.sum(a, [1])),
    "scan's axis": (lambda o, a, b: o.cumsum(a, 0), lambda o, a, b: o.cumsum(a, 1)),
    "start": (lambda o, a, b: -a[1:4], lambda o, a, b: -a[2:5]),
    "pad's side": (lambda o, a, b: o.pad(a, [1, 0]), lambda o, a, b: o.pad(a, [0, 1])),
    "which size": (lambda o, a, b: a * a.size(0), lambda o, a, b: a * a.size(1)),
    "permutation": (lambda o, a, b: a + b, lambda o, a, b: a + o.permute(b, [1, 0])),
    "dtype": (
        lambda o, a, b: o.cast(a, DataType.Half),
        lambda o, a, b: o.cast(a, DataType.BFloat16),
    ),
}


def side_by_side(first, second, *inputs):
    def program(ops, a, b, c, d):
        return first(ops, a, b), second(ops, c, d)

    return repeats(define(program, *inputs), inputs)


@pytest.mark.parametrize("difference", NEAR_MISSES)
def test_a_near_miss_is_no_repeat(difference):
    first, second = NEAR_MISSES[difference]
    assert side_by_side(first, first, X, X, X, X) == 1
    assert side_by_side(first, second, X, X, X, X) == 0


@pytest.mark.parametrize("other", [X.T, X[::-1], randn(6, 12)[:, ::2], X[:1]])
def test_another_layout_is_no_repeat(other):
    add = NEAR_MISSES["op"][0]
    assert side_by_side(add, add, X, X, X, other) == 0


@pytest.mark.parametrize(
    ("proven", "unproven"),
    [
        (lambda o, a, b: a - o.max(a), lambda o, a, b: a - o.max(b)),
        (lambda o, a, b: a * a * -o.sum(o.abs(b)), lambda o, a, b: a * a * -o.sum(-b)),
    ],
)
def test_a_proof_from_outside_a_kernel_does_not_pass_to_its_repeat(proven, unproven):
    def program(ops, a, b, c, d):
        return ops.exp(proven(ops, a, b)), ops.exp(unproven(ops, c, d))

    large, one = np.float32([70, 8.5, -3]), np.float32([1, 0])
    inputs = [large, one, large, one]
    fd = define(program, *inputs)
    repeats(fd, inputs)
    with np.errstate(over="ignore"):
        expected = np.exp(unproven(np, large, one))
    np.testing.assert_allclose(fd.execute(inputs)[1], expected, rtol=1e-6)


def test_a_repeat_has_its_own_numbers():
    with FusionDefinition() as fd:
        for _ in range(3):
            x = fd.define_tensor([-1], dtype=DataType.ComplexDouble)
            fd.add_output(x * fd.define_scalar(dtype=DataType.ComplexDouble))
    inputs = [np.arange(3) + 1j, 2 + 3j, np.arange(9) - 2j, 4 - 5j, np.arange(2) + 0j, 7j]
    assert repeats(fd, inputs) == 2
    for result, x, factor in zip(fd.execute(inputs), inputs[::2], inputs[1::2], strict=True):
        np.testing.assert_array_equal(result, x * factor)


@pytest.mark.parametrize("target", TARGETS)
def test_the_pieces_of_a_long_cat_share_a_kernel(target):
    pieces = [randn(3, width) for width in range(2, 12)]
    fd = define(lambda ops, *tensors: ops.cat(tensors, 1), *pieces)
    assert repeats(fd, pieces, target) >= 8
    np.testing.assert_array_equal(fd.execute(pieces)[0], np.hstack(pieces))


def test_a_bad_index_names_its_own_line():
    def program(ops, a, i, b, j):
        first = ops.index_select(a, i, 0)
        return first, ops.index_select(b, j, 0)

    good = np.array([1, 2])
    fd = define(program, X, good, X, good)
    with pytest.raises(FuserError, match=f"py:{program.__code__.co_firstlineno + 2}: index_select"):
        fd.execute([X, good, X, good + 9])


def test_a_repeat_on_a_gpu_may_need_wider_indices():
    large = np.broadcast_to(np.float32(1), 2**32)
    small = large[:9]
    fd = define(lambda ops, *tensors: tuple(-x for x in tensors), small, small, small)
    assert repeats(fd, [small, large, large], Gpu()) == 1
