import os
import re
import sys

import pytest

from dali_jax_sharding.cli import main


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, and gives its exit code, its output and its errors."""
    for name in list(os.environ):  # no setting may lead a request away from 127.0.0.1
        if re.match(r"(AWS|GOOGLE|AZURE)_|\w+_proxy$", name, re.I):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])  # --transform adds to it
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return code, *capfd.readouterr()

    return call


@pytest.fixture
def module(tmp_path):
    """Writes the source of the module `mine`, with DALI and the library imported."""

    def write(source):
        imports = "import dali_jax_sharding as djs; from nvidia.dali import fn, types\n"
        (tmp_path / "mine.py").write_text(imports + source)

    yield write
    sys.modules.pop("mine", None)
