"""The GPUs that the kernels are built for: what each can do, and how it rounds activations unless told otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
    rdna: int = 0
    """AMD's RDNA generation, or 0 for NVIDIA."""
    features: tuple[str, ...] = ()
    activations: tuple[str, ...] = ("bf16", "int8")
    """The activation types that the target has matmul kernels for."""
    defaults: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """By format: the type for decoding, and that for prefill. Other formats take BF16."""
    passed_on: str | None = None
    """The card of this exact architecture on which the parity suite has passed, for what `proof.py` lists."""

    @property
    def defines(self) -> tuple[str, ...]:
        return f"-DRDNA={self.rdna}", *(f"-D{feature}={feature in self.features:d}" for feature in FEATURES)


INTEGER_FORMATS = ("mxfp6", "nvfp4", "mxfp4")
"""The formats whose elements are small integer multiples of a unit."""
FP8_FORMATS = (*INTEGER_FORMATS, "mxfp8")


def _all(decoding: str, prefill: str) -> dict[str, tuple[str, str]]:
    return dict.fromkeys(INTEGER_FORMATS, (decoding, prefill))


# The A100 and Hopper have too little integer throughput for their bandwidth, so there decoding uses tensor cores.
SM_80 = GpuTarget("sm_80", "sm_80", (8, 0), defaults=_all("bf16", "int8"))
SM_89 = GpuTarget("sm_89", "sm_89", (8, 9), defaults=_all("int8", "int8"))
SM_90 = GpuTarget("sm_90", "sm_90a", (9, 0), features=("WARPGROUPS", "OVERLAP", "BULK_COPIES"), passed_on="H200")
SM_120A = GpuTarget(
    "sm_120a",
    "sm_120a",
    (12, 0),
    features=("OVERLAP", "BLOCK_SCALED"),
    activations=("bf16", "int8", "fp8", "fp4"),
    defaults={"mxfp6": ("fp8", "fp8"), "mxfp4": ("int8", "fp8"), "nvfp4": ("int8", "int8")},
)
# RDNA3 multiplies integers no faster than BF16.
GFX1100 = GpuTarget("gfx1100", "gfx1100", rdna=3, defaults=_all("int8", "bf16"))
GFX1201 = GpuTarget("gfx1201", "gfx1201", rdna=4, activations=("bf16", "int8", "fp8"), defaults=_all("int8", "fp8"))

NVIDIA_TARGETS = (SM_80, SM_89, SM_90, SM_120A)
"""The NVIDIA targets, the oldest first."""
AMD_TARGETS = (GFX1100, GFX1201)
TARGETS = (*NVIDIA_TARGETS, *AMD_TARGETS)
