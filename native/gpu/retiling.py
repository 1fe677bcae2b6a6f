"""The bytes of a weight as the kernels read them: in its format's first layout, without the header."""

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.layouts import BlockLayout, Layout
from mxtile.formats.table import BF16, Format, decode_body
from mxtile.native.packing.binding import relay
from mxtile.native.program import Weight

ROWS_AT_ONCE = 256
"""A multiple of every layout's rows to a unit."""


def device_format(weight: Weight) -> Format:
    """Its own, unless the shape has no tiles: then BF16, which is what the kernels widen a code to anyway."""
    return BF16 if weight.format.layouts[0].misfit((weight.experts, weight.rows, weight.columns)) else weight.format


def device_layout(weight: Weight) -> Layout:
    return device_format(weight).layouts[0]


def device_bytes(weight: Weight) -> Bytes:
    """The file's own bytes, unless they are in another layout."""
    body, source, target = weight.data[weight.layout.header_bytes :], weight.layout, device_layout(weight)
    if source == target:
        return body
    assert isinstance(source, BlockLayout)
    all_rows, parts = weight.experts * weight.rows, []
    for first in range(0, all_rows, ROWS_AT_ONCE):
        shape, start = (min(ROWS_AT_ONCE, all_rows - first), weight.columns), source.body_bytes((first, weight.columns))
        stored = body[start : start + source.body_bytes(shape)]
        if isinstance(target, BlockLayout):
            parts.append(relay(source, target, stored, *shape))
        else:
            parts.append(BF16.encode(decode_body(weight.format, source, stored, shape)))
    return np.concatenate(parts)
