"""Where a streamed token's time went."""

from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import CacheCounters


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
    def of(cls, counters: "CacheCounters", tokens: int, seconds: float) -> Self:
        times = seconds - counters.stall_seconds, counters.expert_seconds, counters.stall_seconds
        means = (total / tokens for total in (*times, counters.reading_seconds, counters.bytes_read))
        return cls(*[*means, counters.hit_rate, counters.dropped_share])

    def __str__(self) -> str:
        return (
            f"a token computes for {self.compute_seconds * 1e3:.1f} ms, stalls for {self.stall_seconds * 1e3:.1f} ms "
            f"and reads {self.bytes_read / 1e6:.1f} MB, with {self.hit_rate:.0%} hits "
            f"and {self.dropped_share:.0%} dropped"
        )


def as_record(figures: StreamFigures | None) -> dict[str, float | None]:
    return asdict(figures) if figures else dict.fromkeys(field.name for field in fields(StreamFigures))
