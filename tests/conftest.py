"""What every test shares: a private kernel cache, seeded properties, and the rules for skips."""

import functools
import os
import shutil
import subprocess
import tempfile

import hypothesis
import pytest

from fuser.frontends.jit import raising

pytest_plugins = ["tests.selection"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        choices=["c", "cuda", "gpu"],
        default="c",
        help="fusions run as CUDA kernels: with cuda under the emulator, and with gpu on a GPU",
    )
    parser.addoption(
        "--nvrtc", action="store_true", help="compile each emulated kernel for sm_80 and sm_90 too"
    )


@pytest.fixture(autouse=True, scope="session")
def _target(request):
    if request.config.getoption("nvrtc"):
        from tests.cuda.emulation import EmulatedDevice

        EmulatedDevice.architectures = (80, 90)
    if request.config.getoption("target") == "c":
        yield
        return
    from tests.cuda.emulation import emulated
    from tests.cuda.on_hardware import on_hardware

    with emulated() if request.config.getoption("target") == "cuda" else on_hardware():
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_bug_is_made_good():
    raising.IS_DEBUGGING = True


@pytest.fixture
def library_products(monkeypatch):
    """Every matrix product is a call, as the large and plain ones always are."""
    monkeypatch.setenv("FUSER_OPTIONS", "disable=products")


def pytest_configure(config):
    # xdist's workers inherit the controller's folder, so each kernel is compiled once a run.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="fuser-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["FUSER_CACHE_DIR"] = folder.name


@functools.cache
def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


def forbid_skip_in_ci(report):
    """CI installs everything but a GPU, so a skip there is a test that quietly stopped running."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"only tests marked gpu may skip in CI. {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        forbid_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    forbid_skip_in_ci(report)
    return report
