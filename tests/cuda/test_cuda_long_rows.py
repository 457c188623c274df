"""Rows in shared memory, in clusters and in chunks, and long scans and scatters, emulated."""

import ml_dtypes
import numpy as np
import pytest

from fuser import FusionDefinition
from fuser.targets import Gpu
from fuser.tools.workloads import WORKLOADS
from tests.compiler.compiling import assert_close, define, numpy_softmax, randn, softmax
from tests.cuda.emulation import emulated
from tests.cuda.test_cuda_schedules import functions, run

# Small devices, with and without clusters, on which modest rows are long.
CRAMPED = Gpu(multiprocessors=4, shared_bytes=12 << 10)
AMPERE = Gpu(80, multiprocessors=4, shared_bytes=12 << 10)


def shifted(array, elements):
    """A copy that starts this many elements past an aligned address."""
    memory = np.empty(array.size + elements, array.dtype)
    memory[elements:] = array.reshape(-1)
    return memory[elements:].reshape(array.shape)


def test_a_row_takes_part_of_a_warp_a_block_or_a_cluster():
    device = run("softmax", [(2, n) for n in (3, 17, 128, 513, 4096, 16384)] + [(1, 262144)])
    shapes = [(blocks, block) for _, (blocks, block, _), _ in device.launches]
    assert shapes[:4] == [(1, (1, 128)), (1, (8, 16)), (1, (32, 4)), (2, (160, 1))]
    assert shapes[4:] == [(2, (512, 1)), (8, (512, 1)), (16, (512, 1))]
    assert set(functions(device)) == {"rows_held", "rows_held_ragged"}
    assert len(device.sources) == 1


@pytest.mark.parametrize(
    ("name", "past_a_cluster"),
    [
        ("softmax", ["pass1_chunks", "pass2_chunks"]),
        ("layer_norm", ["pass1_chunks", "pass2_chunks", "pass3_chunks"]),
        ("rms_norm_backward", ["rows", "combine_0"]),
    ],
)
def test_a_row_past_a_block_and_past_a_cluster(name, past_a_cluster):
    device = run(name, [(3, 5000), (3, 5003), (2, 20001)], CRAMPED)
    names = [name for name in functions(device)[: -len(past_a_cluster)] if "rows" in name]
    assert names == ["rows_held", "rows_held_ragged"]
    assert functions(device)[-len(past_a_cluster) :] == past_a_cluster


def test_without_clusters_a_long_row_goes_in_chunks():
    device = run("softmax", [(3, 2001), (3, 5003)], AMPERE)
    assert functions(device) == ["rows_held_ragged", "pass1_chunks", "pass2_chunks"]


def test_rows_of_several_axes_in_a_cluster_and_in_chunks():
    device = run("batch_norm_first", [(9, 2, 20, 20), (9, 2, 19, 21), (31, 2, 27, 27)], CRAMPED)
    assert functions(device)[:3] == ["rows_held", "rows_held_ragged", "pass1_chunks"]


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm_bf16", "cumsum", "row_sum", "column_sum"])
def test_no_bit_depends_on_where_the_arrays_lie(name):
    workload = WORKLOADS[name]
    with emulated(CRAMPED) as device:
        fd = workload.define()
        for shape in [(40, 72), (40, 77), (2, 4504)]:
            inputs = workload.make_inputs(shape)
            results = {fd.execute([shifted(x, n) for x in inputs])[0].tobytes() for n in range(3)}
            assert len(results) == 1
    assert any(name.endswith("_ragged") for name in functions(device))


def test_a_costly_value_is_kept_beside_the_row():
    def program(ops, x):
        y = ops.asinh(x)
        return y - ops.sum(y, [1], keepdim=True) / x.size(1)

    with emulated(CRAMPED) as device:
        fd = define(program, randn(2, 2))
        for x in (randn(9, 37), randn(2, 3001)):
            y = np.arcsinh(x.astype(float))
            assert_close(fd.execute([x])[0], y - y.mean(1, keepdims=True))
    (source,) = device.sources.values()
    assert source.partition("rows_held(")[2].partition("\n}")[0].count("asinh") == 1


