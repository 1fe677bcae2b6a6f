"""llama.cpp's block types on each GPU target, against the gguf package's decoding."""

import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

from mxtile.formats.quant.ggml_types import WITH_KERNELS
from mxtile.native.gpu.retiling import device_bytes, device_size
from mxtile.native.gpu.targets import GFX1100, GFX1201, SM_89, SM_90
from mxtile.native.operands import Buffer
from mxtile.native.ops import Embed, Experts, Project, Target
from mxtile.system.mapping import map_file
from tests.foreign_files import Type
from tests.native.gpu.backends import backend_fixture, backend_for
from tests.native.gpu.test_kernels import matched_error
from tests.native.programs import ending_in, given, relative_error, run
from tests.native.roundings import to_bf16
from tests.native.test_products import product
from tests.native.test_stock_types import every_type, interleaved, random_weight
from tests.native.weights import exact_values
from tests.system.residence import resident_kib

backend = backend_fixture(in_ci=[SM_90])


def columns_for(kind, blocks):
    """An odd number of short blocks ends in half a tile."""
    return blocks * gguf.GGML_QUANT_SIZES[kind][0]


@every_type
def test_every_weight_decodes_as_the_gguf_package_has_it(backend, kind):
    table, out = random_weight(kind, 83, 1024), Buffer("out", 1024)
    wanted = gguf.dequantize(table.data.reshape(table.rows, -1), kind)
    found = run(backend, ending_in(out, Embed(out, table)), [1, 82])
    assert (np.abs(found - wanted) <= 3e-7 * np.abs(wanted).max(axis=1, keepdims=True)).all()


@every_type
def test_one_token_gets_the_exact_weights_and_a_batch_their_nearest_bf16(backend, kind):
    """The inputs are BF16 numbers, with a mean that a wrong minimum or zero would show in."""
    weight, batches = random_weight(kind, 37, columns_for(kind, 11)), [1, 1, 3, 9, 70]
    inputs = np.random.default_rng(1).integers(-60, 120, (sum(batches), weight.columns)) / 64
    found, wanted = product(backend, weight, inputs, batches)
    assert relative_error(found[:2], wanted[:2]) < 2e-5
    assert relative_error(found[2:], inputs[2:] @ to_bf16(exact_values(weight)[0]).T) < 2e-5


@pytest.mark.oracle
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K, Type.IQ4_NL], ids=lambda kind: kind.name)
def test_each_order_of_columns_and_scales_on_amd(kind):
    """`make test-full` has every type."""
    test_one_token_gets_the_exact_weights_and_a_batch_their_nearest_bf16(backend_for(GFX1201), kind)


@pytest.mark.parametrize(
    "kinds", [(Type.Q4_K, Type.Q4_K, Type.Q6_K), (Type.IQ2_XS, Type.IQ3_S, Type.Q5_0)], ids=["k-quants", "mixed"]
)
def test_experts(backend, kinds):
    rng, batches = np.random.default_rng(0), [1, 1, 2, 20]
    made = [given(rng.standard_normal((sum(batches), n)) * size) for n, size in ((24, 0.01), (256, 0.02), (3, 1))]
    (out, source, router), fills = zip(*made, strict=True)

    def experts(kind, rows):
        ones = np.ones(3, np.float32)
        return replace(random_weight(kind, 3 * rows, 256), experts=3, rows=rows, scales=ones, input_scales=ones)

    op = Experts(out, source, router, *map(experts, kinds, (256, 256, 24)), 2)
    assert matched_error(backend, ending_in(out, *fills, op), batches) < 0.02


def test_a_large_weight_is_reordered_on_the_gpu_as_it_is_loaded(backend, monkeypatch):
    weight, inputs = random_weight(Type.Q4_K, 48, 512), np.random.default_rng(0).standard_normal((3, 512))
    wanted = product(backend, weight, inputs, [1, 2])[0]
    monkeypatch.setattr("mxtile.native.gpu.memory.LARGE_BYTES", weight.data.size)
    monkeypatch.setattr("mxtile.native.gpu.uploads.LANDING_BYTES", weight.data.size // 2)
    for stored in (weight, interleaved(weight)):
        assert np.array_equal(product(backend, stored, inputs, [1, 2])[0], wanted)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's account of mappings")
@pytest.mark.parametrize("large_bytes", [0, 1 << 30], ids=["reordered by the GPU", "reordered by the host"])
def test_a_weight_on_the_gpu_is_not_also_resident_in_its_file(backend, monkeypatch, tmp_path, large_bytes):
    monkeypatch.setattr("mxtile.native.gpu.memory.LARGE_BYTES", large_bytes)
    weight, (source, fill), out = random_weight(Type.Q4_K, 48, 512), given(np.ones((1, 512))), Buffer("out", 48)
    (path := tmp_path / "weight").write_bytes(weight.data)
    with path.open("rb") as file:
        mapped = replace(weight, data=np.frombuffer(map_file(file), np.uint8))
    found = run(backend, ending_in(out, fill, Project(source, (Target(out, mapped),))), [1])
    assert resident_kib(path) == 0
    assert relative_error(found, product(backend, weight, np.ones((1, 512)), [1])[1]) < 2e-5


@pytest.mark.parametrize("target", [SM_89, GFX1100], ids=lambda target: target.name)
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_both_layouts_take_the_files_own_size_on_the_gpu(target, name):
    stock = random_weight(Type[name.upper()], 48, 512)
    first, second = (
        np.concatenate(list(device_bytes(target, weight, stock.format))) for weight in (stock, interleaved(stock))
    )
    assert np.array_equal(first, second) and first.size == device_size(target, stock, stock.format) == stock.data.size
