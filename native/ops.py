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
MAX_HEAD_SIZE = limits.HEAD_SIZE.most

Activation = Literal["silu", "gelu", "sigmoid"]
"""`gelu` is the approximation by tanh."""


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
    """RMS normalization times `gain`, over each run of len(gain) numbers: the whole row, or each head.

    With `accumulate`, it is added to what out holds.
    """

    out: Buffer
    source: Buffer
    gain: Floats
    epsilon: float
    accumulate: bool = False
    name: str = ""
    """The tensor that `gain` is in proportion to."""

    def __post_init__(self) -> None:
        fits = self.gain.ndim == 1 and self.gain.size > 0 and self.source.width % self.gain.size == 0
        require(fits and self.out.width == self.source.width, f"a norm of shape {self.gain.shape} on {self.source}")

    @property
    def run(self) -> int:
        return self.gain.size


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
class Gated(Op):
    """out = activation(gate source) x (up source)."""

    out: Buffer
    source: Buffer
    gate: Weight
    up: Weight
    activation: Activation = "silu"

    def __post_init__(self) -> None:
        assert self.out is not self.source
        for weight in (self.gate, self.up):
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

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Applies RoPE to queries and keys, stores keys and values in this op's own cache, and attends causally.

    Query head h reads key head h // (heads / kv_heads). An engine may overwrite `query` and `key`.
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

    def __post_init__(self) -> None:
        grouped = 0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0
        require(grouped, f"{self.heads} heads cannot share {self.kv_heads} key heads")
        within(limits.HEADS, self.heads)
        within(limits.HEAD_SIZE, self.head_size)
        require(2 * len(self.rope.frequencies) <= self.head_size, "RoPE covers more than a head")
        require(self.out.width == self.query.width == self.heads * self.head_size, "the queries' width")
        require(self.key.width == self.value.width == self.kv_heads * self.head_size, "the keys' width")
        require(self.window >= 0, f"an attention window of {self.window}")
        object.__setattr__(self, "window", min(self.window, limits.CONTEXT.most))  # so that it fits a C int

    @property
    def state(self) -> KvCache:
        return KvCache(self.kv_heads, self.head_size, self.window, self.cache_type, self.ring_pages)

    def work(self, tokens: int, position: int) -> Work:
        seen = [min(end, self.window or end) for end in range(position + 1, position + tokens + 1)]
        return Work(self.state.sequence_bytes(seen[0] + tokens - 1), 0, 2 * self.query.width * sum(seen))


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
        within(limits.HEAD_SIZE, self.key_size)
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
class Experts(Op):
    """out += scale x the weighted sum of down(silu(gate source) x (up source)) over each token's chosen experts.

    The chosen are the `top_k` largest in `router`, the lower index winning a tie, weighted by a softmax over them. A
    CPU spends nothing on one whose score is minus infinity.
    """

    out: Buffer
    source: Buffer
    router: Buffer
    gate: Weight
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

    def __post_init__(self) -> None:
        experts = self.router.width
        require(0 < self.top_k <= experts, f"{self.top_k} of {experts} experts")
        for weight in (self.gate, self.up):
            weight.expect(self.down.columns, self.source.width, experts)
        self.down.expect(self.out.width, self.gate.rows, experts)
        assert not self.prefetch_count or (
            self.next_router and self.prefetch_count <= self.next_router.width == experts
        )

    @property
    def adds_to_output(self) -> bool:
        return True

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
class SoftCap(Op):
    """out = limit x tanh(source / limit)."""

    out: Buffer
    source: Buffer
    limit: float

    def __post_init__(self) -> None:
        require(self.out.width == self.source.width and self.limit > 0, f"a soft cap of {self.limit} on {self.source}")
