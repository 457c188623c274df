"""The runtime from `execute` down to the driver. test_cuda_runtime.py runs this file apart,
because its mocks take the names of the real driver and of CuPy.
"""

import contextlib
import ctypes
import gc
import json
import signal
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import fuser
from fuser import DataType, FusionDefinition
from fuser.errors import DefinitionError, FuserError, InputError, ToolchainError
from fuser.runtime.cuda import device
from fuser.targets import Gpu
from fuser.tools.workloads import WORKLOADS
from tests.cuda import mock_cupy
from tests.cuda.mock_driver import PRIMARY_CONTEXTS, Driver, Graph
from tests.cuda.on_hardware import Pinned, on_hardware
from tests.export.bundles import STRICT, build, run
from tests.loops.support import define
from tests.tuning.rigging import LONG, only

driver = Driver(Gpu(80, 108, 163 << 10), "libcuda.so.1")
driver.learn_cubins(setattr)
sys.modules["cupy"] = cupy = mock_cupy.make(driver)
X = np.arange(12, dtype=np.float32).reshape(3, 4)
TALL = np.random.default_rng(0).standard_normal((300, 37), np.float32)


@pytest.fixture(autouse=True)
def _fresh_driver():
    driver.contexts[:], driver.is_stopped, driver.error = [PRIMARY_CONTEXTS[0]], False, None
    cupy.stream.ptr = 0


@contextlib.contextmanager
def capturing():
    graph = driver.captures[cupy.stream.ptr] = Graph()
    yield graph
    driver.captures.clear()


def scale():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=DataType.Float)
        fd.add_output(x * fd.define_scalar(dtype=DataType.Float))
    return fd


def select_rows():
    with FusionDefinition() as fd:
        x, index = fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=DataType.Int)
        fd.add_output(fd.ops.index_select(x, index, 0))
    return fd


def test_a_warm_call_only_launches_on_the_current_stream():
    fd, x = scale(), cupy.asarray(X)
    fd.execute([x, 2.0])
    for stream, factor in [(0x77, 3.0), (0x88, -0.5), (0x77, 4.0)]:
        cupy.stream.ptr = stream
        driver.calls.clear()
        (y,) = fd.execute([x, factor])
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_array_equal(y.get(), X * factor)
        assert driver.launches[-1][1] == stream
    assert driver.calls == ["cuStreamIsCapturing", "cuCtxGetDevice", "cuLaunchKernelEx"]


def test_a_warm_call_allocates_only_its_results():
    fd, x = WORKLOADS["column_sum"].define(), cupy.asarray(TALL)
    fuser.empty_pool()
    for stream, new_blocks in [(1, 1), (1, 0), (2, 1), (1, 0)]:
        cupy.stream.ptr, cupy.allocations, before = stream, 0, len(driver.launches)
        driver.calls.clear()
        (y,) = fd.execute([x])
        np.testing.assert_allclose(y.get(), TALL.sum(0, dtype=float), atol=1e-5)
        assert len(driver.launches) == before + 2
        assert (cupy.allocations, driver.calls.count("cuMemAlloc_v2")) == (1, new_blocks)
    assert fuser.stats().pooled_bytes > 0
    fuser.empty_pool()
    assert (fuser.stats().pooled_bytes, driver.calls.count("cuMemFree_v2")) == (0, 2)


def test_threads_on_one_stream_have_temporaries_of_their_own(monkeypatch):
    fd, first, second = WORKLOADS["column_sum"].define(), cupy.asarray(TALL), cupy.asarray(-TALL)
    fd.execute([first])
    launch, others = Driver.cuLaunchKernelEx, []

    def interrupted(self, configuration, kernel, parameters):
        monkeypatch.undo()
        launch(self, configuration, kernel, parameters)
        thread = threading.Thread(target=lambda: others.extend(fd.execute([second])))
        thread.start()
        thread.join()

    monkeypatch.setattr(Driver, "cuLaunchKernelEx", interrupted)
    (ours,) = fd.execute([first])
    np.testing.assert_allclose(ours.get(), TALL.sum(0, dtype=float), atol=1e-5)
    np.testing.assert_array_equal(others[0].get(), -ours.get())


