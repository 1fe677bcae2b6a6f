"""Rewrites a model's GGUF keys as llama.cpp needs them, recording the changes so that they can be undone exactly."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mxtile.formats.gguf.spec import ARCHITECTURE_KEY
from mxtile.formats.model import ModelFile
from mxtile.formats.rows import from_values
from mxtile.formats.tokenizer.export import for_llama_cpp, llama_cpp_obstacle
from mxtile.formats.tokenizer.keys import STOP_IDS, check_kinds
from mxtile.recipes.repack.stock_settings import (
    CHANGED_KEYS,
    UnexportableError,
    context_cap,
    export_changes,
    ramp_warning,
)
from mxtile.runtime.architectures.rope import FACTORS
from mxtile.system.errors import MxtileError

REPLACED = "mxtile.original.key."
"""The prefix given to a key that an export has changed or removed. The key keeps its position."""
ADDED_KEY = "mxtile.original.added"
"""Lists the keys and the tensor that an export has added."""
_TEXT_KEYS = ("tokenizer.ggml.", "general.sampling.", STOP_IDS)

log = logging.getLogger(__name__)


def text_changes(model: ModelFile) -> dict[str, Any]:
    """The tokenizer and sampling keys that llama.cpp needs and a GGUF from an earlier release lacks."""
    if not model.parts:
        return {}
    check_kinds(model)
    before, after = model.metadata, for_llama_cpp(model)
    return {
        key: new
        for key, new in after.items()
        if new is not (old := before.get(key, ())) and not np.array_equal(new, old)
    }


def check_export(model: ModelFile, text: Mapping[str, Any]) -> None:
    """Refuses a model that llama.cpp has no way to compute, even with its `text_changes`. It reads no weights."""
    export_changes(model)
    if cause := llama_cpp_obstacle({**model.metadata, **text}):
        raise UnexportableError(model.path, cause)
    if warning := ramp_warning(model):
        log.warning("%s", warning)
    if cap := context_cap(model):
        log.warning(
            "llama.cpp has no sliding window for this architecture, so the export's context is the window: %d tokens. "
            "Do not raise it there with -c",
            cap,
        )


def with_export_keys(model: ModelFile, text: Mapping[str, Any]) -> ModelFile:
    settings, prefix = export_changes(model := without_export_keys(model)), f"{model.metadata[ARCHITECTURE_KEY]}."
    if not (changes := {prefix + key: value for key, value in settings.keys.items()} | dict(text)):
        return model
    new = {key: value for key, value in changes.items() if value is not None}
    tensors = {} if settings.factors is None else {FACTORS: from_values(FACTORS, settings.factors)}
    kept = {REPLACED + key if key in changes else key: value for key, value in model.metadata.items()}
    return replace(model, metadata=kept | new | {ADDED_KEY: [*new, *tensors]}, tensors={**model.tensors, **tensors})


def without_export_keys(model: ModelFile, *, keep_text: bool = False) -> ModelFile:
    """Undoes an export's key changes. `keep_text` keeps the tokenizer and sampling keys, which suit any layout."""
    if (added := model.metadata.get(ADDED_KEY)) is None:
        return model
    settings = {FACTORS, *(f"{model.metadata.get(ARCHITECTURE_KEY)}.{key}" for key in CHANGED_KEYS)}
    replaced = [key.removeprefix(REPLACED) for key in model.metadata if key.startswith(REPLACED)]
    is_list = isinstance(added, Sequence) and not isinstance(added, str)
    if not is_list or not all(key in settings or key.startswith(_TEXT_KEYS) for key in (*added, *replaced)):
        raise MxtileError(f"{model.path}: the mxtile.original keys record what no export does. Get an intact copy")
    dropped = {ADDED_KEY, *(key for key in added if key in settings or not keep_text)}
    dropped |= {REPLACED + key for key in replaced if keep_text and key not in settings}
    metadata = {key.removeprefix(REPLACED): value for key, value in model.metadata.items() if key not in dropped}
    tensors = {name: tensor for name, tensor in model.tensors.items() if name != FACTORS or name not in dropped}
    return replace(model, metadata=metadata, tensors=tensors)
