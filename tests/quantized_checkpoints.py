"""Turns the matrices of a tiny checkpoint into seeded quantized ones. `ml_dtypes` says what they mean.

A style takes a generator and a shape, and returns the stored tensors by their last names, and the weights.
"""

import ml_dtypes
import numpy as np

from tests.tiny_models import edit_config, load_weights, save_weights

FP8 = ml_dtypes.float8_e4m3fn
MOE = "model.layers.0.block_sparse_moe."


def _spread(scales, block, shape):
    return scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def _four_bits(rng, shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def modelopt(rng, shape, parts=()):
    """`parts` is (2,) for a scale each for the gate and up rows."""
    packed, elements = _four_bits(rng, shape)
    blocks = rng.uniform(8, 448, (*shape[:-1], shape[-1] // 16)).astype(FP8)
    scale, inputs = rng.uniform(1e-4, 2e-4, (2, *shape[:-2], *parts)).astype(np.float32)
    values = (elements * _spread(blocks, (1, 16), shape)).reshape(np.size(scale), -1) * np.reshape(scale, (-1, 1))
    stored = {"weight": packed, "weight_scale": blocks, "weight_scale_2": scale, "input_scale": inputs}
    return stored, values.reshape(shape)


def compressed(rng, shape):
    stored, _ = modelopt(rng, shape)
    packed, elements = _four_bits(rng, shape)
    sides = {"weight_scale": stored["weight_scale"], "weight_global_scale": np.float32([8192])}
    values = elements * _spread(stored["weight_scale"], (1, 16), shape) / 8192
    return {"weight_packed": packed, "input_global_scale": np.float32([4]), **sides}, values


def mxfp4(rng, shape):
    (packed, elements), scales = _four_bits(rng, shape), rng.integers(118, 123, (shape[0], shape[1] // 32), np.uint8)
    values = elements * _spread(scales.view(ml_dtypes.float8_e8m0fnu), (1, 32), shape)
    return {"weight_packed": packed, "weight_scale": scales}, values


def mxfp6(rng, shape):
    codes, scales = rng.integers(0, 64, shape, np.uint8), mxfp4(rng, shape)[0]["weight_scale"]
    bits = np.unpackbits(codes[..., None], axis=-1, count=6, bitorder="little").reshape(shape[0], -1)
    elements = codes.view(ml_dtypes.float6_e2m3fn).astype(np.float32)
    values = elements * _spread(scales.view(ml_dtypes.float8_e8m0fnu), (1, 32), shape)
    return {"weight_packed": np.packbits(bits, axis=-1, bitorder="little"), "weight_scale": scales}, values


def fp8(block=(None, None), factor=None, name="weight_scale", dtype=FP8):
    """With a `factor`, the scales are that times powers of two. None in `block` is a whole side."""

    def style(rng, shape):
        sides = [side or whole for side, whole in zip(block, shape[-2:], strict=True)]
        grid = (*shape[:-2], -(-shape[-2] // sides[0]), -(-shape[-1] // sides[1]))
        scales = factor * 2.0 ** rng.integers(-12, -8, grid) if factor else rng.uniform(1e-3, 2e-3, grid)
        codes, scales = (80 * rng.standard_normal(shape)).clip(-448, 448).astype(dtype), scales.astype(np.float32)
        return {"weight": codes, name: scales}, codes.astype(np.float32) * _spread(scales, sides, shape)

    return style


def separate_experts(folder):
    weights = load_weights(folder)
    gate_up, down = weights.pop(MOE + "input_linear.weight"), weights.pop(MOE + "output_linear.weight")
    for part, matrices in zip(("w1", "w3", "w2"), (*np.split(gate_up, 2, axis=1), down), strict=True):
        weights |= {f"{MOE}experts.{expert}.{part}.weight": matrix for expert, matrix in enumerate(matrices)}
    save_weights(folder, weights)


def quantize_checkpoint(folder, twin, styles, declared=None):
    """Gives each matrix the last style whose key is in its name. The checkpoint `twin` gets the weights in F32."""
    rng, stored, meant = np.random.default_rng(0), {}, {}
    for name, values in sorted(load_weights(folder).items()):
        style = next((styles[key] for key in reversed(styles) if key in name), None)
        parts, meant[name] = style(rng, values.shape) if style else ({}, values)
        stored |= {} if style else {name: values}
        stored |= {name.removesuffix("weight") + part: parts[part] for part in parts}
    save_weights(folder, stored)
    save_weights(twin, meant)
    edit_config(folder, quantization_config=declared or {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"})
