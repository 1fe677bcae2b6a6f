"""The bytes of a weight as the kernels read them: in its format's first layout, without the header."""

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.layouts import BlockLayout, Layout
from mxtile.native.program import Weight

ROWS_AT_ONCE = 256
"""A multiple of every layout's rows to a unit."""


def device_layout(weight: Weight) -> Layout:
    return weight.format.layouts[0]


def device_bytes(weight: Weight) -> Bytes:
    """The file's own bytes, unless they are in another layout."""
    body, source, target = weight.data[weight.layout.header_bytes :], weight.layout, device_layout(weight)
    if source == target:
        return body
    assert isinstance(source, BlockLayout) and isinstance(target, BlockLayout)
    all_rows, parts = weight.experts * weight.rows, []
    for first in range(0, all_rows, ROWS_AT_ONCE):
        rows, start = min(ROWS_AT_ONCE, all_rows - first), source.body_bytes((first, weight.columns))
        stored = body[start : start + source.body_bytes((rows, weight.columns))]
        parts.append(target.pack(*source.unpack(stored, rows, weight.columns)))
    return np.concatenate(parts)
