"""Tells a fast engine from one that computes garbage."""

import random

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.runtime.model import Context

PROBE_PROMPT, PROBE_STEPS = 17, 5
"""The shortest prompt that goes through the prefill kernels, and the tokens after it."""
PROBE_TOKENS = PROBE_PROMPT + PROBE_STEPS
LARGEST_ERROR = 0.3
"""Rounding activations costs a few hundredths. Unrelated outputs are off by 1 or more."""


def random_tokens(vocabulary: int, count: int) -> list[int]:
    """Always the same, and the start of any longer list."""
    return random.Random(0).choices(range(vocabulary), k=count)


def probe(context: Context, vocabulary: int) -> list[Floats]:
    """Some logits from a batch, and some from single tokens."""
    tokens = random_tokens(vocabulary, PROBE_TOKENS)
    batches = [logits.copy() for logits in context.predict(tokens[:PROBE_PROMPT], PROBE_PROMPT - PROBE_STEPS)]
    singles = [context.extend([token]).copy() for token in tokens[PROBE_PROMPT:]]
    context.rewind(0)
    return [np.concatenate(batches), np.stack(singles)]


def relative_error(found: Floats, exact: Floats) -> float:
    """The median token's: one that rounding sends to another expert is no fault. Nor is a shift of a whole row."""
    errors = np.std(found - exact, axis=1) / np.maximum(np.std(exact, axis=1), np.finfo(np.float32).tiny)
    return float(np.median(np.nan_to_num(errors, nan=np.inf)))


def fault_of(error: float | None) -> str | None:
    return None if error is None or error <= LARGEST_ERROR else f"its outputs differ from the exact ones by {error:.0%}"
