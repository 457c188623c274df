import inspect
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fuser
from fuser import DataType, FusionDefinition
from fuser.errors import DefinitionError, InputError, ToolchainError
from fuser.runtime.building import nvrtc
from fuser.runtime.cuda.device import cubin
from tests.cuda.emulation import emulated

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_op.py"
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def unary():
    @fuser.custom_op
    def mark(ctx, x):
        return {"y": (x.dtype, x.shape)}

    return mark


def filling(op, value, key=None, target="c"):
    def handler(ctx):
        if target == "python":
            ctx.results[0][...] = value
            return None
        body = "for (int64_t i = 0; i < y_shape[0] * y_shape[1]; i++) y[i] = value;"
        return ctx.kernel(body, values={"value": value})

    op.register(target, key)(handler)


def needs_nvrtc():
    try:
        nvrtc.version()
    except ToolchainError:
        pytest.skip("needs NVRTC")


def example_case(rows, columns):
    inputs = [floats(rows, columns), floats(rows, columns), floats(columns)]
    total = inputs[0].astype(float) + inputs[1]
    return inputs, 2 * np.tanh(total / np.sqrt((total**2).mean(1)[:, None] + 1e-5) * inputs[2])


def test_example_in_c_serves_every_size_and_fuses_around_the_call():
    fd = runpy.run_path(EXAMPLE)["define"]()
    counts = []
    for shape in [(3, 5), (1, 1), (0, 4), (700, 513)]:
        inputs, expected = example_case(*shape)
        np.testing.assert_allclose(fd.execute(inputs)[0], expected, atol=2e-6)
        counts.append(fuser.stats().compilations)
    assert len(set(counts)) == 1
    fd.validate(inputs)

    report = fd.inspect(example_case(3, 5)[0], timed=True)
    assert [s.kind for s in report.segments] == ["pointwise", "custom call", "pointwise"]
    assert len(report.exact_map.groups) == 3  # rows, columns and the weight's axis
    assert "rms_norm" in report.to_html()
    with pytest.raises(InputError, match=r"custom_op.py:\d+: rms_norm: a row has 5 .* has 4"):
        fd.execute([floats(3, 5), floats(3, 5), floats(4)])


def test_example_in_cuda():
    with emulated() as device:
        fd = runpy.run_path(EXAMPLE)["define"]()
        for shape in [(3, 300), (2, 5), (0, 5)]:
            inputs, expected = example_case(*shape)
            np.testing.assert_allclose(fd.execute(inputs)[0], expected, atol=2e-6)
    assert ("rms_norm_kernel", (3, (128, 1), 1024)) in [launch[:2] for launch in device.launches]
    needs_nvrtc()
    (text,) = [text for text in device.sources.values() if "rms_norm_kernel" in text]
    compiled = nvrtc.compile(text, 90)
    assert "rms_norm_kernel" in compiled.functions and "warning" not in compiled.log


def test_lookup_takes_the_specialised_kernel_then_the_fallback():
    op = unary()
    filling(op, 1, "float32[0,1]")
    filling(op, 2, " float32[1, 0] ")
    filling(op, 3, "int32[0,1]", "python")
    filling(op, 4)
    x = floats(4, 6)
    cases = [x, x.T, x.astype(np.int32), x[:, ::2], x.astype(np.float64)]
    assert [np.unique(op(case)).tolist() for case in cases] == [[1], [2], [3], [4], [4]]


def test_failed_lookup_lists_the_keys():
    op = unary()
    with pytest.raises(InputError, match="no kernel at all"):
        op(floats(2, 3))
    filling(op, 1, "float32[1,0]")
    filling(op, 1, "float64[0,1]", "python")
    listed = r"It has 'float32\[1,0\]' for 'c', 'float64\[0,1\]' for 'python'"
    with pytest.raises(InputError, match=rf"calls.py:\d+: mark .* 'float32\[strided\]'.*{listed}"):
        op(floats(4, 6)[:, ::2])


