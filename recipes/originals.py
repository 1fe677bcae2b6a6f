"""The keys in which a `ggml` file records what its tensors and settings were, where that layout cannot say so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_spec import ARCHITECTURE_KEY
from mxtile.formats.layouts import as_matrices
from mxtile.formats.model import ModelFile
from mxtile.formats.rows import from_values
from mxtile.formats.table import FORMATS, BlockFormat
from mxtile.recipes.stock_settings import RESTATED_KEYS, Restatement
from mxtile.runtime.architectures.rope import FACTORS

ORIGINAL_KEYS = tuple(f"mxtile.original.{part}" for part in ("tensors", "formats", "weight_scales", "input_scales"))
REPLACED = "mxtile.original.settings."
"""It takes the place of the architecture's name in a key that an export has changed or removed."""
ADDED_KEY = "mxtile.original.added"
"""The keys, without the architecture's name, and the tensor that an export has added."""


@dataclass(frozen=True)
class Original:
    format: BlockFormat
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


def _damaged(model: ModelFile) -> MxtileError:
    return MxtileError(f"{model.path}: the mxtile.original keys do not fit the file. Export or download it again")


def read_originals(model: ModelFile) -> dict[str, Original]:
    names, formats, weight, inputs = found = [model.metadata.get(key) for key in ORIGINAL_KEYS]
    if all(value is None for value in found):
        return {}
    damaged = _damaged(model)
    if not isinstance(names, Sequence) or not isinstance(formats, Sequence) or len(names) != len(formats):
        raise damaged
    if not isinstance(weight, np.ndarray) or not isinstance(inputs, np.ndarray) or len(weight) != len(inputs):
        raise damaged
    scales = np.array([weight, inputs], np.float32)
    originals, end = {}, 0
    for name, format in zip(names, map(FORMATS.get, formats), strict=True):
        if name not in model.tensors or not isinstance(format, BlockFormat):
            raise damaged
        start, end = end, end + as_matrices(model.tensors[name].shape)[0]
        originals[name] = Original(format, *scales[:, start:end])
    if end != len(weight) or not np.isfinite(scales).all():
        raise damaged
    return originals


def with_restatement(model: ModelFile, restatement: Restatement) -> ModelFile:
    """An old key stays in its place under another name, so that the way back gives the same bytes."""
    if not restatement.cause:
        return model
    prefix = f"{model.metadata[ARCHITECTURE_KEY]}."
    renamed = {prefix + key: REPLACED + key for key in restatement.keys}
    new = {key: value for key, value in restatement.keys.items() if value is not None}
    tensors = {} if restatement.factors is None else {FACTORS: from_values(FACTORS, restatement.factors)}
    metadata = {renamed.get(key, key): value for key, value in model.metadata.items()}
    metadata |= {prefix + key: value for key, value in new.items()} | {ADDED_KEY: [*new, *tensors]}
    return replace(model, metadata=metadata, tensors={**model.tensors, **tensors})


def without_restatement(model: ModelFile) -> ModelFile:
    """With the settings that it had before it was exported."""
    if (added := model.metadata.get(ADDED_KEY)) is None:
        return model
    prefix = f"{model.metadata.get(ARCHITECTURE_KEY)}."
    if isinstance(added, str) or not isinstance(added, Sequence) or not set(added) <= {*RESTATED_KEYS, FACTORS}:
        raise _damaged(model)
    renamed = {REPLACED + key: prefix + key for key in RESTATED_KEYS}
    dropped = {ADDED_KEY, *(prefix + key for key in added)}
    metadata = {renamed.get(key, key): value for key, value in model.metadata.items() if key not in dropped}
    return replace(model, metadata=metadata, tensors={n: t for n, t in model.tensors.items() if n not in added})
