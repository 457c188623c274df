"""The compiler and the disk cache, under load and faults."""

import gc
import os
import shlex
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from handmade_plans import PlanWriter, launcher, scale_plan

import fuser
from fuser.__main__ import main
from fuser.errors import InternalError, ToolchainError
from fuser.runtime.building import cache, kernels
from fuser.runtime.building.cache import Cache
from fuser.runtime.building.toolchain import find_toolchain
from fuser.tools.workloads import CORE

pytestmark = pytest.mark.usefixtures("cold_cache")

SCRIPT = """
import numpy as np, fuser
from handmade_plans import *
def run():
    assert launcher(scale_plan())([np.ones(3, "f4"), 2])[0].tolist() == [2, 2, 2]
"""


def compilations(note=""):
    """Run a kernel as a new process would, and count what had to be compiled."""
    kernels._loaded.clear()
    before = fuser.stats().compilations
    assert launcher(scale_plan(note=note))([np.ones(3, "f4"), 2])[0].tolist() == [2, 2, 2]
    return fuser.stats().compilations - before


def entries():
    return [path for path, _ in Cache.current().files()]


def wrapped_compiler(tmp_path, commands):
    """A value for CC that runs shell commands, in `tmp_path`, and then the real compiler."""
    script = tmp_path / "wrap per.sh"
    script.write_text(f'cd {shlex.quote(str(tmp_path))}\n{commands}\nexec "$@"\n')
    return shlex.join(["sh", str(script), *find_toolchain().command])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_key_covers_flags_and_compiler(tmp_path):
    assert [compilations(), compilations()] == [1, 0]
    for cflags in ("-DA=1", "-DA=2", "-DB=1", "-DA=1 -DB", "'-DA=1 -DB'"):
        fuser.configure(cflags=cflags)
        assert [compilations(), compilations()] == [1, 0]
    program = tmp_path / "cc"
    real = shlex.join(find_toolchain().command)
    fuser.configure(cc=str(program))
    for version in ("old", "newer"):
        program.write_text(f'#!/bin/sh\n# {version}\nexec {real} "$@"\n')
        program.chmod(0o700)
        assert [compilations(), compilations()] == [1, 0]


def test_key_covers_own_source_and_templates(tmp_path, monkeypatch):
    (tmp_path / "runtime").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "building" / "cache.py"))
    templates = tmp_path / "codegen_templates"
    templates.mkdir()
    spec = type("Spec", (), {"origin": str(templates / "__init__.py")})
    monkeypatch.setattr(cache, "find_spec", lambda name: spec)
    for path in (tmp_path / "runtime" / "edited.py", templates / "edited.j2"):
        for text in "ab":
            path.write_text(text)
            monkeypatch.setattr(cache, "_OWN_SOURCE", cache._digest_own_source())
            assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_compilers(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    fuser.configure(cc=f"env {compiler} -Werror")
    assert compilations() == 1


def test_missing_or_broken_compiler(monkeypatch, tmp_path):
    fuser.configure(cflags="--no-such-flag")
    with pytest.raises(ToolchainError, match="cannot build even an empty library"):
        compilations()
    fuser.configure(cc="no-such-cc -O")
    with pytest.raises(ToolchainError, match=r"'no-such-cc' was not found\. Install gcc"):
        compilations()
    fuser.configure(cc="")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ToolchainError, match=r"apt install gcc.*fuser\[zig\]"):
        compilations()


def test_the_compiler_from_pypi_serves_where_there_is_no_other(monkeypatch, tmp_path):
    (package := tmp_path / "ziglang").mkdir()
    (package / "__init__.py").touch()
    (package / "zig").touch(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    fuser.configure(cc="")
    assert "zig" not in os.path.basename(find_toolchain().command[0])
    fuser.configure(cc=f"{package}/zig cc")
    assert [os.path.basename(path) for path, _, _ in find_toolchain().identity] == ["zig"]
    fuser.configure(cc="")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_toolchain().command[:2] == (f"{package}/zig", "cc")


def test_bad_source_is_our_bug():
    w = PlanWriter()
    for body in ("", "undeclared_name = 1;", ";"):
        w.launch(body, [])
    with pytest.raises(InternalError, match="undeclared_name"):
        launcher(w.plan())


def test_sources_compile_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    meet = """touch started.$$
    for i in $(seq 600); do [ $(ls started.* | wc -l) = 2 ] && break; sleep 0.05; done
    [ $i != 600 ] || exit 1"""
    fuser.configure(cc=wrapped_compiler(tmp_path, meet))
    w = PlanWriter()
    for body in ("", ";", ""):
        w.launch(body, [])
    assert launcher(w.plan())([]) == []
    assert len(list(tmp_path.glob("started.*"))) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1])],
    ids=["empty", "truncated", "garbled"],
)
def test_damaged_library_is_rebuilt_and_harms_no_loaded_one(damage):
    compilations()
    kernels._loaded.clear()
    loaded = launcher(scale_plan())
    (path,) = entries()
    path.write_bytes(damage(path.read_bytes()))
    assert loaded([np.ones(1, "f4"), 3])[0] == 3
    assert [compilations(), compilations()] == [1, 0]


def test_entry_under_another_name_is_not_loaded():
    compilations("a"), compilations("b")
    shutil.copyfile(*entries())
    assert compilations("a") + compilations("b") == 1


