"""A first call waits only for the routines that it runs, and the others follow."""

import os
import shlex
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuser
from fuser.errors import InternalError
from fuser.runtime.building import backlog, compiler, kernels
from fuser.runtime.building.toolchain import find_toolchain
from fuser.tools.workloads import CORE

pytestmark = pytest.mark.usefixtures("cold_cache")

# They pick different routines of a softmax.
LONG, SHORT = (9, 1000), (9, 3)

SCRIPT = f"""
import multiprocessing, os, sys, numpy as np, fuser
from fuser.runtime.building import backlog
from fuser.tools.workloads import CORE
backlog._PAUSE_SECONDS = 1000
LONG, SHORT = {LONG}, {SHORT}
fd = CORE["softmax"].define()
def run(shape):
    inputs = CORE["softmax"].make_inputs(shape)
    np.testing.assert_allclose(fd.execute(inputs), CORE["softmax"].reference(inputs), rtol=1e-5)
def report():
    print(fuser.stats().compilations, "fuser.runtime.building.compiler" in sys.modules, flush=True)
"""


def run(fd, shape):
    inputs = CORE["softmax"].make_inputs(shape)
    np.testing.assert_allclose(fd.execute(inputs), CORE["softmax"].reference(inputs), rtol=1e-5)


def has_function(library, name):
    try:
        return library.function(name) != 0
    except InternalError:
        return False


@pytest.fixture
def softmax():
    return CORE["softmax"].define()


@pytest.fixture(params=[1, 2], ids=["one core", "a core for head starts"])
def built(monkeypatch, request):
    """The routines of each library that is compiled. The backlog waits until it is told."""
    libraries, real = [], compiler.Build.finish

    def finish(build):
        if isinstance(outcome := real(build), bytes):
            library = kernels.Library(outcome)
            libraries.append([n for n in ("rows", "short_rows") if has_function(library, n)])
        return outcome

    monkeypatch.setattr(kernels, "most_compilers", lambda: request.param)
    monkeypatch.setattr(compiler.Build, "finish", finish)
    monkeypatch.setattr(backlog, "add", lambda job: backlog._jobs.setdefault(job))
    return libraries


@pytest.mark.parametrize("has_time", [False, True])
def test_other_routines_come_later_and_count_for_nothing(softmax, built, has_time):
    before = fuser.stats().compilations
    run(softmax, LONG)
    assert built == [["rows"]]
    if has_time:
        backlog.finish()
        assert len(built) == 2
    for shape in (SHORT, LONG, SHORT):
        run(softmax, shape)
    backlog.finish()
    assert built == [["rows"], ["short_rows"]]
    assert fuser.stats().compilations == before + 1
    assert len(softmax._executable.variants) == 1


def test_threads_that_need_different_routines(softmax, built):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda shape: run(softmax, shape), [LONG, SHORT] * 16))
    assert sorted(built) == [["rows"], ["short_rows"]]


def test_later_routines_keep_the_settings_of_the_first(softmax, built):
    run(softmax, LONG)
    fuser.configure(cflags="--no-such-flag")
    run(softmax, SHORT)
    assert built == [["rows"], ["short_rows"]]


