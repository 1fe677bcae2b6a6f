"""A Python for Arm Linux under qemu-user, with mxtile installed in it."""

import shlex
import shutil

from mxtile.native.build import zig_folder
from tests.foreign_python import ROOT, VERSION, install_python, install_wheels, unless_made
from tests.native.cpu.qemu import LIBC

HOME = ROOT / ".oracles" / "arm"
PACKAGES = HOME / "lib" / f"python{VERSION}" / "site-packages"
PYTHON = HOME / "bin" / "python-under-qemu"
"""A script, which the emulated Python takes for its own program. So it can start a worker without binfmt_misc."""


def set_up():
    with unless_made(HOME, __file__) as is_needed:
        if not is_needed:
            return
        install_python(HOME, "linux-aarch64")
        install_wheels(PACKAGES, "aarch64-manylinux_2_34")
        (PACKAGES / "mxtile").symlink_to(ROOT)
        shutil.copy(zig_folder() / "zig", PACKAGES / "ziglang")  # The same compiler, which emulated takes many minutes.
        qemu = ["qemu-aarch64", "-L", LIBC, "-0", PYTHON, HOME / "bin" / f"python{VERSION}"]
        PYTHON.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, qemu))} "$@"\n')
        PYTHON.chmod(0o755)
