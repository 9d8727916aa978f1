"""Bad files at real sizes: every way in raises or masks, and none crashes the process."""

import pytest

from tests.helpers import run_python


@pytest.mark.parametrize("way", ["through_load", "through_readers", "through_commands"])
def test_the_process_survives(way, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    result = run_python("import sys, tests.bad_files as t; t.run(*sys.argv[1:])", way, tmp_path)
    assert (result.returncode, result.stdout) == (0, "survived\n"), result.stderr[-3000:]
