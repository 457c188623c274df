"""Control groups, as trees of files laid out in the ways that Linux shows them."""

import pytest
from handmade_plans import empty_plan, launcher

import fuser
from fuser.runtime.process import container

MIB = 2**20


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    return write


def version_1(quota):
    return {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {}, 0),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/a:b", {"pod/cpu.max": "200000 100000", "pod/a:b/cpu.max": "800000 100000"}, 2),
        ("0::/ours", {"theirs/cpu.max": "200000 100000"}, 0),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", version_1("400000"), 4),
        ("2:cpu,cpuacct:/", version_1("-1"), 0),
    ],
)
def test_cpu_quota(lay_out, membership, files, threads):
    lay_out(membership, files)
    assert container.cpu_quota() == threads


@pytest.mark.parametrize(
    ("membership", "name"),
    [("0::/a", "a/memory.max"), ("4:memory:/a", "memory/memory.limit_in_bytes")],
)
def test_the_pool_takes_a_quarter_of_a_small_container(lay_out, monkeypatch, membership, name):
    lay_out(membership, {name: str(32 * MIB)})
    monkeypatch.delenv("FUSER_POOL_BYTES", raising=False)
    fuser.configure()
    fuser.empty_pool()
    launch = launcher(empty_plan())
    results = [launch([1, MIB]) for _ in range(5)]
    del results
    assert fuser.stats().pooled_bytes == 8 * MIB
