"""What a GGUF holds, as plain data: the function behind `mxtile inspect`."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.gguf import spec
from mxtile.formats.model import ModelFile, TensorInfo, bits_per_weight
from mxtile.formats.quant.scales import UNCALIBRATED
from mxtile.formats.quant.stock_types import StockFormat
from mxtile.formats.quant.table import GGUF_TYPES
from mxtile.system.errors import MxtileError

MAX_SHOWN_ENTRIES = 16
MAX_SHOWN_CHARACTERS = 1 << 15


def describe_tensor(tensor: TensorInfo) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "format": tensor.format.name,
        "layout": tensor.layout.name,
        "bytes": tensor.stored_bytes,
    }


def format_totals(tensors: Collection[TensorInfo]) -> list[dict[str, Any]]:
    """The tensors, weights and bytes in each format, the largest first."""
    totals: dict[str, dict[str, Any]] = {}
    for tensor in tensors:
        name = tensor.format.name
        total = totals.setdefault(name, {"format": name, "tensors": 0, "weights": 0, "bytes": 0})
        total["tensors"] += 1
        total["weights"] += tensor.weights
        total["bytes"] += tensor.stored_bytes
    return sorted(totals.values(), key=lambda total: -total["bytes"])


def file_type_key(tensors: Collection[TensorInfo], named: int | None) -> dict[str, int]:
    """`general.file_type`, after the tensor type that holds the most weights. Empty if mxtile does not write that.

    `named` is the value that a recipe or an earlier file gives. It stands for a mix of llama.cpp's types, as Q4_K_S.
    """
    weights: Counter[int] = Counter()
    for tensor in tensors:
        weights[tensor.layout.gguf_type] += tensor.weights
    main = max(weights, key=weights.__getitem__, default=None)
    if main not in GGUF_TYPES:
        return {}
    format, layout = GGUF_TYPES[main]
    if isinstance(format, StockFormat):
        return {spec.FILE_TYPE_KEY: named or format.layouts[0].file_type or main}
    return {spec.FILE_TYPE_KEY: layout.file_type or main}


def _with_scales(model: ModelFile, tensor: TensorInfo, despite_damage: bool) -> dict[str, Any]:
    """Describes a tensor with its scales: each a number, or a list for experts, and 1 if the format has none."""
    is_scaled = tensor.layout.header_bytes or model.siblings(tensor.name)
    if not is_scaled and math.prod(tensor.shape[:-2]) > limits.EXPERTS.most:  # Such as a convolution's kernels.
        return describe_tensor(tensor) | {"weight_scale": 1.0, "input_scale": 1.0}
    try:
        weight, inputs = (scales.tolist() for scales in model.scales(tensor.name))
    except MxtileError:
        if not despite_damage:
            raise
        weight = inputs = [math.nan]
    if len(tensor.shape) < 3:
        weight, inputs = weight[0], inputs[0]
    return describe_tensor(tensor) | {"weight_scale": weight, "input_scale": inputs}


def _abridged(value: Any) -> Any:
    if isinstance(value, str):
        return value if len(value) <= MAX_SHOWN_CHARACTERS else {"length": len(value)}
    if isinstance(value, Sequence | np.ndarray):
        return list(value) if len(value) <= MAX_SHOWN_ENTRIES else {"length": len(value)}
    return value


def summarize(model: ModelFile, *, despite_damage: bool = False) -> dict[str, Any]:
    """Describes the file. An unreadable scale is an error or, with `despite_damage`, NaN."""
    tensors = model.tensors.values()
    metadata = {key: _abridged(value) for key, value in model.metadata.items()}
    listed = [_with_scales(model, tensor, despite_damage) for tensor in tensors]
    return {
        "architecture": metadata.get(spec.ARCHITECTURE_KEY),
        "name": metadata.get("general.name"),
        "recipe": metadata.get(spec.RECIPE_NAME_KEY),
        "calibration": {
            "method": metadata.get(spec.CALIBRATION_KEY),
            "tokens": metadata.get(spec.CALIBRATION_TOKENS_KEY),
            "input_scales": any(np.any(np.nan_to_num(t["input_scale"], nan=1) != UNCALIBRATED) for t in listed),
        },
        "format_version": metadata.get(spec.FORMAT_VERSION_KEY),
        "bytes": model.file_bytes(),
        "weights": sum(tensor.weights for tensor in tensors),
        "bits_per_weight": bits_per_weight(tensors),
        "formats": format_totals(tensors),
        "metadata": metadata,
        "tensors": listed,
    }
