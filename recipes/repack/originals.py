"""The keys in which a `ggml` export records its tensors' original formats and scales, where that layout loses them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.model import ModelFile
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import FORMATS
from mxtile.system.errors import MxtileError

ORIGINAL_KEYS = tuple(f"mxtile.original.{part}" for part in ("tensors", "formats", "weight_scales", "input_scales"))


@dataclass(frozen=True)
class Original:
    format: Codec
    weight_scales: Floats
    input_scales: Floats


def original_keys(originals: Mapping[str, Original]) -> dict[str, Any]:
    if not originals:
        return {}
    records = originals.values()
    weight = np.concatenate([record.weight_scales for record in records])
    inputs = np.concatenate([record.input_scales for record in records])
    values = list(originals), [record.format.name for record in records], weight, inputs
    return dict(zip(ORIGINAL_KEYS, values, strict=True))


def read_originals(model: ModelFile) -> dict[str, Original]:
    names, formats, weight, inputs = found = [model.metadata.get(key) for key in ORIGINAL_KEYS]
    if all(value is None for value in found):
        return {}
    damaged = MxtileError(f"{model.path}: the mxtile.original keys do not fit its tensors. Export or download it again")
    if not isinstance(names, Sequence) or not isinstance(formats, Sequence) or len(names) != len(formats):
        raise damaged
    if not isinstance(weight, np.ndarray) or not isinstance(inputs, np.ndarray) or len(weight) != len(inputs):
        raise damaged
    scales = np.array([weight, inputs], np.float32)
    originals, end = {}, 0
    for name, format in zip(names, map(FORMATS.get, formats), strict=True):
        if name not in model.tensors or not isinstance(format, Codec):
            raise damaged
        start, end = end, end + as_matrices(model.tensors[name].shape)[0]
        originals[name] = Original(format, *scales[:, start:end])
    if end != len(weight) or not np.isfinite(scales).all():
        raise damaged
    return originals
