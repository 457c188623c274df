"""Inputs, outputs, layouts, and what a definition can say about itself."""

import copy
import pickle
import re
import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np
import pytest
from dsl_programs import assert_close, assert_equal, counting, define, interpret, normal, run

import fuser
from fuser import DataType, FusionDefinition, compute_tensor_descriptor, pytorch_utils
from fuser.errors import InputError


def negation(*args, **kwargs):
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor(*args, **kwargs))
    return fd


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ([2, 3, 4], [12, 4, 1], [True, True, True], [2, 1, 0]),
        ([2, 3, 4], [1, 8, 2], [True, True, True], [0, 2, 1]),
        ([2, 3], [8, 2], [False, False], [1, 0]),
        ([2, 3], [6, 2], [True, False], [1, 0]),
        ([2, 1, 3], [3, 3, 1], [True, None, True], [2, 1, 0]),
        ([2, 5, 3], [1, 0, 2], [True, None, True], [0, 1, 2]),
        ([], [], [], []),
    ],
)
def test_descriptors_describe_the_strides_that_they_came_from(sizes, strides, contiguity, order):
    assert compute_tensor_descriptor(sizes, strides) == (contiguity, order)
    x = np.lib.stride_tricks.as_strided(counting(64), sizes, [4 * stride for stride in strides])
    for fd in (negation(sizes, strides), negation(sizes=sizes, strides=strides, static_sizes=True)):
        assert_equal(interpret(fd, [x]), [-x])


def test_promises_about_strides_are_checked():
    x = counting(4, 6)
    dense = negation([-1, -1], True)
    for good in (x, x[:0, ::2], x[::2][:1], x.reshape(24, 1, 1)[:, 0]):
        assert_equal(dense.execute([good]), [-good])
    for bad, axis in ((x[:, ::2], 1), (x[::2], 0), (x[:, :1], 0), (x[::-1], 0)):
        with pytest.raises(InputError, match=f"argument 0 has stride -?\\d+ on axis {axis}"):
            dense.execute([bad])
    with pytest.raises(InputError, match="expanded"):
        negation([-1, -1], [None, True]).execute([x])
    columns = negation([-1, -1], [True, False], stride_order=[0, 1])
    for good in (x.T, x.T[::2], x.T[:1]):
        assert_equal(columns.execute([good]), [-good])
    with pytest.raises(InputError, match="stride"):
        columns.execute([x])


def test_fixed_sizes_are_checked():
    fd = negation([2, 1])
    for shape, axis in (((3, 1), 0), ((2, 2), 1)):
        with pytest.raises(InputError, match=f"on axis {axis}, but is defined with"):
            fd.execute([counting(*shape)])


def test_from_pytorch():
    torch = pytest.importorskip("torch")
    x = torch.randn(4, 1, 6, dtype=torch.bfloat16, requires_grad=True).permute(2, 1, 0)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.abs(fd.from_pytorch(x)))
    (y,) = fd.validate([x], device="cpu")
    assert torch.equal(y, x.abs())


def test_rank_32():
    x = counting(*[2] * 3, *[1] * 29)
    assert_equal(run(lambda ops, x: ops.permute(x, range(31, -1, -1)) + 1, x), [x.T + 1])


def test_scalars_and_vectors():
    with FusionDefinition() as fd:
        scale, unused = fd.define_scalar(), fd.define_scalar(None, dtype=DataType.Bool)
        x, shape = fd.define_tensor([-1]), fd.define_vector(2)
        packed = fd.define_vector([shape.at(1), 2], dtype=DataType.Int)
        half = fd.define_constant(0.1, DataType.Half)
        fd.add_output(fd.ops.reshape(x, shape) * scale)
        fd.add_output(fd.ops.full(packed, half, DataType.Double))
        assert fd.ops.at(x.shape(), -1).is_symbolic() and not half.is_symbolic()
    assert fd.fusion.inputs() == [scale, unused, x, *shape] and packed.size == 2
    want = [counting(2, 3) * 2, np.full((3, 2), np.float16(0.1))]
    assert_equal(fd.execute([2.0, True, counting(6), [2, 3]]), want)
    assert_equal(fd.execute((2, True, counting(6), 2, 3)), want)