def test_size_one_fits_either_order_but_only_while_it_is_one():
    op = unary()
    filling(op, 1, "float32[1,0]")
    with FusionDefinition() as fd:
        fd.add_output(op(fd.define_tensor([-1, -1])))
    assert fd.execute([floats(1, 5)])[0].tolist() == [[1] * 5]
    with pytest.raises(InputError, match="no kernel"):
        fd.execute([floats(2, 5)])


@pytest.mark.parametrize("key", [None, "float32[0,1]"])
def test_registering_twice_is_an_error(key):
    op = unary()
    filling(op, 1, key)
    filling(op, 1, key, "python")
    with pytest.raises(DefinitionError, match="already"):
        filling(op, 2, key)


def test_a_name_is_defined_once_until_it_is_removed():
    def matmul(ctx, x):
        return {}

    with pytest.raises(DefinitionError, match="'matmul' already"):
        fuser.custom_op(matmul)
    old = unary()
    with pytest.raises(DefinitionError, match="'mark' already"):
        unary()
    old.remove()
    unary()
    with pytest.raises(DefinitionError, match="removed"):
        old(floats(2))


@pytest.mark.parametrize("key", ["", "float32", "float[0]", "float32[0,0]", "float32[1]", 3])
def test_bad_keys(key):
    with pytest.raises(DefinitionError, match="key"):
        unary().register("c", key)


