"""The ops that look rows up by token."""

from dataclasses import dataclass

from mxtile.native.operands import Buffer, Weight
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
