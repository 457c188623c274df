"""The GPU launcher: what it remembers between calls, what it refuses, and its register program."""

import itertools
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fuser import DataType, FusionDefinition, executable
from fuser.errors import InputError, ToolchainError
from fuser.plan import Instruction
from fuser.runtime import _native, nvrtc, registers
from fuser.runtime.cuda import calls, device
from tests.conftest import has_gpu
from tests.cuda.emulation import emulated
from tests.runtime.handmade_plans import PlanWriter, buffer, launcher, register

INTEGERS = [0, 1, -1, 3, -7, 63, 64, 360, -135, 2**63 - 1, -(2**63)]
DOUBLES = [0.0, -0.0, 0.1, -2.5, 3.0, 1e300, -1e19, 2.0**63, math.inf, math.nan]
UNARY = {"fsqrt", "ffloor", "fceil", "fround32", "to_float", "to_int"}
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_the_real_cuda_core_on_a_mock_driver():
    pytest.importorskip("cuda.bindings")
    script = Path(__file__).with_name("on_mock_driver.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=script.parents[2])
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("on_doubles", [False, True])
def test_registers_agree_with_the_extension(on_doubles):
    def takes_doubles(op):
        return op == "to_int" or (op.startswith("f") and op != "floor_divide")

    ops = [op for op in _native.OPCODES if not registers.is_leaf(op)]
    assert len(ops) == len(_native.OPCODES) - 6  # the leaves
    dtype, leaf = (DataType.Double, "float") if on_doubles else (DataType.Int, "int")
    w = PlanWriter((dtype, None), (dtype, None))
    a, b = (w.op(f"{leaf}_argument", position) for position in (0, 1))
    values = [
        w.op(op, *{"where": (a, b, a)}.get(op, (a,) if op in UNARY else (a, b)))
        for op in ops
        if takes_doubles(op) == on_doubles
    ]
    out = w.dense(DataType.Int, w.op("int", len(values)))
    copy = (
        f"for (int n = 0; n < {len(values)}; n++) ((fuser_argument *)a[0].pointer)[n] = a[n + 1];"
    )
    w.launch(copy, [buffer(out), *map(register, values)])
    plan = w.plan(out)
    launch = launcher(plan)
    for pair in itertools.product(DOUBLES if on_doubles else INTEGERS, repeat=2):
        (bits,), ours = launch(list(pair)), registers.Program(plan.program)(pair)
        for place, number in enumerate(values):
            theirs = bits.view(type(ours[number]))[place].item()
            assert repr(ours[number]) == repr(theirs), (plan.program[number].op, pair)


def test_a_huge_integer_is_an_infinite_float():
    assert registers.Program([Instruction("float_argument", (0,))])([-(10**400)]) == [-math.inf]


def test_a_number_that_is_only_passed_on_needs_no_new_preparation(monkeypatch):
    with emulated():
        with FusionDefinition() as fd:
            x, count = fd.define_tensor([-1, -1]), fd.define_scalar(dtype=DataType.Int32)
            rows = fd.define_scalar(dtype=DataType.Int)
            fd.add_output(fd.ops.reshape(x * count, [rows, -1]))
        np.testing.assert_array_equal(fd.execute([X, 2, 2])[0], 2 * X.reshape(2, 6))
        np.testing.assert_array_equal(fd.execute([X, 2, 6])[0], 2 * X.reshape(6, 2))
        with pytest.raises(InputError, match="int32 can hold"):
            fd.execute([X, 2**31, 2])
        with pytest.raises(InputError, match="reshape"):
            fd.execute([X, 2, 5])
        monkeypatch.setattr(calls.Call, "__init__", None)
        np.testing.assert_array_equal(fd.execute([X, -7, 2])[0], -7 * X.reshape(2, 6))


def test_arguments_that_overlap_are_told_from_those_that_do_not():
    with emulated():
        with FusionDefinition() as fd:
            a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
            fd.add_output(a + b, alias_input=a)
        memory = np.ones(4001, np.float32)
        fd.execute([memory[:2000], memory[2000:4000]])
        memory[:] = 1
        fd.execute([memory[1:2001], memory[:2000]])
        np.testing.assert_array_equal(memory[1:2001], 2)


def test_a_written_argument_must_not_overlap_itself():
    with emulated():
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1])
            fd.add_output(x + 1, alias_input=x)
        with pytest.raises(InputError, match="strides let elements overlap"):
            fd.execute([np.lib.stride_tricks.as_strided(X.copy(), (3, 4), (8, 4))])


def test_torch_tensors_views_and_library_calls():
    torch = pytest.importorskip("torch")
    with emulated():
        with FusionDefinition() as fd:
            x, weight = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
            fd.add_output(fd.ops.relu(fd.ops.linear(x + 1, weight)))
            fd.add_output(fd.ops.permute(x, [1, 0]))
        x, weight = torch.from_numpy(X), torch.nn.Parameter(torch.linspace(-1, 1, 20).view(5, 4))
        for given in (x, torch._neg_view(-x), x):
            product, transposed = fd.execute([given, weight])
            torch.testing.assert_close(product, ((x + 1) @ weight.detach().T).relu())
            torch.testing.assert_close(transposed, x.T)


@pytest.mark.parametrize("op", ["matmul", "linear"])
@pytest.mark.parametrize("dtype", [DataType.Int, DataType.UInt8])
def test_a_product_that_torch_lacks_on_a_gpu_is_refused(op, dtype):
    torch = pytest.importorskip("torch")
    with emulated():
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1], dtype=dtype)
            fd.add_output(getattr(fd.ops, op)(x, x))
        with pytest.raises(InputError, match=rf"runtime.py:\d+: {op}: .* {dtype.value} matrices"):
            fd.execute([torch.ones(2, 2, dtype=getattr(torch, dtype.value))])


@pytest.mark.parametrize("named", ["cuda", "cuda:0"])
def test_a_call_without_arrays_needs_a_torch_that_finds_a_gpu(monkeypatch, named):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(executable, "observers", [])  # no emulation, even with --target=cuda
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(4))
    with pytest.raises(ToolchainError, match="torch finds none"):
        fd.execute([], device=named)


def test_without_the_extra_or_a_driver(monkeypatch):
    if not has_gpu():
        with pytest.raises(ToolchainError, match=r"driver|fuser\[cuda\]"):
            device.Device(0)
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(nvrtc, "_nvrtc", nvrtc._nvrtc.__wrapped__)
    for use in (lambda: device.Device(0), lambda: nvrtc.compile("", 90)):
        with pytest.raises(ToolchainError, match=r"pip install 'fuser\[cuda\]'"):
            use()
