"""Bad programs get an error that names the cause and the user's line."""

import contextlib
import inspect
import math
import random
import warnings

import numpy as np
import pytest
from dsl_programs import assert_equal, counting, define, interpret

from fuser import DataType, FuserError, FusionDefinition
from fuser.errors import DefinitionError, InputError
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import builder
from fuser.ops.table import OPS

D = DataType

# x is Float [-1, -1], f is Float [2, 3], n is Int [-1], and p is a 0-d Float.
REJECTED = [
    ("fd.define_tensor([-2])", "cannot be -2"),
    ("fd.define_tensor([-1], [True, True])", "contiguity has 2"),
    ("fd.define_tensor([-1, -1], stride_order=[0, 0])", "stride order"),
    ("fd.define_tensor([2], [-1])", "negative"),
    ("fd.define_tensor([1] * 33)", "at most 32 axes"),
    ("fd.define_scalar(math.nan, D.Int)", "cannot hold"),
    ("fd.add_output(x, x + 1)", "must be an input"),
    ("fd.add_output(x, x), fd.add_output(x, x)", "already"),
    ("fd.add_output(x, p)", "rank"),
    ("x.size(2)", "out of range"),
    ("x + FusionDefinition().__enter__().define_scalar()", "another FusionDefinition"),
    ("f + ops.permute(f, [1, 0])", "sizes 2 and 3"),
    ("n / n", "fd.ops.div, which truncates, or fd.ops.truediv"),
    ("x.size(0) % 2", "fd.ops.mod, .* or fd.ops.remainder"),
    ("bool(x > 0)", "ops.where"),
    ("x & x", "not defined for DataType.Float"),
    ("ops.imag(x)", "not defined"),
    ("ops.nextafter(n, n)", "Float or Double"),
    ("ops.complex(x, n)", "parts"),
    ("ops.complex(x, fd.define_scalar(D.Float))", "two tensors or two scalars"),
    ("ops.where(x, x, x)", "must be Bool"),
    ("ops.sum(x, [])", "empty"),
    ("ops.sum(x, [0, -2])", "twice"),
    ("ops.max(x, [0], dtype=D.Float)", "no dtype"),
    ("ops.max(x + 1j)", "not defined"),
    ("ops.argmax(f[:0])", "empty axis"),
    ("ops.var(x, [0], -1)", "correction"),
    ("ops.var_mean(ops.cast(x, D.Half), [0])", "Half"),
    ("ops.cumsum(p, 0)", "out of range"),
    ("ops.broadcast(x, [True, False])", "1 flags are False"),
    ("ops.broadcast_in_dim(x, [2, 3], [0])", "1 axes are given"),
    ("ops.broadcast_in_dim(x, [2, 3], [0, 0])", "twice"),
    ("ops.broadcast_in_dim(x, [2, 3], [0, 2])", "out of range"),
    ("ops.broadcast_in_dim(x, [2], [0, 1])", "rank 1"),
    ("ops.expand(f, [4, 3])", "only a size of 1"),
    ("ops.cat([])", "at least one"),
    ("ops.cat([x, p])", "ranks"),
    ("ops.cat([x[0], n])", "dtypes"),
    ("ops.cat([f, f[:, :2]])", "sizes 2 and 3"),
    ("ops.cat([f, f[:, :1]])", "must have 1"),
    ("ops.cat([x, x], 2)", "out of range"),
    ("ops.reshape(x, [-1, -1])", "only one"),
    ("ops.reshape(f, [4, 2])", r"\(2, 3\) cannot become one of 8"),
    ("ops.reshape(f, [4, -1])", "no size for -1"),
    ("ops.reshape(f[:0], [0, -1])", "no size for -1"),
    ("ops.reshape(x, [ops.log(x.size(0))])", "cannot depend on `log`"),
    ("ops.permute(x, [0])", "1 axes are given"),
    ("ops.permute(x, [1, 1])", "twice"),
    ("ops.squeeze(x, [0])", "not a broadcast axis"),
    ("ops.squeeze(x, [0], True)", "not a broadcast axis"),
    ("ops.squeeze(p, [0])", "out of range"),
    ("ops.slice(x, [-1, 0], [1, 1])", "cannot be negative"),
    ("ops.slice(x, [2, 0], [1, 1])", "before the start"),
    ("ops.slice(x, [0, 0], [1, 1], [1, 0])", "step cannot be 0"),
    ("ops.slice(x, [0], [1])", "1 entries"),
    ("ops.slice(f, [0, 0], [2, 4], manual_normalization=True)", "does not fit"),
    ("x[0, 0, 0]", "too many"),
    ("f[2]", "index 2 is out of range"),
    ("ops.pad(x, [1])", "not pairs"),
    ("ops.pad(n, [1, 1, 1, 1])", "not pairs"),
    ("ops.pad(f, [-2, -2])", "size -1"),
    ("ops.pad(x, [1, 1], 1)", "cannot fill"),
    ("ops.full([-2], 0, D.Float)", "cannot be -2"),
    ("ops.iota(2.5)", "integer"),
    ("ops.iota(3, 0.5)", "does not suit"),
    ("ops.iota(3, 0, 0)", "step cannot be 0"),
    ("ops.iota(3, math.inf, 1.0, D.Float)", "start cannot be inf"),
    ("ops.uniform(0, 1, [2], dtype=D.Int)", "floating"),
    ("ops.normal(0, 1, [2], rng_seed=1)", "both"),
    ("ops.gather(x, n, 0)", "rank"),
    ("ops.gather(x, x, 0)", "integer dtype"),
    ("ops.gather(f, ops.full([3, 3], 0, D.Int), 1)", "only 2"),
    ("ops.index_select(x, n, 2)", "out of range"),
    ("ops.index_select(f[:0], ops.iota(2), 0)", "is empty"),
    ("ops.scatter(x[0], n, n, 0)", "values are DataType.Int"),
    ("ops.topk(f, 4)", "k is 4"),
    ("ops.topk(f, -1)", "k is -1"),
    ("ops.triu(n)", "rank 2"),
    ("f @ f", "sizes 3 and 2"),
    ("x @ n", "Cast one"),
    ("ops.linear(f, f, f[0])", "bias has size 3"),
    ("ops.sdpfa_fwd(x, x, x)", "4 or more"),
    ("ops.batch_norm(x + 1j, None, None, None, None, 0.1, 0.1, True)", "not defined"),
]
WRONG_TYPES = [
    ("fd.define_tensor([1.5])", "integer"),
    ("fd.define_tensor([2**63])", "64-bit"),
    ("fd.add_output(x.size(0))", "needs a tensor"),
    ("ops.permute(x, [0.0, 1.0])", "integer"),
    ("ops.var_mean(x, [0.0])", "integer"),
    ("ops.cumsum(x, 0.0)", "integer"),
    ("ops.cast(x, 'float32')", "cannot take a str"),
    ("ops.cast(x, np.float32)", "Use a member of fuser.DataType"),
    ("ops.reshape(x, [D.Int])", "integer"),
    ("ops.sum(x, dim=0, dims=[1])", "two names"),
    ("ops.add(x)", "takes 2 operands"),
    ("ops.add_alpha(x, x, x)", "needs a scalar"),
    ("np.ones(2) * x", "Define an input"),
    ("x + 2**64", "64 bits"),
]