def test_a_replay_overwrites_no_later_array():
    fd, x = WORKLOADS["column_sum"].define(), cupy.asarray(TALL)
    fd.execute([x])
    cupy.stream.ptr, blocks = 5, set(driver.memory)
    with capturing() as graph:
        (y,) = fd.execute([x])
    gc.collect()
    sizes = [block.size for start, block in driver.memory.items() if start not in blocks]
    later = [cupy.asarray(np.zeros(size, np.uint8)) for size in sizes]
    assert later
    x.host *= 2
    graph.replay()
    np.testing.assert_allclose(y.get(), 2 * TALL.sum(0, dtype=float), atol=1e-4)
    assert not any(each.get().any() for each in later)

    # The memory serves the next graph once this one is gone.
    del y
    graph.destroy()
    blocks = set(driver.memory)
    with capturing():
        fd.execute([x])
    assert set(driver.memory) <= blocks


def test_a_call_runs_on_its_arrays_device_and_leaves_the_current_one():
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    (y,) = scale().execute([x, 2.0])
    assert driver.contexts == [PRIMARY_CONTEXTS[0]]
    assert (y.data.device_id, driver.launches[-1][2]) == (1, PRIMARY_CONTEXTS[1])


@pytest.mark.parametrize(("own", "used"), [(0x2000, 0x2000), (0, PRIMARY_CONTEXTS[0])])
def test_the_callers_context_is_kept(own, used):
    fd, x = scale(), cupy.asarray(X)
    driver.contexts[:] = [own]
    for _ in range(2):
        fd.execute([x, 2.0])
        assert (driver.launches[-1][2], driver.contexts) == (used, [own])


def test_mixed_devices_are_refused():
    fd, x = WORKLOADS["silu_mul"].define(), cupy.asarray(X)
    fd.execute([x, x])
    fd.execute([X, X])
    with cupy.cuda.Device(1):
        other = cupy.asarray(X)
    with pytest.raises(InputError, match=r"argument 0 is a CuPy array on cuda:0 and .* cuda:1"):
        fd.execute([x, other])
    with pytest.raises(InputError, match="argument 0 is a NumPy array and argument 1 is a CuPy"):
        fd.execute([X, x])
    for named in ("cuda:1", "cpu"):
        with pytest.raises(InputError, match=f"The device is '{named}', but argument 0"):
            fd.execute([x, x], device=named)
    assert isinstance(fd.execute([x, x], device="cuda:0")[0], cupy.ndarray)


@pytest.mark.parametrize(("offset", "strides"), [(1, None), (2, (4, 16)), (0, (18, 4)), (4, None)])
def test_an_unaligned_array_is_read_right_on_a_warm_call(offset, strides):
    fd = scale()
    fd.execute([cupy.asarray(X), 2.0])
    odd = cupy.ndarray(X.shape, X.dtype, cupy.cuda.alloc(80) + offset, strides)
    odd.host[...] = X
    np.testing.assert_array_equal(fd.execute([odd, 2.0])[0].get(), 2 * X)


def test_a_subclass_views_and_a_product():
    class Own(cupy.ndarray):
        pass

    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.matmul(a + 1, b) * 2)
        fd.add_output(fd.ops.permute(a, [1, 0]))
    x = cupy.asarray(X)
    product, view = fd.execute([Own(X.shape, X.dtype, x.data), x[::-1].T])
    np.testing.assert_array_equal(product.get(), (X + 1) @ X[::-1].T * 2)
    assert (view.data.ptr, view.strides) == (x.data.ptr, X.T.strides)


def test_a_bad_index_stops_the_device():
    fd, table = select_rows(), cupy.asarray(X)
    fd.execute([table, cupy.asarray([1, 3])])
    assert driver.is_stopped and "on_mock_driver.py" in str(driver.error)
    with pytest.raises(InputError, match="earlier kernel has stopped this GPU"):
        scale().execute([table, 2.0])


def halving(ops, x):
    """The host must read the condition. The array shrinks, so it is allocated in each turn."""
    return ops.sum(ops.while_loop(lambda x: x[0] > 1, lambda x: x[:-1] / 2, x, [(0, 0)]), [0])


def smoothing(ops, x, turns):
    return ops.for_loop(0, turns, lambda _, x: (x + x[::-1] * 3) / 2, x)


def collatz(ops, x):
    def step(n, count):
        return ops.where((n & 1) == 0, n >> 1, 3 * n + 1), count + 1

    def each(i, y):
        return y.at[i].set(ops.while_loop(lambda n, _: n != 1, step, [x[i], 0])[1])

    return ops.for_loop(0, x.size(0), each, x)