def test_cache_is_private(monkeypatch):
    previous = os.umask(0)
    try:
        compilations()
    finally:
        os.umask(previous)
    (path,) = entries()
    assert (path.stat().st_mode | Cache.current().root.stat().st_mode) & 0o077 == 0
    path.chmod(0o666)
    assert [compilations(), compilations()] == [1, 0]
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert compilations() == 1


def test_folder_is_removed_or_cannot_be_made(cold_cache, tmp_path):
    fuser.configure(cc=wrapped_compiler(tmp_path, f"rm -r {shlex.quote(str(cold_cache))}"))
    assert [compilations(), compilations()] == [1, 0]
    fuser.configure(cc=None)
    shutil.rmtree(cold_cache)
    cold_cache.touch()
    assert [compilations(), compilations()] == [1, 1]


def test_least_recently_used_entries_are_evicted():
    store = Cache(Cache.current().root, limit=5000)
    for number in range(20):
        store.write(f"plans/{number}/plan", bytes(1000))
        os.utime(store.root / f"plans/{number}/plan", (number, number))
        assert store.read("plans/0/plan")
        assert sum(status.st_size for _, status in store.files()) <= 5000
    assert store.names("plans") == ["plans/0", "plans/17", "plans/18", "plans/19"]


def test_cache_command(cold_cache, capsys):
    compilations()
    (cold_cache / "notes.txt").write_text("the user's own file")
    assert main(["cache", "info"]) == 0
    assert "kernels  1" in capsys.readouterr().out
    assert main(["cache", "clear"]) == main(["cache", "clear"]) == 0
    assert os.listdir(cold_cache) == ["notes.txt"]


def test_threads_compile_once():
    before = fuser.stats().compilations
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(launcher, [scale_plan()] * 8))
    assert fuser.stats().compilations == before + 1


def test_libraries_are_unloaded_and_never_confused():
    def usage():
        gc.collect()
        maps = Path("/proc/self/maps").read_text()
        return maps.count("fuser-kernel"), len(os.listdir("/proc/self/fd"))

    contents = kernels.contents(scale_plan().sources[0], find_toolchain())
    assert compilations() == 0
    before = usage()
    libraries = [kernels.Library(contents) for _ in range(200)]
    assert len({library.function("kernel") for library in libraries}) == 200
    del libraries
    assert usage() == before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_signal_in_the_middle_of_a_compile(start_python, tmp_path, number):
    stall = "if mkdir first; then echo $$ > p; mv p pid; exec sleep 100; fi"
    compiler = wrapped_compiler(tmp_path, stall)
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    run()
except KeyboardInterrupt:
    run()
    print("recovered")
"""
    process = start_python(SCRIPT + script, CC=compiler, TMPDIR=str(tmp_path))
    wait_for((tmp_path / "pid").exists)
    stalled = int((tmp_path / "pid").read_text())
    time.sleep(0.1)
    process.send_signal(number)
    output, _ = process.communicate(timeout=60)
    if number == signal.SIGINT:
        assert output == "recovered\n"
        assert not Path(f"/proc/{stalled}").exists()
        assert not list(tmp_path.glob("fuser-*"))
    else:
        os.kill(stalled, signal.SIGKILL)
        fuser.configure(cc=compiler)
        assert [compilations(), compilations()] == [1, 0]


def test_fork_while_another_thread_compiles(run_python, tmp_path):
    compiler = wrapped_compiler(tmp_path, "touch started; sleep 0.5")
    script = """
import os, sys, threading, time
thread = threading.Thread(target=run)
thread.start()
while not os.path.exists(os.environ["STARTED"]):
    time.sleep(0.01)
if os.fork() == 0:
    run()
    print("child", fuser.stats().compilations)
    sys.exit()
thread.join()
os.wait()
print("parent", fuser.stats().compilations)
"""
    output = run_python(SCRIPT + script, CC=compiler, STARTED=str(tmp_path / "started"))
    assert output.splitlines() == ["child 0", "parent 1"]


def sum_in_two_stages():
    """Each stage is a routine of its own."""
    workload = CORE["column_sum"]
    fd, before = workload.define(), fuser.stats().compilations
    inputs = workload.make_inputs((100, 100))
    np.testing.assert_allclose(fd.execute(inputs), workload.reference(inputs), atol=1e-4)
    assert fuser.stats().compilations == before + 1


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("FUSER_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("threads", "commands"), [(None, ["-c", "-c", "-shared"]), (1, ["-shared"])]
)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_routines_compile_side_by_side(tmp_path, two_cores, compiler, threads, commands):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    fuser.configure(cc=f"{compiler} -Wall -Werror", num_threads=threads)
    meet = """for word; do case $word in -c|-shared) mode=$word;; esac; done
    echo $mode >> log
    for i in $(seq 600); do [ $mode = -c -a $(wc -l < log) = 1 ] || break; sleep 0.05; done
    [ $i != 600 ] || exit 1"""
    fuser.configure(cc=wrapped_compiler(tmp_path, meet))
    sum_in_two_stages()
    assert (tmp_path / "log").read_text().split() == commands


def test_a_compiler_that_can_only_link_gets_the_whole_source(tmp_path, two_cores):
    fuser.configure(cc=wrapped_compiler(tmp_path, 'for w; do [ "$w" != -c ] || exit 1; done'))
    sum_in_two_stages()
