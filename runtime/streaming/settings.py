"""What the streaming options say."""

from dataclasses import dataclass

MEGABYTE = 1_000_000
LEAST = 0
"""As a size of cache: the smallest that works."""


@dataclass(frozen=True)
class Streaming:
    cache_mb: int | None = None
    """None for what the available memory allows."""
    io_threads: int = 8
    overlap: bool = True
    drop_below: float = 0.0
    """In decoding, an expert that is not cached is skipped if its routing weight is below this over top-k."""
    memory: int | None = None
    """This model's share of the available bytes, if it is one of several."""
    other_bytes: int = 0
    """What the caller is yet to take of them."""
