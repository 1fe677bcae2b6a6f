"""The ops that a forward pass is made of.

An op describes itself: what it reads and writes, the state that it keeps, and its cost. It also checks its operands'
shapes when it is made, so that no engine is handed sizes that disagree.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer, KvCache, RecurrentState, State, Weight, require, within
from mxtile.native.work import Work

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import ExpertStore

MAX_TARGETS = 4

Activation = Literal["linear", "silu", "gelu", "sigmoid", "relu2", "clamped"]
"""`gelu` is the approximation by tanh, and `relu2` the square of ReLU. `clamped` is gpt-oss's, and acts on both
sides of a gated product: with g = min(gate, 7), that is g x sigmoid(1.702 g) x (1 + up, clipped to +-7)."""


class Op:
    """One step of a forward pass. The CPU engine has a struct `mx_KIND` for it, whose members are its attributes."""

    kind: ClassVar[str]
    """The name of its class in snake case."""

    def __init_subclass__(cls) -> None:
        cls.kind = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def adds_to_output(self) -> bool:
        """Whether the op adds to what it writes, or writes only a part of it."""
        return getattr(self, "accumulate", False)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        """Unless an op says otherwise, it writes its member `out`, and reads every other buffer among its members."""
        return (vars(self)["out"],)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        sources = (value for name, value in vars(self).items() if isinstance(value, Buffer) and name != "out")
        return (*sources, *self.writes) if self.adds_to_output else tuple(sources)

    @property
    def weights(self) -> tuple[Weight, ...]:
        """The matrices that the op multiplies by."""
        return tuple(value for value in vars(self).values() if isinstance(value, Weight))

    @property
    def state(self) -> State | None:
        """The state that the op keeps for each sequence from one call to the next."""
        return None

    @property
    def keeper(self) -> "Op":
        """The op whose state this one works on."""
        return self

    def work(self, tokens: int, position: int) -> Work:
        """The cost of a batch that starts at `position`, which matters only to an op with a KV cache."""
        return sum((weight.work(tokens) for weight in self.weights), Work())


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """out = scale x the token's row of `table`."""

    out: Buffer
    table: Weight
    scale: float = 1.0

    def __post_init__(self) -> None:
        self.table.expect(self.table.rows, self.out.width)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """RMS normalization times `gain`, over each run of len(gain) / groups numbers: the whole row, or each head.

    With `accumulate`, it is added to what out holds.
    """

    out: Buffer
    source: Buffer
    gain: Floats
    epsilon: float
    accumulate: bool = False
    name: str = ""
    """The vector in the file that `gain` is in proportion to, if there is one."""
    groups: int = 1

    def __post_init__(self) -> None:
        fits = self.gain.ndim == 1 and self.gain.size > 0 and self.source.width % self.gain.size == 0
        fits = fits and self.groups > 0 and self.gain.size % self.groups == 0
        require(fits and self.out.width == self.source.width, f"a norm of shape {self.gain.shape} on {self.source}")

    @property
    def run(self) -> int:
        return self.gain.size // self.groups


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


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """out = source x activation(gate), where `gate` has one number per element, or one per row."""

    out: Buffer
    source: Buffer
    gate: Buffer
    activation: Activation

    def __post_init__(self) -> None:
        fits = self.out.width == self.source.width and self.gate.width in (1, self.source.width)
        require(fits, f"{self.gate} cannot gate {self.source} into {self.out}")


