"""The ops between several residual streams, which lie side by side in one buffer, and a branch."""

from dataclasses import dataclass

from mxtile.native.operands import Buffer, require
from mxtile.native.ops.base import Op


@dataclass(frozen=True, eq=False)
class MixStreams(Op):
    """out = the sum over the streams of source x sigmoid(gate)."""

    out: Buffer
    source: Buffer
    gate: Buffer

    def __post_init__(self) -> None:
        fits = self.source.width == self.gate.width and self.source.width % self.out.width == 0
        require(fits, f"{self.gate} cannot mix {self.source} into {self.out}")


@dataclass(frozen=True, eq=False)
class Inject(Op):
    """Stream s of out = scale x sigmoid(gate[s]) x source; with `accumulate`, added to what it holds."""

    out: Buffer
    source: Buffer
    gate: Buffer
    scale: float = 1.0
    accumulate: bool = True

    def __post_init__(self) -> None:
        fits = self.out.width == self.gate.width * self.source.width
        require(fits, f"{self.gate} cannot inject {self.source} into {self.out}")


@dataclass(frozen=True, eq=False)
class MatchStreams(Op):
    """out[s] = sign(d) x sqrt(max(|d|, least)), where d is stream s's query . key / sqrt(its width)."""

    out: Buffer
    query: Buffer
    key: Buffer
    least: float = 1e-6

    def __post_init__(self) -> None:
        fits = self.query.width == self.key.width and self.key.width % self.out.width == 0
        require(fits, f"{self.query} and {self.key} are not {self.out.width} streams")
