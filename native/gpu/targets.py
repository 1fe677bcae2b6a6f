"""The NVIDIA targets, and how zig turns the kernels into PTX for each."""

import re
from dataclasses import dataclass
from pathlib import Path

from mxtile.formats.table import FORMATS, Format
from mxtile.native.build import WARNINGS, Artifact, zig
from mxtile.native.program import MAX_HEAD_SIZE

FOLDER = Path(__file__).parent
PADDED_HEAD_SIZES = (64, 128, MAX_HEAD_SIZE)


@dataclass(frozen=True)
class Module:
    """One compilation of a source file. The driver assembles only the modules that a model uses."""

    name: str
    source: Path
    defines: tuple[str, ...] = ()

    @property
    def file(self) -> str:
        return f"{self.name}.ptx"


def product_module(format: Format) -> Module:
    return Module(format.name, FOLDER / "products.c", (f"-DFORMAT_{format.name.upper()}",))


def padded_head_size(head_size: int) -> int:
    return next(size for size in PADDED_HEAD_SIZES if size >= head_size)


def attention_module(head_size: int) -> Module:
    padded = padded_head_size(head_size)
    return Module(f"attention{padded}", FOLDER / "attention.c", (f"-DHEAD={padded}",))


ROWS = Module("rows", FOLDER / "rows.c")
MODULES = (ROWS, *map(product_module, FORMATS.values()), *map(attention_module, PADDED_HEAD_SIZES))


def _with_bounds(ptx: str) -> str:
    """Copies the directives that each kernel's first comment holds to where they belong, before its body."""
    return re.sub(r"^(\{$.*?// bounds: ([^\n]*))", r"\2\n\1", ptx, flags=re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class GpuTarget:
    name: str
    capability: tuple[int, int]
    architecture: str
    """What the PTX names. With an `a`, it runs on that compute capability alone."""
    hopper: bool = False
    """Whether it has warpgroup instructions, bulk copies, and kernels that start while the one before is running."""
    passed_on: str | None = None
    """The card of this very capability on which the parity suite has passed."""

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == self.capability if self.architecture.endswith("a") else capability >= self.capability

    @property
    def defines(self) -> tuple[str, ...]:
        return tuple(f"-D{feature}={self.hopper:d}" for feature in ("WARPGROUPS", "OVERLAP", "BULK_COPIES"))

    def artifact(self) -> Artifact:
        flags = ["-target", "nvptx64-cuda", f"-mcpu={self.architecture}+ptx80", "-O3", "-Xclang", "-O3", "-g0", "-S"]
        flags += ["-ffreestanding", "-ffp-contract=fast", *WARNINGS, "-Wno-unused-command-line-argument"]
        flags += ['-DPLATFORM="nvidia.h"', *self.defines]

        def make(folder: Path) -> None:
            from concurrent.futures import ThreadPoolExecutor

            def compile_module(module: Module) -> None:
                path = folder / module.file
                zig("cc", *flags, *module.defines, module.source, "-o", path)
                path.write_text(_with_bounds(path.read_text()))

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(compile_module, MODULES))

        return Artifact(self.name, sorted(FOLDER.glob("*.[ch]")), [*flags, *(module.name for module in MODULES)], make)


SM_80 = GpuTarget("sm_80", (8, 0), "sm_80")
SM_89 = GpuTarget("sm_89", (8, 9), "sm_89")
SM_90 = GpuTarget("sm_90", (9, 0), "sm_90a", hopper=True, passed_on="H200")
TARGETS = (SM_80, SM_89, SM_90)


def target_for(capability: tuple[int, int]) -> GpuTarget | None:
    return next((target for target in reversed(TARGETS) if target.runs_on(capability)), None)
