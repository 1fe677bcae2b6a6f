"""Chooses the type that a matmul rounds its activations to. Any but BF16 costs accuracy, so it has to be asked for."""

from dataclasses import dataclass

from mxtile.native.gpu.modules import FORMATS_BY_ACTIVATIONS
from mxtile.native.gpu.targets import TARGETS, GpuTarget
from mxtile.system.errors import MxtileError

TOKEN_SCALED = ("fp8", "fp4")
"""The activation types that a batch scales by the weight's input scale, or else by each token's absmax."""


@dataclass(frozen=True)
class Arithmetic:
    target: GpuTarget
    chosen: str | None = None
    """The activation type that the user chose. A format without a kernel for it falls back: FP4 to FP8, then BF16."""

    def __post_init__(self) -> None:
        if self.chosen and self.chosen not in self.target.activations:
            able = ", ".join(target.name for target in TARGETS if self.chosen in target.activations)
            raise MxtileError(
                f"{self.target.name} has no products with {self.chosen.upper()} activations: only {able} can. "
                "A back end for CPUs rounds them in the same way, slowly"
            )

    def _choice(self, format: str) -> str:
        kinds = (self.chosen, "fp8") if self.chosen == "fp4" else (self.chosen,)
        return next((kind for kind in kinds if kind and format in FORMATS_BY_ACTIVATIONS[kind]), "bf16")

    def of_one(self, format: str) -> str:
        """The activation type for one token. Decoding is memory-bound, so only AMD's dot products gain from INT8."""
        return self._choice(format) if self.target.rdna and self.chosen == "int8" else "bf16"

    def of_batch(self, format: str, is_prefill: bool) -> str:
        """The activation type for a batch. A few tokens are still memory-bound, so they keep BF16."""
        return self._choice(format) if is_prefill else "bf16"