def raised_by(statement):
    with FusionDefinition() as fd, pytest.raises(DefinitionError) as caught:
        names = {"fd": fd, "ops": fd.ops, "math": math}
        names["x"], names["f"], names["p"] = map(fd.define_tensor, ([-1, -1], [2, 3], []))
        names["n"] = fd.define_tensor([-1], dtype=D.Int)
        exec(compile(f"\n\n{statement}", "user.py", "exec"), globals() | names)
    assert str(caught.value).startswith("user.py:3: ")
    return caught


@pytest.mark.parametrize(("statement", "message"), REJECTED)
def test_rejected(statement, message):
    raised_by(statement).match(message)


@pytest.mark.parametrize(("statement", "message"), WRONG_TYPES)
def test_wrong_types_are_type_errors_too(statement, message):
    caught = raised_by(statement)
    assert caught.match(message) and isinstance(caught.value, TypeError)


def test_nothing_to_execute():
    with FusionDefinition() as fd:
        fd.define_tensor([-1])
    for definition in (fd, FusionDefinition()):
        with pytest.raises(NotImplementedError, match="no output"):
            definition.execute([])


def test_ops_need_an_open_definition():
    with pytest.raises(FuserError, match="inside `with"):
        FusionDefinition().define_tensor([-1])


@pytest.mark.parametrize(
    "inputs",
    [
        [counting(3)],
        [2.0, 2.0],
        [counting(3), counting(3)],
        [counting(3, dtype=np.float64), 2.0],
        [counting(3, 1), 2.0],
        [counting(3), 2j],
    ],
)
def test_wrong_arguments(inputs):
    with pytest.raises(InputError, match=r"[Aa]rgument"):
        define(lambda ops, x, s: x * s, counting(3), 1.0).execute(inputs)


