"""How generated C reads, and the instructions that it becomes."""

import re
from pathlib import Path

import numpy as np
import pytest
from machines import HOST, Call, Machine, at, index, load, routine, size

from fuser.codegen.c import render_with_map
from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.kernel.expressions import Apply, Function, Memory, Prim, Symbol
from fuser.kernel.primitives import add, const, convert, lt, mul, prim, select, sub
from fuser.kernel.statements import Comment, Kernel, Loop, Origin, Store
from fuser.targets import Cpu

Float, Double, Int = DataType.Float, DataType.Double, DataType.Int
T0, T3 = Memory("T0", Float), Memory("T3", Float, written=True)


def squares(path="/home/me/model.py"):
    j, n = size("j"), size("i0")
    loops, origins = [], {}
    for start, count in ((index(0), None), (None, sub(n, j))):
        x = load(T0, j, 8, count)
        shifted = add(x, -0.1)
        origins[x], origins[shifted] = (
            Origin(0, SourceLine(path, 1)),
            Origin(1, SourceLine(path, 4)),
        )
        store = Store(at(T3, j, 8, count), mul(shifted, shifted), Origin(3, SourceLine(path, 5)))
        reach = 1 if start is None else 8
        loops.append(Loop(j, start, n, index(8), (store,), reach, once=start is None))
    return routine("squares", [T0, T3, n, size("unused")], loops, origins=origins)


def test_a_routine_reads_as_if_written_by_hand():
    text, tensors, *_ = render_with_map(Kernel((), (squares(),)), Cpu("avx2"))
    assert text[text.index("static int32_t") : text.index("\nint32_t squares(")] == (
        """\
static int32_t squares_tasks(const float *restrict T0, float *restrict T3, int64_t i0) {
    int64_t j = 0;
    for (; j <= i0 - 8; j += 8) {
        const f32x8 t1 = load_f32x8(&T0[j]) - 0.1f;  // model.py:4
        store_f32x8(&T3[j], t1 * t1);  // model.py:5
    }
    if (j < i0) {
        const int64_t count = i0 - j;
        const f32x8 t1 = load_first_f32x8(&T0[j], count) - 0.1f;
        store_first_f32x8(&T3[j], t1 * t1, count);
    }
    return 0;
}
"""
    )
    lines = text.split("\n")
    assert [
        (lines[number - 1].split("(")[0].strip(), found) for number, found in tensors.items()
    ] == [
        ("const f32x8 t1 = load_f32x8", (0, 1)),
        ("store_f32x8", (3,)),
        ("const f32x8 t1 = load_first_f32x8", (0, 1)),
        ("store_first_f32x8", (3,)),
    ]


def test_a_unit_defines_only_what_it_uses():
    text = render_with_map(Kernel((), (squares(),)), Cpu("avx2")).text
    defined = re.findall(r"^(?:INLINE \w+|typedef \w+|#define) (\w+)", text, re.MULTILINE)
    assert len(defined) > 5
    assert [name for name in defined if len(re.findall(rf"\b{name}\b", text)) < 2] == []


AWKWARD = [
    "*/ x /*",
    "a\n#error b",
    "a\r#error b",
    "a\\",
    "a\\ ",
    "a??/",
    "a???/",
    "größe\u202e\udc80\0",
]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_users_text_stays_text(compiler):
    names = [
        *AWKWARD,
        "float",
        "failure",
        "min_f32",
        "f32x8",
        "int64_t",
        "9",
        "",
        "linux",
        "INT32_MAX",
    ]
    symbols = [Symbol(Float, 1, name) for name in names]
    body, origins = [], {}
    for k, symbol in enumerate(symbols):
        value = prim("min", symbol, 100)
        origins[value] = Origin(k, SourceLine(symbol.name, 1))
        body += [Comment(symbol.name), Store(at(T3, index(k)), value)]
    only = routine("f", [T3, *symbols], body, origins=origins, comment="a\\")
    machine = Machine(HOST.isa, compiler)
    text = render_with_map(Kernel(tuple(AWKWARD), (only,)), machine.cpu).text
    assert "// größe" in text
    machine.compile(text, "-trigraphs")
    result, numbers = np.zeros(len(names), np.float32), [k + 0.5 for k in range(len(names))]
    machine.execute(machine.build(text), [Call("f", [result, *numbers])])
    assert result.tolist() == numbers


