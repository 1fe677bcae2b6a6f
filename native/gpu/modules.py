"""The kernels' compilations, and how zig turns each into PTX or an AMD code object."""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path

from mxtile.formats.limits import CACHE_BITS
from mxtile.formats.quant.ggml_types import WITH_KERNELS
from mxtile.formats.quant.table import FORMATS
from mxtile.native.build import WARNINGS, Artifact, zig
from mxtile.native.gpu.coverage import GENERAL_HEAD_SIZES, PADDED_HEAD_SIZES
from mxtile.native.gpu.targets import FP8_FORMATS, INTEGER_FORMATS, GpuTarget

FOLDER = Path(__file__).parent / "kernels"
ALL_FORMATS = (*FORMATS, *WITH_KERNELS)
CHAIN_HEAD_SIZES = (64, 128)
"""A chain has too few registers for larger heads."""
FORMATS_BY_ACTIVATIONS = {"bf16": ALL_FORMATS, "int8": INTEGER_FORMATS, "fp8": FP8_FORMATS, "fp4": ("nvfp4",)}
COMMON_FLAGS = ("-O3", "-g0", "-ffreestanding", "-ffp-contract=fast", *WARNINGS, "-Wno-unused-command-line-argument")


def _with_bounds(ptx: str) -> str:
    """Copies the directives that each kernel's first comment holds to where they belong, before its body."""
    return re.sub(r"^(\{$.*?// bounds: ([^\n]*))", r"\2\n\1", ptx, flags=re.MULTILINE | re.DOTALL)


def _compiler(target: GpuTarget) -> list[str]:
    """zig's own `cc` would link AMD's code as an executable, so that goes through its plain clang and linker."""
    if target.rdna:
        own = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target.architecture}", "-nogpulib", "-mcode-object-version=5"]
        return ["clang", *own, "-nostdinc", '-DPLATFORM="vendor/amd.h"', "-c"]
    own = ["-target", "nvptx64-cuda", f"-mcpu={target.architecture}+ptx{target.ptx}", "-Xclang", "-O3"]
    return ["cc", *own, '-DPLATFORM="vendor/nvidia.h"', "-S"]


def _clang_headers() -> Path:
    """The folder of clang's headers. It differs between machines, so it is no part of the cache key."""
    return Path(str(importlib.import_module("ziglang").__file__)).parent / "lib" / "include"


@dataclass(frozen=True)
class Module:
    """One compilation of a source file. Only those that a model uses are built and loaded."""

    name: str
    source: Path
    defines: tuple[str, ...] = ()

    def file(self, target: GpuTarget) -> str:
        return f"{self.name}.{'hsaco' if target.rdna else 'ptx'}"

    def artifact(self, target: GpuTarget) -> Artifact:
        command = [*_compiler(target), *COMMON_FLAGS, *target.defines, *self.defines]

        def make(folder: Path) -> None:
            compiled, path = folder / "compiled", folder / self.file(target)
            if target.rdna:
                zig(*command, "-isystem", _clang_headers(), self.source, "-o", compiled)
                zig("ld.lld", "-shared", "--no-undefined", compiled, "-o", path)
            else:
                zig(*command, self.source, "-o", compiled)
                path.write_bytes(_with_bounds(compiled.read_text("utf-8")).encode())
            compiled.unlink()

        return Artifact(f"{target.name}-{self.name}", [self.source, *sorted(FOLDER.rglob("*.h"))], command, make)


def takes_records(target: GpuTarget, activations: str) -> bool:
    """Whether the matmul uses multiply_records.h. Only BF16 on NVIDIA has kernels of its own."""
    return bool(target.rdna) or activations != "bf16"


def product_module(target: GpuTarget, format: str, activations: str) -> Module:
    defines = f"-DFORMAT=TYPE_{format.upper()}", f"-DFORMAT_{format.upper()}", f"-DACTIVATIONS_{activations.upper()}"
    in_records = f"-DIN_RECORDS={takes_records(target, activations):d}"
    return Module(f"{format}-{activations}", FOLDER / "matmul" / "products.c", (*defines, in_records))


def chain_module(head_size: int, has_stock: bool) -> Module:
    """`has_stock` adds llama.cpp's own types, which take most of the time to compile."""
    formats = "".join(f"X({name.upper()})" for name in (ALL_FORMATS if has_stock else FORMATS) if name != "f32")
    defines = f"-DHEAD={head_size}", f"-DFORMATS(X)={formats}"
    return Module(f"chain{head_size}{'-stock' * has_stock}", FOLDER / "chain" / "chain.c", defines)


def padded_head_size(head_size: int) -> int:
    return next(size for size in GENERAL_HEAD_SIZES if size >= head_size)


def attention_module(head_size: int, cache_type: str, name: str = "attention") -> Module:
    padded, suffix = padded_head_size(head_size), f"-{cache_type}" * (cache_type != "f16")
    defines = f"-DHEAD={padded}", f"-DCACHE_BITS={int(CACHE_BITS[cache_type])}"
    return Module(f"{name}{padded}{suffix}", FOLDER / "attention" / f"{name}.c", defines)


def general_attention_module(head_size: int, cache_type: str) -> Module:
    return attention_module(head_size, cache_type, "general")


def _for_size(source: Path, size: int) -> Module:
    return Module(f"{source.stem}{(padded := padded_head_size(size))}", source, (f"-DHEAD={padded}",))


def indexer_module(key_size: int) -> Module:
    return _for_size(FOLDER / "attention" / "indexer.c", key_size)


def delta_net_module(key_size: int) -> Module:
    return _for_size(FOLDER / "delta_net.c", key_size)


def state_space_module(state_size: int) -> Module:
    return _for_size(FOLDER / "state_space.c", state_size)


UNSIZED = [Module(name, FOLDER / f"{name}.c") for name in ("rows", "networks", "streams", "convolution")]
ROWS, NETWORKS, STREAMS, CONVOLUTION = UNSIZED


def all_modules(target: GpuTarget) -> list[Module]:
    products = [product_module(target, name, to) for to in target.activations for name in FORMATS_BY_ACTIVATIONS[to]]
    for_heads = [attention_module(size, cache_type) for size in PADDED_HEAD_SIZES for cache_type in CACHE_BITS]
    for_heads += [general_attention_module(size, kind) for size in GENERAL_HEAD_SIZES for kind in CACHE_BITS]
    for_heads += [
        make(size) for make in (indexer_module, delta_net_module, state_space_module) for size in PADDED_HEAD_SIZES
    ]
    chains = [chain_module(size, has_stock) for size in CHAIN_HEAD_SIZES for has_stock in (False, True)]
    return [*UNSIZED, *products, *for_heads, *([] if target.rdna else chains)]
