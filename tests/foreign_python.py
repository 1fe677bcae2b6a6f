"""conda-forge's Python for another system, with PyPI's wheels for it, made without running it."""

import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSION = "3.11"
"""Later versions copy files and ask for the CPU through calls that Wine 8 lacks."""


@contextmanager
def unless_made(home, script):
    """Gives True, with `home` emptied, unless it was made by the same script for the same requirements."""
    stamp, wanted = home / "made from", repr(PROJECT) + Path(__file__).read_text() + Path(script).read_text()
    if stamp.exists() and stamp.read_text() == wanted:
        yield False
    else:
        shutil.rmtree(home, ignore_errors=True)
        yield True
        stamp.write_text(wanted)


def install_python(prefix, platform):
    conda = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--platform", platform]
    versions = {"CONDA_OVERRIDE_GLIBC": "2.28"}
    subprocess.run([*conda, "--prefix", prefix, f"python={VERSION}"], env=os.environ | versions, check=True)


def install_wheels(folder, platform, *more):
    wheels = ["--python-platform", platform, "--python-version", VERSION, "--only-binary", ":all:"]
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--link-mode", "copy", "--target", folder]
    subprocess.run([*install, *wheels, *PROJECT["dependencies"], *more], check=True)
