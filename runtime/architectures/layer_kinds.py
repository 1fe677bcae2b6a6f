"""Models with full attention in every n-th layer, and sliding-window or linear attention in the others."""

from collections.abc import Sequence

import numpy as np

from mxtile.formats.settings import Settings
from mxtile.system.errors import MxtileError

FULL, CHUNK = "full_attention", "attention_chunk_size"


def check_full_attention(config: Settings, context: int, spans: Sequence[str] = ("sliding_window", CHUNK)) -> None:
    """Refuses all but full attention. In generation, transformers cuts any model's KV cache to a key in `spans`."""
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind not in (FULL, "attention") for kind in kinds):
        raise config.unsupported("layer_types", "full attention in every layer")
    for key in () if kinds else spans:
        if config.get(key) and config.count(key) < context:
            raise config.unsupported(key, "this model type with full attention, which it has without that key")


def full_attention_period(config: Settings, other: str, key: str, default: int) -> int:
    """The interval of full-attention layers, from `layer_types` (where the rest are `other`) or else from `key`."""
    if (kinds := config.get("layer_types")) is None:
        return config.count(key, default)
    if isinstance(kinds, list) and len(kinds) == config.count("num_hidden_layers"):
        period = [*kinds, FULL].index(FULL) + 1
        if all(kind == (other if (layer + 1) % period else FULL) for layer, kind in enumerate(kinds)):
            return period
    raise config.unsupported("layer_types", f"one for each layer: {other}, with {FULL} at regular intervals")


def is_sliding_or_linear(keys: Settings, layer: int, flags: str, period: str, default: int) -> bool:
    """Whether a layer has sliding or linear attention, by the GGUF's list `flags` or else by its key `period`."""
    if not isinstance(listed := keys.get(flags), np.ndarray):
        return bool((layer + 1) % keys.count(period, default))
    if layer >= len(listed):
        raise MxtileError(f"{keys.path}: {keys.prefix}{flags} has no entry for layer {layer}. Get an intact copy")
    return bool(listed[layer])
