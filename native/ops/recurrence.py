"""The ops that keep a state of fixed size."""

from dataclasses import dataclass

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer, RecurrentState, require, within
from mxtile.native.ops.base import Activation, Op
from mxtile.native.work import Work


@dataclass(frozen=True, eq=False)
class DeltaNet(Op):
    """Gated DeltaNet: linear attention, with a matrix S [key size, value size] for each value head as its only memory.

    `source` holds queries, keys and values in turn. Each channel is convolved causally with its `taps`, and goes
    through SiLU. Queries and keys are divided by sqrt(their squared length + epsilon). Then for each token, where value
    head h has the query q and the key k of key head h % key_heads:

        S *= exp(decay_scale[h] x softplus(decay[h] + decay_bias[h]))
        S += sigmoid(rate[h]) x k (v - S'k)'
        out = S'q / sqrt(key size)
    """

    out: Buffer
    source: Buffer
    decay: Buffer
    rate: Buffer
    taps: Floats
    """The convolution's weights [conv_size, channels]. The last row is for the token's own input."""
    decay_scale: Floats
    decay_bias: Floats
    key_heads: int
    epsilon: float

    @property
    def value_heads(self) -> int:
        return self.rate.width

    @property
    def key_size(self) -> int:
        return (self.source.width - self.out.width) // (2 * self.key_heads)

    @property
    def value_size(self) -> int:
        return self.out.width // self.value_heads

    @property
    def conv_size(self) -> int:
        return len(self.taps)

    def __post_init__(self) -> None:
        heads, channels = self.value_heads, self.source.width
        grouped = 0 < self.key_heads <= heads and heads % self.key_heads == 0
        require(grouped, f"{heads} value heads cannot share {self.key_heads} key heads")
        whole = 2 * self.key_heads * self.key_size + heads * self.value_size == channels
        require(whole and self.out.width == heads * self.value_size > 0, "the widths of a DeltaNet's heads")
        within(limits.HEADS, heads)
        within(limits.STATE_SIZE, self.key_size)
        require(self.taps.shape[1:] == (channels,), f"taps of shape {self.taps.shape}")
        within(limits.TAPS, len(self.taps))
        require(self.decay_scale.shape == self.decay_bias.shape == (self.decay.width,) == (heads,), "the decays")

    @property
    def state(self) -> RecurrentState:
        """An F32 matrix for each value head."""
        return RecurrentState(4 * self.key_size * self.out.width)

    def work(self, tokens: int, position: int) -> Work:
        """Each token multiplies the state by its key and by its query, and updates it."""
        return Work(self.state.bytes, 0, tokens * (3 * self.key_size * self.out.width + self.taps.size))


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """out = activation(bias + the causal convolution of each channel with its taps); with `accumulate`, added."""

    out: Buffer
    source: Buffer
    taps: Floats
    """[conv_size, channels]. The last row is for the token's own input."""
    bias: Floats | None = None
    activation: Activation = "linear"
    accumulate: bool = False

    @property
    def conv_size(self) -> int:
        return len(self.taps)

    def __post_init__(self) -> None:
        assert self.out is not self.source
        require(self.taps.shape[1:] == (self.source.width,) == (self.out.width,), f"taps of shape {self.taps.shape}")
        require(self.bias is None or self.bias.shape == (self.out.width,), "a convolution's bias")
        within(limits.TAPS, len(self.taps))

    @property
    def state(self) -> RecurrentState:
        return RecurrentState(4 * self.taps.size)

    def work(self, tokens: int, position: int) -> Work:
        return Work(self.state.bytes, 0, tokens * self.taps.size)


@dataclass(frozen=True, eq=False)
class StateSpace(Op):
    """Mamba2's selective scan, with a matrix S [state size, head size] for each head as its only memory.

    `source` holds the heads' inputs x, then a vector B for each group of neighbouring heads, then a vector C for each.
    For each token and head h, with t = softplus(step[h] + step_bias[h]):

        S = exp(decay_scale[h] x t) x S + t x B x'
        out = S'C + skip[h] x x
    """

    out: Buffer
    source: Buffer
    step: Buffer
    decay_scale: Floats
    step_bias: Floats
    skip: Floats
    groups: int

    @property
    def heads(self) -> int:
        return self.step.width

    @property
    def state_size(self) -> int:
        return (self.source.width - self.out.width) // (2 * self.groups)

    def __post_init__(self) -> None:
        require(self.groups > 0 == self.heads % self.groups, f"{self.heads} heads cannot form {self.groups} groups")
        whole = self.out.width + 2 * self.groups * self.state_size == self.source.width
        require(whole and self.out.width % self.heads == 0, "the widths of a state space's heads")
        within(limits.HEADS, self.heads)
        within(limits.STATE_SIZE, self.state_size)
        require(self.decay_scale.shape == self.step_bias.shape == self.skip.shape == (self.heads,), "the decays")

    @property
    def state(self) -> RecurrentState:
        return RecurrentState(4 * self.state_size * self.out.width)

    def work(self, tokens: int, position: int) -> Work:
        return Work(self.state.bytes, 0, 3 * tokens * self.state_size * self.out.width)