def test_float_constants_are_exact():
    random = np.random.default_rng(0)
    routines, calls, expected = [], [], []
    for dtype in (Float, Double):
        values = np.frombuffer(random.bytes(200 * dtype.itemsize), dtype.numpy)
        values = np.append(values[~np.isnan(values)], np.array([12583166, 1e7, 1e22], dtype.numpy))
        target = Memory("target", dtype, written=True)
        stores = [Store(at(target, index(k)), const(v, dtype)) for k, v in enumerate(values)]
        routines.append(routine(dtype.value, [target], stores))
        calls.append(Call(dtype.value, [np.zeros_like(values)]))
        expected.append(values.tobytes())
    HOST.run(routines, calls)
    assert [call.arguments[0].tobytes() for call in calls] == expected


def test_a_function_is_printed_once_and_its_rare_side_is_a_branch():
    lanes = HOST.widths[0]
    x = Symbol(Float, lanes, "x")
    huge = lt(100, x)
    rare = select(huge, prim("libm", x, detail="cbrt"), mul(x, 2))
    body = select(Prim(DataType.Bool, 1, "any", (huge,), None), rare, mul(x, 2))
    function = Function("tame", (x,), body, "Twice, or the cube root.", ((huge, "huge"),))
    value = load(T0, index(0), lanes)
    for _ in range(2):
        value = Apply(Float, lanes, function, (value,))
    only = routine("f", [T0, T3], [Store(at(T3, index(0), lanes), value)])
    text = render_with_map(Kernel((), (only,)), HOST.cpu).text
    assert text.count("// Twice, or the cube root.") == 1
    assert re.search(r"if \(__builtin_expect\(.*huge.*, 0\)\) \{\n +result = .*cbrt_f32", text)
    given = np.resize(np.array([1, 256, 3, 512], np.float32), lanes)
    given[1] = 1000
    result = np.zeros_like(given)
    HOST.execute(HOST.build(text), [Call("f", [given, result])])
    np.testing.assert_allclose(result[:4], [4, 20, 12, 16], rtol=1e-6)


# For each case: the memory types read and written, what is computed, and an instruction to expect.
AVX2 = {
    "select": (Float, Float, lambda a, b: select(lt(a, b), mul(a, b), b), "vblendvps"),
    "least": (Float, Float, lambda a, b: prim("min", a, b), "vminps"),
    "fused": (Float, Float, lambda a, b: prim("fma", a, b, a), "vfmadd"),
    "root": (Float, Float, lambda a, b: prim("sqrt", prim("rint", a)), "vsqrtps"),
    "wide_select": (Double, Double, lambda a, b: select(lt(a, b), add(a, b), b), "vcmpltpd"),
    "wide_compare": (Int, Float, lambda a, b: convert(lt(a, b), Float), "vpcmpgtq"),
    "widen": (Float, Double, lambda a, b: convert(a, Double), "vcvtps2pd"),
    "count": (Int, Double, lambda a, b: convert(a, Double), "vaddpd"),
    "pixels": (DataType.UInt8, DataType.Int16, add, "vpmovzxbd"),
    "half": (DataType.Half, DataType.Half, add, "vcvtps2ph"),
    "bfloat": (DataType.BFloat16, DataType.BFloat16, add, "vpshufb"),
}


def test_gcc_keeps_common_operations_in_whole_vectors():
    routines = []
    for name, (read, written, compute, _) in AVX2.items():
        source, target = Memory("source", read), Memory("target", written, written=True)
        value = compute(load(source, index(0), 8), load(source, index(8), 8))
        routines.append(routine(name, [source, target], [Store(at(target, index(0), 8), value)]))
    machine = Machine("avx2", "gcc")
    assembly = Path(
        machine.compile(render_with_map(Kernel((), tuple(routines)), machine.cpu).text, "-S")
    ).read_text()
    for name, (*_, instruction) in AVX2.items():
        body = assembly.split(f"\n{name}:")[1].split(".cfi_endproc")[0]
        assert instruction in body, body
        assert not re.search(r"vpextr|vpinsr|vinsertps|vcomis|vcvtsi2|%rsp", body), body
