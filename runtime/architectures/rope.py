"""Rotary position embeddings: from config.json to GGUF keys and factors, and from those to frequencies."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.settings import Settings
from mxtile.system.errors import MxtileError

FACTORS = "rope_freqs.weight"
"""An optional tensor that divides each pair's frequency."""
DEFAULT_BASE = 10000.0
YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}
"""Default rotations per original context above which a pair's frequency is kept, and below which it is scaled."""

SCALINGS = ("linear", "llama3", "yarn")
SECTIONS = [11, 11, 10]
"""transformers' default `mrope_section`: the pairs for time, height and width in a multimodal RoPE."""

ORIGINAL_CONTEXT, ATTENTION_FACTOR = "original_max_position_embeddings", "rope.scaling.attn_factor"
YARN_SLOPE, WHOLE_RAMP = "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_truncate"

_PARAMETERS = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor"),
    *("low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT, "finetuned", *YARN_BETAS),
}
_UNUSED_BY_YARN = ("attn_factor", "extrapolation_factor")
"""Keys from YaRN's original code. transformers does not read them, and llama.cpp does not apply them."""
_YARN_PARAMETERS = {"attention_factor", "mscale", "mscale_all_dim", "truncate", *_UNUSED_BY_YARN}

log = logging.getLogger(__name__)


def rope_table(config: Settings, key: str) -> dict[str, Any]:
    """The config's RoPE table under `key`, without nulls, and with the old `type` also given as `rope_type`."""
    given = {name: value for name, value in config.table(key).items() if value is not None}
    return {"rope_type": given["type"], **given} if "type" in given else given


def _merged_settings(config: Settings) -> dict[str, Any]:
    """The RoPE settings in one place, wherever the config's version of transformers put them."""
    top = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters, scaling = (rope_table(config, key) for key in ("rope_parameters", "rope_scaling"))
    for key, value in top.items():
        if scaling and key in parameters.keys() - scaling.keys() and parameters[key] != value:
            raise MxtileError(
                f"{config.path} has both rope_scaling and rope_parameters, and transformers then passes over the "
                f"latter with its {key}. Move the entries of rope_scaling into rope_parameters"
            )
    sections = {key: value for key, value in parameters.items() if key.startswith("mrope_")}
    return top | sections | (scaling or parameters)


def rope_settings(config: Settings) -> Settings:
    return Settings(config.path, _merged_settings(config))


def with_rope_settings(config: Settings, changes: Mapping[str, Any]) -> Settings:
    """The config with some RoPE settings changed, or removed by None."""
    tables = {"rope_parameters": _merged_settings(config) | dict(changes), "rope_scaling": None}
    return replace(config, values={**config.values, **tables})


def _parameters(config: Settings, scalings: Sequence[str] = SCALINGS) -> Settings:
    rope = Settings(config.path, found := _merged_settings(config))
    if rope.text("rope_type", "default") not in ("default", *scalings):
        raise rope.unsupported("rope_type", f"only {', '.join(['default', *scalings])} here")
    if rope.get("rope_type") is None and rope.number("factor", 1) != 1:
        raise MxtileError(f"{config.path}: the RoPE scaling has a factor but no rope_type. Add the type")
    if unknown := sorted(found.keys() - _PARAMETERS - (_YARN_PARAMETERS if rope.get("rope_type") == "yarn" else set())):
        raise rope.unsupported(unknown[0], "no such RoPE parameter")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor", "RoPE over the whole head")
    if config.flag("rope_interleaved", False):
        raise config.unsupported("rope_interleaved", "transformers' order of a head's rows")
    return rope


def _original_context(config: Settings) -> int:
    """The context before scaling. As in transformers, a top-level value overrides the one in the RoPE settings."""
    if config.get(ORIGINAL_CONTEXT) is not None:
        return config.count(ORIGINAL_CONTEXT)
    return _parameters(config).count(ORIGINAL_CONTEXT, config.get("max_position_embeddings"))


