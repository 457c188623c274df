"""The whole command, on repositories made for the purpose."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

from benchmarks.diffbench_calibration import slowed_sides, title_of
from fuser.__main__ import main
from fuser.errors import ToolchainError
from fuser.runtime import _native
from fuser.runtime.building import nvrtc
from fuser.tools.workloads import CORE

ROOT = Path(__file__).parents[2]
DATA = Path(__file__).with_name("data")
PRELUDE = """\
import numpy as np
from fuser import FusionDefinition

def run(program):
    with FusionDefinition() as fd:
        fd.add_output(program(fd.ops, fd.define_tensor([-1])))
    fd.execute([np.random.default_rng().random(100, np.float32)])
"""


def model(**formulas):
    steps = (f"def {name}(ops, x):\n    return {f}\nrun({name})\n" for name, f in formulas.items())
    return PRELUDE + "".join(steps)


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *words], check=True, capture_output=True)


def commit(files):
    git("init")
    for name, contents in files.items():
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    git("add", ".")
    git("commit", "--no-gpg-sign", "-m", "A revision")


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder. Each test also checks that no temporary file is left."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    work, temporary = tmp_path / "work", tmp_path / "tmp"
    work.mkdir()
    temporary.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield work
    assert not list(temporary.iterdir())


@pytest.fixture
def diff_bench(capsys):
    def run(*words):
        status = main(["diff-bench", *map(str, words), "--json"])
        report = json.loads(capsys.readouterr().out)
        report["by_name"] = {f["name"].rpartition(": ")[2]: f for f in report["fusions"]}
        return status, report

    return run


def verdicts(report):
    return {
        name: (fusion["code"], fusion["results"] and fusion["results"]["verdict"])
        for name, fusion in report["by_name"].items()
    }


def test_choosing_by_name_changes_the_bound_and_not_the_results(diff_bench):
    suite = ["--suite", ROOT / "examples" / "diff_bench_model.py", "--code-only"]
    status, report = diff_bench(
        ".", "--base-options", "representative=name", *suite, "--fail-on-code-change"
    )
    assert verdicts(report) == {"flat_sum": ("changed", "same bits")}
    diff = report["fusions"][0]["diffs"]["kernel 0"]
    assert any(line[0] == "-" and "i0 * i1 * i2" in line for line in diff)
    assert any(line[0] == "+" and "i3 * i4" in line for line in diff)
    assert status == 1 and report["regressions"][0].endswith("flat_sum has changed code")


def test_a_change_to_a_users_model(diff_bench, folder):
    same = {"kept": "-x", "doubled": "x * 2", "scaled": "x * 3"}
    commit({"model.py": model(**same, gone="x + 1").replace("\n", "\r\n").encode("utf-8-sig")})
    edited = model(new="ops.abs(x)", kept="-x", doubled="x + x", scaled="x * 3.5")
    Path("model.py").write_text(edited + "open('litter', 'w').close()\n")
    before = contents_of(folder)
    status, report = diff_bench("HEAD", "--suite", "model.py", "--code-only")
    assert verdicts(report) == {
        "new": ("head only", None),
        "kept": ("same", "same bits"),
        "doubled": ("changed", "same bits"),
        "scaled": ("changed", "different"),
        "gone": ("base only", None),
    }
    assert (status, report["regressions"]) == (1, ["model.py: scaled gives different results"])
    assert contents_of(folder) == before


def test_pytest_files_import_their_own_sides_modules(diff_bench):
    tests = (
        "from layers import *\ndef test_one():\n    run(layer)\ndef test_two():\n    assert OK\n"
    )
    layers = PRELUDE + "OK = {}\ndef layer(ops, x):\n    return x * {}\n"
    commit({"test_layers.py": tests, "layers.py": layers.format(True, 2)})
    commit({"layers.py": layers.format(False, 3)})
    status, report = diff_bench("HEAD~", "HEAD", "--suite", "test_layers.py", "--code-only")
    assert (status, verdicts(report)) == (1, {"test_one": ("changed", "different")})
    (problem,) = report["problems"]
    assert problem["side"] == "head" and "test_two failed" in problem["message"]


def test_the_rest_goes_on_after_a_crash(diff_bench, folder):
    # This compiler puts a trap into one kernel, and rejects another.
    (folder / "cc.sh").write_text("""
        for word; do case $word in *.c)
            grep -q 'A pointwise kernel: (T0, T1) -> (T[0-9]*)' "$word" &&
                sed -i 's/^int32_t .*{$/& __builtin_trap();/' "$word"
            grep -q 'two-stage' "$word" && exit 1
        esac; done
        exec cc "$@"
    """)
    suite = ["--suite", "silu_mul", "column_sum", "row_sum", "--size", "S", "--code-only"]
    status, report = diff_bench(".", "--head-env", f"CC=sh {folder}/cc.sh", *suite)
    assert (status, [code for code, _ in verdicts(report).values()]) == (
        1,
        ["failed", "failed", "same"],
    )
    assert verdicts(report)["row_sum"] == ("same", "same bits")
    killed, rejected = (problem["message"] for problem in report["problems"])
    assert "was killed" in killed and "rejected a generated kernel" in rejected


def test_in_fusers_repository_each_side_has_its_own_compiler(diff_bench, folder):
    for name in ("fuser", "codegen_templates"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    names = ("setup.py", "pyproject.toml", "README.md", "LICENSE")
    commit({name: (ROOT / name).read_bytes() for name in names if (ROOT / name).exists()})
    with open("codegen_templates/c/unit.j2", "a") as template:
        template.write("\n#define FROM_THE_WORKING_TREE\n")
    before = contents_of(folder)
    status, report = diff_bench("HEAD", "--suite", "row_sum", "--size", "S", "--code-only")
    assert (status, verdicts(report)) == (0, {"row_sum": ("changed", "same bits")})
    changes = [line for line in report["fusions"][0]["diffs"]["kernel 0"] if line[0] in "+-"]
    assert changes == ["+#define FROM_THE_WORKING_TREE"]
    assert contents_of(folder) == before


def faulty(folder, edit):
    """Options that give head a C compiler which first edits the source."""
    script = f"for word; do case $word in *.c) sed -Ei '{edit}' \"$word\"; esac; done\n"
    (folder / "cc.sh").write_text(script + 'exec cc "$@"')
    return "--head-env", f"CC=sh {folder}/cc.sh"


@pytest.mark.parametrize(
    ("workload", "edit"),
    [
        ("silu_mul", r"s/^INLINE void store_first_.*\{$/& if (count == 3) x = -x;/"),
        ("silu_mul", r"s/^INLINE void store_streaming_.*\{$/& x = -x;/"),
        ("row_sum", r"s/^static int32_t chunks_tasks/#define sum_of_lanes_f32x4(x) 0\n&/"),
    ],
    ids=["in a tail", "in streaming stores", "in a routine for other sizes"],
)
def test_a_miscompile_that_the_largest_call_misses(workload, edit, diff_bench, folder, monkeypatch):
    if "sse2" not in _native.supported_isas():
        pytest.skip("needs x86")
    monkeypatch.setenv("FUSER_ISA", "sse2")
    suite = ["--suite", workload, "--size", "S", "--code-only"]
    status, report = diff_bench(".", *faulty(folder, edit), *suite)
    results = report["fusions"][0]["results"]
    assert (status, results["verdict"]) == (1, "different") and results["calls"] > 1
    assert results["detail"].startswith("For float32[")


def test_a_snapshot_catches_that_by_a_sample_of_a_large_result(diff_bench, folder, monkeypatch):
    if "sse2" not in _native.supported_isas():
        pytest.skip("needs x86")
    monkeypatch.setenv("FUSER_ISA", "sse2")
    diff_bench("--suite", "silu_mul", "--size", "S", "--code-only", "--save", "a.zip")
    edit = r"s/^INLINE void store_streaming_.*\{$/& x = -x;/"
    status, report = diff_bench("a.zip", *faulty(folder, edit), "--code-only")
    assert status == 1 and "sample of output 0" in report["fusions"][0]["results"]["detail"]
    assert Path("a.zip").stat().st_size < 1 << 20


def test_a_scripts_other_calls_are_compared(diff_bench):
    script = PRELUDE + (
        "with FusionDefinition() as fd:\n"
        "    x = fd.define_tensor([8])\n"
        "    fd.add_output(fd.ops.where(x == 77, {}, x))\n"
        "for value in (1, 77, 3):\n"
        "    fd.execute([np.full(8, value, np.float32)])\n"
    )
    commit({"model.py": script.format(1.0)})
    Path("model.py").write_text(script.format(2.0))
    status, report = diff_bench("HEAD", "--suite", "model.py", "--code-only")
    assert status == 1 and "the script's call on" in report["fusions"][0]["results"]["detail"]


def test_another_order_of_sums_is_no_regression(diff_bench):
    if len(isas := _native.supported_isas()) < 2:
        pytest.skip("needs two instruction sets")
    suite = ["--suite", "row_sum", "--size", "S", "--code-only"]
    status, report = diff_bench(".", "--base-env", f"FUSER_ISA={isas[-1]}", *suite)
    assert (status, verdicts(report)) == (0, {"row_sum": ("changed", "within tolerance")})


def test_instructions_show_five_percent_more_work(diff_bench, folder):
    if not shutil.which("valgrind"):
        pytest.skip("needs valgrind")
    sides = slowed_sides(title_of(CORE["silu_mul"]), 5, folder)
    suite = ["--suite", "silu_mul", "--quick", "--measure", "instructions"]
    status, report = diff_bench(".", *sides, *suite)
    change = report["fusions"][0]["kernel_time"]
    assert (status, change["verdict"], change["measure"]) == (1, "slower", "instructions")
    assert change["ratio"] == pytest.approx(1.05, abs=0.005)


def test_a_side_that_fails_to_build_or_start_is_reported(diff_bench):
    suite = ["--suite", "row_sum", "--size", "S", "--code-only"]
    status, report = diff_bench(".", "--base-python", "false", *suite)
    assert (status, verdicts(report)) == (1, {"row_sum": ("head only", None)})
    assert report["regressions"] == ["base fails to build or start"]
    commit({"pyproject.toml": "[project]\nname = 'fuser'\n"})
    status, report = diff_bench("HEAD", "--base-python", "false", "--head-python", "false", *suite)
    assert status == 1 and report["problems"][0]["message"] == "The build exited with status 1."


def test_times_are_measured_and_a_snapshot_keeps_them(diff_bench):
    Path("model.py").write_text(model(f="-x"))
    _, report = diff_bench(".", "--suite", "model.py", "--save", "saved.zip", "--html", "page.html")
    for change in (report["fusions"][0][kind] for kind in ("kernel_time", "compile_time")):
        assert 0 < change["low"] <= change["ratio"] <= change["high"] and change["base_seconds"] > 0
    assert "Compile time" in Path("page.html").read_text()
    _, later = diff_bench("saved.zip")
    assert verdicts(later) == {"f": ("same", "same bits")}
    saved, again = report["fusions"][0]["kernel_time"], later["fusions"][0]["kernel_time"]
    assert again["base_seconds"] == saved["head_seconds"]


def test_a_snapshot_of_format_1_still_opens(diff_bench):
    """Never save this file again: later versions prove with it that they read what users have."""
    shutil.copy(DATA / "format_1_model.py", "model.py")
    status, report = diff_bench(DATA / "format_1.zip", "--code-only")
    assert (status, report["fusions"][0]["results"]["verdict"]) == (0, "same bits")
    assert report["fusions"][0]["base"]["arguments"] == ["float32[4, 5]", "2.5"]
    assert report["fusions"][0]["results"]["unreached"] == ["any for other sizes"]


def test_a_snapshot_of_format_2_still_opens(diff_bench):
    """Never save this file again."""
    script = (DATA / "format_2_model.py").read_text()
    Path("model.py").write_text(script)
    status, report = diff_bench(DATA / "format_2.zip", "--code-only")
    results = report["fusions"][0]["results"]
    assert (status, results["verdict"], results["calls"]) == (0, "same bits", 23)


def edit_manifest(change):
    def edit(members):
        manifest = json.loads(members["manifest.json"])
        change(manifest, manifest["entries"][0]["fusions"][0])
        members["manifest.json"] = json.dumps(manifest)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_manifest(lambda m, f: m.update(format=3)), "in format 3"),
        (edit_manifest(lambda m, f: m.pop("target")), "'target' is missing"),
        (edit_manifest(lambda m, f: f.update(kernels=[3])), "damaged"),
        (edit_manifest(lambda m, f: f.update(call_seconds=[0])), "damaged"),
        (edit_manifest(lambda m, f: f["outputs"][0].update(shape=[400, 5])), "damaged"),
        (edit_manifest(lambda m, f: f["outputs"][0].update(sha256="../x")), "damaged"),
        (lambda members: members.popitem(), "damaged"),
        (
            lambda members: members.update({max(members.keys() - {"manifest.json"}): bytes(80)}),
            "damaged",
        ),
        (lambda members: members.update({"manifest.json": "[1"}), "damaged"),
        (None, "damaged"),
    ],
)
def test_a_damaged_or_newer_snapshot_is_refused(edit, message, capsys):
    if edit:
        with zipfile.ZipFile(DATA / "format_1.zip") as old, zipfile.ZipFile("bad.zip", "w") as new:
            members = {name: old.read(name) for name in old.namelist()}
            edit(members)
            for name, contents in members.items():
                new.writestr(name, contents)
    else:
        Path("bad.zip").write_bytes((DATA / "format_1.zip").read_bytes()[:-40])
    assert main(["diff-bench", "bad.zip"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name BASE"),
        (["main"], "no git repository"),
        ([".", "--suite", "sofmax"], "'sofmax' is neither"),
        ([".", "--head-options", "disable=nothing"], "Choose from"),
        ([".", "--head-env", "CC"], "NAME=VALUE"),
        ([".", "--threads", "0"], "--threads"),
        ([".", "--html", "no/page.html"], "can be written"),
        ([".", "--json", "--markdown"], "Only one"),
        ([str(DATA / "format_1.zip"), "--target", "cuda"], "saved with --target c"),
        ([str(DATA / "format_1.zip"), "--base-env", "CC=cc"], "cannot take other settings"),
    ],
)
def test_misuse_exits_with_2(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["diff-bench", *words]))
    assert message in capsys.readouterr().err


def test_cuda_needs_no_gpu(diff_bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    try:
        nvrtc.version()
    except ToolchainError:
        pytest.skip("needs NVRTC")
    suite = ["--suite", ROOT / "examples" / "diff_bench_model.py", "--target", "cuda"]
    status, report = diff_bench(".", "--base-options", "representative=name", *suite)
    (fusion,) = report["fusions"]
    assert (status, list(fusion["diffs"])) == (0, ["kernel 0", "PTX of kernel 0"])
    assert fusion["head"]["registers"] > 0 and fusion["head"]["spill_bytes"] == 0
    assert fusion["head"]["instructions"] > 0 and fusion["kernel_time"] is None
    assert "Nothing was run, since base has no GPU" in report["notes"][0]
    (estimate,) = fusion["head"]["estimates"]
    assert estimate["function"].startswith("elements") and estimate["instructions_per_byte"] > 0


MOCK_GPU = """\
import os, sys
from fuser.runtime import _native
from fuser.runtime.building import nvrtc
from fuser.tools.workloads import CORE
from fuser.targets import Gpu
from tests.cuda import mock_cupy
from tests.cuda.mock_driver import PRIMARY_CONTEXTS, Driver

