"""Expresses RoPE settings that stock llama.cpp ignores through keys and factors that it reads."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.settings import MAX_COUNT, Settings
from mxtile.runtime.architectures.rope import (
    DEFAULT_BASE,
    YARN_BETAS,
    is_yarn,
    original_context,
    plain_frequencies,
    rope_frequencies,
    scaling_factor,
)

ORIGINAL_CONTEXT, SECTIONS = "rope.scaling.original_context_length", "rope.dimension_sections"
RAMP_KEYS = tuple(f"rope.scaling.yarn_{name}" for name in YARN_BETAS)
"""llama.cpp ignores these keys, and uses YaRN's default betas."""
AXES = 3


def _stock_yarn(keys: Settings, rotated: int, context: int) -> NDArray[np.float64]:
    """The frequencies that llama.cpp finds for this original context."""
    base = keys.number("rope.freq_base", DEFAULT_BASE)
    fast, slow = (rotated / 2 * math.log(context / (math.tau * turns), base) for turns in YARN_BETAS.values())
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), rotated - 1)
    slowed = np.clip((np.arange(rotated // 2) - first) / max(last - first, 0.001), 0, 1)
    return np.asarray(plain_frequencies(base, rotated) * (1 - slowed + slowed / scaling_factor(keys)))


def yarn_factors(keys: Settings, rotated: int, context: int | None = None) -> Floats | None:
    """The divisors that turn llama.cpp's frequencies into ours, or None if the two agree."""
    if not is_yarn(keys):
        return None
    with np.errstate(all="ignore"):
        stock = _stock_yarn(keys, rotated, context or original_context(keys))
        factors = np.nan_to_num(stock / rope_frequencies(keys, rotated, None), nan=1).astype(np.float32)
    return None if np.allclose(factors, 1, rtol=1e-6, atol=0) else factors


def _contexts(base: float, rotated: int) -> Iterator[int]:
    """One original context for each YaRN ramp that the default betas can give. Its ends are integers, so few exist."""
    wavelengths = math.tau * base ** (np.arange(-1, rotated + 1) * 2 / rotated)
    edges = np.sort(np.outer(list(YARN_BETAS.values()), wavelengths), axis=None)
    return (round(middle) for middle in np.sqrt(edges[1:] * edges[:-1]).tolist() if 1 <= middle < MAX_COUNT)


def equivalent_context(keys: Settings, rotated: int) -> int | None:
    """An original context with which the default betas scale each frequency as the model's own betas do."""
    contexts = _contexts(keys.number("rope.freq_base", DEFAULT_BASE), rotated)
    return next((context for context in contexts if yarn_factors(keys, rotated, context) is None), None)


def section_keys(keys: Settings, rotated: int) -> dict[str, Any]:
    """M-RoPE sections with which llama.cpp rotates every pair: it cycles over the axes, skipping a used-up one's pairs.

    For text all axes have the same position, so equal sections can replace any others.
    """
    sections, pairs = keys.get(SECTIONS), rotated // 2
    if isinstance(sections, np.ndarray) and len(sections) == AXES + 1 and sections.dtype.kind in "iu":
        places = np.arange(pairs) % max(total := int(sections.sum()), 1)
        if (
            0 < total <= keys.count("attention.key_length", rotated)
            and (places // AXES < sections[places % AXES]).all()
        ):
            return {}
    return {SECTIONS: np.array([*(len(range(axis, pairs, AXES)) for axis in range(AXES)), 0], np.int32)}