def test_outputs_may_repeat_and_be_views():
    x = counting(4, 6)
    bare, flat, first, second = run(lambda ops, x: (x, ops.reshape(x, [-1]), *[x + 1] * 2), x)
    assert np.shares_memory(bare, x) and np.shares_memory(flat, x)
    assert_equal([bare, flat, first, second], [x, x.ravel(), x + 1, x + 1])


def test_output_stride_orders():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1])
        fd.add_output(fd.ops.stride_order(x, [0, 2, 1]))
        fd.add_output(x, [1, 0, 2])
        fd.add_output(x, stride_order=[2, 1, 0])
    x = counting(2, 3, 4)
    outputs = fd.execute([x])
    assert_equal(outputs, [x] * 3)
    assert [y.strides for y in outputs] == [(4, 32, 8), (12, 4, 24), (48, 16, 4)]


@pytest.mark.parametrize("alias_first", [False, True])
def test_an_output_that_goes_into_an_input(alias_first):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        total = y + x
        for arguments in [(total, x), (total,)][:: 1 if alias_first else -1]:
            fd.add_output(*arguments)
        fd.add_output(x * 2)
    memory, y = counting(3, 8), counting(3, 4)
    x, old = memory[:, ::2], memory.copy()
    total, doubled = fd.execute([x, y])
    assert np.shares_memory(total, x)
    assert_equal([x, doubled, memory[:, 1::2]], [old[:, ::2] + y, old[:, ::2] * 2, old[:, 1::2]])


def test_a_written_output_is_cast_and_stretched():
    with FusionDefinition() as fd:
        x, row = fd.define_tensor([-1, -1], dtype=DataType.Half), fd.define_tensor([-1])
        fd.add_output(row, x)
    x, row = np.zeros((2, 3), np.float16), normal(3)
    assert fd.validate([x, row]) == []
    assert_equal([x], [[row.astype(np.float16)] * 2])
    with pytest.raises(InputError, match="stride 0"):
        fd.execute([np.lib.stride_tricks.as_strided(x, (2, 3), (0, 2)), row])


def varied():
    with FusionDefinition() as fd:
        x = fd.define_tensor(sizes=(4, 6), strides=(6, 1))
        count, (rows,) = fd.define_scalar(DataType.Int), fd.define_vector(1)
        shape = x.shape()
        shape[0] = np.int64(-1)
        y = fd.ops.where(x > np.float32(0.1), fd.ops.reshape(x, shape), -np.inf)
        shape.clear()
        variance, _ = fd.ops.var_mean(x[:rows, ..., None], dim=0, keepdim=True)
        fd.add_output(fd.ops.stride_order(y, (0, 1)))
        fd.add_output(fd.ops.pad(variance, [count, 0], float("nan")) * complex(1, -0.0))
    return fd, [normal(4, 6), 2, 3]


def replayed(fd):
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), names)
    with FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    return again


@pytest.mark.parametrize(
    "rebuild", [replayed, copy.deepcopy, lambda fd: pickle.loads(pickle.dumps(fd))]
)
def test_a_definition_can_be_rebuilt(rebuild):
    fd, inputs = varied()
    want = fd.execute(inputs)
    again = rebuild(fd)
    assert repr(again) == repr(fd) and again.fusion == fd.fusion
    got = again.execute(inputs)
    assert_equal(got, want)
    assert [y.strides for y in got] == [y.strides for y in want]


def test_a_pickle_of_another_format_is_refused():
    state = negation([-1]).__getstate__() | {"format": 99}
    with pytest.raises(fuser.FuserError, match="format 99"):
        FusionDefinition().__setstate__(state)


def test_a_long_chain_needs_no_recursion():
    def program(ops, x):
        size = x.size(0)
        for _ in range(3000):
            x, size = x + 1, size + 0
        return x[:size]

    fd = pickle.loads(pickle.dumps(define(program, counting(2))))
    assert_equal(interpret(fd, [counting(2)]), [[3000, 3001]])