RAMP, STARTS = np.arange(100.0, 0, -1), np.array([1, 6, 27])


def smoothed(x, turns):
    return smoothed((x + x[::-1] * 3) / 2, turns - 1) if turns else x


def test_the_host_reads_a_condition_in_each_turn_which_no_graph_can_capture():
    fd, x = define(halving, RAMP), cupy.asarray(RAMP)
    cupy.stream.ptr = 7
    driver.calls.clear()
    assert fd.execute([x])[0].get() == RAMP[:-7].sum() / 2**7
    assert driver.calls.count("cuMemcpyDtoHAsync_v2") == 8
    with capturing(), pytest.raises(InputError, match="A graph cannot capture this fusion"):
        fd.execute([x])
    assert fd.execute([x])[0].get() == RAMP[:-7].sum() / 2**7


def test_a_graph_never_repeats_random_numbers_unasked():
    x = cupy.asarray(X)
    fresh = define(lambda ops, x: ops.rand_like(x), X)
    fixed = define(lambda ops, x: ops.rand_like(x, rng_seed=1, rng_offset=2), X)
    assert (fresh.execute([x])[0].get() != fresh.execute([x])[0].get()).all()
    wanted = fixed.execute([x])[0].get()
    cupy.stream.ptr = 7
    with capturing() as graph:
        (y,) = fixed.execute([x])
        with pytest.raises(InputError, match="the same random numbers"):
            fresh.execute([x])
    graph.replay()
    np.testing.assert_array_equal(y.get(), wanted)


def test_a_counted_loop_never_waits_and_can_be_captured():
    fd, x = define(smoothing, RAMP, 0), cupy.asarray(RAMP)
    fd.execute([x, 1])
    cupy.stream.ptr = 5
    driver.calls.clear()
    with capturing() as graph:
        (y,) = fd.execute([x, 3])
    assert not {"cuStreamQuery", "cuMemcpyDtoHAsync_v2"} & set(driver.calls)
    for factor in (2, -3):
        x.host[:] = RAMP * factor
        graph.replay()
        np.testing.assert_array_equal(y.get(), smoothed(RAMP * factor, 3))


def test_a_signal_sets_the_flag_that_ends_a_kernels_while():
    fd, x = define(collatz, STARTS), cupy.asarray(STARTS)
    np.testing.assert_array_equal(fd.execute([x])[0].get(), [0, 8, 111])
    flag = driver.host_memory.view(np.int32)
    driver.awaited.value = flag.ctypes.data
    driver.idle.value = 1
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fd.execute([x])
    finally:
        driver.idle.value, driver.awaited.value = 0, None
        signal.signal(signal.SIGINT, previous)
    assert flag[0] == 0
    np.testing.assert_array_equal(fd.execute([x])[0].get(), [0, 8, 111])

    # From 0 the loop would never end.
    flag[0] = 1
    fd.execute([cupy.asarray(0 * STARTS)])
    assert driver.error is None and flag[0] == 0


def relaxed(u, steps):
    xp = u.__array_namespace__()
    gains = xp.linspace(0, 1, len(u), dtype=u.dtype) + xp.zeros(len(u), u.dtype, device=u.device)
    for _ in range(steps):
        u[1:-1] = np.array([0.25, 0.75], u.dtype)[1] * (u[2:] + u[:-2]) * gains[1:-1]
    return u[1:], xp.exp(u).sum(), u * 2 + 1


def test_a_jitted_function_takes_cupys_arrays():
    jitted = fuser.jit(relaxed)
    for size, steps in (9, 3), (200, 2):
        theirs = np.linspace(0, 1, size, dtype=np.float32)
        ours = cupy.asarray(theirs)
        results = jitted(ours, steps)
        for result, expected in zip(
            [*results, ours], [*relaxed(theirs, steps), theirs], strict=True
        ):
            assert isinstance(result, cupy.ndarray)
            np.testing.assert_allclose(result.get(), expected, 1e-5)
        assert results[0].data.ptr == ours.data.ptr + 4
    assert len(jitted.tracer.program.executables) == 1
    assert not jitted.tracer.program.notes.found
    assert fuser.jit(lambda x: (x * 2 + 1).get())(cupy.asarray(X)).tolist() == (X * 2 + 1).tolist()


