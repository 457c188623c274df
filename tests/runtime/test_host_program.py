"""fuser leaves the program around it alone: its exceptions, its children and its cores."""

import errno
import fcntl
import functools
import os
import signal
import subprocess
import warnings

import numpy as np
import pytest
from handmade_plans import launcher, scale_plan

import fuser
from fuser import pipeline
from fuser.errors import InternalError
from fuser.runtime import _native
from fuser.runtime.building import cache, compiler

pytestmark = pytest.mark.usefixtures("cold_cache")


def negate():
    with fuser.FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1]))
    return fd.execute([np.ones(2, np.float32)])[0].tolist()


def plain(error, *_):
    raise error


def tidy(error, number, frame):
    del number, frame
    raise error


def once(error, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise error


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (pipeline, "make_plan"),
        (cache, "_wait_for_lock"),
        (os, "replace"),
        (compiler.Build, "_succeeds"),
        (_native, "open_library"),
    ],
)
@pytest.mark.parametrize(
    ("handler", "kind"), [(plain, TimeoutError), (tidy, OSError), (once, ValueError)]
)
def test_a_handlers_exception_comes_through(owner, name, handler, kind, monkeypatch):
    error = kind("mine")
    previous = signal.signal(signal.SIGUSR1, functools.partial(handler, error))
    monkeypatch.setattr(owner, name, lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(kind) as caught:
            negate()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert caught.value is error


def test_a_warning_stays_one_and_our_own_error_is_a_bug(monkeypatch):
    monkeypatch.setattr(pipeline, "make_plan", lambda *_: warnings.warn("old", stacklevel=1))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        negate()
    monkeypatch.setattr(pipeline, "make_plan", lambda *_: int("x"))
    with pytest.raises(InternalError, match="ValueError"):
        negate()


@pytest.mark.parametrize("failing", [fcntl.LOCK_UN, fcntl.LOCK_EX])
def test_a_lock_that_goes_stale(failing, monkeypatch):
    def flock(descriptor, operation):
        if operation & failing:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert negate() == [-1, -1]


def test_the_program_never_sees_a_compiler(run_python):
    script = """
    import os, signal
    from fuser.runtime.building.compiler import Build

    signals = []
    signal.signal(signal.SIGCHLD, lambda *_: signals.append(1))
    reader, writer = os.pipe()
    build = Build([""], ["sh", "-c", "sleep 100"])
    try:
        os.wait()
    except ChildProcessError:
        print("no child")
    os.close(writer)
    print(os.read(reader, 1), build.running())
    build.close()
    print(build.running(), signals)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print(Build([""], ["sh", "-c", 'echo no; touch "$TMPDIR/kernel.so"; exit 1']).finish())
    """
    assert run_python(script).splitlines() == ["no child", "b'' 1", "0 []", "no"]


def test_a_compiler_that_cannot_start_leaves_nothing_behind():
    with pytest.raises(fuser.errors.ToolchainError, match="no-such-compiler"):
        compiler.Build([""], ["/no-such-compiler"])
    assert launcher(scale_plan())([np.ones(1, "f4"), 2])[0] == 2


@pytest.mark.parametrize("variable", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_openmps_binding_leaves_us_every_core(run_python, variable):
    if (cpus := len(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    library = subprocess.check_output(["gcc", "-print-file-name=libgomp.so.1"], text=True).strip()
    script = f"""
    import ctypes, os
    ctypes.CDLL({library!r})
    import numpy as np, fuser
    from fuser.runtime.building.compiler import Build

    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.define_tensor([-1])))
    fd.execute([np.ones(1 << 22, np.float32)])
    os.chdir("/proc/self/task")
    ours = [int(t) for t in os.listdir() if open(t + "/comm").read().strip() == "fuser"]
    print(len(os.sched_getaffinity(0)), *{{len(os.sched_getaffinity(t)) for t in ours}})
    print(Build([""], ["sh", "-c", "nproc"]).finish())
    """
    assert run_python(script, **variable).split() == ["1", *[str(cpus)] * 2]


def test_a_killed_compiles_folder_is_removed(run_python, tmp_path):
    start = "from fuser.runtime.building.compiler import Build; import os; "
    start += "build = Build([''], ['true']); "
    for _ in range(2):
        run_python(start + "os._exit(0)", TMPDIR=str(tmp_path))
    old, recent = tmp_path.glob("fuser-*")
    (theirs := tmp_path / "fuser-notes").mkdir()
    for folder in (old, theirs):
        os.utime(folder, (0, 0))
    run_python(start + "build.close()", TMPDIR=str(tmp_path))
    assert set(tmp_path.glob("fuser-*")) == {recent, theirs}
