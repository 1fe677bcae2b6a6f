"""Where a streamed token's time went."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import Tally


@dataclass(frozen=True)
class StreamFigures:
    """Times and bytes are for one token."""

    compute_seconds: float
    """The time that is not spent in stalls."""
    expert_seconds: float
    stall_seconds: float
    reading_seconds: float
    bytes_read: float
    hit_rate: float
    dropped_share: float

    @classmethod
    def of(cls, tally: "Tally", tokens: int, seconds: float) -> Self:
        totals = seconds - tally.stall_seconds, tally.expert_seconds, tally.stall_seconds, tally.reading_seconds
        compute, experts, stall, reading = (total / tokens for total in totals)
        return cls(compute, experts, stall, reading, tally.bytes_read / tokens, tally.hit_rate, tally.dropped_share)
