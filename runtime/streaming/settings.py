"""The settings of expert streaming."""

from dataclasses import dataclass

MEGABYTE = 1_000_000
LEAST = 0
"""The `cache_mb` value that asks for the smallest cache that works."""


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
    """The bytes of that memory which the caller is yet to allocate."""
