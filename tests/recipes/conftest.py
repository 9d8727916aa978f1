import os

import jax
import pytest

# The models are tiny and take a few steps, so nearly all of their time is compilation.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for child processes
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
