"""How long a calibration takes, from the model's shapes and this machine's speed."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from mxtile.formats.model import ModelFile
from mxtile.recipes.calibration.texts import TEXTS_PER_BATCH, Texts
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, HEAD, SECOND_EMBEDDING

# The cost of generating a token, backpropagating one and rounding a weight, in the forward sweep's multiply-adds.
GENERATION_COST, BACKWARD_COST, ROUNDING_COST = 2.0, 3.0, 3000
TUNING_COST = 3.5
"""The same for a token of tuning."""
SURVEY_STRIDE = 4
"""A survey goes back through one batch in this many."""
SHARE_OF_BLAS = 0.8
"""Calibration's multiply-add rate as a rough fraction of BLAS's in F32."""
PROBE_SIZE, PROBE_ROUNDS = 384, 24


def _products_per_token(model: ModelFile) -> float:
    keys = hyperparameters(model)
    used = keys.count("expert_used_count", 1, least=0) / max(keys.count("expert_count", 1, least=0), 1)
    idle = model.draft_tensors | {SECOND_EMBEDDING} | ({EMBEDDING} if HEAD in model.tensors else set())
    return sum(t.weights * (used if len(t.shape) == 3 else 1) for t in model.tensors.values() if t.name not in idle)


def _blas_rate(threads: int) -> float:
    """Measures F32 multiply-adds per second, on all the threads together."""
    matrix, other = np.ones((2, PROBE_SIZE, PROBE_SIZE), np.float32)

    def multiply(thread: int) -> None:
        for _ in range(PROBE_ROUNDS):
            matrix @ other

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(multiply, range(threads)))
        return threads * PROBE_ROUNDS * PROBE_SIZE**3 / (time.perf_counter() - started)


def calibration_seconds(
    model: ModelFile, tensors: Sequence[PlannedTensor], texts: Texts, threads: int, *, surveyed: bool, tuned: int
) -> float:
    """Estimates the duration without reading weights. `tensors` lists a tensor once per format it is rounded in.

    `tuned` counts the files whose norms are expected to be tuned.
    """
    passes = GENERATION_COST * texts.generated * texts.length + (1 + BACKWARD_COST) * texts.tokens
    passes += surveyed * BACKWARD_COST * texts.tokens / SURVEY_STRIDE + tuned * TUNING_COST * texts.tokens
    cost = passes * _products_per_token(model) + ROUNDING_COST * sum(t.weights for t in tensors if t.is_rounded)
    return cost / (SHARE_OF_BLAS * _blas_rate(min(threads, -(-texts.tokens // (TEXTS_PER_BATCH * texts.length)))))


def rough_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{10 * math.ceil(seconds / 10)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.0f} hours"
