"""Chooses which build of DALI the package requires. Everything else is in setup.cfg.

DALI has a distribution for each version of CUDA, and they install the same files. A requirement
cannot say "either", so with a fixed one, every later `pip install` of this package would put the
CUDA 12 build on top of the CUDA 13 build.
"""

import configparser
import importlib.metadata
import os
import sys
import sysconfig

from setuptools import setup

BUILDS = {"12": "nvidia-dali-cuda120", "13": "nvidia-dali-cuda130"}


def dali_build() -> str:
    """Names the build that DJS_CUDA asks for, or else CUDA 13's if that is installed."""
    if cuda := os.environ.get("DJS_CUDA"):
        if cuda not in BUILDS:
            raise SystemExit(f"DJS_CUDA must be 12 or 13, got {cuda!r}")
        return BUILDS[cuda]
    # While it builds, pip takes the environment's packages off `sys.path`.
    folders = [sysconfig.get_path("platlib")]
    if sys.prefix == sys.base_prefix:  # outside a virtual environment, `--user` installs count too
        folders.append(sysconfig.get_path("platlib", "posix_user"))
    found = importlib.metadata.distributions(name=BUILDS["13"], path=folders)
    return BUILDS["13" if list(found) else "12"]


config = configparser.ConfigParser()
config.read("setup.cfg", encoding="utf-8")
requirements = config["options"]["install_requires"].replace(BUILDS["12"], dali_build())
setup(install_requires=requirements.strip().splitlines())
