"""Checkpoints that the compressed-tensors library quantizes and saves, against the weights that it says they hold."""

import shutil

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.native.backends import select_backend
from mxtile.recipes.quantize import quantize
from mxtile.runtime.sources import open_source
from tests.oracle.test_logits import our_logits, their_logits
from tests.runtime.variants import TOKENS
from tests.tiny_models import write_checkpoint

pytestmark = pytest.mark.oracle

LARGEST_INPUT = 5.0


def calibrate(module):
    """Sets a layer's scales with the library's formulas, and returns its weights after the library's rounding."""
    import torch
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight, whole = module.quantization_scheme, module.weight.data, None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    inputs = torch.tensor([-LARGEST_INPUT]), torch.tensor([LARGEST_INPUT])
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.data = generate_gparam(*inputs)
    if hasattr(module, "input_scale"):
        module.input_scale.data = calculate_qparams(*inputs, scheme.input_activations)[0]
    down, across = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(down, len(weight) // down, across, -1)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
    module.weight_scale.data = scale = scale.reshape(module.weight_scale.shape)
    return fake_quantize(weight, scale, zero.reshape(scale.shape), scheme.weights, global_scale=whole)


def write_with_the_library(folder, attention, feed_forward):
    """Returns the quantized checkpoint, and a plain one of the same weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from transformers import AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 384, "vocab_size": max(TOKENS) + 1}
    source = write_checkpoint(folder / "source", **sizes, tie_word_embeddings=False)
    model, twin = (AutoModelForCausalLM.from_pretrained(source, dtype="float32") for _ in range(2))
    targets = {"re:.*self_attn.*_proj": attention, "re:.*mlp.*_proj": feed_forward}
    groups = {f"group_{n}": preset_name_to_scheme(name, [target]) for n, (target, name) in enumerate(targets.items())}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            twin.get_submodule(name).weight.data = calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    for saved, name in ((model, "quantized"), (twin, "twin")):
        saved.save_pretrained(folder / name)
        for file in source.glob("tokenizer*"):
            shutil.copy(file, folder / name)
    compressor.update_config(str(folder / "quantized"))
    return str(folder / "quantized"), str(folder / "twin")


@pytest.mark.parametrize(
    ("attention", "feed_forward", "formats", "input_scales"),
    [
        ("NVFP4", "NVFP4", ("nvfp4", "nvfp4"), (LARGEST_INPUT / (6 * 448),) * 2),
        ("FP8", "NVFP4A16", ("mxfp8", "nvfp4"), (LARGEST_INPUT / 448, 1)),
        ("MXFP8A16", "MXFP4A16", ("mxfp8", "mxfp4"), (1, 1)),
        ("MXFP6A16", "MXFP6A16", ("mxfp6", "mxfp6"), (1, 1)),
    ],
)
def test_the_import_holds_the_librarys_weights(tmp_path, attention, feed_forward, formats, input_scales):
    quantized, twin = write_with_the_library(tmp_path, attention, feed_forward)
    result = quantize(quantized, tmp_path / "model.gguf", calibration="none")
    model, wanted = open_gguf(result.output), open_source(twin)
    assert not result.inexact
    for name, format, scale in zip(
        ("blk.1.attn_k.weight", "blk.0.ffn_down.weight"), formats, input_scales, strict=True
    ):
        assert model.tensors[name].format.name == format
        assert model.scales(name)[1] == pytest.approx(scale)
    for name in wanted.tensors:  # The library divides by its global scale, which can differ in the last bit.
        np.testing.assert_allclose(model.values(name), wanted.values(name), rtol=3e-7, err_msg=name)
    found = our_logits(result.output, TOKENS, select_backend("scalar"))
    np.testing.assert_allclose(found, their_logits(twin, TOKENS), atol=0.02)


def test_fp8_by_channel_and_by_block_decodes_as_the_library_says(tmp_path):
    quantized, twin = write_with_the_library(tmp_path, "FP8_DYNAMIC", "FP8_BLOCK")
    model, wanted = open_source(quantized), open_source(twin)
    for name in wanted.tensors:
        np.testing.assert_array_equal(model.values(name), wanted.values(name), name)
    assert len(quantize(quantized, tmp_path / "model.gguf", calibration="none").inexact) == 14
