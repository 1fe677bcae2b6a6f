"""Seeded random weights in any format, with their exact values."""

import numpy as np

from mxtile.formats.quant.elements import E4M3, E8M0
from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.formats.quant.layouts import HEADER
from mxtile.formats.quant.table import FORMATS, PlainFormat, decode_body
from mxtile.native.gpu.check_programs import stock_blocks
from mxtile.native.operands import Weight

STORAGES = [(format, layout) for format in FORMATS.values() for layout in format.layouts]
STORAGE_IDS = [f"{format.name}-{layout.name}" for format, layout in STORAGES]


def writable_codes(element):
    return np.flatnonzero(np.isfinite(element.values)).astype(element.dtype)


def from_body(format, layout, body, shape, scales=None):
    experts = shape[0]
    scales = np.ones(experts, np.float32) if scales is None else np.asarray(scales, np.float32)
    header = HEADER.pack(scales[0] if experts == 1 else 1.0, 1.0)[: layout.header_bytes]
    data = np.concatenate([np.frombuffer(header, np.uint8), body])
    return Weight(f"random {format.name}", format, layout, *shape, data, scales, np.ones(experts, np.float32))


def plain_weight(values, format=FORMATS["f32"]):
    return from_body(format, format.layouts[0], format.encode(values), (1, *np.shape(values)))


def random_weight(rng, format, rows, columns, experts=1, layout=None, scale_codes=None):
    """Every code is equally likely. Unless `scale_codes` are given, a product with unit inputs is of unit size."""
    layout = layout or format.layouts[0]
    shape = (experts, rows, columns)
    if isinstance(format, PlainFormat):
        return from_body(format, layout, format.encode(rng.standard_normal(shape) / columns**0.5), shape)
    if isinstance(format, ForeignFormat):
        body = rng.choice(stock_blocks(format), experts * rows * columns // layout.unit_columns).ravel()
        size = np.sqrt(np.mean(format.decode(stock_blocks(format).ravel()) ** 2) * columns)
        return from_body(format, layout, body, shape, rng.uniform(0.6, 1.4, experts) / size)
    codes = rng.choice(writable_codes(format.element), (experts * rows, columns))
    blocks = (experts * rows, columns // format.block)
    if scale_codes is not None:
        return from_body(format, layout, layout.pack(codes, rng.choice(scale_codes, blocks)), shape)
    typical = 2.0**-6 if format.scale is E8M0 else 8.0 if format.scale is E4M3 else 0.01
    scales = format.scale.encode(typical * 2 ** rng.uniform(-2, 2, blocks))
    size = np.sqrt(np.mean(format.decode(codes, scales) ** 2) * columns)
    return from_body(format, layout, layout.pack(codes, scales), shape, rng.uniform(0.6, 1.4, experts) / size)


def exact_values(weight):
    """[experts, rows, columns] in float64."""
    shape = (weight.experts, weight.rows, weight.columns)
    values = decode_body(weight.format, weight.layout, weight.data[weight.layout.header_bytes :], shape)
    return values.astype(np.float64) * weight.scales[:, None, None]
