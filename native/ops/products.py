"""The ops that multiply by dense matrices."""

from dataclasses import dataclass

from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer, Weight, require
from mxtile.native.ops.base import Activation, Op
from mxtile.native.work import Work

MAX_TARGETS = 4


@dataclass(frozen=True, eq=False)
class Target:
    out: Buffer
    weight: Weight
    bias: Floats | None = None


@dataclass(frozen=True, eq=False)
class Project(Op):
    """For each target, out = scale x (weight source + bias); with `accumulate`, added to what out holds."""

    source: Buffer
    targets: tuple[Target, ...]
    scale: float = 1.0
    accumulate: bool = False

    def __post_init__(self) -> None:
        assert 0 < len(self.targets) <= MAX_TARGETS
        for target in self.targets:
            assert target.out is not self.source
            target.weight.expect(target.out.width, self.source.width)
            require(target.bias is None or target.bias.shape == (target.out.width,), f"{target.weight.name}'s bias")

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(target.out for target in self.targets)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(target.weight for target in self.targets)

    @property
    def target_count(self) -> int:
        return len(self.targets)


@dataclass(frozen=True, eq=False)
class ProjectHeads(Op):
    """Multiplies each head of `source` by a matrix of its own. `weight` holds those as it would hold experts."""

    out: Buffer
    source: Buffer
    weight: Weight

    def __post_init__(self) -> None:
        assert self.out is not self.source
        widths = self.heads * self.weight.rows, self.heads * self.weight.columns
        require(widths == (self.out.width, self.source.width), f"{self.weight.name} from {self.source} to {self.out}")

    @property
    def heads(self) -> int:
        return self.weight.experts

    def work(self, tokens: int, position: int) -> Work:
        return self.weight.work(tokens, self.heads)


@dataclass(frozen=True, eq=False)
class Gated(Op):
    """out = activation(gate source) x (up source), or without a gate, activation(up source)."""

    out: Buffer
    source: Buffer
    gate: Weight | None
    up: Weight
    activation: Activation = "silu"

    @property
    def first_weights(self) -> tuple[Weight, ...]:
        """Those that multiply `source`."""
        return self.weights

    def __post_init__(self) -> None:
        assert self.out is not self.source
        for weight in self.weights:
            weight.expect(self.out.width, self.source.width)
