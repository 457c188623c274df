"""An op that updates an operand never changes what another reader sees."""

import contextlib

import numpy as np
import pytest

import fuser
from fuser import FusionDefinition
from fuser.errors import InputError
from tests.cuda.emulation import emulated

SIZE = 2**18


@pytest.fixture(params=["c", "cuda", "python"])
def target(request):
    with emulated() if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def accumulate(target):
    @fuser.custom_op
    def accumulate(ctx, total, x):
        ctx.require(total.shape[0] == x.shape[0], "the sizes differ.")
        return {"updated": total, "before": (total.dtype, total.shape)}

    @accumulate.register(target)
    def handler(ctx):
        if target == "python":
            (total, x), (updated, before) = ctx.operands, ctx.results
            before[...] = total
            updated += x
            return None
        loop = "begin; i < end" if target == "c" else "blockIdx.x; i == blockIdx.x"
        step = "before[i] = total[i]; updated[i] += x[i * x_strides[0]];"
        body = f"for (int64_t i = {loop}; i++) {{ {step} }}"
        return ctx.kernel(body, tasks=ctx.operands[0].shape[0], block=1)

    return accumulate


@pytest.fixture
def arrays(target):
    size = 40 if target == "cuda" else SIZE
    return np.arange(size, dtype=np.float32), np.arange(size, dtype=np.float32) % 7


def define(program):
    with FusionDefinition() as fd:
        for output in program(fd, fd.define_tensor([-1]), fd.define_tensor([-1])):
            fd.add_output(output)
    return fd


def check(fd, arrays, expected):
    for got, want in zip(fd.execute(list(arrays)), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def steps(fd, arrays):
    return [segment.kind.split()[-1] for segment in fd.inspect(list(arrays)).segments]


def test_other_readers_see_the_old_contents(accumulate, arrays):
    def program(fd, a, b):
        shared = fd.ops.segment_set(a * 2)
        first, second = accumulate(shared, b)[0], accumulate(shared, a)[0]
        return first - shared, second, shared, accumulate(a, b)[0] + a

    a, b = (array.copy() for array in arrays)
    check(define(program), arrays, [b, 3 * a, 2 * a, 2 * a + b])
    np.testing.assert_array_equal(arrays[0], a)


def test_the_call_itself_may_be_the_other_reader(accumulate, arrays):
    def program(fd, a, b):
        shared = a + b
        return [accumulate(shared, shared[::-1])[0]]

    total = arrays[0] + arrays[1]
    check(define(program), arrays, [total + total[::-1]])


def test_a_chain_with_no_other_reader_is_never_copied(accumulate, arrays):
    fd = define(lambda fd, a, b: [accumulate(accumulate(a * 2, b)[0], b)[0]])
    assert steps(fd, arrays) == ["pointwise", "call", "call"]
    check(fd, arrays, [2 * (arrays[0] + arrays[1])])


def test_the_updated_result_may_be_unused(accumulate, arrays):
    a = arrays[0].copy()
    check(define(lambda fd, a, b: [accumulate(a, b)[1]]), arrays, [a])
    np.testing.assert_array_equal(arrays[0], a)


def test_an_argument_is_updated_where_it_is_unless_that_could_be_seen(accumulate, arrays):
    def program(fd, a, b):
        updated, before = accumulate(a, b)
        fd.add_output(updated, alias_input=a)
        return [before]

    fd, (a, b) = define(program), arrays
    assert steps(fd, arrays) == ["call"]
    for total, x in [(a, b), (a, a[::-1]), (a[::2], b[::2]), (a, b)]:
        old, added = total.copy(), x.copy()
        check(fd, (total, x), [old])
        np.testing.assert_array_equal(total, old + added)
    a.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        fd.execute([a, b])


def test_a_later_reader_of_an_updated_argument(accumulate, arrays):
    def program(fd, a, b):
        updated = accumulate(a, b)[0]
        fd.add_output(updated, alias_input=a)
        return [updated - a]

    a, b = (array.copy() for array in arrays)
    check(define(program), arrays, [b])
    np.testing.assert_array_equal(arrays[0], a + b)


@pytest.mark.parametrize("turns", [0, 1, 4])
def test_an_op_in_a_loop_and_in_an_arm(accumulate, arrays, turns):
    def program(fd, first, x):
        def body(i, total, sums):
            updated, before = accumulate(total, x)
            again = fd.ops.cond(i == 2, lambda: accumulate(updated, first)[0], lambda: updated)
            return again, sums + before + total

        return fd.ops.for_loop(0, turns, body, [first, x])

    (first, x), kept = arrays, arrays[0].copy()
    total, sums = first.astype(float), x.astype(float)
    for i in range(turns):
        total, sums = total + x + first * (i == 2), sums + 2 * total
    check(define(program), arrays, [total, sums])
    np.testing.assert_array_equal(first, kept)
