"""Tells a fast engine from one that computes garbage."""

import math
import random
from collections.abc import Sequence

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.engine import Span
from mxtile.runtime.generation.context import Context

PROBE_PROMPT, PROBE_STEPS = 17, 5
"""The shortest prompt that goes through the prefill kernels, and the number of tokens decoded after it."""
PROBE_TOKENS = PROBE_PROMPT + PROBE_STEPS
NOT_FINITE = "its outputs are not finite"


def largest_product_error(activation_dtype: str | None, is_cpu: bool) -> float:
    """A matmul's tolerance. Rounding activations costs under 0.01, but 0.03 in FP8 (some GPUs' default), 0.1 in FP4."""
    return 0.2 if activation_dtype == "fp4" else 0.03 if is_cpu and not activation_dtype else 0.06


def largest_model_error(activation_dtype: str | None, cache_type: str) -> float:
    """The logits' tolerance. Rounding costs up to 0.07, several times that in 4 bits; unrelated outputs 1 or more."""
    return 0.6 if activation_dtype == "fp4" or cache_type == "q4_0" else 0.3


def random_tokens(vocabulary: int, count: int, seed: int = 0) -> list[int]:
    """Deterministic random tokens. A shorter list is a prefix of any longer one."""
    return random.Random(seed).choices(range(vocabulary), k=count)


def probe(context: Context, vocabulary: int, batch: int) -> list[Floats]:
    """Logits of fixed tokens, from prefill and then from decoding. It overwrites the start of the KV cache."""
    tokens, logits = random_tokens(vocabulary, PROBE_TOKENS), []
    first_wanted = PROBE_PROMPT - PROBE_STEPS
    for start in (*range(0, PROBE_PROMPT, batch), *range(PROBE_PROMPT, PROBE_TOKENS)):
        end = min(start + batch, PROBE_PROMPT) if start < PROBE_PROMPT else start + 1
        span = Span(tokens[start:end], start, max(0, end - max(start, first_wanted)))
        logits.append(context.forward([span]).copy())
    return np.split(np.concatenate(logits), 2)


def relative_errors(found: Floats, exact: Floats) -> Floats:
    """Each token's relative error. A constant offset of a whole row does not count."""
    if not np.isfinite(found).all():
        return np.full(len(found), np.inf, np.float32)
    spread = np.maximum(np.std(exact, axis=1, dtype=np.float64), np.finfo(np.float32).tiny)
    errors: Floats = np.std(found.astype(np.float64) - exact, axis=1) / spread
    return errors


def model_error(found: Sequence[Floats], exact: Sequence[Floats]) -> float:
    """The error between two probes, at the median token, since rounding may route a token to another expert."""
    return max(float(np.median(relative_errors(*pair))) for pair in zip(found, exact, strict=True))


def fault_of(error: float | None, limit: float) -> str | None:
    if error is None or error <= limit:
        return None
    return f"its outputs differ from the exact ones by {error:.0%}" if math.isfinite(error) else NOT_FINITE