def test_a_custom_kernel_has_all_the_shared_memory_and_no_more():
    def define(scratch):
        def rule(ctx, x):
            return {"out": (x.dtype, x.shape)}

        rule.__name__ = f"shared{next(names)}"
        op = fuser.custom_op(rule)

        @op.register("cuda")
        def handler(ctx):
            size = scratch(ctx.operands[0])
            body = "if (!threadIdx.x) { scratch[last] = 1; out[0] = x[0] + scratch[last]; }"
            return ctx.kernel(body, scratch=size, values={"last": size - 1})

        with FusionDefinition() as fd:
            fd.add_output(op(fd.define_tensor([-1])))
        return fd

    names, x = iter(range(9)), cupy.asarray(np.ones(1, np.float32))
    assert define(lambda x: 163 << 10).execute([x])[0].get() == [2]
    with pytest.raises(DefinitionError, match=r"driver.py:\d+.*166913 bytes, but .* have 166912"):
        define(lambda x: (163 << 10) + 1).execute([x])
    with pytest.raises(ToolchainError, match="with 1048576 bytes of shared memory"):
        define(lambda x: x.shape[0] * 2**20).execute([x])


def test_cubins_come_from_the_disk_cache(monkeypatch):
    scale().execute([cupy.asarray(X), 2.0])
    device.device.cache_clear()
    monkeypatch.setattr(device.nvrtc, "compile", None)
    driver.calls.clear()
    (y,) = scale().execute([cupy.asarray(X), 2.0])
    assert "cuLibraryLoadData" in driver.calls
    np.testing.assert_array_equal(y.get(), 2 * X)


def test_a_gpu_that_nvrtc_does_not_know(monkeypatch):
    monkeypatch.setattr(driver, "target", Gpu(35))
    with pytest.raises(ToolchainError, match="cannot compile for sm_35"):
        device.device.__wrapped__(0)


def test_the_harness_for_hardware_keeps_strides_overlaps_and_writes():
    pinned = Pinned(driver.allocate, lambda: None)
    with on_hardware(lambda: pinned):
        with FusionDefinition() as fd:
            a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
            fd.add_output(fd.ops.matmul(a, fd.ops.permute(b, [1, 0])))
            fd.add_output(a + b, alias_input=a)
        x, launches = X.copy(), len(driver.launches)
        product, *_ = fd.execute([x[1:], x[-2::-1]])
    np.testing.assert_array_equal(product, X[1:] @ X[-2::-1].T)
    np.testing.assert_array_equal(x, [X[0], X[1] + X[1], X[2] + X[0]])
    assert len(driver.launches) > launches


def test_the_gpt2_example_generates_the_same_text_as_on_the_cpu(tmp_path, monkeypatch, capsys):
    gpt2 = pytest.importorskip("examples.gpt2")
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, width, rng = [f"w{n}" for n in range(41)], 24, np.random.default_rng(0)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"n_layer": 2, "n_embd": width, "n_head": 3, "n_positions": 16}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 1e-5}))
    sizes = [(1,), (1, 3), (1, 1), (1,), (1, 4), (4, 1)]
    layers = {
        f"h.{n}.{name}": s for n in (0, 1) for name, s in zip(gpt2.LAYERS, sizes, strict=True)
    }
    shapes = {"wte.weight": (len(words), width), "wpe.weight": (16, width)}
    for name, size in (layers | {"ln_f": (1,)}).items():
        shape = tuple(width * each for each in size)
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    scales = {name: 0.01 if "bias" in name else 2 if "wpe" in name else 0.3 for name in shapes}
    weights = {
        name: rng.standard_normal(s, np.float32) * scales[name] for name, s in shapes.items()
    }
    save_file(weights, tmp_path / "model.safetensors")

    texts, launches = [], []
    for named in ("cpu", "cuda"):
        options = ["w3 w17 w5", "--tokens=8", f"--model={tmp_path}", f"--device={named}"]
        monkeypatch.setattr(sys, "argv", ["gpt2.py", *options])
        driver.launches.clear()
        gpt2.main()
        texts.append(capsys.readouterr().out.splitlines()[0])
        launches.append(len(driver.launches))
    assert texts[0] == texts[1] and len(set(texts[0].split()[3:])) > 2
    assert launches[0] == 0 and launches[1] > 100


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    fusions = {name: WORKLOADS[name].define() for name in ("column_sum", "softmax")}
    loops = {"halving": define(halving, RAMP), "collatz": define(collatz, STARTS)}
    loops["smoothing"] = define(smoothing, RAMP, 0)
    fuser.export(fusions | loops | {"select": select_rows()}, folder, isa="sm_80")
    return types.SimpleNamespace(source=folder, built=build(folder))


