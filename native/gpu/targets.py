"""The GPUs that the kernels are built for, and what each can do."""

from dataclasses import dataclass, replace

FEATURES = ("WARPGROUPS", "OVERLAP", "BULK_COPIES", "BLOCK_SCALED")
"""Warpgroup instructions, kernels that start while the one before is running, bulk copies, and matrix instructions
that apply block scales."""


@dataclass(frozen=True, eq=False)
class GpuTarget:
    name: str
    architecture: str
    """The compiler's name for the GPU. An NVIDIA name that ends in `a` runs on that compute capability alone."""
    capability: tuple[int, int] = (0, 0)
    """NVIDIA's compute capability."""
    ptx: int = 80
    """The oldest version of PTX that has the architecture, times 10."""
    rdna: int = 0
    """AMD's RDNA generation, or 0 for NVIDIA."""
    features: tuple[str, ...] = ()
    activations: tuple[str, ...] = ("bf16", "int8")
    """The activation types that the target has matmul kernels for."""
    reorders_tiles: bool = False
    """Whether the kernels take the tiled formats in AMD's layout, and not in the file's."""

    @property
    def defines(self) -> tuple[str, ...]:
        features = (f"-D{feature}={feature in self.features:d}" for feature in FEATURES)
        return f"-DRDNA={self.rdna}", f"-DREORDERS_TILES={self.reorders_tiles:d}", *features


INTEGER_FORMATS = ("mxfp6", "nvfp4", "mxfp4")
"""The formats whose elements are small integer multiples of a unit."""
FP8_FORMATS = (*INTEGER_FORMATS, "mxfp8")

SM_80 = GpuTarget("sm_80", "sm_80", (8, 0))
SM_89 = GpuTarget("sm_89", "sm_89", (8, 9))
SM_90 = GpuTarget("sm_90", "sm_90a", (9, 0), features=("WARPGROUPS", "OVERLAP", "BULK_COPIES"))
SM_100 = GpuTarget("sm_100", "sm_100", (10, 0), ptx=86, features=("OVERLAP", "BULK_COPIES"))
SM_120A = GpuTarget(
    "sm_120a",
    "sm_120a",
    (12, 0),
    ptx=87,
    features=("OVERLAP", "BLOCK_SCALED"),
    activations=("bf16", "int8", "fp8", "fp4"),
)
SM_121A = replace(SM_120A, name="sm_121a", architecture="sm_121a", capability=(12, 1), ptx=88)
GFX1100, GFX1101, GFX1102, GFX1151 = (
    GpuTarget(f"gfx{n}", f"gfx{n}", rdna=3, reorders_tiles=True) for n in (1100, 1101, 1102, 1151)
)
GFX1151_IN_PLACE = replace(GFX1151, name="gfx1151-in-place", reorders_tiles=False)
GFX1200, GFX1201 = (
    GpuTarget(f"gfx{n}", f"gfx{n}", rdna=4, activations=("bf16", "int8", "fp8"), reorders_tiles=True)
    for n in (1200, 1201)
)

NVIDIA_TARGETS = (SM_80, SM_89, SM_90, SM_100, SM_120A, SM_121A)
"""The NVIDIA targets, the oldest first."""
AMD_TARGETS = (GFX1100, GFX1101, GFX1102, GFX1151, GFX1151_IN_PLACE, GFX1200, GFX1201)
"""Of two for one architecture the later is taken, if it is allowed."""
TARGETS = (*NVIDIA_TARGETS, *AMD_TARGETS)
