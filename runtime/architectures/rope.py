"""Rotary position embeddings: from config.json to GGUF keys and factors, and from those to frequencies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.settings import Settings

FACTORS = "rope_freqs.weight"
"""An optional tensor that divides each pair's frequency."""
DEFAULT_BASE = 10000.0

_PARAMETERS = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def _parameters(config: Settings) -> Settings:
    """The RoPE settings in one place, wherever the config's version of transformers put them."""
    found = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for table in ("rope_parameters", "rope_scaling"):
        given = {key: value for key, value in config.table(table).items() if value is not None}
        found |= {"rope_type": given["type"], **given} if "type" in given else given
    rope = Settings(config.path, found)
    if rope.text("rope_type", "default") not in ("default", "linear", "llama3"):
        raise rope.unsupported("rope_type", "plain RoPE, and linear and llama3 scaling")
    if rope.get("rope_type") is None and rope.number("factor", 1) != 1:
        raise MxtileError(f"{config.path}: the RoPE scaling has a factor but no rope_type. Add the type")
    if unknown := sorted(found.keys() - _PARAMETERS):
        raise rope.unsupported(unknown[0], "no such RoPE parameter")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor", "RoPE over the whole head")
    if config.flag("rope_interleaved", False):
        raise config.unsupported("rope_interleaved", "transformers' order of a head's rows")
    return rope


def _unscaled(base: float, rotated: int) -> NDArray[np.float64]:
    return base ** (np.arange(0, rotated, 2, dtype=np.float64) / -rotated)


def rope_keys(config: Settings) -> dict[str, Any]:
    rope = _parameters(config)
    keys: dict[str, Any] = {"rope.freq_base": rope.number("rope_theta", DEFAULT_BASE)}
    if rope.get("rope_type") == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
    return keys


def rope_factors(config: Settings, head_size: int) -> Floats | None:
    """Llama 3's scaling, if used: fast pairs keep their frequency, slow ones are slowed, and those between blend."""
    rope = _parameters(config)
    if rope.get("rope_type") != "llama3":
        return None
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise MxtileError(f"{config.path}: high_freq_factor is below low_freq_factor. Get an intact copy")
    context = rope.count("original_max_position_embeddings", config.get("max_position_embeddings"))
    turns = context * _unscaled(rope.number("rope_theta", DEFAULT_BASE), head_size) / (2 * np.pi)
    kept = np.interp(turns, (low, high), (0, 1))
    return np.asarray(1 / (kept + (1 - kept) / rope.number("factor")), np.float32)


def rope_frequencies(keys: Settings, head_size: int, factors: Floats | None) -> Floats:
    if keys.count("rope.dimension_count", head_size) != head_size:
        raise keys.unsupported("rope.dimension_count", "RoPE over the whole head")
    scaling = keys.text("rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise keys.unsupported("rope.scaling.type", "linear scaling")
    if keys.number("rope.scaling.attn_factor", 1) != 1:
        raise keys.unsupported("rope.scaling.attn_factor", "linear scaling")
    frequencies = _unscaled(keys.number("rope.freq_base", DEFAULT_BASE), head_size)
    if scaling == "linear":
        frequencies /= keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    if factors is not None:
        if factors.min() <= 0:
            raise MxtileError(f"{keys.path}: {FACTORS} holds a factor that is not positive. Get an intact copy")
        frequencies /= factors
    return frequencies.astype(np.float32)