driver = Driver(Gpu(80, 2, 163 << 10), "libcuda.so.1")
driver.contexts[:] = PRIMARY_CONTEXTS[:1]
driver.learn_cubins(setattr)
sys.modules["cupy"] = mock_cupy.make(driver)
compile_source = nvrtc.compile
nvrtc.compile = lambda text, *rest: compile_source(text.replace("17.25", os.environ["K"]), *rest)
"""


@pytest.mark.parametrize(("constant", "verdict"), [("17.25", "same bits"), ("17.5", "different")])
def test_cuda_is_run_and_timed_where_there_is_a_gpu(constant, verdict, diff_bench, folder):
    pytest.importorskip("cuda.bindings")
    (folder / "mocks").mkdir()
    (folder / "mocks" / "sitecustomize.py").write_text(MOCK_GPU)
    Path("model.py").write_text(model(f="x * 17.25").replace("[-1]", "[100]"))
    mocks = f"PYTHONPATH={folder / 'mocks'}{os.pathsep}{ROOT}"
    sides = ["--base-env", mocks, "--head-env", mocks, "--base-env", "K=17.25"]
    _, report = diff_bench(
        ".", *sides, "--head-env", f"K={constant}", "--suite", "model.py", "--target", "cuda"
    )
    (fusion,) = report["fusions"]
    assert fusion["results"]["verdict"] == verdict and fusion["kernel_time"]["head_seconds"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_file(number, folder):
    script = (
        f"import os, time\nopen({str(folder)!r} + f'/{{os.getpid()}}.pid', 'w')\ntime.sleep(99)"
    )
    commit({"slow.py": script})
    process = subprocess.Popen(
        [sys.executable, "-m", "fuser", "diff-bench", "HEAD", "--suite", "slow.py"]
    )
    while len(workers := list(folder.glob("*.pid"))) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(number)
    assert process.wait() == 128 + number
    for worker in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(int(worker.stem), 0)


CUSTOM = """\
import numpy as np, fuser