def test_what_a_handler_is_given():
    @fuser.custom_op
    def probe(ctx, state, x, count, *scales):
        return {"new": state, "y": (DataType.Int, [count + 1, x.shape[0] // 2, 3])}

    seen = []

    @probe.register("c")
    def handler(ctx):
        seen.append(ctx)
        body = "new[0] = scales0 * scales1; y[0] = count; y[1] = x_strides[0]; y[2] = extra;"
        return ctx.kernel(body, values={"extra": ctx.operands[2].value * ctx.operands[1].shape[0]})

    state = np.zeros(4)
    new, y = probe(state, floats(12).astype(np.float16)[::3], 5, 0.5, 3.0)
    assert (new[0], y.shape, y[0, 0].tolist(), state[0]) == (1.5, (6, 2, 3), [5, 3, 20], 0)
    (ctx,) = seen
    buffers = [a for a in ctx.arguments if hasattr(a, "shape")]
    assert [(a.name, a.ctype, a.alignment, a.written, a.aliased) for a in buffers] == [
        ("state", "double", 8, True, True),
        ("x", "uint16_t", 2, False, False),
        ("new", "double", 8, True, True),
        ("y", "int64_t", 8, True, False),
    ]
    assert ctx.results[1].shape[2] == 3 and ctx.results[1].strides[1:] == (3, 1)
    assert ctx.device.cores == len(os.sched_getaffinity(0)) and ctx.device.vector_bytes >= 16


def test_tasks_and_scratch_on_several_threads():
    op = unary()

    @op.register("c")
    def reverse_rows(ctx):
        (x,) = ctx.operands
        body = """
            float *row = (float *)scratch;
            const int64_t n = x_shape[1];
            for (int64_t i = begin; i < end; i++) {
                for (int64_t j = 0; j < n; j++) row[j] = x[i * x_strides[0] + j * x_strides[1]];
                for (int64_t j = 0; j < n; j++) y[i * n + j] = row[n - 1 - j];
            }
        """
        return ctx.kernel(body, tasks=x.shape[0], scratch=4 * x.shape[1])

    with FusionDefinition() as fd:
        fd.add_output(op(fd.define_tensor([-1, -1], True)[1:, 2::3]))
    x = floats(900, 1000)
    np.testing.assert_array_equal(fd.execute([x])[0], x[1:, 2::3][:, ::-1])


def test_typed_attributes():
    op = unary()

    @op.register("python")
    def handler(ctx):
        get = ctx.attrs.get
        ctx.results[0][...] = (
            get("epsilon", float) + len(get("mode", str, "")) + sum(get("by", tuple, ()))
        )

    x = floats(1)
    assert op(x, epsilon=2) == 2 and op(x, epsilon=np.float32(1), mode="ab", by=[1, 2]) == 6
    with pytest.raises(DefinitionError, match=r"calls.py:\d+: mark .*, but was given eps"):
        op(x, eps=1.0)
    for wrong in ("small", True):
        with pytest.raises(DefinitionError, match="'epsilon' to be of type float, but it is the"):
            op(x, epsilon=wrong)
    with pytest.raises(DefinitionError, match="must be a fixed number"):
        op(x, epsilon=x)


@pytest.mark.parametrize("target", ["c", "python"])
def test_a_default_hides_no_misspelt_attribute(target):
    op = unary()

    @op.register(target)
    def handler(ctx):
        total = sum(ctx.attrs.get(name, float, 1.0) for name in ("scale_x", "scale_y"))
        if target == "c":
            return ctx.kernel(f"{ctx.results[0].name}[0] = {total};")
        return ctx.results[0].fill(total)

    assert op(floats(1), scale_y=2.0, block=32) == 3
    with pytest.raises(DefinitionError, match=r"'scalex'. Did you mean 'scale_x'"):
        op(floats(1), scalex=2.0)


def test_definition_prints_and_pickles():
    op = unary()
    op.register("python")(lambda ctx: ctx.results[0].fill(len(ctx.attrs.get("mode", str))))
    with FusionDefinition() as fd:
        fd.add_output(op(fd.define_tensor([-1]), mode="a'\n") + 1)
    assert pickle.loads(pickle.dumps(fd)).execute([floats(2)])[0].tolist() == [4, 4]
    scope = {}
    exec(fd.repro_script_for([floats(2)]), scope)
    assert scope["outputs"][0].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("handler", "target", "kind", "words"),
    [
        (lambda ctx: "y[0] = 1;", "c", DefinitionError, "must return ctx.kernel"),
        (lambda ctx: 1 / 0, "c", DefinitionError, "mark raised ZeroDivisionError"),
        (lambda ctx: f"{ctx.results[0].shape[0]}", "c", DefinitionError, "only when the fusion"),
        (lambda ctx: ctx.kernel("", tasks=0.5), "c", DefinitionError, "tasks must be a size"),
        (lambda ctx: ctx.kernel("", values={"x": 1}), "c", DefinitionError, "named x already"),
        (lambda ctx: ctx.kernel("missing(y);"), "c", DefinitionError, "does not compile"),
        (lambda ctx: ctx.kernel("x[0] = 1;"), "c", DefinitionError, "read-only"),
        (lambda ctx: ctx.kernel("", prelude='#include "a.h"'), "c", DefinitionError, "headers"),
        (lambda ctx: ctx.operands[0] + 1, "python", DefinitionError, "must fill ctx.results"),
        (lambda ctx: ctx.operands[0].fill(0), "python", ValueError, "read-only"),
    ],
)
def test_mistakes_in_a_handler(handler, target, kind, words):
    op = unary()
    op.register(target)(handler)
    with pytest.raises(kind, match=words):
        op(floats(3))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda x: (x.dtype, x.shape), "must return a dict"),
        (lambda x: {"y": (x.shape, x.dtype)}, r"must be \(DataType, shape\)"),
        (lambda x: {"y": (x.dtype, [1.5])}, "neither a size"),
        (lambda x: {"y": (x.dtype, [-1])}, "cannot be -1"),
        (lambda x: {"y": x, "z": x}, "memory of another"),
        (lambda x: x.shape[0] > 2 and {}, "cannot branch"),
    ],
)
def test_mistakes_in_a_rule(answer, words):
    @fuser.custom_op
    def wrong(ctx, x):
        return answer(x)

    with pytest.raises(DefinitionError, match=rf"calls.py:\d+: wrong.*{words}"):
        wrong(floats(3))
    with pytest.raises(DefinitionError, match="cannot take 2 operands"):
        wrong(floats(3), 1)


