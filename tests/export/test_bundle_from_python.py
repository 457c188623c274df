import hashlib
import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from bundles import build, run

import fuser
from fuser import DataType, FuserError, FusionDefinition
from fuser.errors import InputError, ToolchainError
from fuser.runtime import _native
from fuser.tools.export import abi
from fuser.tools.workloads import WORKLOADS

ODD = 'a "b" \\ ??/ %s */ ${c};\n é'
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def define(program):
    with FusionDefinition() as fd:
        for output in program(fd) or ():
            fd.add_output(output)
    return fd


def columns(fd):
    x = fd.define_tensor([-1, -1], stride_order=[0, 1])
    return [x * fd.define_scalar(dtype=DataType.Int8)]


def outputs(fd):
    x = fd.define_tensor([-1, -1], True, DataType.BFloat16)
    y = x + x
    return [x, fd.ops.permute(x, [1, 0]), y, y, fd.ops.stride_order(y, [0, 1])]


def written(fd):
    a, b = fd.define_tensor([-1], True), fd.define_tensor([-1])
    fd.add_output(a + b, alias_input=a)


def lookup(fd):
    table, index = fd.define_tensor([-1, 3], True), fd.define_tensor([-1], True, DataType.Int)
    return [fd.ops.index_select(table, index, 0)]


def stretch(fd):
    x, rows = fd.define_tensor([-1], True), fd.define_scalar(dtype=DataType.Int)
    return [fd.ops.reshape(x, [rows, -1]) + fd.define_tensor([-1, -1], True)]


def chain(fd):
    x = fd.define_tensor([-1], True)
    for _ in range(8):
        x = fd.ops.segment_set(x[::-1] * 2 + 1)
    return [x]


def noise(fd):
    return [fd.ops.uniform(0.0, 1.0, [fd.define_scalar(dtype=DataType.Int)])]


def rotate(fd):
    x = fd.define_tensor([-1], True, DataType.ComplexFloat)
    return [x * fd.define_scalar(dtype=DataType.ComplexDouble)]


def contraction(fd):
    x, y = (fd.define_tensor([-1, -1], True) for _ in "xy")
    return [fd.ops.sum(x[:, :, None] * y[None], [1])]


@pytest.fixture(scope="module")
def shifted():
    @fuser.custom_op
    def shifted(ctx, x):
        return {"y": (x.dtype, x.shape)}

    @shifted.register("c", "float32[0]")
    def handler(ctx):
        body = "for (int64_t i = begin; i < end; i++) y[i] = x[i] + (float)by;"
        by = ctx.attrs.get("by", float)
        return ctx.kernel(body, tasks=ctx.results[0].shape[0], values={"by": by})

    yield shifted
    shifted.remove()


@pytest.fixture(scope="module")
def fusions(shifted):
    programs = columns, outputs, written, lookup, stretch, chain, noise, rotate, contraction
    return {program.__name__: define(program) for program in programs} | {
        "layer_norm_backward": WORKLOADS["layer_norm_backward"].define(),
        ODD: define(lambda fd: [shifted(fd.define_tensor([-1])[2:], by=0.5) * 2]),
    }


@pytest.fixture(scope="module")
def built(fusions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    examples = {
        "columns": [[((4, 5), np.float32), 1]],
        "stretch": [[floats(3), 1, floats(2, 3)]],
        "contraction": [[floats(30, 300), floats(300, 40)]],
    }
    fuser.export(fusions, folder, prefix="My_lib", examples=examples)
    return build(folder)


@pytest.fixture(scope="module")
def bundle(built):
    return fuser.load(built)


@pytest.fixture
def same(fusions, bundle):
    def check(name, *inputs):
        results = bundle[name].execute(inputs)
        for ours, theirs in zip(results, fusions[name].execute(inputs), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.tobytes() == theirs.tobytes()
        return results

    return check


@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (7, 3), (33, 130), (2100, 257)])
def test_same_bits_at_every_size(same, shape):
    same("layer_norm_backward", *WORKLOADS["layer_norm_backward"].make_inputs(shape))


@pytest.mark.parametrize("sizes", [(300, 20, 400), (1, 20, 30), (3, 3, 3), (0, 4, 4), (9, 5000, 9)])
def test_a_contraction_serves_every_class_of_sizes(bundle, sizes):
    x, y = floats(*sizes[:2]), floats(*sizes[1:])
    (result,) = bundle["contraction"].execute([x, y])
    np.testing.assert_allclose(result, x.astype(np.float64) @ y, rtol=1e-5, atol=1e-4)


