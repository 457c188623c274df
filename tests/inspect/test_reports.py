"""What `fd.inspect` reports."""

import json
import re
import shutil

import numpy as np
import pytest

import fuser
from fuser import DataType, FuserError, FusionDefinition
from fuser.errors import ToolchainError
from fuser.frontends.dsl.definition import executable_of
from fuser.runtime.building import nvrtc
from tests.cuda.emulation import emulated_place, run_emulated

MATRIX = ((6, 40), "float32")


def define(program, *ranks):
    with FusionDefinition() as fd:
        fd.add_output(program(fd.ops, *(fd.define_tensor([-1] * rank) for rank in ranks)))
    return fd


def softmax(ops, x):
    e = ops.exp(x - ops.max(x, dims=[1], keepdim=True))
    return e / ops.sum(e, dims=[1], keepdim=True)


@pytest.fixture
def options():
    yield lambda text: fuser.configure(options=text)
    fuser.configure(options=None)


def test_inspecting_compiles_and_changes_nothing():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x + 17.25, alias_input=x)
    array, before = np.zeros(4, np.float32), fuser.stats().compilations
    report = fd.inspect([array])
    assert "17.25" in report.kernels[0].source
    assert (fuser.stats().compilations, report.variants, array.any()) == (before, (), False)


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("f4"), DataType.Float])
def test_a_shape_and_a_dtype_stand_for_an_array(dtype):
    fd, array = define(softmax, 2), np.ones((6, 40), np.float32)
    assert fd.inspect([((6, 40), dtype)]) == fd.inspect([array])
    assert fd.inspect([((40, 6), dtype, (1, 40))]) == fd.inspect([array.T])


def test_torch_dtypes_and_meta_tensors_describe_arrays():
    torch = pytest.importorskip("torch")
    fd = define(softmax, 2)
    assert fd.inspect([torch.empty(6, 40, device="meta")]) == fd.inspect([MATRIX])
    assert fd.inspect([(torch.Size([6, 40]), torch.float32)]) == fd.inspect([MATRIX])


@pytest.mark.parametrize(
    ("inputs", "target", "message"),
    [
        ([((6, 40), "float64")], "c", "dtype float64"),
        ([((6,), "float32")], "c", "rank 1"),
        ([((6, -1), "float32")], "c", "No array has the shape"),
        ([((6, 4), "float32", (1,))], "c", "No array has the shape"),
        ([((6, 2.5), "float32")], "c", "must be integers"),
        ([((6, 40), "real")], "c", "'real' is not a dtype"),
        ([], "c", "takes 1 argument"),
        (np.ones((6, 40), "f"), "c", "list or a tuple"),
        ([MATRIX], "metal", "'metal'"),
    ],
)
def test_bad_input_is_refused(inputs, target, message):
    with pytest.raises(FuserError, match=message):
        define(softmax, 2).inspect(inputs, target)


def test_each_stage_says_what_its_pass_changed(options):
    fd = define(lambda ops, x: ops.sin(x) + ops.sin(x), 2)
    stages = {stage.name: stage for stage in fd.inspect([MATRIX]).stages}
    assert list(stages)[:3] == ["definition", "concretize", "replace_sizes"]
    merged = stages["common_subexpressions"]
    assert (stages["definition"].ir.count("sin("), merged.ir.count("sin(")) == (2, 1)
    assert merged.summary == "1 tensor removed, 1 tensor rewritten"
    assert [re.sub(r" .* = ", " ", line) for line in merged.changes] == [
        "- sin(T0)",
        "- add(T1, T2)",
        "+ add(T1, T1)",
    ]
    assert (stages["dead_code"].summary, stages["dead_code"].changes) == ("no change", ())
    options("disable=simplify")
    assert "simplify" not in [stage.name for stage in fd.inspect([MATRIX]).stages]


