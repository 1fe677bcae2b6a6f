"""One harness for every matrix kernel: each storage on each back end, against a float64 product."""

import numpy as np
import pytest

from mxtile.formats.quant.elements import E4M3, E8M0
from mxtile.formats.quant.table import MXFP4, Q8_0, BlockFormat, PlainFormat
from mxtile.native.operands import Buffer
from mxtile.native.ops import Embed, Project, Target
from tests.native.programs import ending_in, given, relative_error, run, tolerance
from tests.native.weights import STORAGE_IDS, STORAGES, exact_values, from_body, random_weight, writable_codes

every_storage = pytest.mark.parametrize(("format", "layout"), STORAGES, ids=STORAGE_IDS)
block_storages = pytest.mark.parametrize(
    ("format", "layout"),
    [pytest.param(*s, id=name) for s, name in zip(STORAGES, STORAGE_IDS, strict=True) if isinstance(s[0], BlockFormat)],
)

BATCHES = [1, 2, 3, 4, 7, 16, 17, 20, 21, 22, 37, 66]
"""Both sides of the border between decode and prefill, and every remainder of the tokens that go together."""


def product(backend, weight, inputs, batches, threads=2):
    source, fill = given(inputs)
    out = Buffer("out", weight.rows)
    found = run(backend, ending_in(out, fill, Project(source, (Target(out, weight),))), batches, threads)
    return found, inputs.astype(np.float32).astype(np.float64) @ exact_values(weight)[0].T


def assert_close(backend, weight, inputs, batches):
    """Each result is judged by the size of its own terms, block by block: a small row cannot hide among large ones."""
    found, wanted = product(backend, weight, inputs, batches)
    block = 32 if weight.columns % 32 == 0 else 1
    weights = np.square(exact_values(weight)[0]).reshape(weight.rows, -1, block).sum(-1)
    size = np.sqrt(np.square(inputs).reshape(len(inputs), -1, block).max(-1) @ weights.T)
    assert (np.abs(found - wanted) <= 1.5 * tolerance(backend, weight.format) * size).all()


@every_storage
@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (19, 192), (48, 1088), (137, 320)])
def test_awkward_shapes(backend, format, layout, rows, columns):
    rng = np.random.default_rng(rows)
    weight = random_weight(rng, format, rows, columns, layout=layout)
    assert_close(backend, weight, rng.standard_normal((sum(BATCHES), columns)), BATCHES)


@block_storages
@pytest.mark.parametrize("rows", [530, 790, 1100])
def test_a_lone_token_takes_many_rows_in_streams(cpu, format, layout, rows):
    rng = np.random.default_rng(rows)
    weight, inputs = random_weight(rng, format, rows, 128, layout=layout), rng.standard_normal((2, 128))
    assert_close(cpu, weight, inputs, [1, 1])
    np.testing.assert_array_equal(*(product(cpu, weight, inputs, batches)[0] for batches in ([1, 1], [2])))


@block_storages
def test_a_prompt_takes_many_rows_in_bundles(cpu, format, layout):
    """Two threads get these 20 groups four at a time, and six get them one by one."""
    rng, batches = np.random.default_rng(0), [17, 18, 19]
    weight, inputs = random_weight(rng, format, 311, 320, layout=layout), rng.standard_normal((sum(batches), 320))
    assert_close(cpu, weight, inputs, batches)
    np.testing.assert_array_equal(*(product(cpu, weight, inputs, batches, threads)[0] for threads in (2, 6)))


@pytest.mark.parametrize("format", [MXFP4, Q8_0], ids=lambda f: f.name)
def test_stock_blocks_take_an_odd_number_of_32_columns(backend, format):
    rng = np.random.default_rng(5)
    weight = random_weight(rng, format, 21, 160, layout=format.layouts[-1])
    assert_close(backend, weight, rng.standard_normal((25, 160)), [1, 5, 19])


@pytest.mark.parametrize("format", [f for f, _ in STORAGES if isinstance(f, PlainFormat)], ids=lambda f: f.name)
@pytest.mark.parametrize("columns", [1, 7, 40, 301])
def test_plain_formats_take_any_width(backend, format, columns):
    rng = np.random.default_rng(columns)
    assert_close(backend, random_weight(rng, format, 21, columns), rng.standard_normal((25, columns)), [1, 5, 19])


@every_storage
@pytest.mark.parametrize("batch", [16, 64])
def test_each_weight_lands_in_its_own_place(backend, format, layout, batch):
    """One-hot inputs survive any rounding, so this sees a single wrong code, scale or lane."""
    weight = random_weight(np.random.default_rng(1), format, 35, 128, layout=layout)
    found, wanted = product(backend, weight, np.eye(128), [batch] * (128 // batch))
    np.testing.assert_allclose(found, wanted, rtol=min(tolerance(backend, format), 4e-3), atol=1e-7)


@block_storages
@pytest.mark.parametrize("end", ["low", "high", "all"])
def test_extreme_scales(backend, format, layout, end):
    rng = np.random.default_rng(2)
    codes = writable_codes(format.scale)
    codes = codes[~np.signbit(format.scale.decode(codes))]
    if format.scale is E8M0:
        codes = codes[:226]  # Beyond this, a sum of products overflows F32.
    codes = {"low": codes[:3], "high": codes[-3:], "all": codes[-150:] if format.scale is E8M0 else codes}[end]
    weight = random_weight(rng, format, 32, 128, layout=layout, scale_codes=codes)
    size = 2.0**20 if end == "low" and format.scale is not E4M3 else 1.0
    assert_close(backend, weight, size * rng.standard_normal((24, 128)), [1, 4, 19])


@block_storages
@pytest.mark.parametrize("sign", [1, -1])
def test_largest_weights_times_largest_activations_do_not_overflow(backend, format, layout, sign):
    codes = format.element.encode(np.full((16, 128), sign * format.element.largest))
    scales = format.scale.encode(np.full((16, 128 // format.block), 1.875))
    weight = from_body(format, layout, layout.pack(codes, scales), (1, 16, 128))
    # From flat blocks to blocks with a single peak, as that changes how they are rounded.
    inputs = np.where(np.arange(128) % 32 <= np.arange(33)[:, None], 1.0, 0.0)
    found, wanted = product(backend, weight, np.concatenate([inputs, -inputs]), [1, 32, 2, 31])
    np.testing.assert_allclose(found, wanted, rtol=tolerance(backend, format))


@every_storage
def test_activations_of_very_different_sizes(backend, format, layout):
    rng = np.random.default_rng(3)
    inputs = rng.standard_normal((40, 256)) * 10.0 ** rng.integers(-6, 6, (40, 1))
    inputs[:, 5] *= 1000
    inputs[:, 64:96] = inputs[2] = inputs[30] = 0
    assert_close(backend, random_weight(rng, format, 16, 256, layout=layout), inputs, [1, 6, 33])


@every_storage
def test_embedding_rows_are_exact(backend, format, layout):
    table, out = random_weight(np.random.default_rng(4), format, 37, 192, layout=layout), Buffer("out", 192)
    found = run(backend, ending_in(out, Embed(out, table, 3.0)), [1, 36])
    assert relative_error(found, 3 * exact_values(table)[0]) < 1e-6