def faulty(ctx):
    return ctx.kernel(
        f"""
        const {ctx.results[0].ctype} one = 1;
        for (int i = 0; i < 2; i++) {{
            y[i] = one + undeclared;
        }}
        """
    )


FAULTY_LINE = inspect.getsourcelines(faulty)[1] + 5


def test_c_error_points_to_the_users_line():
    op = unary()
    op.register("c")(faulty)
    with pytest.raises(DefinitionError, match=rf"test_custom_calls.py:{FAULTY_LINE}:\d+: error"):
        op(floats(3))


def test_cuda_error_points_to_the_users_line():
    needs_nvrtc()
    op = unary()
    op.register("cuda")(faulty)
    with emulated() as device:
        device.kernel = lambda source, *_: cubin(source, 90)
        with pytest.raises(DefinitionError, match=rf"test_custom_calls.py\({FAULTY_LINE}\): error"):
            op(floats(3))


SCRIPT = """
import sys
from pathlib import Path
import numpy as np
import fuser

@fuser.custom_op
def constant(ctx, x):
    return {"y": (x.dtype, [1])}

@constant.register("c")
def handler(ctx):
    return ctx.kernel("y[0] = value();", prelude=Path('we"ird??.h'))

print(constant(np.zeros(1))[0], fuser.stats().compilations, "jinja2" in sys.modules)
"""


def test_changed_source_is_never_served_from_the_cache(tmp_path):
    def run(text):
        (tmp_path / 'we"ird??.h').write_text(f"\nstatic double value(void) {{ return {text}; }}")
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
        )
        return done.stdout.strip() or done.stderr

    assert [run(1), run(1), run(2)] == ["1.0 1 True", "1.0 0 False", "2.0 1 False"]
    assert 'we"ird??.h:2:' in run("nonsense")


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    op = runpy.run_path(EXAMPLE)["rms_norm"]
    for dtype in (torch.float32, torch.float64):
        x, weight = torch.randn(3, 7, dtype=dtype), torch.randn(7, dtype=dtype)
        expected = torch.nn.functional.rms_norm(x, [7], weight, 0.25)
        torch.testing.assert_close(op(x, weight, epsilon=0.25), expected)


def test_an_edit_to_a_file_is_seen_in_the_same_process(tmp_path):
    op, body = unary(), tmp_path / "body.c"
    op.register("c")(lambda ctx: ctx.kernel(body))
    for value in (1, 2, 2, 1):
        body.write_text(f"y[0] = {value};")
        assert op(floats(1)) == value
        with FusionDefinition() as fd:
            fd.add_output(op(fd.define_tensor([-1])))
        assert fd.execute([floats(1)])[0] == value


def test_a_file_saved_on_windows(tmp_path):
    op, body = unary(), tmp_path / "body.c"
    body.write_bytes("y[0] = \\\r\n    7;  // Größe\r\n".encode("utf-8-sig"))
    op.register("c")(lambda ctx: ctx.kernel(body))
    assert op(floats(1)) == 7


def test_numpy_numbers_serve_as_values():
    op, values = unary(), {"a": np.float32(0.5), "n": np.int32(3)}
    op.register("c")(lambda ctx: ctx.kernel("y[0] = a * n;", tasks=np.int64(1), values=values))
    assert op(floats(1)) == 1.5


def test_a_report_holds_a_custom_kernel():
    op = unary()
    filling(op, 1.0)
    with FusionDefinition() as fd:
        fd.add_output(op(fd.define_tensor([-1, -1]) + 1) * 2)
    report = fd.inspect([((4, 8), "float32")], timed=True)
    assert [(s.kind, s.kernel) for s in report.segments] == [
        ("pointwise", 0),
        ("custom call", 1),
        ("pointwise", 2),
    ]
    kernel = report.kernels[1]
    assert "y[i] = value;" in kernel.source and "y[i] = value;" in str(report)
    assert (kernel.bytes_read, kernel.bytes_written) == (128, 128) and kernel.timing
    assert "mark_kernel" in report.to_html()
    assert fd.inspect([((4, 8), "float32")], "cuda").segments[1].kernel is None