def test_repro_scripts_rebuild_the_inputs():
    inputs = [counting(6, 8)[::-2, 1::3].T, np.zeros((0, 2), DataType.BFloat16.numpy), -np.inf]
    fd = define(lambda ops, x, y, s: x * s, *inputs)
    with pytest.raises(AssertionError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for(inputs)
    names = {}
    exec(fd.last_repro_script(), names)
    x, y, s = names["inputs"]
    assert (x.shape, x.strides, y.dtype, s) == ((3, 3), inputs[0].strides, inputs[1].dtype, -np.inf)
    assert_equal(names["outputs"], [x * s])
    exec(fd.repro_script_for(), names)
    assert names["fd"].fusion == fd.fusion


def test_an_internal_error_carries_a_script(monkeypatch):
    monkeypatch.setattr("fuser.pipeline.compile_fusion", lambda *_, **__: 1 / 0)
    fd = define(lambda ops, x: ops.rand_like(x) + 12345, counting(3))
    with pytest.raises(fuser.FuserError) as caught:
        fd.execute([counting(3)])
    assert str(caught.value).endswith(fd.repro_script_for([counting(3)]))


def test_validate():
    x = normal(3, 1000)
    fd = define(lambda ops, x: (ops.sum(ops.exp(x), [1]), x > 0), x)
    want = [np.exp(x.astype(np.float64)).sum(1), x > 0]
    assert_close(fd.validate([x]), want)
    assert_close(fd.validate([x], want), want)
    for wrong in ([want[0] * 1.001, want[1]], [want[0], x > 0.1], [want[0][:2], want[1]], want[:1]):
        with pytest.raises(AssertionError, match="reference"):
            fd.validate([x], wrong)


def test_the_graph_can_be_walked():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        y, dead = x * x, fd.ops.tanh(x)
        fd.add_output(y)
    assert x.definition() is None and x.uses() == [y.definition(), dead.definition()]
    assert y.definition().inputs() == [x, x] and y.definition().name == "ops.mul"
    assert fd.fusion.outputs() == [y] and fd.fusion.vals() == [x, y, dead]
    assert (y.ndim, y.is_tensor(), y.dtype()) == (2, True, DataType.Float)
    assert "mul" in fd.fusion_ir() and "tanh" not in fd.fusion.print_math()
    assert "tanh" in fd.fusion.print_math(from_outputs_only=False)
    assert fd.fusion != negation([-1, 3]).fusion


class Scaled(FusionDefinition):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def definition(self):
        self.x = self.define_tensor([-1])
        self.add_output(self.ops.mul(self.x, self.factor))


def test_a_subclass_defines_itself_on_first_use():
    fd = Scaled("three")
    with pytest.raises(TypeError):
        fd.execute([counting(3)])
    fd.factor = 3
    assert_equal(fd.execute([counting(3)]), [[0, 3, 6]])
    again = pickle.loads(pickle.dumps(fd))
    assert again.factor == 3 and again.x is again.fusion.inputs()[0]
    assert_equal(again.execute([counting(3)]), [[0, 3, 6]])


def test_a_definition_can_be_extended():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(-x)
    assert_equal(fd.execute([counting(2)]), [[0, -1]])
    with fd:
        fd.add_output(x + 1)
    assert_equal(fd.execute([counting(2)]), [[0, -1], [1, 2]])


def test_defining_imports_nothing_heavy():
    script = """
import sys, fuser
with fuser.FusionDefinition() as fd:
    x = fd.define_tensor([-1], dtype=fuser.DataType.BFloat16)
    fd.add_output(fd.ops.clamp(fd.ops.reshape(x, [-1, 2]), 0.1, None))
print(*{"sympy", "networkx", "jinja2", "torch", "ml_dtypes"} & set(sys.modules), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b""


def test_version_compares_by_number():
    assert fuser.version() == fuser.__version__
    assert "0.0.10" < fuser.version() < "10.0+git1"


def test_pytorch_utils():
    torch = pytest.importorskip("torch")
    convert = pytorch_utils.torch_dtype_to_nvfuser_dtype
    assert (convert(torch.bfloat16), convert(int)) == (DataType.BFloat16, DataType.Int)
    assert pytorch_utils.python_scalar_to_nvfuser_dtype(True) is DataType.Bool
    with pytest.raises(fuser.FuserError, match="float8"):
        convert(torch.float8_e5m2fnuz)

    @pytorch_utils.retry_on_oom_or_skip_test
    def flaky(failures):
        if failures:
            raise failures.pop()
        return "done"

    assert flaky([MemoryError()]) == "done"
    with pytest.raises(unittest.SkipTest):
        flaky([MemoryError(), MemoryError()])


def test_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "dsl.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})
