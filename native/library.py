"""Shared libraries for this machine's CPU, and their cffi bindings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mxtile.native.build import SOURCE_ROOT, WARNINGS, Artifact, zig
from mxtile.native.bundles import in_parallel
from mxtile.system.cpu_info import host_machine, triple_for
from mxtile.system.errors import MxtileError

LIBRARY_FILE = "library.so"
BINDING_FILE = "binding.py"


def declarations(header: Path) -> str:
    """The header without its preprocessor lines, which cffi cannot parse."""
    return "\n".join(line for line in header.read_text().splitlines() if not line.startswith("#"))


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
    flags = [*compiler_flags(triple, cpu), "-shared", "-fPIC", "-fvisibility=hidden", *extra]
    if "linux" in triple:
        flags.append("-rtlib=none")  # Nothing here needs zig's runtime, and building it takes longer than all the rest.

    def make(folder: Path) -> None:
        objects = {folder / f"{at}.o": path for at, path in enumerate(sources) if path.suffix == ".c"}
        common = "cc", *flags, "-I", str(SOURCE_ROOT)
        in_parallel(lambda made: zig(*common, "-c", objects[made], "-o", made), reversed(objects))
        zig(*common, *objects, "-o", folder / LIBRARY_FILE)
        for made in objects:
            made.unlink()
        _write_binding(api, folder / BINDING_FILE)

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
    exec((folder / BINDING_FILE).read_text(), binding)
    try:
        return Library(binding["ffi"], binding["ffi"].dlopen(str(folder / LIBRARY_FILE)))
    except OSError as error:
        raise MxtileError(
            f"cannot load the kernels in {folder}: {error}. Set MXTILE_CACHE to another folder"
        ) from error
