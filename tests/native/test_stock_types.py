"""llama.cpp's block types in both layouts on every CPU target, against the gguf package's decoding."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from mxtile.formats.quant.ggml_types import WITH_KERNELS, foreign_format
from mxtile.native.operands import Buffer
from mxtile.native.ops import Embed
from tests.foreign_files import Type, moderate_blocks
from tests.native.programs import ending_in, run, tolerance
from tests.native.test_products import assert_close, product
from tests.native.weights import from_body

every_type = pytest.mark.parametrize("kind", [Type[name.upper()] for name in WITH_KERNELS], ids=WITH_KERNELS)


def weight_of(kind, blocks, rows):
    format = foreign_format(kind.value)
    return from_body(
        format, format.layouts[0], blocks.ravel(), (1, rows, len(blocks) * format.layouts[0].unit_columns // rows)
    )


def random_weight(kind, rows, columns):
    return weight_of(kind, moderate_blocks(kind, rows * columns // gguf.GGML_QUANT_SIZES[kind][0]), rows)


def interleaved(weight):
    layout = weight.format.layouts[1]
    return replace(weight, layout=layout, data=layout.interleave(weight.data, weight.rows, weight.columns))


@every_type
def test_every_weight_decodes_as_the_gguf_package_has_it(cpu, kind):
    """Random bytes for this many weights use each of 2,048 codebook entries with a probability of 99%."""
    table, out = random_weight(kind, 83, 1024), Buffer("out", 1024)
    wanted = gguf.dequantize(table.data.reshape(table.rows, -1), kind)
    for stored in (table, interleaved(table)):
        found = run(cpu, ending_in(out, Embed(out, stored)), [1, 82])
        assert (np.abs(found - wanted) <= 3e-7 * np.abs(wanted).max(axis=1, keepdims=True)).all()


@every_type
def test_products_are_close_and_the_same_bits_in_any_batch_and_layout(cpu, kind):
    """Two threads take these rows in streams for one token, and in bundles for a prompt."""
    columns = 512 if gguf.GGML_QUANT_SIZES[kind][0] == 256 else 352
    weight, inputs = random_weight(kind, 531, columns), np.random.default_rng(1).standard_normal((23, columns))
    inputs[3, 7] *= 1000
    inputs[1, :64] = 0
    assert_close(cpu, weight, inputs, [1, 1, 2, 19])
    for first, second in (([1, 1, 1, 16, 4], [3, 1, 9, 10]), ([2, 3, 4, 14], [9, 2, 3, 4, 5]), ([23], [23])):
        np.testing.assert_array_equal(
            *(product(cpu, w, inputs, n)[0] for w, n in [(weight, first), (interleaved(weight), second)])
        )


@every_type
def test_large_weights_times_the_largest_activations_do_not_overflow(cpu, kind):
    """A block of one repeated byte has the extreme codes among others. Each token has the signs of one such block."""
    blocks = np.repeat(np.arange(256, dtype=np.uint8)[:, None], gguf.GGML_QUANT_SIZES[kind][1], axis=1)
    scales = {Type.Q2_K: [-4, -2], Type.Q3_K: [-2], Type.Q6_K: [-2], Type.IQ1_M: []}.get(kind, [0])
    for at in scales + [2] * (kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)):
        blocks[:, at], blocks[:, at + 1] = 0, 0x3C  # 1 in F16
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
    kept = np.isfinite(values).all(axis=1)
    weight, inputs = weight_of(kind, blocks[kept], int(kept.sum())), np.where(values[kept] < 0, -1.0, 1.0)
    found, wanted = product(cpu, weight, inputs, [1, len(inputs) - 1])
    np.testing.assert_allclose(found.diagonal(), wanted.diagonal(), rtol=1.5 * tolerance(cpu, weight.format), atol=1e-4)


@every_type
def test_the_cpu_layout_is_as_documented_and_goes_back(kind):
    stock = random_weight(kind, 19, 512)
    own, size = interleaved(stock), stock.layout.unit_bytes
    np.testing.assert_array_equal(own.layout.stock_blocks(own.data, 19, 512), stock.data)
    assert own.layout.gguf_type == 1100 + kind.value
    blocks, unit = stock.data.reshape(19, -1, size)[16:, 1], own.data.reshape(2, -1, 16 * size)[1, 1].tobytes()
    rows = [bytes(block) for block in blocks] + [bytes(size)] * 13
    if size % 4 and kind not in (Type.Q3_K, Type.Q6_K):
        rows = [row[2:] + row[:2] for row in rows]
    assert unit == b"".join(row[at : at + 4] for at in range(0, size, 4) for row in rows)
