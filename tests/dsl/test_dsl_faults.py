"""Kinds of fault that fusion compilers have shipped, each with its right answer."""

import numpy as np
import pytest
from dsl_programs import assert_close, assert_equal, counting, define, normal, run

from fuser import DataType, FusionDefinition
from fuser.errors import InputError

f16, f32 = np.float16, np.float32


@pytest.mark.parametrize("contiguity", [False, [None, None]])
def test_stride_zero_input_counts_at_full_size(contiguity):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([-1, -1], contiguity), [0]))
    assert_equal(fd.execute([np.broadcast_to(f32(1), (2, 3))]), [[2, 2, 2]])


def test_size_one_known_only_at_run_time_broadcasts():
    def program(ops, x, a, b, c):
        return ops.broadcast_in_dim(ops.reshape(x, [a, b, c]), [3, 4, 5], [0, 1, 2])

    x = counting(3, 4)
    assert_equal(run(program, x, 3, 4, 1), [np.broadcast_to(x[..., None], (3, 4, 5))])


def test_both_operands_broadcast():
    fd = define(lambda ops, a, b: a - b, counting(1, 2), counting(2, 1))
    for n in (2, 4):
        a, b = counting(1, n), counting(n, 1) * 10
        assert_equal(fd.execute([a, b]), [a - b])


@pytest.mark.parametrize("static", [False, True])
def test_empty_tensor_in_a_reduction(static):
    x = np.empty((3, 4, 0, 5), f32)
    got = run(lambda ops, x: (ops.sum(x, [1]), ops.sum(x, [2])), x, static=static)
    assert_equal(got, [np.empty((3, 0, 5)), np.zeros((3, 4, 5))])


@pytest.mark.parametrize("static", [False, True])
def test_empty_piece_in_a_cat(static):
    a, b = counting(2, 3), np.empty((2, 0), f32)
    assert_equal(run(lambda ops, a, b: ops.cat([a, b], -1), a, b, static=static), [a])


def test_in_place_update_does_not_race_with_its_readers():
    with FusionDefinition() as fd:
        s, x = fd.define_tensor([1], True), fd.define_tensor([-1], True)
        t = s + 1
        fd.add_output(t, s)
        fd.add_output(x + t)
    state = np.zeros(1, f32)
    (y,) = fd.execute([state, np.zeros(2**22, f32)])
    assert (y == 1).all() and state[0] == 1


@pytest.mark.parametrize("n", [5, 2**20])
def test_in_place_reversal(n):
    with FusionDefinition() as fd:
        a = fd.define_tensor([-1], True, DataType.Int)
        fd.add_output(a[::-1], a)
    array = np.arange(n)
    assert fd.execute([array]) == []
    assert_equal([array], [np.arange(n)[::-1]])


def test_a_removed_no_op_does_not_alias_its_input():
    def program(ops, x):
        same = ops.cast(x, DataType.Float), ops.pad(x, [0, 0]), ops.squeeze(x, []), ops.cat([x])
        return x * 1.0, x + 0, ops.set(x), ops.clamp(x, None, None), *same

    x = counting(8)
    outputs = run(program, x)
    assert_equal(outputs, [x] * 8)
    arrays = [x, *outputs]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_offsets_past_two_to_the_31():
    # Untouched zero pages take no memory.
    x = np.zeros(2**31 + 8, np.uint8)
    x[-1] = 7
    assert_equal(run(lambda ops, x: ops.max(x), x), [7])


def test_tail_lanes_stay_out_of_a_reduction():
    high, low = np.arange(5, 135, dtype=np.uint8), (-5 - np.arange(130) % 100).astype(np.int8)
    fd = define(lambda ops, a, b: (ops.min(a), ops.max(b)), high, low)
    for n in range(1, 131):
        assert_equal(fd.execute([high[:n], low[:n]]), [5, -5])


def test_nan_wins_max_and_argmax_in_body_and_tail():
    def program(ops, x):
        return ops.max(x), ops.argmax(x), ops.min(x), ops.argmin(x)

    fd = define(program, counting(3))
    for n in (3, 8, 67):
        for place in range(n):
            x = counting(n)
            x[place] = np.nan
            assert_equal(fd.execute([x]), [np.nan, place, np.nan, place])


def test_recomputation_does_not_contract_to_fma():
    def program(ops, x):
        scaled = x * 1.7e14
        e = ops.exp(scaled - ops.max(scaled, [0], keepdim=True))
        return e / ops.sum(e, [0], keepdim=True)

    assert_equal(run(program, f32([0.1, 0.2, 0.3])), [[0, 0, 1]])


def test_variance_does_not_cancel():
    x = np.tile(f32([99999, 100001]), 500)
    assert_close(run(lambda ops, x: ops.var(x, [0], correction=0), x), [1], 1e-6)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_sum_does_not_drift(dim):
    x = np.full((10**6, 2) if dim == 0 else (2, 10**6), 1 / 255, f32)
    assert_close(run(lambda ops, x: ops.sum(x, [dim]), x), [[3921.569] * 2], 1e-6)


def test_half_accumulates_in_float():
    fd = define(lambda ops, x: ops.mean(x), np.ones(4, f16))
    assert_equal(fd.execute([np.full(4, 60000, f16)]), [60000])
    assert_equal(fd.execute([np.ones(70_000, f16)]), [1])
    assert_equal(run(lambda ops, x: ops.sum(x), np.ones(4096, f16)), [4096])


