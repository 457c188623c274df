import pytest

import fuser
from fuser import settings
from fuser.errors import ToolchainError
from fuser.runtime.building import toolchain
from fuser.settings import Options


def test_configure_overrides_the_environment_until_reset(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_NUM_THREADS", "5")
    fuser.configure(num_threads=2, cache_dir=tmp_path, cc="'my cc' -g")
    assert (settings.num_threads(), settings.cache_dir()) == (2, str(tmp_path))
    assert settings.cc() == ["my cc", "-g"]
    fuser.configure(num_threads=None)
    assert settings.num_threads() == 5


@pytest.mark.parametrize(
    "change",
    [{"num_threads": 0}, {"pool_bytes": "1G"}, {"cc": "'gcc"}, {"options": "representative=x"}],
)
def test_bad_setting_is_named_and_changes_nothing(change):
    before = settings.cache_bytes()
    with pytest.raises(fuser.FuserError, match=f"setting {next(iter(change))} is"):
        fuser.configure(cache_bytes=1, **change)
    assert settings.cache_bytes() == before


def test_unknown_setting():
    with pytest.raises(TypeError, match="threads"):
        fuser.configure(threads=2)


def test_options(monkeypatch):
    monkeypatch.setenv("FUSER_OPTIONS", "disable=simplify, representative=name,disable=dead_code")
    assert settings.options() == Options(frozenset({"simplify", "dead_code"}), "name")
    fuser.configure(options="")
    assert settings.options() == Options()


def test_isa_can_only_be_lowered(monkeypatch):
    monkeypatch.delenv("FUSER_ISA", raising=False)
    monkeypatch.setattr(toolchain._native, "supported_isas", lambda: ("avx2", "sse2"))
    assert toolchain.host_cpu().isa == "avx2"
    fuser.configure(isa="sse2")
    assert toolchain.host_cpu().isa == "sse2"
    fuser.configure(isa="avx512")
    with pytest.raises(ToolchainError, match="this CPU runs avx2, sse2"):
        toolchain.host_cpu()