@dataclass(frozen=True, eq=False)
class Copy(Op):
    """Copies a part of a wider buffer into a narrower one, or a narrower one into a part of a wider one.

    The rows of both are cut into `runs` equal runs, such as heads. The part begins at `start` in each wider run.
    """

    out: Buffer
    source: Buffer
    start: int
    runs: int = 1

    def __post_init__(self) -> None:
        narrow, wide = sorted((self.out.width, self.source.width))
        fits = self.runs > 0 and not narrow % self.runs and not wide % self.runs and narrow < wide
        require(fits and 0 <= self.start * self.runs <= wide - narrow, f"a copy from {self.source} to {self.out}")

    @property
    def adds_to_output(self) -> bool:
        return self.out.width > self.source.width


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates pair i of each head by position x frequencies[i], an F32 product. The rest of the head is left alone."""

    frequencies: Floats
    interleaved: bool
    """Whether pair i is elements (2i, 2i + 1), or (i, i + len(frequencies))."""
    magnitude: float = 1.0
    """The pairs are multiplied by this too."""
    long_frequencies: Floats | None = None
    """LongRoPE's, which `kv_cache.with_kv_cache` takes instead for a context that is longer than `short_context`."""
    short_context: int = 0

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Applies RoPE to queries and keys, stores keys and values in this op's own cache, and attends causally.

    Query head h reads key head h // (heads / kv_heads). A head's values may be fewer than its keys. An engine may
    overwrite `query` and `key`.
    """

    out: Buffer
    query: Buffer
    key: Buffer
    value: Buffer
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int = 0
    """If not 0, a token sees only this many positions, its own included."""
    cache_type: str = "f16"
    ring_pages: int = 0
    """`KvCache` defines these two, and `kv_cache.with_kv_cache` sets them."""
    soft_cap: float = 0.0
    """If not 0, each scaled score s becomes soft_cap x tanh(s / soft_cap)."""
    sinks: Floats | None = None
    """For each head, one more score in the softmax, which has no value."""
    temperature: float = 0.0
    """Queries are multiplied by 1 + temperature x ln(1 + position // temperature_period)."""
    temperature_period: int = 1
    cache_of: "Attention | None" = None
    """An earlier op that has stored the same keys and values. This one then reads that cache, and keeps none."""

    def __post_init__(self) -> None:
        grouped = 0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0
        require(grouped, f"{self.heads} heads cannot share {self.kv_heads} key heads")
        within(limits.HEADS, self.heads)
        within(limits.HEAD_SIZE, self.head_size)
        require(2 * len(self.rope.frequencies) <= self.head_size, "RoPE covers more than a head")
        require(self.query.width == self.heads * self.head_size, "the queries' width")
        require(self.key.width == self.kv_heads * self.head_size >= self.value.width, "the keys' width")
        fits = (self.value.width, self.out.width) == (self.kv_heads * self.value_size, self.heads * self.value_size)
        require(fits, "the values' width")
        require(self.sinks is None or self.sinks.shape == (self.heads,), "the attention sinks")
        require(self.soft_cap >= 0 < self.temperature_period, "the attention's soft cap or temperature")
        require(self.window >= 0, f"an attention window of {self.window}")
        object.__setattr__(self, "window", min(self.window, limits.CONTEXT.most))  # so that it fits a C int
        require(not self.cache_of or self.cache_of.state == self.cache, "layers that share a KV cache differ")

    @property
    def value_size(self) -> int:
        return self.value.width // self.kv_heads

    @property
    def borrows_cache(self) -> bool:
        return self.cache_of is not None

    @property
    def cache(self) -> KvCache:
        return KvCache(self.kv_heads, self.head_size, self.window, self.cache_type, self.ring_pages, self.value_size)

    @property
    def state(self) -> KvCache | None:
        return None if self.cache_of else self.cache

    @property
    def keeper(self) -> Op:
        return self.cache_of or self

    def work(self, tokens: int, position: int) -> Work:
        seen = [min(end, self.window or end) for end in range(position + 1, position + tokens + 1)]
        products = (self.query.width + self.out.width) * sum(seen)
        return Work(self.cache.sequence_bytes(seen[0] + tokens - 1), 0, products)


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
    """out = activation(bias + the causal convolution of each channel with its taps)."""

    out: Buffer
    source: Buffer
    taps: Floats
    """[conv_size, channels]. The last row is for the token's own input."""
    bias: Floats | None = None
    activation: Activation = "linear"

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


@dataclass(frozen=True, eq=False)
class KeepOutputs(Op):
    """Drops the tokens whose logits nobody wants: later ops see only each span's last rows of `buffer`."""

    buffer: Buffer

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True, eq=False)
class Scale(Op):
    """Multiplies `buffer` by `factor`, in place."""

    buffer: Buffer
    factor: float

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True, eq=False)
class SoftCap(Op):
    """out = limit x tanh(source / limit)."""

    out: Buffer
    source: Buffer
    limit: float

    def __post_init__(self) -> None:
        require(self.out.width == self.source.width and self.limit > 0, f"a soft cap of {self.limit} on {self.source}")
