"""The op list that an architecture writes and an engine executes.

Every op checks its operands' shapes when it is made, so that no engine is handed sizes that disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.layouts import Layout
from mxtile.formats.scales import UNCALIBRATED, input_range
from mxtile.formats.table import Format

MAX_TARGETS = 4
MAX_HEAD_SIZE = limits.HEAD_SIZE.most

Activation = Literal["silu", "gelu", "sigmoid"]
"""`gelu` is the approximation by tanh."""

T = TypeVar("T")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise MxtileError(f"the model's shapes disagree: {problem}")


def _within(limit: limits.Limit, count: int) -> None:
    _require(count > 0, f"it has {count} {limit.what}")
    limit.check(count, "the model")


@dataclass(frozen=True, eq=False)
class Buffer:
    """F32 activations: a row of `width` numbers for each token of the batch."""

    name: str
    width: int

    def __post_init__(self) -> None:
        _within(limits.WIDTH, self.width)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, or one for each expert, exactly as it lies in the file."""

    name: str
    format: Format
    layout: Layout
    experts: int
    rows: int
    columns: int
    data: Bytes
    """The stored bytes, header included."""
    scales: Floats
    """Each expert's whole weight scale: the header's times the sibling's."""
    input_scales: Floats

    def __post_init__(self) -> None:
        shape = (self.experts, self.rows, self.columns)
        _require(min(shape) > 0, f"{self.name} is empty")
        _within(limits.EXPERTS, self.experts)
        _within(limits.WIDTH, max(self.rows, self.columns))
        _require(self.layout.misfit(shape) is None, f"{self.name}: {self.layout.misfit(shape)}")
        _require(self.data.size == self.layout.stored_bytes(shape), f"{self.name} has the wrong number of bytes")
        _require(len(self.scales) == len(self.input_scales) == self.experts, f"{self.name} lacks a scale per expert")

    @property
    def takes_input_scale(self) -> bool:
        """Whether it is in a format that GPUs multiply by FP8 or FP4 inputs, or stands in for one in a `ggml` file."""
        own = any(layout.header_bytes for layout in self.format.layouts)
        return own or bool((self.input_scales != UNCALIBRATED).any())

    @property
    def input_limits(self) -> Floats:
        """The largest input that calibration saw for each expert, or 0."""
        with np.errstate(over="ignore"):  # Such a limit makes the results NaN, which is noticed.
            limits: Floats = self.input_scales * input_range(self.format) * (self.input_scales != UNCALIBRATED)
        return limits

    def expert(self, index: int) -> "Weight":
        """One of its matrices. What lies before that takes the place of the header, which engines skip."""
        size, own = self.layout.body_bytes((self.rows, self.columns)), slice(index, index + 1)
        data = self.data[index * size : self.layout.header_bytes + (index + 1) * size]
        return replace(self, experts=1, data=data, scales=self.scales[own], input_scales=self.input_scales[own])

    def expect(self, rows: int, columns: int, experts: int = 1) -> None:
        found, wanted = (self.experts, self.rows, self.columns), (experts, rows, columns)
        _require(found == wanted, f"{self.name} has (experts, rows, columns) {found}, not {wanted}")


@dataclass(frozen=True, eq=False)
class Embed:
    """out = scale x the token's row of `table`."""

    out: Buffer
    table: Weight
    scale: float = 1.0

    def __post_init__(self) -> None:
        self.table.expect(self.table.rows, self.out.width)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalization times `gain`, over each run of len(gain) numbers: the whole row, or each head.

    With `accumulate`, it is added to what out holds.
    """

    out: Buffer
    source: Buffer
    gain: Floats
    epsilon: float
    accumulate: bool = False

    def __post_init__(self) -> None:
        fits = self.gain.ndim == 1 and self.gain.size > 0 and self.source.width % self.gain.size == 0
        _require(fits and self.out.width == self.source.width, f"a norm of shape {self.gain.shape} on {self.source}")


@dataclass(frozen=True, eq=False)
class Target:
    out: Buffer
    weight: Weight
    bias: Floats | None = None


@dataclass(frozen=True, eq=False)
class Project:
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
            _require(target.bias is None or target.bias.shape == (target.out.width,), f"{target.weight.name}'s bias")


@dataclass(frozen=True, eq=False)
class Gated:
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
class Gate:
    """out = source x activation(gate), where `gate` has a number for each of a row's, or one for the whole row."""

    out: Buffer
    source: Buffer
    gate: Buffer
    activation: Activation

    def __post_init__(self) -> None:
        fits = self.out.width == self.source.width and self.gate.width in (1, self.source.width)
        _require(fits, f"{self.gate} cannot gate {self.source} into {self.out}")