def test_an_unknown_option():
    with pytest.raises(TypeError, match="devise"):
        define(lambda ops, x: -x, counting(3)).execute([counting(3)], devise="cpu")


def test_a_failed_op_leaves_no_trace():
    def program(ops, x, y):
        with pytest.raises(DefinitionError):
            ops.pad(x, [-5, 0, -9, 0])
        return y + 1

    with FusionDefinition() as fd:
        fd.add_output(program(fd.ops, fd.define_tensor([2, -1]), fd.define_tensor([])))
    assert "pad" not in repr(fd)
    assert_equal(interpret(fd, [counting(2, 3), np.array(1, np.float32)]), [2])


def test_braces_in_a_path_stay_text():
    with FusionDefinition() as fd:
        exec(compile("fd.add_output(-fd.define_tensor([3]))", "{0}{x}.py", "exec"), {"fd": fd})
    with pytest.raises(InputError, match=r"\{0\}\{x\}\.py:1: argument 0 has size 4 on axis 0"):
        fd.execute([counting(4)])


def test_the_limit_on_ops(monkeypatch):
    monkeypatch.setattr(builder, "MAX_OPS", 50)
    with FusionDefinition() as fd, pytest.raises(DefinitionError, match="at most 50 ops"):
        x = fd.define_tensor([-1])
        for _ in range(50):
            x = -x


@pytest.mark.parametrize("dtype", [D.Bool, D.UInt8, D.Index, D.Half, D.Double, D.ComplexFloat])
def test_any_op_on_any_operands_is_built_or_refused(dtype):
    rng = random.Random(dtype.name)
    with FusionDefinition() as fd:
        tensors = [fd.define_tensor(shape, dtype=dtype) for shape in ([], [-1], [2, 1], [-1] * 4)]
        tensors += [fd.define_tensor([-1, -1], dtype=other) for other in (dtype, D.Int, D.Bool)]
        scalars = [fd.define_scalar(dtype), 0, 1, -1, 0.5, 2j, True]
        others = [
            None,
            dtype,
            [],
            [0],
            [1, 0],
            [-1, 2],
            [scalars[0], 1],
            [True, False],
            tensors[1:2],
        ]
        for name in dir(fd.ops):
            if name.startswith("_"):
                continue
            method = getattr(fd.ops, name)
            parameters = inspect.signature(method).parameters.values()
            annotations = [p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY]
            if name in OPS and OPS[name].public:
                annotations *= OPS[name].arity
            pools = [
                tensors
                if text.startswith("TensorView")
                else tensors + scalars
                if text.startswith("Operand")
                else scalars
                if text in ("int", "bool", "Size")
                else others
                for text in annotations
            ]
            for _ in range(4 if name in OPS else 40):
                with contextlib.suppress(DefinitionError), warnings.catch_warnings(action="ignore"):
                    method(*map(rng.choice, pools))
    assert len(fusion_of(fd).unused) > 500