def test_an_example_gives_a_contraction_its_tiles(same):
    same("contraction", floats(31, 400), floats(400, 41))


def test_keys_and_the_fallback(built, same):
    manifest = json.loads((built / "manifest.json").read_text())["fusions"]
    assert manifest["columns"]["keys"] == ["float32[1,0]", "float32[0,1]", None]
    assert manifest["lookup"]["keys"] == ["float32[0,1] int64[0]"]
    x = floats(37, 50)
    for view in (x, x.T, x[::-2, 1::3], np.broadcast_to(x[0], x.shape), x.astype(">f4")):
        np.testing.assert_array_equal(same("columns", view, -3)[0], view * -3)


def test_every_output_is_new_memory(same):
    x = floats(4, 6).astype(ml_dtypes.bfloat16)
    results = same("outputs", x)
    arrays = [x, *results]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    assert results[1].flags.c_contiguous and results[4].flags.f_contiguous


def test_written_input_even_if_it_overlaps(bundle):
    a = floats(100_000)
    for b in (floats(100_000), a[::-1], a):
        expected = a + b
        assert bundle["written"].execute([a, b]) == []
        np.testing.assert_array_equal(a, expected)
    a.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        bundle["written"].execute([a, a])


def test_stretching_needs_an_example(bundle, same):
    same("stretch", floats(12), 3, floats(3, 4))
    same("stretch", floats(5), 1, floats(7, 5))
    with pytest.raises(InputError, match=r"No exported variant .* as an example"):
        bundle["stretch"].execute([floats(5), 5, floats(5, 4)])


def test_dead_temporaries_are_reused(bundle, same):
    x = floats(100_000)
    same("chain", x)
    call, _, _ = bundle["chain"]._prepare([x])
    assert 2 * x.nbytes <= call.workspace_bytes < 3 * x.nbytes