def awkward_rows(length):
    x = np.tile(np.linspace(-3, 3, length, dtype=np.float32), (10, 1))
    x[1] *= 1e4
    x[2] = x[2] * 1e-3 + 1e3
    x[3, : length * 3 // 4] = -np.inf
    x[4] = -np.inf
    x[5, length // 2] = np.inf
    x[6, 0] = np.nan
    x[7] = np.finfo(np.float32).min
    x[8, [1, -2]] = np.finfo(np.float32).max
    x[9] = -12
    x[9, -1] = 0
    return x


def log_sum_exp(ops, x):
    top = ops.max(x, [1], keepdim=True)
    top = ops.where(ops.isinf(top), 0.0, top)
    return ops.log(ops.sum(ops.exp2((x - top) * 0.5), [1], keepdim=True)) + top


@pytest.mark.parametrize("length", [37, 40001])
def test_a_sum_runs_beside_its_maximum_whatever_the_values(length):
    x = awkward_rows(length)
    with emulated(Gpu(multiprocessors=8, shared_bytes=12 << 10)) as device:
        (y,), (total,) = (define(program, x).execute([x]) for program in (softmax, log_sum_exp))
    passes = (
        ["rows_held_ragged", "rows_ragged"],
        ["pass1_chunks", "pass2_chunks", "chunks", "combine"],
    )
    assert functions(device) == passes[length > 37]
    with np.errstate(all="ignore"):
        top = x.max(1, keepdims=True)
        # The difference is the user's own, in float32.
        np.testing.assert_allclose(y, numpy_softmax((x - top).astype(float)), 2e-6, 1e-44)
        top = np.where(np.isinf(top), 0, top).astype(float)
        expected = np.log(np.exp2((x - top) * 0.5).sum(1, keepdims=True)) + top
    np.testing.assert_allclose(total, expected, 1e-6)


@pytest.mark.parametrize(
    "shift",
    [
        lambda ops, x, w: ops.max(w, [1], keepdim=True),
        lambda ops, x, w: ops.min(x, [1], keepdim=True),
        lambda ops, x, w: ops.where(ops.sum(w, [1], True) > 0, 0.0, ops.max(x, [1], True)),
    ],
)
def test_another_shift_waits_for_its_pass(shift):
    x = randn(3, 50)
    fd = define(lambda ops, x, w: ops.sum(ops.exp(x - shift(ops, x, w)), [1]), x, x)
    assert "reference" not in fd.inspect([x, x], "cuda").kernels[0].source


@pytest.mark.parametrize(("dim", "shape"), [(1, (2, 40003)), (0, (3001, 5))])
def test_a_long_scan_of_a_scan_goes_in_chunks(dim, shape):
    def program(ops, x, n):
        return ops.cumsum(x, dim), ops.cumsum(ops.cumsum(n, dim) * x.size(0), dim)

    x = np.full(shape, 0.1, np.float32) + randn(*shape) / 100
    n = (randn(*shape) * 9).astype(np.int64)
    with emulated() as device:
        running, twice = define(program, x, n).execute([x, n])
    np.testing.assert_allclose(running, x.cumsum(dim, dtype=float), 4e-7)
    np.testing.assert_array_equal(twice, (n.cumsum(dim) * len(x)).cumsum(dim))
    assert sorted(functions(device)) == ["chunks", "chunks", "chunks_2", *["scan_chunks"] * 2]


def test_the_stages_of_a_scan_agree_on_their_chunks_whatever_the_strides():
    x = np.round(randn(3, 20004))[:, :20001]
    with emulated() as device:
        (y,) = define(lambda ops, x: ops.cumsum(x, 1), x).execute([x])
    np.testing.assert_array_equal(y, x.cumsum(1, dtype=float))
    assert functions(device) == ["chunks", "scan_chunks"]


def scatter_add(ops, base, index, values):
    return ops.index_put_accumulate(base, index, values)


def added(base, index, values):
    total = base.astype(np.clongdouble if base.dtype.kind == "c" else np.longdouble)
    with np.errstate(all="ignore"):
        np.add.at(total, index, values.astype(total.dtype))
    return total


INDEX = np.random.default_rng(0).integers(0, 40, 3000)


def test_of_many_updates_the_last_wins():
    base, values = randn(50), randn(3000, seed=1)
    expected = base.copy()
    for place, value in zip(INDEX, values, strict=True):
        expected[place] = value
    with emulated() as device:
        fd = define(lambda ops, *given: ops.scatter(*given, 0), base, INDEX, values)
        np.testing.assert_array_equal(fd.execute([base, INDEX, values])[0], expected)
    assert functions(device)[1:4] == ["updates_clear", "updates_weigh", "updates_scatter"]


def test_many_integer_updates_wrap():
    base, values = np.arange(50, dtype=np.int8), (randn(3000) * 40).astype(np.int8)
    with emulated() as device:
        (y,) = define(scatter_add, base, INDEX, values).execute([base, INDEX, values])
    np.add.at(base, INDEX, values)
    np.testing.assert_array_equal(y, base)
    assert "updates_tally" in functions(device)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64, np.complex64])