def test_i0_is_chosen_over_its_ceildiv_by_the_rule_of_fewest_expressions():
    with FusionDefinition() as fd:
        n = fd.define_scalar(dtype=DataType.Int)
        column = fd.ops.reshape(fd.ops.iota(n), [-1, 1])
        fd.add_output(fd.ops.squeeze(column, [1]) + fd.ops.iota(n))
    report = fd.inspect([5])
    (group,) = [group for group in report.exact_map.groups if len(group.extents) > 1]
    assert (group.extents, group.rule) == (["i0", "ceilDiv(i0, 1)"], "simplest")
    assert "add" in {edge.op for edge in group.edges}
    assert re.search(r"i0, of T\d+ +its extent is defined by the fewest", str(report))


def test_segments_and_the_reasons_for_cuts():
    report = define(lambda ops, x, w: ops.exp(ops.matmul(x, w)), 2, 2).inspect(
        [MATRIX, ((40, 3), "float32")]
    )
    assert [(s.kind, s.kernel, s.outputs) for s in report.segments] == [
        ("library call", None, ("T2",)),
        ("pointwise", 0, ("T3",)),
    ]
    (cut,) = report.cuts
    assert (cut.producer, cut.consumer) == ("T2", "T3") and "library call" in cut.reason


@pytest.mark.parametrize(
    ("program", "argument", "read", "written"),
    [
        (softmax, MATRIX, 960, 960),
        (lambda ops, x: ops.sum(x, dims=[1]), MATRIX, 960, 24),
        (lambda ops, x: -x[:, :10], MATRIX, 240, 240),
        (lambda ops, x: -x, ((6, 40), "float32", (0, 1)), 160, 960),
        (lambda ops, x: -x, ((0, 40), "float32"), 0, 0),
    ],
)
def test_bytes_read_and_written(program, argument, read, written):
    (kernel,) = define(program, 2).inspect([argument]).kernels
    assert (kernel.bytes_read, kernel.bytes_written) == (read, written)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_an_op_knows_its_line_and_its_generated_lines(target):
    report = define(softmax, 2).inspect([MATRIX], target)
    (op,) = [op for op in report.ops if op.name == "exp"]
    assert (op.path, op.line) == (__file__, softmax.__code__.co_firstlineno + 1)
    lines = report.kernels[0].source.splitlines()
    assert any("exp" in lines[number - 1] for number in report.kernels[0].lines[op.tensor])


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("shape", [(512, 1024), (4096, 5)])
def test_a_report_opens_on_the_routines_that_run(target, shape):
    report = define(softmax, 2).inspect([(shape, "float32")], target)
    (kernel,) = report.kernels
    assert len(kernel.routines) > len(kernel.launches) > 0
    for text in (kernel.excerpt, str(report)):
        defined = re.findall(r"^ *(?:int32_t|extern .*?\)) (\w+)\(", text, re.MULTILINE)
        assert tuple(defined) == kernel.launches and "typedef" not in text
    lines = kernel.source.splitlines()
    shown = [lines[number - 1] for part in kernel.parts for number in part.lines]
    assert sorted(filter(None, shown)) == sorted(filter(None, lines))


def test_a_schedule_has_the_numbers_of_the_call():
    (kernel,) = define(softmax, 2).inspect([((77, 1001), "float32")]).kernels
    extents = re.findall(r"\{(.*?)\}", kernel.schedule)
    assert {"77", "1001"} <= set(extents) and all(map(str.isdigit, extents))


@pytest.mark.usefixtures("library_products")
def test_a_library_call_is_timed_too():
    fd = define(lambda ops, x, w: ops.exp(ops.matmul(x, w)), 2, 2)
    report = fd.inspect([((64, 64), "float32")] * 2, timed=True)
    assert [segment.seconds > 0 for segment in report.segments] == [True, True]


