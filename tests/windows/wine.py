"""A Windows Python under Wine, with mxtile installed in it.

`python -m tests.windows.wine ARGUMENTS` sets it up if need be, and runs that Python with the arguments.
"""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from mxtile.native.build import zig
from tests.foreign_python import PROJECT, ROOT, install_python, install_wheels, unless_made

HOME = ROOT / ".oracles" / "windows"
PYTHON = HOME / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"
PROGRAMS = Path("/usr/lib/wine")
STAND_INS = {"NtLockFile": "lock_file", "NtSetInformationFile": "set_information"}


def obstacle():
    found = (PROGRAMS / "wine64").exists() and shutil.which("micromamba")
    return None if found else "needs Debian's wine64, and micromamba"


def windows_path(path):
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def environment():
    """conda-forge's Python brings Microsoft's own C library."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for_linux = "PYTHON", "PIP_", "MXTILE_", "XDG_", "HF_HUB_"
    kept = {key: value for key, value in os.environ.items() if not key.startswith(for_linux)}
    return kept | {
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
        "LC_ALL": "C.UTF-8",
        "HF_HUB_CACHE": windows_path(HF_HUB_CACHE),
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine only pretends to make them.
    }


def command(*arguments, program=PYTHON / "python.exe"):
    return [str(PROGRAMS / "wine64"), str(program), *map(str, arguments)]


def _library(name, exports, imported, names, *flags):
    """Builds wine_gaps.c into a library beside the programs that need it."""
    listing, imports, compiled = HOME / "listing.def", HOME / "imports.lib", HOME / "gaps.o"
    listing.write_text("\n".join([f"LIBRARY {imported}", "EXPORTS", *names, ""]))
    zig("dlltool", "-m", "i386:x86-64", "-d", listing, "-l", imports)
    source = Path(__file__).with_name("wine_gaps.c")
    zig("cc", "-target", "x86_64-windows-gnu", "-O2", *flags, "-c", source, "-o", compiled)
    listing.write_text("\n".join(["EXPORTS", *exports, ""]))
    bare = "-dll", "-noentry", "-nodefaultlib", "-noimplib"
    zig("lld-link", *bare, f"-def:{listing}", f"-out:{name}", compiled, imports)


def _fill_gaps():
    """Points this copy of zig.exe at a library that passes all but two of its calls on to ntdll."""
    import pefile

    _library(PYTHON / "bcryptprimitives.dll", ["ProcessPrng"], "advapi32.dll", ["SystemFunction036"], "-DRANDOM")
    image = pefile.PE(program := PACKAGES / "ziglang" / "zig.exe", fast_load=True)
    image.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]])
    entries = [entry for entry in image.DIRECTORY_ENTRY_IMPORT if entry.dll.lower() == b"ntdll.dll"]
    names = {symbol.name.decode() for entry in entries for symbol in entry.imports}
    offsets = [image.get_offset_from_rva(entry.struct.Name) for entry in entries]
    image.close()
    exports = [f"{name}={STAND_INS.get(name, f'ntdll.{name}')}" for name in sorted(names)]
    _library(program.with_name("ntgap.dll"), exports, "ntdll.dll", STAND_INS)
    with program.open("r+b") as file:
        for offset in offsets:
            os.pwrite(file.fileno(), b"ntgap", offset)


def set_up():
    with unless_made(HOME, __file__) as is_needed:
        if not is_needed:
            return
        install_python(PYTHON, "win-64")
        shutil.rmtree(PYTHON / "lib")  # Linux's place for packages, which Wine would take for Lib.
        for_tests = PROJECT["optional-dependencies"]["test"]
        install_wheels(PACKAGES, "x86_64-pc-windows-msvc", *for_tests, "pip", "setuptools")
        _fill_gaps()
        quiet = {"env": environment(), "stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
        subprocess.run(command("-v", "win10", program="winecfg"), **quiet)
        offline = "--no-index", "--no-deps", "--no-build-isolation"
        subprocess.run(command("-m", "pip", "install", *offline, "--editable", windows_path(ROOT)), **quiet)


def main(*arguments):
    if problem := obstacle():
        return problem
    set_up()
    # Wine 8 gives a Windows program no use of a terminal's or a file's descriptor, so its output passes through a pipe.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    python = subprocess.Popen(command(*arguments), env=environment(), **streams)
    with subprocess.Popen(["cat"], stdin=python.stdout) as copying:
        python.wait()
        with suppress(subprocess.TimeoutExpired):  # Wine's own services may keep the pipe open.
            copying.wait(1)
        copying.kill()
    return python.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
