"""Shared libraries: how zig links ours for each system, and the names of the GPU vendors'."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

if sys.platform == "win32":
    C_LIBRARY: str | None = "ucrtbase"
    CUDA_LIBRARIES: tuple[str, ...] = ("nvcuda.dll",)
    HIP_LIBRARIES: tuple[str, ...] = ("amdhip64_7.dll", "amdhip64_6.dll")
else:
    C_LIBRARY = None  # The program itself.
    CUDA_LIBRARIES = ("libcuda.so.1",)
    HIP_LIBRARIES = tuple(f"{folder}libamdhip64.so.{version}" for folder in ("", "/opt/rocm/lib/") for version in "76")

WINDOWS_IMPORTS = {
    "kernel32": """
        AcquireSRWLockExclusive CloseHandle CreateEventW CreateThread GetActiveProcessorCount
        GetActiveProcessorGroupCount GetCurrentProcess GetCurrentThread GetLastError GetOverlappedResult
        GetProcessAffinityMask GetThreadGroupAffinity IsProcessorFeaturePresent PrefetchVirtualMemory
        QueryPerformanceCounter QueryPerformanceFrequency ReadFile ReleaseSRWLockExclusive SetThreadGroupAffinity
        SleepConditionVariableSRW SwitchToThread WaitForSingleObject WakeAllConditionVariable WakeConditionVariable
    """,
    "ntdll": "__chkstk ___chkstk_ms==__chkstk",
    "ucrtbase": """
        _setjmp==__intrinsic_setjmp _setjmpex==__intrinsic_setjmpex _aligned_free _aligned_malloc _get_osfhandle calloc
        exp floorf fmaf free log1p longjmp malloc memcmp memcpy memmove memset nearbyintf powf rintf
    """,
}
"""All that our C may call on Windows, by the library that has it. zig would otherwise build MinGW's runtime first."""


def system_flags(triple: str) -> list[str]:
    """The flags that compiling and linking a library take for this system."""
    if "linux" in triple:
        return ["-fPIC", "-rtlib=none"]  # Nothing needs zig's runtime, and building it takes longer than all the rest.
    return ["-fPIC"]


def link(zig: Callable[..., None], triple: str, flags: Sequence[str], objects: Sequence[Path], out: Path) -> None:
    """What it makes on the way is left beside the objects."""
    if "windows" not in triple:
        return zig("cc", *flags, "-shared", *objects, "-o", out)
    scratch, is_arm = objects[0].parent, triple.startswith("aarch64")
    imports = [scratch / f"{name}.lib" for name in WINDOWS_IMPORTS]
    for library, names in zip(imports, WINDOWS_IMPORTS.values(), strict=True):
        lines = [f"LIBRARY {library.stem}.dll", "EXPORTS", *names.split(), ""]
        (listing := library.with_suffix(".def")).write_text("\n".join(lines), "ascii")
        zig("dlltool", "-m", "arm64" if is_arm else "i386:x86-64", "-d", listing, "-l", library)
    zig("lld-link", "-lldmingw", "-dll", "-noentry", "-nodefaultlib", "-noimplib", f"-out:{out}", *objects, *imports)
