"""The ops that keep a KV cache."""

from dataclasses import dataclass

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer, KvCache, require, within
from mxtile.native.ops.base import Op
from mxtile.native.work import Work

BLOCK_SIZES = (2, 4, 8, 16)
"""The tokens in a block of sparse attention."""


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
    blocks: Buffer | None = None
    """An `Indexer`'s choice. A token then sees only those blocks, and the tokens after the last complete block."""
    block_size: int = 0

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
        is_sparse = self.block_size in BLOCK_SIZES and self.head_size % 2 == 0 == self.window
        require(self.blocks is None or is_sparse, f"sparse attention in blocks of {self.block_size}")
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
        most = self.blocks.width * self.block_size if self.blocks else self.window
        seen = [min(end, most or end) for end in range(position + 1, position + tokens + 1)]
        products = (self.query.width + self.out.width) * sum(seen)
        return Work(self.cache.sequence_bytes(seen[0] + tokens - 1), 0, products)


@dataclass(frozen=True, eq=False)
class Indexer(Op):
    """Chooses the blocks of earlier tokens that a sparse `Attention` reads, as its `blocks`.

    A block's key is the mean of its tokens' keys, RMS-normalized, times `gain`, and rotated for its first position.
    Its score is the sum over the heads of max(0, rotated query . key). `out` gets the numbers of the complete blocks
    that score highest, in rising order and padded with -1. The earlier block wins a tie. `query` may be overwritten.
    """

    out: Buffer
    query: Buffer
    key: Buffer
    gain: Floats
    epsilon: float
    rope: Rope
    block_size: int

    def __post_init__(self) -> None:
        size = self.key.width
        within(limits.HEAD_SIZE, size)
        require(self.query.width % size == 0 == size % 2 and self.gain.shape == (size,), "an indexer's heads")
        require(2 * self.rope.pairs <= size and not self.rope.interleaved, "an indexer's RoPE")
        require(self.block_size in BLOCK_SIZES, f"an indexer's blocks of {self.block_size}")

    @property
    def state(self) -> KvCache:
        """Each token's key, and in the place of values, each block's."""
        return KvCache(1, self.key.width, 0, value_size=-(-self.key.width // self.block_size))

    def work(self, tokens: int, position: int) -> Work:
        blocks = (position + tokens) // self.block_size
        return Work(2 * blocks * self.key.width, 0, tokens * blocks * self.query.width)
