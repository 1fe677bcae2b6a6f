"""Shared libraries for this machine's CPU, and their cffi bindings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import call
from pathlib import Path
from typing import Any

from mxtile.native.build import SOURCE_ROOT, WARNINGS, Artifact, zig
from mxtile.native.bundles import in_parallel
from mxtile.system.cpu_info import host_machine, triple_for
from mxtile.system.errors import MxtileError
from mxtile.system.libraries import link, system_flags
from mxtile.system.temporary_files import temporary

SYSTEM = SOURCE_ROOT / "system.c"
LIBRARY_FILE = "library.so"
"""On every system: none goes by the ending."""
BINDING_FILE = "binding.py"
SLOWEST = ("prefill.c", "stock.c", "decode.c", "quad_decode.c")
"""These are begun first, so that no compiler is left working alone at the end."""


def declarations(header: Path) -> str:
    """The header without its preprocessor lines, which cffi cannot parse."""
    return "\n".join(line for line in header.read_text("utf-8").splitlines() if not line.startswith("#"))


def _write_binding(api: Path, binding: Path) -> None:
    """Parsing C is slow enough to be felt at every start, so the parsed declarations are cached too."""
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(declarations(api))
    ffi.set_source(binding.stem, None)
    ffi.compile(tmpdir=str(binding.parent))  # Only writes Python. `emit_python_code` would also print.


def compiler_flags(triple: str, cpu: str) -> list[str]:
    return ["-target", triple, f"-mcpu={cpu}", "-O3", "-Xclang", "-O3", "-g0", "-fno-math-errno", *WARNINGS]


def with_headers(sources: Sequence[Path]) -> list[Path]:
    """`sources`, and all headers beside them."""
    folders = sorted({SOURCE_ROOT, *(source.parent for source in sources)})
    return [*sources, *(header for folder in folders for header in sorted(folder.glob("*.h")))]


def library_artifact(
    name: str,
    api: Path,
    sources: Sequence[Path],
    cpu: str = "baseline",
    extra: Sequence[str] = (),
    triple: str | None = None,
) -> Artifact:
    """A library of `sources` for zig's `-mcpu=cpu`, and for this system unless there is a `triple`.

    The header `api` declares what Python may call. Sources include headers from their own folders, or by a path from
    native/; a header from any other folder has to be listed among them.
    """
    triple = triple or triple_for(host_machine())
    flags = [*compiler_flags(triple, cpu), *system_flags(triple), "-fvisibility=hidden", *extra]

    def make(folder: Path) -> None:
        with temporary(scratch := folder / "objects"):
            scratch.mkdir()
            objects = {scratch / f"{at}.o": path for at, path in enumerate(sources) if path.suffix == ".c"}
            command = "cc", *flags, "-I", str(SOURCE_ROOT), "-c"
            order = sorted(objects, key=lambda made: objects[made].name not in SLOWEST)
            jobs = [partial(zig, *command, objects[made], "-o", made) for made in order]
            in_parallel(call, [partial(_write_binding, api, folder / BINDING_FILE), *jobs])
            link(zig, triple, flags, list(objects), folder / LIBRARY_FILE)

    return Artifact(name, [api, *with_headers(sources)], flags, make)


@dataclass(frozen=True)
class Library:
    ffi: Any
    lib: Any


def load(artifact: Artifact) -> Library:
    return _open(artifact.get())


@cache
def _open(folder: Path) -> Library:
    """Opens a library for good: cffi unloads an unreferenced one, even while a function or thread still runs in it."""
    binding: dict[str, Any] = {}
    exec((folder / BINDING_FILE).read_text("utf-8"), binding)
    try:
        return Library(binding["ffi"], binding["ffi"].dlopen(str(folder / LIBRARY_FILE)))
    except OSError as error:
        raise MxtileError(
            f"cannot load the kernels in {folder}: {error}. Set MXTILE_CACHE to another folder"
        ) from error
