"""Every row of the op table and every cast in CUDA, against the C that tests/ops holds to NumPy."""

import numpy as np
import pytest

from fuser import DataType
from fuser.codegen.cuda import functions
from fuser.executable import Executable
from fuser.ir.builder import Builder
from fuser.ops.table import OPS
from fuser.runtime.building.toolchain import host_cpu
from tests.compiler.compiling import define
from tests.cuda.emulation import emulated
from tests.ops.op_samples import DTYPES, operand_pairs

TESTED = ["bool", "int8", "int32", "int64", "uint64", "float32", "float64", "complex64"]
# Ops widen these first, so they are only cast.
TESTED += ["float16", "bfloat16"]


def every_op(dtype):
    b = Builder()
    x, y = (b.tensor_input(dtype, [None]) for _ in range(2))
    names = []
    for name, op in OPS.items():
        is_half = dtype.is_float and dtype.itemsize == 2
        if op.public and dtype.category in op.accepts and not is_half:
            operands = [b.cast(x, DataType.Bool), x, y] if name == "where" else [x, y, x]
            b.output(b.pointwise(name, *operands[: op.arity]))
            names.append(name)
    # A float that no integer can hold converts to some value, which differs between machines.
    for target in DTYPES:
        if not (dtype.real.is_float and target.is_integer):
            b.output(b.cast(x, target))
            names.append(f"cast to {target.value}")
    return names, b.finish()


@pytest.mark.parametrize("dtype", [DataType(name) for name in TESTED])
def test_ops_give_the_same_values_as_in_c(dtype, monkeypatch, tmp_path):
    if dtype.real is DataType.Float:
        # CUDA's own functions have other bits. The next test holds those to the contract.
        monkeypatch.setattr(functions, "_LIBRARY", {})
        monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    if host_cpu().isa == "sse2":
        pytest.skip("the C rounds a fused multiply-add twice here")
    names, fusion = every_op(dtype)
    inputs = list(operand_pairs(dtype))
    expected = Executable(fusion).launcher(inputs)
    with emulated() as device:
        results = Executable(fusion).launch(inputs)
    for name, ours, theirs in zip(names, results, expected, strict=True):
        if ours.dtype.name == "bfloat16":
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        np.testing.assert_array_equal(ours, theirs, name, strict=True)
    assert device.launches


def test_ops_that_call_the_functions_of_cuda_are_within_four_ulp():
    names = ["exp", "log", "tanh", "erf"]
    x, _ = operand_pairs(DataType.Float)
    with emulated() as device:
        fd = define(lambda ops, x: tuple(getattr(ops, name)(x) for name in names), x)
        results = fd.execute([x])
    for name, ours in zip(names, results, strict=True):
        assert f"{name}f(" in "".join(device.sources.values())
        exact = OPS[name].evaluate(x.astype(float), dtype=DataType.Double)
        with np.errstate(all="ignore"):
            rounded = exact.astype(np.float32)
            is_near = abs(ours - exact) <= 4 * np.spacing(abs(rounded)).astype(float)
        assert (is_near | (ours == rounded) | (np.isnan(ours) & np.isnan(exact))).all(), name
