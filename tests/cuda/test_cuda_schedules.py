"""Each kind of GPU schedule under the emulator, at the sizes where its launch shape changes."""

import numpy as np
import pytest

from fuser import DataType, settings
from fuser.arguments import TensorInfo
from fuser.frontends.dsl.definition import fusion_of
from fuser.lowering import index_width
from fuser.pipeline import compile_fusion
from fuser.runtime.building import nvrtc
from fuser.runtime.loading import loader
from fuser.targets import Gpu
from fuser.tools.workloads import WORKLOADS
from tests.compiler.compiling import assert_close, define, numpy_softmax, randn, softmax
from tests.cuda.emulation import emulated
from tests.fuzz.compare import check
from tests.fuzz.generate import generate

# So small that every grid is too short for its tasks, and every chunk has several blocks.
TINY = Gpu(multiprocessors=1, max_grid=3)
SHAPES = {
    "rc": [(1, 1), (131, 3), (37, 17), (19, 64), (9, 1001), (2, 8192), (2, 8195)],
    "bhsd": [(1, 1, 1, 2), (2, 2, 3, 5), (2, 3, 5, 70)],
    "nchw": [(1, 8, 1, 2), (3, 40, 9, 7)],
    "bhs": [(1, 1, 1), (2, 3, 37)],
}


def run(name, shapes, target=Gpu()):  # noqa: B008
    """Check a workload against float64, and give the device."""
    workload = WORKLOADS[name]
    with emulated(target) as device:
        fd = workload.define()
        for shape in shapes:
            inputs = workload.make_inputs(shape)
            for output, expected in zip(
                fd.execute(inputs), workload.reference(inputs), strict=True
            ):
                tolerance = 2**-8 if output.dtype.name == "bfloat16" else 1e-5
                scale = tolerance * np.sqrt(np.mean(expected**2))
                np.testing.assert_allclose(output.astype(float), expected, tolerance, scale)
    return device


def serves(plan, arguments):
    values = loader.evaluate(plan, arguments)
    return all(values[guard] for guard in plan.guards)


def functions(device):
    return [name for name, _, _ in device.launches]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    run(name, SHAPES[WORKLOADS[name].axes])


@pytest.mark.parametrize(
    "name", ["bias_gelu", "softmax", "rms_norm_backward", "column_sum", "transpose_add", "cumsum"]
)
def test_no_size_exceeds_the_grid(name):
    device = run(name, [(2500, 9), (150, 700)], TINY)
    assert max(blocks for _, (blocks, _, _), _ in device.launches) == TINY.max_grid


def test_a_few_long_rows_are_reduced_in_two_stages():
    device = run("row_sum", [(3, 40001), (3, 4001), (3, 4000)])
    assert functions(device) == ["chunks", "combine", "rows_ragged", "rows"]


@pytest.mark.parametrize(("rows", "one_launch"), [(7, True), (90, False)])
def test_passes_over_columns(rows, one_launch):
    def program(ops, x):
        e = ops.exp(x - ops.max(x, [0], keepdim=True))
        return e / ops.sum(e, [0], keepdim=True)

    x = randn(rows, 70)
    fd = define(program, x)
    with emulated():
        assert_close(fd.execute([x])[0], numpy_softmax(x.astype("f8").T).T)
    assert (fd.inspect([x], target="cuda").kernels[0].launches == ("columns",)) == one_launch


def test_a_transpose_has_no_bank_conflicts():
    device = run("transpose_add", [(64, 96), (3, 96)])
    assert [(f, conflicts) for f, _, conflicts in device.launches] == [
        ("elements_tiled", 1),
        ("elements", 0),
    ]


def test_transposed_inputs_past_the_shared_memory_are_read_in_place():
    inputs = [randn(40, 33, dtype=np.float64, seed=n).T for n in range(7)]
    with emulated() as device:
        (y,) = define(lambda ops, *xs: ops.stride_order(sum(xs), [1, 0]), *inputs).execute(inputs)
    assert_close(y, sum(inputs), 1e-15)
    assert functions(device) == ["elements_tiled"]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "float64", "complex64"])
