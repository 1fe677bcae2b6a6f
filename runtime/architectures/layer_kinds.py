"""Which layers have full attention, which a sliding window, and which a recurrent state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mxtile.formats.settings import Settings
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.dimensions import KV_HEADS
from mxtile.runtime.architectures.rope import rope_table
from mxtile.system.errors import MxtileError

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
CHUNK = "attention_chunk_size"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"

_OLD_NAMES = {"attention": FULL, "mamba": RECURRENT}


def check_full_attention(config: Settings, context: int, spans: Sequence[str] = ("sliding_window", CHUNK)) -> None:
    """Refuses all but full attention. In generation, transformers cuts any model's KV cache to a key in `spans`."""
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind not in (FULL, "attention") for kind in kinds):
        raise config.unsupported("layer_types", "full attention in every layer")
    if not kinds:
        check_no_window(config, context, spans)


def check_no_window(config: Settings, context: int, spans: Sequence[str] = ("sliding_window", CHUNK)) -> None:
    for key in spans:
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


def layer_types(config: Settings, *others: str) -> list[str]:
    """Each layer's kind, which is full attention or one of `others`."""
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and len(kinds) == config.count("num_hidden_layers"):
        kinds = [_OLD_NAMES.get(str(kind), kind) for kind in kinds]
        if all(kind in (FULL, *others) for kind in kinds):
            return kinds
    raise config.unsupported("layer_types", f"one for each layer, of {', '.join([FULL, *others])}")


def recurrent_layers(keys: Settings, layers: int) -> list[bool]:
    """A GGUF tells them by their having no key heads."""
    return [not heads for heads in keys.counts(KV_HEADS, layers, 1)]


def window_keys(config: Settings, period: int) -> Keys:
    """The keys of a model that has full attention at regular intervals, by default in every `period`-th layer."""
    period = full_attention_period(config, SLIDING, "sliding_window_pattern", period)
    return {WINDOW: config.count("sliding_window"), PATTERN: period}


def same_window_keys(config: Settings, context: int, default: int | None) -> Keys:
    """The key of a window in all layers. If the config omits `sliding_window` it is `default`, and null means none."""
    windowed = config.values.get("sliding_window", default) is not None
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != SLIDING and (windowed or kind != FULL) for kind in kinds):
        raise config.unsupported("layer_types", "the same kind of attention in every layer")
    if windowed:
        return {WINDOW: config.count("sliding_window", default)}
    if not kinds:
        check_no_window(config, context)
    return {}


def windows(keys: Settings, layers: int, period: int, default: int = 0) -> list[int]:
    """Each layer's sliding window, or 0. `period` and `default` stand in for the keys `PATTERN` and `WINDOW`."""
    window = keys.count(WINDOW, default, least=0)
    return [window * is_sliding_or_linear(keys, layer, PATTERN, PATTERN, period) for layer in range(layers)]


def rope_by_kind(config: Settings) -> tuple[Settings, Settings]:
    """A config for the RoPE of the layers with full attention, and one for that of the sliding layers."""
    tables = Settings(config.path, config.table("rope_parameters"))
    if tables.values.keys() - {FULL, SLIDING}:
        raise config.unsupported("rope_parameters", f"a table each for {FULL} and {SLIDING}")
    merged = {**rope_table(tables, FULL), **rope_table(config, "rope_scaling")}
    full = replace(config, values={**config.values, "rope_parameters": merged, "rope_scaling": None})
    return full, Settings(config.path, {"rope_parameters": tables.table(SLIDING)})
