import pytest

from fuser import DataType, FusionDefinition
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.fingerprint import fingerprint
from fuser.ir.printer import format_fusion, format_scalar
from fuser.ir.scalars import ScalarInput, apply

A, B, C = (ScalarInput(DataType.Int, name, name) for name in range(3))

PROGRAM = """\
with FusionDefinition() as fd:
    x = fd.define_tensor([-1, 4], dtype=DataType.Float)
    scale = fd.define_scalar(dtype=DataType.Float)
    total = fd.ops.sum(x * scale + 0.0, [1], keepdim=True)
    fd.add_output(fd.ops.reshape(x - total, [-1])[1::2])
"""


def defined(source, path="model.py"):
    namespace = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(compile(source, path, "exec"), namespace)
    return fusion_of(namespace["fd"])


@pytest.mark.parametrize(
    ("scalar", "text"),
    [
        (apply("mul", apply("mul", A, B), C), "i0 * i1 * i2"),
        (apply("mul", apply("add", A, B), C), "(i0 + i1) * i2"),
        (apply("sub", A, apply("sub", B, C)), "i0 - (i1 - i2)"),
        (apply("mul", A, apply("floor_divide", B, C)), "i0 * (i1 // i2)"),
        (apply("ceildiv", apply("add", A, B), 1), "ceilDiv(i0 + i1, 1)"),
        (apply("eq", apply("lt", A, B), apply("lt", B, C)), "(i0 < i1) == (i1 < i2)"),
        (apply("neg", apply("add", A, B)), "-(i0 + i1)"),
    ],
)
def test_scalars_have_only_the_parentheses_that_they_need(scalar, text):
    assert format_scalar(scalar) == text


def test_a_shared_expression_is_written_once():
    scalar = A
    for _ in range(2000):
        scalar = apply("add", scalar, scalar)
    assert len(format_scalar(scalar)) < 2000 * 50


def test_one_op_a_line_with_the_line_of_the_user():
    lines = [" ".join(line.split()) for line in format_fusion(defined(PROGRAM)).splitlines()]
    assert lines[:7] == [
        "float32 T0[i0, 4] = argument 0 # model.py:2",
        "float32 s2 = argument 1",
        "float32 T1[i0, 4] = mul(T0, s2) # model.py:4",
        "float32 T2[i0, 4] = add(T1, 0.0) # model.py:4",
        "float32 T3[i0] = sum(T2, dims=[1]) # model.py:4",
        "float32 T4[i0, 1] = broadcast(T3, [a8] -> [a8, b9]) # model.py:4",
        "float32 T5[i0, 4] = sub(T0, T4) # model.py:5",
    ]
    assert any("[a12, a13] -> [?14]; ?14{i0 * 4} = merge(a12, a13)" in line for line in lines)
    assert lines[-2:] == ["return T7", "check i1 == 4"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.0", "-0.0"),
        ("[-1, 4]", "[-1, 5]"),
        ("[-1, 4],", "[-1, 4], True,"),
        ("scalar(dtype=DataType.Float)", "scalar(dtype=DataType.Double)"),
        ("x - total", "total - x"),
        ("[1], keepdim", "[0], keepdim"),
        ("sum", "max"),
        ("1::2", "1::3"),
        ("1::2]", "1::2], stride_order=[0]"),
        ("    total", "\n    total"),
        ("    fd.add_output", "    x + x[::2]; fd.add_output"),
    ],
)
def test_the_fingerprint_sees_every_change(old, new):
    assert old in PROGRAM
    assert fingerprint(defined(PROGRAM.replace(old, new))) != fingerprint(defined(PROGRAM))


def test_the_fingerprint_depends_on_the_path_but_not_on_object_identity():
    assert fingerprint(defined(PROGRAM)) == fingerprint(defined(PROGRAM))
    assert fingerprint(defined(PROGRAM)) != fingerprint(defined(PROGRAM, "other.py"))