def _unscaled(base: float, rotated: int) -> NDArray[np.float64]:
    return base ** (np.arange(0, rotated, 2, dtype=np.float64) / -rotated)


def plain_frequencies(base: float, rotated: int) -> Floats:
    return _unscaled(base, rotated).astype(np.float32)


def _yarn_magnitude(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def _yarn_keys(config: Settings, rope: Settings, any_ramp: bool) -> dict[str, Any]:
    if not any_ramp and not rope.flag("truncate", True):
        raise rope.unsupported("truncate", "YaRN that blends between whole pairs")
    for key in _UNUSED_BY_YARN:
        if rope.get(key, 1) != 1:
            log.info("%s: YaRN's %s is not applied; transformers and llama.cpp do not apply it either", rope.path, key)
    context = _original_context(config)
    factor = rope.number("factor", None if rope.get("factor") else config.count("max_position_embeddings") / context)
    keys = {"rope.scaling.factor": factor, "rope.scaling.original_context_length": context}
    keys |= {f"rope.scaling.yarn_{name}": float(rope.number_if_set(name, usual)) for name, usual in YARN_BETAS.items()}
    keys |= {WHOLE_RAMP: rope.flag("truncate", True)} if any_ramp else {}
    magnitude = usual = _yarn_magnitude(factor)
    if rope.get("attention_factor") is not None:
        magnitude = rope.number("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (_yarn_magnitude(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
        magnitude = above / below
    # llama.cpp has no key that replaces the usual magnitude, but it has one that multiplies it.
    return keys if magnitude == usual else keys | {ATTENTION_FACTOR: float(np.float32(magnitude / usual))}


def rope_keys(
    config: Settings, default_base: float = DEFAULT_BASE, scalings: Sequence[str] = SCALINGS, any_ramp: bool = False
) -> dict[str, Any]:
    """With `any_ramp`, YaRN's ramp may begin and end between two pairs."""
    rope = _parameters(config, scalings)
    keys: dict[str, Any] = {"rope.freq_base": rope.number("rope_theta", default_base)}
    if (scaling := rope.get("rope_type")) in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling
        keys |= (
            _yarn_keys(config, rope, any_ramp) if scaling == "yarn" else {"rope.scaling.factor": rope.number("factor")}
        )
    return keys


def check_sections(keys: Settings) -> None:
    sections = keys.get("rope.dimension_sections")
    if isinstance(sections, np.ndarray) and sections[len(SECTIONS) :].any():
        raise keys.unsupported("rope.dimension_sections", "sections for time, height and width only")


def check_no_sections(keys: Settings) -> None:
    if np.any(keys.get("rope.dimension_sections", 0)):
        raise keys.unsupported("rope.dimension_sections", "this architecture without multimodal RoPE")


def partial_rope_keys(
    config: Settings, head_size: int, default_base: float = DEFAULT_BASE, scalings: Sequence[str] = ("linear", "yarn")
) -> dict[str, Any]:
    """The keys of a RoPE that may rotate only the first part of each head."""
    rope = rope_settings(config)
    rope.number("partial_rotary_factor", 1)  # This checks it, but would round it to F32.
    rotated = int(head_size * rope.get("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_size:
        raise rope.unsupported("partial_rotary_factor", "RoPE over an even number of a head's elements")
    keys = rope_keys(with_rope_settings(config, {"partial_rotary_factor": 1}), default_base, scalings)
    return keys | {"rope.dimension_count": rotated}


def multimodal_rope_keys(config: Settings, head_size: int) -> dict[str, Any]:
    """The keys of M-RoPE, which rotates part of each head with a section per image axis. In text all axes agree."""
    rope = rope_settings(config)
    sections = rope.get("mrope_section", SECTIONS)
    if (
        not isinstance(sections, list)
        or len(sections) != len(SECTIONS)
        or any(n not in range(head_size) for n in sections)
    ):
        raise rope.unsupported("mrope_section", "three counts of pairs")
    keys = partial_rope_keys(with_rope_settings(config, {"mrope_section": None, "mrope_interleaved": None}), head_size)
    return keys | {"rope.dimension_sections": np.array([*sections, 0], np.int32)}


def rope_factors(config: Settings, head_size: int) -> Floats | None:
    """Llama 3's scaling factors, if used: high frequencies are kept, low ones divided, and those between blended."""
    rope = _parameters(config)
    if rope.get("rope_type") != "llama3":
        return None
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise MxtileError(f"{config.path}: high_freq_factor is below low_freq_factor. Get an intact copy")
    turns = _original_context(config) * _unscaled(rope.number("rope_theta", DEFAULT_BASE), head_size) / (2 * np.pi)
    kept = np.interp(turns, (low, high), (0, 1))
    return np.asarray(1 / (kept + (1 - kept) / rope.number("factor")), np.float32)


def _yarn_ramp(keys: Settings, base: float, rotated: int, is_whole: bool) -> NDArray[np.float64]:
    """YaRN's ramp: how much of the frequency scaling each pair gets, from 0 to 1."""
    if base <= 1:
        raise keys.unsupported("rope.freq_base", "YaRN for bases above 1")
    context = original_context(keys)
    betas = (keys.number(f"rope.scaling.yarn_{name}", default) for name, default in YARN_BETAS.items())
    fast, slow = (rotated / 2 * math.log(context / (2 * math.pi * turns), base) for turns in betas)
    if is_whole or keys.flag(WHOLE_RAMP, False):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, rotated - 1)
    return np.clip((np.arange(rotated // 2) - first) / (last - first or 0.001), 0, 1)


def is_yarn(keys: Settings) -> bool:
    return bool(keys.get("rope.scaling.type") == "yarn")


def original_context(keys: Settings) -> int:
    return keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")


def yarn_gain(keys: Settings, slope: float = 1.0) -> float:
    return _yarn_magnitude(scaling_factor(keys), slope)


def scaling_factor(keys: Settings) -> float:
    newer = keys.get("rope.scaling.factor") is not None
    return keys.number_if_set("rope.scaling.factor" if newer else "rope.scale_linear", 1)


def attention_factor(keys: Settings) -> float:
    """The factor on the rotated part of both queries and keys in every layer, with or without RoPE scaling."""
    return keys.number(ATTENTION_FACTOR, 1)


def rope_magnitude(keys: Settings) -> float:
    """`attention_factor` times YaRN's own factor, for the layers where RoPE scaling applies."""
    return attention_factor(keys) * (yarn_gain(keys) if is_yarn(keys) else 1)


def rotated_size(keys: Settings, head_size: int, partial: bool) -> int:
    rotated = keys.count("rope.dimension_count", head_size)
    if rotated not in (range(2, head_size + 1, 2) if partial else [head_size]):
        raise keys.unsupported("rope.dimension_count", f"RoPE over {'pairs within a' if partial else 'the whole'} head")
    return rotated


def rope_frequencies(keys: Settings, rotated: int, factors: Floats | None, whole_ramp: bool = True) -> Floats:
    """Without `whole_ramp`, YaRN's ramp begins and ends between pairs, unless the key `WHOLE_RAMP` says otherwise."""
    scaling = keys.text("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise keys.unsupported("rope.scaling.type", "linear and yarn scaling")
    base = keys.number("rope.freq_base", DEFAULT_BASE)
    frequencies = _unscaled(base, rotated)
    if scaling == "yarn":
        frequencies *= 1 + _yarn_ramp(keys, base, rotated, whole_ramp) * (1 / scaling_factor(keys) - 1)
    if scaling == "linear":
        frequencies /= scaling_factor(keys)
    if factors is not None:
        if factors.min() <= 0:
            raise MxtileError(f"{keys.path}: {FACTORS} holds a factor that is not positive. Get an intact copy")
        frequencies /= factors
    if frequencies.max() > np.finfo(np.float32).max:
        raise MxtileError(f"{keys.path}: its RoPE base and factors give an infinite frequency. Get an intact copy")
    return frequencies.astype(np.float32)