@fuser.custom_op
def first(ctx, x, y):
    return {"z": (x.dtype, [1])}

first.register("c", key="float64[0] float64[0]")(lambda ctx: ctx.kernel("z[0] = x[0] * 2;"))
first.register("c")(lambda ctx: ctx.kernel("z[0] = y[0];"))

def edited():
    first(np.ones(2), np.ones(2))

def kept():
    first(np.ones(2, np.float32), np.ones(2))

edited(), kept()
"""


def test_the_source_of_a_custom_op_is_compared(diff_bench):
    commit({"model.py": CUSTOM})
    Path("model.py").write_text("\n" + CUSTOM.replace("x[0] * 2", "x[0] + x[0]"))
    _, report = diff_bench("HEAD", "--suite", "model.py", "--code-only")
    assert verdicts(report) == {"edited": ("changed", "same bits"), "kept": ("same", "same bits")}
    assert "+z[0] = x[0] + x[0];" in report["by_name"]["edited"]["diffs"]["kernel 0"]


def test_a_kernel_that_crashes_in_a_test_spares_the_other_tests(diff_bench):
    tests = CUSTOM.replace("edited(), kept()", "test_edited, test_kept = edited, kept")
    commit({"test_model.py": tests})
    Path("test_model.py").write_text(tests.replace("z[0] = x[0] * 2", "__builtin_trap()"))
    status, report = diff_bench("HEAD", "--suite", "test_model.py", "--code-only")
    assert (status, [*verdicts(report).values()]) == (1, [("failed", None), ("same", "same bits")])
    assert "was killed" in report["problems"][-1]["message"]