def test_a_full_backlog_makes_the_call_build_everything(softmax, built, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_JOBS", 0)
    run(softmax, LONG)
    assert (built, backlog._jobs) == ([["rows", "short_rows"]], {})


def test_tools_get_the_whole_kernel(softmax, built):
    run(softmax, LONG)
    (source,) = softmax._executable.variants[0].plan.sources
    library = kernels.Library(kernels.contents(source, find_toolchain()))
    assert library.function("rows") != library.function("short_rows")
    backlog.finish()
    run(softmax, SHORT)
    assert built == [["rows"], ["rows", "short_rows"]]


def test_a_removed_cache_is_not_made_again_by_the_backlog(softmax, built, cold_cache):
    before = fuser.stats().compilations
    run(softmax, LONG)
    shutil.rmtree(cold_cache)
    backlog.finish()
    assert not cold_cache.exists()
    run(softmax, SHORT)
    assert fuser.stats().compilations == before + 1


def test_an_error_reaches_the_call_that_needs_the_routine(softmax, built, tmp_path):
    script = tmp_path / "cc.sh"
    script.write_text(
        'for word; do case $word in *.c) [ -e "$0.broken" ] && grep -q rows "$word" &&\n'
        '{ echo it broke; exit 1; };; esac; done\nexec "$@"\n'
    )
    fuser.configure(cc=shlex.join(["sh", str(script), *find_toolchain().command]))
    run(softmax, LONG)
    (tmp_path / "cc.sh.broken").touch()
    backlog.finish()
    with pytest.raises(InternalError, match="it broke"):
        run(softmax, SHORT)
    run(softmax, LONG)
    (tmp_path / "cc.sh.broken").unlink()
    run(softmax, SHORT)


def test_a_pause_starts_the_backlog_at_low_priority(run_python, tmp_path):
    (tmp_path / "cc.sh").write_text('nice >> "$0.log"\nexec "$@"\n')
    script = """
import threading, time
backlog._PAUSE_SECONDS = 0.01
run(LONG)
while threading.active_count() > 1:
    time.sleep(0.01)
os._exit(0)
"""
    run_python(SCRIPT + script, CC=shlex.join(["sh", str(tmp_path / "cc.sh"), "cc"]))
    levels = list(map(int, (tmp_path / "cc.sh.log").read_text().split()))
    assert levels == [os.nice(0), min(os.nice(0) + 10, 19)]


@pytest.mark.parametrize(
    "first",
    [
        "run(LONG)",
        "run(LONG); sys.exit()",
        "multiprocessing.get_context('fork').Process(target=run, args=[LONG]).start()",
        "run(LONG); os.fork() and os.wait()",
    ],
)
def test_a_short_program_leaves_every_size_in_the_cache(run_python, tmp_path, first):
    run_python(SCRIPT + first, TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("fuser-*"))
    assert run_python(SCRIPT + "run(SHORT); run(LONG); report()") == "0 False"


def test_a_forked_child_builds_what_it_needs_itself(run_python):
    script = """
run(LONG)
if os.fork() == 0:
    run(SHORT)
    os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(SCRIPT + script) == "7"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_next_process_finishes_what_a_signal_cut_short(start_python, run_python, number):
    script = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
run(LONG)
report()
time.sleep(100)
"""
    process = start_python(SCRIPT + script)
    assert process.stdout.readline() == "1 True\n"
    time.sleep(0.05)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert run_python(SCRIPT + "run(LONG); report(); print(len(backlog._jobs))") == "0 False\n1"
    assert run_python(SCRIPT + "run(SHORT); report()") == "0 False"


def test_calls_work_where_no_thread_can_start(softmax, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(backlog, "_thread", None)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    run(softmax, LONG)
    run(softmax, SHORT)


def test_a_job_that_raises_does_not_stop_later_ones(run_python):
    script = """
backlog._PAUSE_SECONDS = 0
backlog.add(lambda _: 1 / 0)
backlog._thread.join()
backlog.add(lambda _: print("done"))
"""
    assert run_python(SCRIPT + script) == "done"


def test_an_exit_handler_starts_no_job_that_nobody_would_wait_for(run_python):
    run_python(SCRIPT + "run(LONG); os._exit(0)")
    script = """
import atexit
atexit.register(lambda: print(run(LONG), backlog._thread))
"""
    assert run_python(SCRIPT + script) == "None None"


def test_ctrl_c_during_the_wait_at_exit_stops_the_compiler(start_python, tmp_path):
    stall = 'if [ -e "$0.stall" ]; then echo $$ > "$0.new"; mv "$0.new" "$0.pid"; exec sleep 60; fi'
    (tmp_path / "cc.sh").write_text(stall + '\nexec "$@"\n')
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
run(LONG)
open(os.environ["TMPDIR"] + "/cc.sh.stall", "w").close()
"""
    command = shlex.join(["sh", str(tmp_path / "cc.sh"), "cc"])
    process = start_python(SCRIPT + script, CC=command, TMPDIR=str(tmp_path))
    while process.poll() is None and not (tmp_path / "cc.sh.pid").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=50)
    assert not list(tmp_path.glob("fuser-*"))
    assert not os.path.exists(f"/proc/{int((tmp_path / 'cc.sh.pid').read_text())}")


def test_later_routines_find_a_compiler_with_a_relative_path(softmax, built, tmp_path, monkeypatch):
    (tmp_path / "compiler").symlink_to(shutil.which("cc"))
    monkeypatch.chdir(tmp_path)
    fuser.configure(cc="./compiler")
    run(softmax, LONG)
    monkeypatch.chdir(tmp_path.parent)
    run(softmax, SHORT)
    assert built == [["rows"], ["short_rows"]]
