"""The type that a product rounds its activations to."""

from dataclasses import dataclass

from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.modules import FORMATS_BY_ACTIVATIONS
from mxtile.native.gpu.targets import TARGETS, GpuTarget
from mxtile.system.errors import MxtileError

TOKEN_SCALED = ("fp8", "fp4")
"""In a batch, these are scaled by the weight's input scale, or else by each token's largest."""


@dataclass(frozen=True)
class Arithmetic:
    target: GpuTarget
    chosen: str | None = None
    """The user's type. A format that has no product with it takes FP8 in place of FP4, and otherwise BF16."""

    def __post_init__(self) -> None:
        if self.chosen and self.chosen not in self.target.activations:
            able = " and ".join(target.name for target in TARGETS if self.chosen in target.activations)
            raise MxtileError(
                f"{self.target.name} has no products with {self.chosen.upper()} activations: only {able} can. "
                "A back end for CPUs rounds them in the same way, slowly"
            )

    def _choice(self, format: str) -> str:
        kinds = (self.chosen, "fp8") if self.chosen == "fp4" else (self.chosen,)
        return next((kind for kind in kinds if kind and format in FORMATS_BY_ACTIVATIONS[kind]), "bf16")

    def _default(self, format: str) -> tuple[str, str]:
        return self.target.defaults.get(format, ("bf16", "bf16"))

    def of_one(self, format: str) -> str:
        """Memory sets the pace of decoding, so it would gain nothing from a choice of FP8 or FP4."""
        return self._choice(format) if self.chosen in ("bf16", "int8") else self._default(format)[0]

    def of_batch(self, format: str, tokens: int) -> str:
        """The same goes for a few tokens, which keep BF16."""
        if tokens <= C.FEW_TOKENS:
            return "bf16"
        return self._choice(format) if self.chosen else self._default(format)[1]
