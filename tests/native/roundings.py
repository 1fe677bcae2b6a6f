"""Activations rounded as the kernels should round them, by ml_dtypes."""

from dataclasses import replace

import ml_dtypes
import numpy as np


def cast(values, kind, largest):
    return np.clip(values, -largest, largest).astype(np.float32).astype(kind).astype(np.float64)


def _span(weight):
    return 2688 if weight.format.name == "nvfp4" else 448


def narrowed(x, weight, expert, activation_dtype):
    """To FP8 or FP4, under the input scale."""
    if weight.format.name == "q8_0":
        return x
    limit = float(weight.input_scales[expert]) * _span(weight)
    limit = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-30) if weight.input_scales[expert] == 1 else limit
    if (activation_dtype, weight.format.name) != ("fp4", "nvfp4"):
        return cast(x / (limit / 448), ml_dtypes.float8_e4m3fn, 448) * (limit / 448)
    blocks = (x / (limit / 2688)).reshape(len(x), -1, 16)
    scales = cast(np.abs(blocks).max(axis=2, keepdims=True) / 6, ml_dtypes.float8_e4m3fn, 448)
    codes = cast(blocks / np.maximum(scales, 1e-30), ml_dtypes.float4_e2m1fn, 6)
    return (codes * scales).reshape(x.shape) * (limit / 2688)


def to_bf16(x):
    return cast(x, ml_dtypes.bfloat16, np.inf)


def to_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / 127, 1e-38)
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def with_limits(weight, limits):
    scales = np.float32(limits) / _span(weight)
    return replace(weight, input_scales=scales) if limits and weight.format.name != "q8_0" else weight