def test_a_bundle_runs_from_c_on_the_callers_stream(bundle, tmp_path):
    sources = Path(__file__).with_name("column_sum.c"), bundle.built / "libfused.a"
    flags = [*STRICT.split(), "-shared", "-fPIC", f"-I{bundle.source}"]
    run("gcc", *flags, *sources, "-lm", "-o", tmp_path / "user.so")
    column_sum = ctypes.CDLL(tmp_path / "user.so").column_sum
    column_sum.argtypes, column_sum.restype = [ctypes.c_int64] * 7, ctypes.c_char_p
    x, y = cupy.asarray(TALL), cupy.empty((37,), np.float32)
    workspace = cupy.empty((1 << 16,), np.uint8)

    def call(out=y.data.ptr, memory=workspace.data.ptr + 1):
        return column_sum(x.data.ptr, *TALL.shape, out, memory, 60_000, 0x99)

    driver.contexts[:] = [0]
    assert call() is None and driver.contexts == [0]
    assert [launch[1:3] for launch in driver.launches[-2:]] == [(0x99, PRIMARY_CONTEXTS[0])] * 2
    np.testing.assert_array_equal(y.get(), WORKLOADS["column_sum"].define().execute([x])[0].get())
    driver.calls.clear()
    assert call() is None
    assert not [name for name in driver.calls if "Alloc" in name or "Library" in name]
    assert b"unaligned to 16" in call(out=y.data.ptr + 4)
    assert b"not in a GPU's memory" in call(memory=np.empty(1 << 16).ctypes.data)


def test_a_bundle_runs_loops(bundle):
    loaded, x = fuser.load(bundle.built), cupy.asarray(RAMP)
    for turns in (0, 1, 4):
        (y,) = loaded["smoothing"].execute([x, turns])
        np.testing.assert_array_equal(y.get(), smoothed(RAMP, turns))
    (counts,) = loaded["collatz"].execute([cupy.asarray(STARTS)])
    np.testing.assert_array_equal(counts.get(), [0, 8, 111])
    driver.calls.clear()
    assert loaded["halving"].execute([x])[0].get() == RAMP[:-7].sum() / 2**7
    assert driver.calls.count("cuMemAllocAsync") == driver.calls.count("cuMemFreeAsync") > 0
    with capturing(), pytest.raises(FuserError, match="A graph cannot capture this fusion"):
        loaded["halving"].execute([x])


def test_a_bundle_runs_from_python(bundle):
    loaded = fuser.load(bundle.built)
    for values in (TALL, TALL[:3], TALL[:0]):
        (y,) = loaded["softmax"].execute([cupy.asarray(values)])
        e = np.exp(values.astype(float))
        np.testing.assert_allclose(y.get(), e / e.sum(1, keepdims=True), rtol=2e-6)
    (rows,) = loaded["select"].execute([cupy.asarray(X).T, cupy.asarray([3, 0])])
    np.testing.assert_array_equal(rows.get(), X.T[[3, 0]])
    with pytest.raises(InputError, match="built for a GPU"):
        loaded["softmax"].execute([TALL])
    loaded["select"].execute([cupy.asarray(X), cupy.asarray([3])])
    with pytest.raises(InputError, match="earlier kernel has stopped"):
        loaded["softmax"].execute([cupy.asarray(X)])
    assert str(Path(__file__).parent) not in (bundle.source / "sm_80/fusions.c").read_text()


def test_tuning_goes_by_the_devices_events(monkeypatch):
    monkeypatch.setattr(driver, "cost", lambda launch: 0.5 if launch[3][1] == (128, 1) else 2.0)
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(x + 1.0, alias_input=x)
    x = cupy.asarray(TALL)
    with capturing():
        assert "captured" in fd.tune([x]).note
    with only(r"along x × (2|0\.5),", most=2):
        tuning = fd.tune([x], LONG)
    assert (tuning.speedup, tuning.candidates, tuning.bugs) == (pytest.approx(4), 2, ())
    np.testing.assert_array_equal(x.get(), TALL)
    fd.execute([x])
    np.testing.assert_array_equal(x.get(), TALL + 1)
    assert driver.launches[-1][3][1] == (128, 1)
