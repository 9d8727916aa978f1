import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation(monkeypatch):
    """Skips the optimisation of machine code, which is much of these tests' time.

    Partitioning, buffer assignment and donation, which they check, are decided before that stage.
    """
    option = "jax_disable_most_optimizations"
    before = jax.config.read(option)
    monkeypatch.setenv(option.upper(), "1")  # for child processes
    jax.config.update(option, True)
    yield
    jax.config.update(option, before)