def test_random_state_and_numbers(fusions, bundle, same):
    draws = []
    for subject in (bundle["noise"], fusions["noise"]):
        fuser.manual_seed(3)
        draws.append([subject.execute([9])[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]
    for number in (2j + 0.1, 0.3, 7, True, 2**63 + 5, 10**30):
        same("rotate", floats(10).view(np.complex64), number)


def test_custom_op_under_an_odd_name(built, same):
    x = floats(9)
    np.testing.assert_array_equal(same(ODD, x)[0], (x[2:] + np.float32(0.5)) * 2)
    for path in built.parent.glob("*/*.c"):
        assert str(Path(__file__).parent) not in path.read_text()


@pytest.mark.parametrize(
    ("name", "inputs", "kind", "words"),
    [
        ("lookup", [floats(2, 3)], InputError, "takes 2 arguments, but got 1"),
        ("lookup", [floats(2, 3), np.array([2])], InputError, r"python.py:\d+: .* out of range"),
        ("lookup", [floats(2, 4), np.array([0])], InputError, "size 4 on axis 1, but is .* 3"),
        ("lookup", [floats(2, 3), floats(1)], InputError, r'keys are: "float32\[0,1\] int64\[0\]"'),
        ("lookup", [floats(2, 3), "text"], InputError, "Argument 1 is of type str"),
        ("columns", [floats(2), 1], InputError, "dtype float32 and rank 2"),
        ("columns", [floats(2, 2), 128], InputError, "a number that int8 can hold"),
        ("columns", [floats(2, 2), 1.0], InputError, "a number that int8 can hold"),
        ("noise", [2**62], InputError, "overflows"),
        ("noise", [-1], InputError, "cannot be -1"),
        (ODD, [floats(8)[::2]], InputError, "no fallback"),
        ("other", [], FuserError, "no fusion named 'other', only 'columns'"),
    ],
)
def test_bad_calls(bundle, name, inputs, kind, words):
    with pytest.raises(kind, match=words):
        bundle[name].execute(inputs)


def test_torch_tensors(bundle):
    torch = pytest.importorskip("torch")
    x = torch.randn(3, 4, dtype=torch.bfloat16)
    assert torch.equal(bundle["outputs"].execute([x])[2], x + x)
    a = torch.ones(3)
    bundle["written"].execute([a, torch.ones(3)])
    assert a.tolist() == [2, 2, 2] and a._version == 1


def test_load_needs_no_compiler(built):
    script = (
        "import sys, fuser, numpy\n"
        "print(fuser.load(sys.argv[1])['columns'].execute([numpy.ones((1, 2), 'f'), 3])[0])\n"
        "print({'sympy', 'jinja2', 'networkx', 'fuser.pipeline'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", script, built, env={"PATH": ""}) == "[[3. 3.]]\nset()\n"


def rewrite(folder, name, contents, sign=False):
    old = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    (folder / name).write_bytes(contents)
    if sign:
        sums = folder / "checksums.txt"
        sums.write_text(sums.read_text().replace(old, hashlib.sha256(contents).hexdigest()))


@pytest.fixture
def copy(built, tmp_path):
    for name in ("manifest.json", "isa.txt", "libMy_lib.so", "checksums.txt"):
        shutil.copy(built / name, tmp_path)
    assert ODD in fuser.load(tmp_path) and "other" not in fuser.load(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["manifest.json", "isa.txt", "libMy_lib.so", "checksums.txt"])
def test_damaged_bundle(copy, name):
    whole = (copy / name).read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for contents in (whole[: len(whole) // 2], bytes(flipped), b"", b"[]"):
        rewrite(copy, name, contents)
        with pytest.raises(FuserError, match="is damaged"):
            fuser.load(copy)
    (copy / name).unlink()
    with pytest.raises(FuserError, match=f"not a built bundle.*{name}"):
        fuser.load(copy)


@pytest.mark.parametrize("word", [b'"fusions"', b'"inputs"', b"My_lib_chain"])
def test_manifest_damaged_before_the_build(copy, word):
    text = (copy / "manifest.json").read_bytes()
    rewrite(copy, "manifest.json", text.replace(word, word.upper()), sign=True)
    with pytest.raises(FuserError, match="is damaged"):
        fuser.load(copy)


def test_newer_bundle(copy):
    rewrite(copy, "manifest.json", json.dumps({"kind": abi.KIND, "format": 3}).encode())
    with pytest.raises(FuserError, match=r"has format 3.*Upgrade"):
        fuser.load(copy)


def test_bundle_for_another_cpu(copy):
    other = "avx2" if "neon" in _native.supported_isas() else "neon"
    rewrite(copy, "isa.txt", f"{other}\n".encode(), sign=True)
    with pytest.raises(ToolchainError, match=f"built for {other}, but this CPU runs"):
        fuser.load(copy)


def test_bundle_of_format_1_still_loads(tmp_path):
    """The fixture was written by the first release. Never export it again."""
    bundle = fuser.load(build(Path(__file__).parent / "format_1", tmp_path))
    x = np.arange(6.0).reshape(2, 3)
    for view in (x, x.T):
        np.testing.assert_array_equal(bundle["scale"].execute([view, 2])[0], view * 2)


def test_library_call_is_refused_by_name(tmp_path):
    fd = define(lambda fd: [fd.ops.matmul(*(fd.define_tensor([-1, -1], True) for _ in "ab"))])
    with pytest.raises(FuserError, match=r"export 'head': it calls matmul at .*python.py:\d+"):
        fuser.export({"head": fd}, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("names", "options", "words"),
    [
        ([], {}, "in a dict"),
        (["a\0b"], {}, "cannot name"),
        (["a"], {"isa": "mmx"}, "Choose from avx512"),
        (["a"], {"prefix": "a b"}, "must be a name in C"),
        (["a"], {"examples": [[1]]}, "examples in a dict"),
        (["a"], {"examples": {"b": []}}, "no such fusion"),
        (["a"], {"examples": {"a": [[1]]}}, "Argument 0 is the int 1"),
    ],
)
def test_bad_requests(tmp_path, names, options, words):
    with pytest.raises(FuserError, match=words):
        fuser.export(dict.fromkeys(names, define(chain)), tmp_path, **options)


def test_only_a_bundle_is_overwritten(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(FuserError, match="neither empty nor a bundle"):
        fuser.export({"a": define(lookup)}, tmp_path)
    folder, fd = tmp_path / "bundle", define(lookup)
    fuser.export({"a": define(columns)}, folder, isa="sse2")
    fuser.export({"a-b": fd, "a b": fd, "a_b": fd}, folder, isa="sse2")
    assert sorted(path.name for path in folder.glob("sse2/*")) == ["fusions.c", "kernel0.c"]
    fusions = json.loads((folder / "manifest.json").read_text())["fusions"].values()
    assert [each["symbol"] for each in fusions] == ["fused_a_b_2", "fused_a_b_3", "fused_a_b"]