def test_many_float_updates_are_rounded_once(dtype):
    limits = ml_dtypes.finfo(dtype)
    scales = np.exp2(np.linspace(limits.minexp - 4, limits.maxexp - 12, 40))
    values = (
        abs(randn(3000, dtype=float)) * scales[INDEX] * (1 - 2j if dtype is np.complex64 else 1)
    )
    values, base = values.astype(dtype), np.full(50, -0.0, dtype)
    for place, specials in enumerate([[np.inf], [-np.inf] * 2, [np.inf, -np.inf], [np.nan]], 10):
        values[np.flatnonzero(place == INDEX)[: len(specials)]] = specials
    values[INDEX == 20], values[INDEX == 21] = -0.0, 0.0
    with emulated() as device:
        (y,) = define(scatter_add, base, INDEX, values).execute([base, INDEX, values])
    wide = y.astype(complex if dtype is np.complex64 else float)
    expected = added(base.astype(wide.dtype), INDEX, values.astype(wide.dtype))
    for ours, theirs in [(wide.real, expected.real), (wide.imag, expected.imag)]:
        np.testing.assert_allclose(
            ours, theirs, float(limits.eps), float(limits.smallest_subnormal)
        )
    assert np.signbit(wide.real[[20, 21, 45]]).tolist() == [True, False, True]
    assert "updates_tally" in functions(device)


def test_threads_share_a_line_of_updates_by_their_targets():
    base, index, values = randn(40, 3), INDEX[:300], randn(300, 3, seed=1)
    with emulated() as device:
        (y,) = define(scatter_add, base, index, values).execute([base, index, values])
    np.add.at(base, index, values)
    np.testing.assert_array_equal(y, base)
    assert functions(device)[-1] == "updates" and "owner" in "".join(device.sources.values())


@pytest.mark.parametrize("shape", [(2, 20004), (3, 40), (301, 12)])
@pytest.mark.parametrize("padding", [0, 1])
def test_spare_threads_keep_out_of_a_fixed_size_that_is_whole_vectors(shape, padding):
    x = np.round(randn(shape[0], shape[1] + padding))[:, : shape[1]]
    programs = [
        (lambda ops, x: ops.cumsum(x, 1), x.cumsum(1, dtype=float)),
        (lambda ops, x: ops.sum(x, [0]), x.sum(0, dtype=float)),
        (lambda ops, x: x + 1, x + 1),
    ]
    for program, expected in programs:
        with emulated():
            with FusionDefinition() as fd:
                fd.add_output(program(fd.ops, fd.define_tensor(shape)))
            np.testing.assert_array_equal(fd.execute([x])[0], expected)
