"""Random ops: their statistics, and what their values depend on."""

import numpy as np
import pytest
from dsl_programs import assert_equal, counting, define, normal, run

import fuser
from fuser import DataType, FusionDefinition
from fuser.errors import InputError

COUNT = 100_000


@pytest.fixture(scope="module")
def implicit():
    return define(lambda ops, n: ops.uniform(0, 1, [n]), 1)


@pytest.fixture(scope="module")
def explicit():
    return define(lambda ops, n, s, k: ops.uniform(0, 1, [n], rng_seed=s, rng_offset=k), 1, 1, 1)


def test_statistics():
    def program(ops, n):
        return ops.uniform(2, 5, [n]), ops.normal(1, 3, [n], dtype=DataType.Double)

    fuser.manual_seed(0)
    flat, bell = run(program, COUNT)
    assert flat.min() >= 2 and flat.max() < 5
    got = [flat.mean(), flat.var(), bell.mean(), bell.std(), np.corrcoef(flat, bell)[0, 1]]
    np.testing.assert_allclose(got, [3.5, 0.75, 1, 3, 0], atol=0.04)


@pytest.mark.parametrize("dtype", [DataType.Half, DataType.BFloat16])
def test_the_upper_bound_stays_excluded_in_16_bits(dtype):
    def program(ops, n):
        spread = ops.uniform(1, 2, [n], dtype=dtype)
        return spread, ops.rand_like(spread)

    spread, unit = run(program, COUNT)
    assert (spread.min(), spread.max() < 2, unit.max() < 1) == (1, True, True)


def test_values_depend_on_the_logical_index_alone(explicit):
    def program(ops, x):
        drawn = ops.rand_like(x, rng_seed=7, rng_offset=3)
        return ops.stride_order(drawn, [0, 1]), drawn[1:, ::2]

    want = explicit.execute([35, 7, 3])[0].reshape(5, 7)
    assert_equal(run(program, counting(7, 5).T), [want, want[1:, ::2]])


def test_run_k_after_seeding_has_offset_k(implicit, explicit):
    torch = pytest.importorskip("torch")
    for seed_with in (fuser.manual_seed, torch.manual_seed, fuser.manual_seed, torch.manual_seed):
        for _ in range(2):
            seed_with(11)
            for offset in range(3):
                assert_equal(implicit.execute([9]), explicit.execute([9, 11, offset]))


def test_restoring_pytorchs_generator_repeats_a_run(implicit):
    torch = pytest.importorskip("torch")
    torch.manual_seed(5)
    torch.rand(10_001)
    state = torch.get_rng_state()
    first, second = implicit.execute([9]), implicit.execute([9])
    assert not np.array_equal(first, second)
    torch.set_rng_state(state)
    assert_equal(implicit.execute([9]) + implicit.execute([9]), first + second)


def test_inputs_may_follow_random_ops():
    with FusionDefinition() as fd:
        a, b = fd.ops.uniform(0, 1, [4]), fd.ops.uniform(0, 1, [4])
        x = fd.define_tensor([-1])
        fd.add_output(a + x)
        fd.add_output(b + x)
    draws = [*fd.validate([counting(4)]), *fd.execute([counting(4)])]
    assert len({array.tobytes() for array in draws}) == 4
    with pytest.raises(InputError, match="takes 1 argument, but got 0"):
        fd.execute([])


def test_attention_dropout_can_be_replayed_from_its_state():
    def program(ops, q, v):
        output, _, seed, offset = ops.sdpfa_fwd(q, q, v, dropout_p=0.25)
        return output, seed, offset

    q, v = 0 * normal(1, 1, 8, 2), np.eye(8, dtype=np.float32)[None, None]
    weights, seed, offset = run(program, q, v)
    replay = define(lambda ops, s, k: ops.uniform(0, 1, [8, 8], rng_seed=s, rng_offset=k), 1, 1)
    (drawn,) = replay.execute([int(seed), int(offset)])
    np.testing.assert_allclose(weights[0, 0], (drawn >= 0.25) / 8 / 0.75, rtol=1e-6)
