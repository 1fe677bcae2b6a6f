"""Builds the emulator, and the kernels' own source for it."""

import ctypes
import mmap
import os
from functools import cache
from pathlib import Path

from mxtile.native.build import Artifact, zig
from mxtile.native.gpu.drivers.driver import ffi
from mxtile.native.gpu.modules import FOLDER
from mxtile.native.library import LIBRARY_FILE, library_artifact, load

HERE = Path(__file__).parent
GUARD = 1 << 16

libc = ctypes.CDLL(None)


@cache
def emulator():
    sources = [HERE / f"{name}.c" for name in ("emulator", "instructions", "fragments", "numbers")]
    artifact = library_artifact("emulator", HERE / "emulator.h", sources)
    ctypes.CDLL(str(artifact.get() / LIBRARY_FILE), os.RTLD_GLOBAL)  # for the kernels to link with
    return load(artifact)


@cache
def host_kernels(source, defines):
    emulator()
    flags = [*library_artifact("", source, []).flags, *defines, '-DPLATFORM="host.h"', "-Os", "-Xclang", "-Os"]
    flags += ["-fsanitize=alignment", "-fsanitize-trap=alignment"]

    def make(folder):
        zig("cc", *flags, "-shared", "-I", HERE, "-I", FOLDER, source, "-o", folder / LIBRARY_FILE)

    inputs = [source, *sorted(FOLDER.rglob("*.h")), *sorted(HERE.glob("*.h"))]
    return ctypes.CDLL(str(Artifact("emulated", inputs, flags, make).get() / LIBRARY_FILE))


def emulate(function, arguments, grid, threads, shared_bytes, at_once=1):
    """What the kernel did wrong, or None."""
    host, address = emulator(), ctypes.cast(function, ctypes.c_void_p).value
    failure = host.lib.emulate(host.ffi.cast("void *", address), arguments, grid, threads, shared_bytes, at_once)
    return host.ffi.string(failure).decode() if failure else None


def number(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def guarded(size):
    """Bytes of NaN between two guards, and their address. Up to 15 bytes of alignment lie before the second."""
    room = -(-size // GUARD) * GUARD
    pages = mmap.mmap(-1, room + 2 * GUARD)
    pages[GUARD:-GUARD] = b"\xff" * room
    start = number(ffi.from_buffer(pages))
    for guard in (start, start + GUARD + room):
        assert libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(GUARD), 0) == 0
    return pages, start + GUARD + (room - size) // 16 * 16