def test_a_narrowing_cast_is_kept():
    x = f32([1 / 7, 2049, 65536])
    got = run(lambda ops, x: ops.cast(ops.cast(x, DataType.Half), DataType.Float), x)
    assert_equal(got, [[0.142822265625, 2048, np.inf]])


def test_erf_is_accurate_near_zero():
    fd = define(lambda ops, x: ops.erf(x), counting(3))
    for n in (3, 8, 64):
        np.testing.assert_allclose(fd.execute([np.full(n, 1e-7, f32)])[0], 1.128379e-7, rtol=1e-6)


def test_remainder_and_floor_division_follow_python():
    x = np.array([-135, 135])
    got = run(lambda ops, x: (ops.remainder(x, 360), x // 360, ops.mod(x, 360), ops.div(x, 360)), x)
    assert_equal(got, [[225, 135], [-1, 0], [-135, 135], [0, 0]])


def test_integer_division_never_traps():
    a, b = np.int32([-(2**31), 7, 0]), np.int32([-1, 0, 0])
    got = run(lambda ops, a, b: (a // b, ops.div(a, b), ops.mod(a, b), ops.remainder(a, b)), a, b)
    assert_equal(got, [[-(2**31), 0, 0]] * 2 + [[0, 0, 0]] * 2)


def test_zero_times_nan_is_nan():
    got = run(lambda ops, a, b: ops.mean(a) + 0 * ops.mean(b), f32([1, 1]), f32([1, np.nan]))
    assert_equal(got, [np.nan])


def test_alpha_scales_the_second_operand():
    got = run(lambda ops, a, b: ops.sub_alpha(a, b, 10), f32([1, 2]), f32([3, 4]))
    assert_equal(got, [[-29, -38]])


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 2, 3, 37), (2, 1, 3, 37)),
        ((2, 2, 3, 37), (2, 2, 3, 1)),
        ((2, 2, 3, 37), (37,)),
        ((2, 1, 3, 1), (1, 2, 1, 37)),
        ((5, 37), ()),
    ],
)
def test_alpha_under_every_broadcast_in_either_order(shapes):
    def program(ops, a, b, alpha):
        return ops.add_alpha(a, b, alpha), ops.sub_alpha(b, a, alpha)

    a, b = normal(*shapes[0]), normal(*shapes[1])
    assert_equal(run(program, a, b, 10.0), [a + b * f32(10), b - a * f32(10)])


def test_argmax_follows_logical_order_not_memory_order():
    x = np.asfortranarray(f32([[0, 5, 0], [5, 0, 5]]))
    assert_equal(run(lambda ops, x: (ops.argmax(x), ops.argmax(x, 1)), x), [1, [1, 0]])


def test_narrow_integers_wrap_at_each_step():
    x = np.uint8([200, 100, 255])
    got = run(lambda ops, x: ((x + x) // 2, (x * x) > 100, ~x >> 1), x)
    assert_equal(got, [(x + x) // 2, (x * x) > 100, ~x >> 1])


def test_float_floor_division_is_not_floor_of_the_quotient():
    a, b = np.array([1.0, -1.0, 5.5]), np.array([0.1, np.inf, -2.0])
    assert_equal(run(lambda ops, a, b: a // b, a, b), [[9, -1, -3]])


def test_a_pad_value_does_not_cross_an_op():
    x = f32([0, 0])
    got = run(lambda ops, x: (ops.pad(ops.exp(x), [1, 1]), ops.exp(ops.pad(x, [1, 1]))), x)
    assert_equal(got, [[0, 1, 1, 0], [1, 1, 1, 1]])


def test_signed_zeros():
    x = f32([0.0, -0.0])
    got = run(lambda ops, x: (x + 0.0, x + -0.0, -x, 0.0 - x, x * 0.0), x)
    want = [x + f32(0.0), x + f32(-0.0), -x, f32(0) - x, x * f32(0)]
    assert_equal(np.signbit(got), np.signbit(want))


def test_permuted_strides_with_gaps_and_an_odd_address():
    x = counting(6, 5, 41)[1::2, :, 1:38].transpose(2, 0, 1)
    assert_equal(run(lambda ops, x: ops.reshape(x, [-1])[3:] + 1, x), [x.reshape(-1)[3:] + 1])


@pytest.mark.parametrize(
    "rest",
    [
        lambda ops, take, x: take(x)[:1] * 2,
        lambda ops, take, x: take(ops.full([5], 1.0, DataType.Float)),
        lambda ops, take, x: take(x[:1]),
        lambda ops, take, x: ops.pad(take(x), [1, -1]),
        lambda ops, take, x: [take(x), x + 1][1],
    ],
)
def test_a_bad_index_fails_the_call_though_nothing_needs_its_value(rest):
    with FusionDefinition() as fd:
        x, index = fd.define_tensor([-1]), fd.define_tensor([-1], dtype=DataType.Int)
        fd.add_output(rest(fd.ops, lambda source: fd.ops.index_select(source, index, 0), x))
    values = np.arange(5, dtype=np.float32)
    fd.validate([values, np.array([0, 0])])
    with pytest.raises(InputError, match="index_select got an index out of range"):
        fd.execute([values, np.array([0, 5])])


def test_equal_values_have_no_variance():
    with FusionDefinition() as fd:
        for each in fd.ops.var_mean(fd.define_tensor([-1, -1]), [1]):
            fd.add_output(each)
    levels = np.array([1000.1, 0.3, -7e9, np.inf], np.float32)
    variance, mean = fd.execute([np.repeat(levels, 24).reshape(4, 24)])
    np.testing.assert_array_equal(variance, [0, 0, 0, np.nan])
    np.testing.assert_array_equal(mean, levels)
