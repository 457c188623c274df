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

from fuser.__main__ import main
from fuser.errors import ToolchainError
from fuser.runtime import nvrtc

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


def edit_manifest(change):
    def edit(members):
        manifest = json.loads(members["manifest.json"])
        change(manifest, manifest["entries"][0]["fusions"][0])
        members["manifest.json"] = json.dumps(manifest)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_manifest(lambda m, f: m.update(format=2)), "in format 2"),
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


def test_cuda_needs_no_gpu(diff_bench):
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
    (estimate,) = fusion["head"]["estimates"]
    assert estimate["function"].startswith("elements") and estimate["instructions_per_byte"] > 0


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