def test_every_misalignment_and_ragged_end(dtype):
    memory = (np.arange(64) % 5).astype(dtype)
    with emulated():
        fd = define(lambda ops, a, b: ops.mul(a, b), memory, memory)
        for start in range(9):
            a, b = memory[start : 2 * start + 17], memory[: start + 17]
            np.testing.assert_array_equal(fd.execute([a, b])[0], a * b)


@pytest.mark.parametrize("dims", [[0], [1], [0, 1]])
def test_states_of_several_parts_pass_between_threads(dims):
    def program(ops, x, z):
        return ops.argmax(x, dims[0]), ops.sum(z, dims), ops.cumsum(z, dims[-1])

    x = np.round(randn(70, 1100))
    x[50, 900] = np.nan
    z = np.round(randn(70, 1100, seed=1) + 1j * randn(70, 1100, seed=2))
    with emulated():
        place, total, running = define(program, x, z).execute([x, z])
    np.testing.assert_array_equal(place, x.argmax(dims[0]))
    np.testing.assert_array_equal(total, z.sum(tuple(dims)))
    np.testing.assert_array_equal(running, z.cumsum(dims[-1]))


def test_an_accumulator_takes_a_value_that_is_the_same_in_every_lane():
    def program(ops, x):
        return ops.cumprod(ops.expand(x, [6, x.size(1)]), 0)

    x = np.arange(5)[None]
    with emulated():
        (y,) = define(program, x).execute([x])
    np.testing.assert_array_equal(y, x.repeat(6, 0).cumprod(0))


def test_column_sums_beside_rows_do_not_drift():
    def program(ops, x):
        return x - ops.max(x, [1], keepdim=True), ops.sum(x, [0])

    for shape in [(20000, 130), (200, 8200)]:
        x = np.full(shape, 1 / 255, np.float32)
        with emulated(TINY) as device:
            _, total = define(program, x).execute([x])
        assert len(device.launches) == 2
        np.testing.assert_allclose(total, x.sum(0, dtype=float), rtol=4e-7)


def test_indices_are_32_bits_wide_only_where_they_fit():
    fusion = fusion_of(define(softmax, randn(2, 2)))

    def matrix(rows, columns, stride=None):
        return [TensorInfo(DataType.Float, (rows, columns), (stride or columns, 1))]

    def compiled(arguments):
        return compile_fusion(fusion, arguments, Gpu(), settings.options())

    small, large, sparse = matrix(8192, 4096), matrix(2**20, 2**11), matrix(3, 5, 2**31)
    narrow, wide = compiled(small), compiled(large)
    assert "typedef int32_t index_t" in narrow.kernels[0].source
    assert "typedef int64_t index_t" in wide.kernels[0].source
    assert "typedef int64_t index_t" in compiled(sparse).kernels[0].source
    assert serves(narrow.plan, matrix(7, 9)) and not serves(narrow.plan, large)
    assert not serves(narrow.plan, matrix(2**32, 2**32))
    assert not serves(compiled(matrix(3, 5, 6)).plan, sparse)


def test_terms_that_cancel_count_towards_the_width():
    # The offset is n * 70000 - (n / 2) * 139999, whose terms pass 2^31 though it stays small.
    x = randn(2, 70000).T
    with emulated():
        (y,) = define(lambda ops, x: ops.reshape(x, [-1]) + 1, x).execute([x])
    np.testing.assert_array_equal(y, x.reshape(-1) + 1)


@pytest.mark.parametrize("name", ["rope", "cross_entropy", "column_sum", "transpose_add"])
def test_64_bit_indices(name, monkeypatch, tmp_path):
    monkeypatch.setattr(index_width, "LIMIT", 8)
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    device = run(name, [(2, 3, 5, 70) if name == "rope" else (37, 45)])
    assert all("typedef int64_t index_t" in text for text in device.sources.values())


@pytest.mark.parametrize("seed", range(12))
def test_random_program_runs_and_compiles(seed):
    pytest.importorskip("cuda.bindings")
    program = generate(1000 + seed)
    with emulated() as device:
        fd = program.define()
        for call in program.calls:
            check(fd, program.inputs(call))
    for text in device.sources.values():
        assert nvrtc.compile(text, (80, 90)[seed % 2]).functions