def test_each_variant_names_its_cause():
    fd = define(lambda ops, x, y: x + y[:8], 1, 1)
    four, one = np.ones(4, np.float32), np.ones(1, np.float32)
    for inputs in ([four, four], [four[:3], four[:3]], [four, one], [four[::2], four[:2]]):
        fd.execute(inputs)
    first, stretched, strided = fd.inspect([four, one]).variants
    assert first.cause == "The first call."
    assert re.fullmatch("Variant 0 serves .* does not stretch.", stretched.cause)
    assert "T0 has strides [dense]" in strided.cause
    assert strided.arguments[0] == "float32[2] with strides [2]"
    assert [first.serves, stretched.serves, strided.serves] == [False, True, False]


def test_variants_for_a_gpu_are_listed_too():
    fd, array = define(lambda ops, x: -x, 1), np.ones(4, np.float32)
    fd.execute([array])
    run_emulated(executable_of(fd).launcher, emulated_place(), [array])
    variants = fd.inspect([array], "cuda").variants
    assert [(variant.cause, variant.serves) for variant in variants] == [
        ("The first call.", False),
        ("A call on another device.", True),
    ]


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_assembly_and_timing_on_request():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.sqrt(x), alias_input=x)
    array = np.full(1 << 16, 4, np.float32)
    assert fd.inspect([array]).kernels[0].assembly is None
    (kernel,) = fd.inspect([array], assembly=True, timed=True).kernels
    assert "sqrt" in kernel.assembly and 0 < kernel.instructions < kernel.assembly.count("\n")
    assert kernel.timing.bytes_per_second == pytest.approx(2 * array.nbytes / kernel.timing.seconds)
    assert kernel.timing.share_of_limit > 0
    assert (array == 4).all()


def test_cuda_reports_ptx_and_resources():
    try:
        nvrtc.version()
    except ToolchainError:
        pytest.skip("needs NVRTC")
    fd = define(softmax, 2)
    (kernel,) = fd.inspect([((64, 4096), "float32")], "cuda", assembly=True).kernels
    assert "__global__" in kernel.source and ".entry" in kernel.assembly
    (launched,) = [each for each in kernel.resources if each.function in kernel.launches]
    assert launched.registers > 0 and launched.shared_bytes > 0
    with pytest.raises(FuserError, match="can be timed"):
        fd.inspect([MATRIX], "cuda", timed=True)


def test_json_text_and_notebook_forms():
    report = define(softmax, 2).inspect([MATRIX])
    data = json.loads(report.to_json())
    assert (data["format"], data["kernels"][0]["source"]) == (1, report.kernels[0].source)
    assert "Reads 960 B and writes 960 B." in str(report) and "\x1b" not in str(report)
    assert re.fullmatch(r'<iframe srcdoc="[^"<>]*" [^<>]*></iframe>', report._repr_html_())


def test_inspecting_draws_no_random_numbers():
    fd = define(lambda ops, x: ops.rand_like(x), 1)
    array = np.ones(8, np.float32)
    fuser.manual_seed(3)
    (expected,) = fd.execute([array])
    fuser.manual_seed(3)
    assert fd.inspect([array]).kernels and fd.fec.is_compiled([array])
    np.testing.assert_array_equal(fd.execute([array])[0], expected)


def test_the_accessors_of_nvfuser():
    fd = define(lambda ops, x: ops.sum(x, dims=[1]), 2)
    rows = np.ones((6, 40), np.float32)
    by_rows, by_columns = fd.cuda_code_for([rows]), fd.fec.get_cuda_kernel([rows.T])
    assert "__global__" in by_rows and by_rows != by_columns
    assert fd.fusion.print_kernel() == by_rows
    assert not fd.fec.is_compiled([rows])
    with pytest.raises(FuserError, match="has not run yet"):
        fd.last_cuda_code()
    for array, source in [(rows, by_rows), (rows.T, by_columns), (rows, by_rows)]:
        fd.execute([array])
        assert fd.fec.is_compiled([array]) and fd.last_cuda_code() == source
        assert fd.fec.get_most_recent_scheduled_ir() == fd.fec.get_scheduled_ir([array])
    assert fd.last_scheduled_fusion_ir() == fd.scheduled_fusion_ir_for([rows])
    assert "sum(T0" in fd.last_scheduled_fusion_ir()
