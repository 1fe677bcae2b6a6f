"""The ops that choose and run experts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer, Weight, require, within
from mxtile.native.ops.base import Activation, Op
from mxtile.native.work import Work

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import ExpertStore


@dataclass(frozen=True, eq=False)
class Route(Op):
    """Sigmoid routing, as a router for `Experts`: ln sigmoid(source) for the chosen, and minus infinity for the rest.

    The chosen are the `top_k` largest in sigmoid(source) + bias. If the experts form several groups, only those of
    `used_groups` can be chosen: the groups whose two largest add up to most. The lower index wins a tie.
    """

    out: Buffer
    source: Buffer
    bias: Floats
    top_k: int
    groups: int = 1
    used_groups: int = 1

    def __post_init__(self) -> None:
        experts = self.source.width
        within(limits.EXPERTS, experts)
        require(self.bias.shape == (experts,) == (self.out.width,), "a router's bias")
        grouped = 0 < self.used_groups <= self.groups and experts % self.groups == 0
        grouped = grouped and (self.groups == 1 or experts >= 2 * self.groups)
        require(grouped, f"{self.used_groups} of {self.groups} groups of {experts} experts")
        require(0 < self.top_k <= experts // self.groups * self.used_groups, f"{self.top_k} of {experts} experts")


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """out += scale x the weighted sum of down(`Gated`'s result for source) over each token's chosen experts.

    The chosen are the `top_k` largest in `router`, the lower index winning a tie, weighted by a softmax over them. A
    CPU spends nothing on one whose score is minus infinity.
    """

    out: Buffer
    source: Buffer
    router: Buffer
    gate: Weight | None
    up: Weight
    down: Weight
    top_k: int
    scale: float = 1.0
    store: "ExpertStore | None" = None
    """Where the experts are streamed from, if they are not in memory, and the op's `layer` as that counts them."""
    layer: int = 0
    next_router: Buffer | None = None
    """A prediction of the next `Experts` op's `router`. The store prefetches its top `prefetch_count` experts."""
    prefetch_count: int = 0
    activation: Activation = "silu"
    accumulate: bool = True
    """Otherwise the sum replaces what out holds."""
    gate_bias: Floats | None = None
    """[experts, rows], like the two below."""
    up_bias: Floats | None = None
    down_bias: Floats | None = None

    @property
    def first_weights(self) -> tuple[Weight, ...]:
        """Those that multiply `source`."""
        return self.weights[:-1]

    @property
    def biases(self) -> dict[str, Floats]:
        """Those that it has, by their members' names."""
        return {name: bias for name, bias in vars(self).items() if name.endswith("_bias") and bias is not None}

    def __post_init__(self) -> None:
        experts = self.router.width
        require(0 < self.top_k <= experts, f"{self.top_k} of {experts} experts")
        for weight in self.first_weights:
            weight.expect(self.down.columns, self.source.width, experts)
        self.down.expect(self.out.width, self.up.rows, experts)
        for bias, like in ((self.gate_bias, self.up), (self.up_bias, self.up), (self.down_bias, self.down)):
            require(bias is None or bias.shape == (experts, like.rows), "the experts' biases")
        assert not self.prefetch_count or (
            self.next_router and self.prefetch_count <= self.next_router.width == experts
        )

    def work(self, tokens: int, position: int) -> Work:
        return sum((weight.work(tokens, self.top_k) for weight in self.weights), Work())
