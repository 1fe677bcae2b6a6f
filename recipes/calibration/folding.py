"""Moves channel scales from a norm's gains into the matrices that read it, which changes no output of the model.

A few channels are tens of times larger than the rest. Runtimes round activations to 8 bits in blocks of up to 256, and
such a channel coarsens its whole block. Evening them out also gives the weights that matter most a finer step.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.model import Tensor
from mxtile.formats.rows import row_values, tensor_slices
from mxtile.native.ops import Experts, Gated, Norm, Project
from mxtile.recipes.calibration.stages import Stage
from mxtile.recipes.planning.job import Job
from mxtile.recipes.planning.plan import is_quantized, stays_f32

INPUT_POWER, WEIGHT_POWER = 1 / 3, 2 / 3
"""A column is multiplied by its input's size to the first power, over its own size to the second. More of the first
rounds the activations better still, but coarsens the neighbouring weights."""
LARGEST_SCALE = 8
SAMPLED_SLICES = 8


class Fold(NamedTuple):
    stage: int
    norm: Norm
    readers: tuple[Tensor, ...]

    def factors(self, scales: Floats) -> dict[str, Floats]:
        """What each tensor's columns are multiplied by."""
        return {self.norm.name: np.reciprocal(scales)} | {reader.name: scales for reader in self.readers}


def _changeable(job: Job) -> set[str]:
    """The norms, the routers, and what is rounded from floats anyway. A draft head shares the output head."""
    tensors = job.planner.plan(job.smallest).tensors
    names = {t.name for t in tensors if (stays_f32(t.source) or t.is_rounded) and not is_quantized(t.source)}
    return names - ({job.planner.head} if job.planner.model.draft_tensors else set())


def find_folds(stages: Sequence[Stage], jobs: Sequence[Job]) -> Iterator[Fold]:
    """The norms of the residual stream that only matrices read, where nothing else uses those, as a tied head is."""
    uses = Counter(name for stage in stages for name in {weight.name for weight in stage.weights})
    changeable, tensors = set.intersection(*map(_changeable, jobs)), jobs[0].planner.model.tensors
    for number, stage in enumerate(stages):
        norm, *rest = stage.ops
        if not isinstance(norm, Norm) or norm.source is not stage.stream or norm.run != stage.stream.width:
            continue
        ops = [op for op in rest if norm.out in op.reads]
        if not all(isinstance(op, Project | Gated | Experts) and op.source is norm.out for op in ops):
            continue
        names = [weight.name for op in ops for weight in ((op.gate, op.up) if isinstance(op, Experts) else op.weights)]
        if names and changeable >= {norm.name, *names} and all(uses[name] == 1 for name in names):
            yield Fold(number, norm, tuple(tensors[name] for name in names))


def _column_squares(tensor: Tensor) -> NDArray[np.float64]:
    """Summed over some of the rows, and in proportion to the tensor's number of rows."""
    spans = list(tensor_slices(tensor))
    sampled = (row_values(tensor, *rows) for rows in spans[:: -(-len(spans) // SAMPLED_SLICES)])
    squares = sum(np.einsum("ij,ij->j", rows, rows, dtype=np.float64) for rows in sampled)
    return np.asarray(np.nan_to_num(squares / np.mean(squares)) * tensor.weights)


def channel_scales(fold: Fold, streams: Iterable[Floats]) -> Floats:
    """`streams` are the norm's inputs, a batch at a time."""
    with np.errstate(all="ignore"):
        squares = (np.square(stream, dtype=np.float64) for stream in streams)
        inputs = sum((1 / (each.mean(axis=1) + fold.norm.epsilon)) @ each for each in squares) * fold.norm.gain**2
        scales = np.sqrt(inputs**INPUT_POWER / sum(map(_column_squares, fold.readers)) ** WEIGHT_POWER)
        if not (is_known := np.isfinite(scales) & (scales > 0)).any():
            return np.ones(len(scales), np.float32)
        scales = np.where(is_known, scales / np.median(scales[is_known]), 1)
    return np.asarray(scales.clip(1 / LARGEST_SCALE, LARGEST_SCALE), np.float32)
