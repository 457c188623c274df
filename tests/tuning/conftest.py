import pytest

from fuser.runtime.building.cache import Cache


@pytest.fixture(autouse=True)
def _own_winners(monkeypatch, tmp_path):
    """No test sees another's winners, but all share their compiled kernels."""
    kernels = Cache.current().root / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    Cache.current().root.mkdir()
    (Cache.current().root / "kernels").symlink_to(kernels)
