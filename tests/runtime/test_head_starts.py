"""The C compiler works beside the Python stages."""

import os
import shlex
import tempfile

import numpy as np
import pytest

import fuser
from fuser import pipeline
from fuser.runtime.building import compiler, kernels
from fuser.runtime.building.cache import Cache
from fuser.tools.workloads import CORE, WORKLOADS

pytestmark = pytest.mark.usefixtures("cold_cache")


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path):
    """Each build that starts. None may leave a process or a file behind."""
    started, real = [], compiler.start_library
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(kernels, "most_compilers", lambda: 2)
    monkeypatch.setattr(
        compiler, "start_library", lambda *a: started.append(real(*a)) or started[-1]
    )
    yield started
    assert not any(build.running() for build in started)
    assert os.listdir(folder) == []


def run(workload, shape):
    fd, inputs = workload.define(), workload.make_inputs(shape)
    for output, expected in zip(fd.execute(inputs), workload.reference(inputs), strict=True):
        np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-4)
    return fd


def test_the_build_that_a_call_runs_began_before_its_plan_was_made(builds, monkeypatch):
    counts, real = [], pipeline.make_plan
    monkeypatch.setattr(pipeline, "make_plan", lambda *a: counts.append(len(builds)) or real(*a))
    run(CORE["softmax"], (9, 100))
    assert counts == [len(builds)] == [1]


@pytest.mark.parametrize("name", ["softmax", "column_sum", "layer_norm_backward"])
def test_the_plan_does_not_depend_on_the_first_sizes(tmp_path, monkeypatch, name):
    plans = []
    for shape, cores in (((100, 100), 2), ((9, 3), 2), ((9, 3), 1)):
        monkeypatch.setattr(kernels, "most_compilers", lambda cores=cores: cores)
        fuser.configure(cache_dir=tmp_path / f"{len(plans)}")
        plans.append(run(WORKLOADS[name], shape)._executable.variants[0].plan)
    assert plans[0] == plans[1] == plans[2]


def test_a_new_plan_for_a_known_kernel_waits_for_no_compiler(builds, tmp_path):
    (tmp_path / "cc.sh").write_text('[ -e "$0.stall" ] && sleep 1000\nexec "$@"\n')
    fuser.configure(cc=shlex.join(["sh", str(tmp_path / "cc.sh"), "cc"]))
    run(CORE["softmax"], (9, 100))
    (tmp_path / "cc.sh.stall").touch()
    (plan,) = Cache.current().root.glob("plans/*/*")
    plan.unlink()
    before = fuser.stats().compilations
    run(CORE["softmax"], (9, 100))
    assert (len(builds), fuser.stats().compilations) == (2, before)


def test_an_interrupt_in_the_python_stages_stops_the_compiler(builds, monkeypatch):
    def interrupt(*_):
        assert builds[0].running()
        raise KeyboardInterrupt

    fuser.configure(cc="sh -c 'sleep 1000'")
    monkeypatch.setattr(pipeline, "make_plan", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(CORE["softmax"], (9, 100))


def test_a_head_start_that_fails_is_reported(builds):
    fuser.configure(cflags="--no-such-flag")
    with pytest.raises(fuser.errors.ToolchainError, match="cannot build even an empty library"):
        run(CORE["softmax"], (9, 100))
