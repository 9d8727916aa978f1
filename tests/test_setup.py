"""Which build of DALI an installation asks for."""

import os
import pathlib
import shutil
import subprocess
import venv

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("installed", "asked", "required"),
    [(None, "", "cuda120"), ("cuda130", "", "cuda130"), (None, "13", "cuda130")],
)
def test_the_build_that_is_installed_is_required(installed, asked, required, tmp_path):
    setuptools = pytest.importorskip("setuptools")
    venv.create(tmp_path / "env")
    if installed:
        (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
        (record := packages / f"nvidia_dali_{installed}-2.4.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: nvidia-dali-{installed}\nVersion: 2.4.0\n")
    (tmp_path / "dali_jax_sharding").mkdir()
    for name in ("setup.py", "setup.cfg", "README.md", "dali_jax_sharding/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    tools = pathlib.Path(setuptools.__file__).parent.parent
    subprocess.run(
        [tmp_path / "env/bin/python", "setup.py", "--quiet", "egg_info"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tools), "DJS_CUDA": asked},
        check=True,
        timeout=120,
    )
    listed = (tmp_path / "dali_jax_sharding.egg-info/requires.txt").read_text().split()
    assert [name for name in listed if "dali" in name] == [f"nvidia-dali-{required}>=2.4"]
    assert "jax>=0.6.2" in listed
