import pytest


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    """The folder where indexes go by default."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user cache"))
    return tmp_path / "user cache" / "dali_jax_sharding" / "indexes"