@dataclass(frozen=True, eq=False)
class Copy:
    """Copies a part of a wider buffer into a narrower one, or a narrower one into a part of a wider one.

    The rows of both are cut into `runs` equal runs, such as heads. The part lies from `start` in each of the wider.
    """

    out: Buffer
    source: Buffer
    start: int
    runs: int = 1

    def __post_init__(self) -> None:
        narrow, wide = sorted((self.out.width, self.source.width))
        fits = self.runs > 0 and not narrow % self.runs and not wide % self.runs and narrow < wide
        _require(fits and 0 <= self.start * self.runs <= wide - narrow, f"a copy from {self.source} to {self.out}")


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns pair i of each head by position x frequencies[i], an F32 product. The rest of the head is left alone."""

    frequencies: Floats
    interleaved: bool
    """Whether pair i is elements (2i, 2i + 1), or (i, i + len(frequencies))."""


@dataclass(frozen=True, eq=False)
class Attention:
    """Turns queries and keys, stores keys and values in this op's own F16 cache, and attends causally.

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

    @property
    def position_bytes(self) -> int:
        """In the cache: an F16 key and value."""
        return 2 * 2 * self.key.width

    def __post_init__(self) -> None:
        grouped = 0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0
        _require(grouped, f"{self.heads} heads cannot share {self.kv_heads} key heads")
        _within(limits.HEADS, self.heads)
        _within(limits.HEAD_SIZE, self.head_size)
        _require(2 * len(self.rope.frequencies) <= self.head_size, "RoPE covers more than a head")
        _require(self.out.width == self.query.width == self.heads * self.head_size, "the queries' width")
        _require(self.key.width == self.value.width == self.kv_heads * self.head_size, "the keys' width")
        _require(self.window >= 0, f"an attention window of {self.window}")


@dataclass(frozen=True, eq=False)
class DeltaNet:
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
    """[span, channels]. The last is for the token's own input."""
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
    def state_bytes(self) -> int:
        """An F32 matrix for each value head."""
        return 4 * self.key_size * self.out.width

    def __post_init__(self) -> None:
        heads, channels = self.value_heads, self.source.width
        grouped = 0 < self.key_heads <= heads and heads % self.key_heads == 0
        _require(grouped, f"{heads} value heads cannot share {self.key_heads} key heads")
        whole = 2 * self.key_heads * self.key_size + heads * self.value_size == channels
        _require(whole and self.out.width == heads * self.value_size > 0, "the widths of a DeltaNet's heads")
        _within(limits.HEADS, heads)
        _within(limits.HEAD_SIZE, self.key_size)
        _require(self.taps.shape[1:] == (channels,), f"taps of shape {self.taps.shape}")
        _within(limits.TAPS, len(self.taps))
        _require(self.decay_scale.shape == self.decay_bias.shape == (self.decay.width,) == (heads,), "the decays")


@dataclass(frozen=True, eq=False)
class Experts:
    """out += scale x the weighted sum of down(silu(gate source) x (up source)) over each token's chosen experts.

    The chosen are the `top_k` largest in `router`, the lower index winning a tie, weighted by a softmax over them.
    """

    out: Buffer
    source: Buffer
    router: Buffer
    gate: Weight
    up: Weight
    down: Weight
    top_k: int
    scale: float = 1.0
    forecast: Buffer | None = None
    """A guess at the next such op's `router`. A streaming engine reads its `foreseen` best early."""
    foreseen: int = 0

    @property
    def weights(self) -> tuple[Weight, Weight, Weight]:
        return self.gate, self.up, self.down

    def __post_init__(self) -> None:
        experts = self.router.width
        _require(0 < self.top_k <= experts, f"{self.top_k} of {experts} experts")
        for weight in (self.gate, self.up):
            weight.expect(self.down.columns, self.source.width, experts)
        self.down.expect(self.out.width, self.gate.rows, experts)
        assert not self.foreseen or (self.forecast and self.foreseen <= self.forecast.width == experts)


@dataclass(frozen=True, eq=False)
class KeepOutputs:
    """Drops the tokens whose logits nobody wants: later ops see only the last rows of `buffer`, moved to its front."""

    buffer: Buffer


Op = Embed | Norm | Project | Gated | Gate | Copy | Attention | DeltaNet | Experts | KeepOutputs


def operands(ops: tuple[Op, ...], kind: type[T]) -> list[T]:
    """Every distinct operand of one kind, such as `Buffer` or `Weight`, in order of first use."""

    def walk(item: object) -> Iterator[T]:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple):
            for part in item:
                yield from walk(part)
        elif is_dataclass(item) and not isinstance(item, Weight):
            for field in fields(item):
                yield from walk(getattr(item, field.name))

    return list({id(found): found for found in walk(ops)}.values())


@dataclass(frozen=True, eq=False)
class Program:
    """A forward pass. It holds one `KeepOutputs`, after every op that depends on tokens or positions."""

    ops: tuple[Op, ...]
    logits: Buffer
    narrowing: str | None = None
    """The type that products round their inputs to, if not the back end's own. CPUs know only `fp8` and `fp4`."""
    given: Buffer | None = None
    """One that no op writes: the caller has a row of it for each token. For CPU back ends."""

    def __post_init__(self) -> None:
        (cut,) = (index for index, op in enumerate(self.ops) if isinstance(op, KeepOutputs))
        assert not any(isinstance(op, Embed | Attention | DeltaNet) for op in self.ops[cut:])

    def operands(self, kind: type[T]) -> list[T]:
        return operands(self.ops, kind)

    def cache_bytes(self, context: int) -> int:
        return context * sum(op.position_bytes for op in self.ops if isinstance(op, Attention))

    @property
    def hidden(self) -> Buffer:
        """What the logits are projected from: the residual stream after the last norm."""
        head = self.ops[-1]
        assert isinstance(head, Project)
        return head.source

    @property
    def vocabulary(self) -> int:
        """The number of token ids that every embedding table has a row for."""
        return min(op.table.rows for op in self.ops if isinstance(op, Embed))
