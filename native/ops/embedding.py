"""The ops that look rows up by token."""

from dataclasses import dataclass

from mxtile.formats import limits
from mxtile.native.operands import Buffer, RecurrentState, Weight, require, within
from mxtile.native.ops.base import Op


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
class EmbedNgrams(Op):
    """out = a row of `table` for each head, which hashes the n-gram that ends with the token.

    The heads are shared equally among the lengths from 2 to len(multipliers). An n-gram's hash is the XOR of each
    token times multipliers[its distance from the last], in 64 bits. Head h takes row offsets[h] + hash % sizes[h].
    A token that is before the text's start, or before an earlier `boundary` token, counts as `boundary`.
    """

    out: Buffer
    table: Weight
    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    boundary: int

    def __post_init__(self) -> None:
        within(limits.NGRAM, self.longest)
        within(limits.NGRAM_HEADS, self.heads)
        shared = self.longest > 1 and self.heads % (self.longest - 1) == 0 and len(self.offsets) == self.heads
        require(shared and self.out.width == self.heads * self.table.columns, "the heads of the n-gram embedding")
        self.table.expect(self.table.rows, self.table.columns)
        ranges = zip(self.offsets, self.sizes, strict=True)
        fits = all(0 <= first < first + size <= self.table.rows for first, size in ranges)
        require(fits and min(self.multipliers) >= 0, f"the hashes of n-grams do not fit {self.table.name}")

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def heads(self) -> int:
        return len(self.sizes)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()

    @property
    def state(self) -> RecurrentState:
        """The latest tokens."""
        return RecurrentState(4 * self.longest)
