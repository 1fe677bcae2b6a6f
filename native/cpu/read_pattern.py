"""How decoding reads weights on this kind of CPU. No choice here changes a result."""

from functools import cache
from typing import NamedTuple

from mxtile.native.cpu.targets import probe_artifact
from mxtile.native.library import load


class ReadPattern(NamedTuple):
    streams: int
    """How many distant groups of rows each thread reads at once."""
    prefetch: int
    """How many bytes ahead weights are fetched, all streams together."""


SEVERAL_STREAMS = ReadPattern(4, 2048)
"""One stream is limited by how many L1 misses can be outstanding. Several keep the hardware prefetcher busy too."""
ONE_STREAM = ReadPattern(1, 8192)
"""A Zen 5 decodes half as fast again from one stream, if that is fetched from far enough ahead."""
READ_PATTERNS = (SEVERAL_STREAMS, ONE_STREAM)
ZEN_5_FAMILY = 0x1A


@cache
def host_read_pattern() -> ReadPattern:
    return ONE_STREAM if load(probe_artifact()).lib.mx_amd_family() >= ZEN_5_FAMILY else SEVERAL_STREAMS


def prefetch_distance(asked: int | None) -> int:
    return host_read_pattern().prefetch if asked is None else asked
