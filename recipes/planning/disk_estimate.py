"""Estimates the peak disk usage of `quantize` on its output's disk, before any weight is read."""

from collections import Counter
from collections.abc import Iterable, Sequence

from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.layouts import as_matrices
from mxtile.recipes.calibration.saved import saved_bytes, saved_folders
from mxtile.recipes.calibration.stand_in import stand_in_plan
from mxtile.recipes.calibration.statistics import moments_bytes
from mxtile.recipes.planning.job import Job
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING

STAGES_PER_LAYER = 2
RECORD_BYTES = 1024
"""An upper bound on the saved record of one matrix in one format."""


def _stored(tensors: Iterable[TensorInfo]) -> int:
    return sum(tensor.stored_bytes for tensor in tensors)


def _moments(tensors: Sequence[PlannedTensor]) -> int:
    """The bytes of the largest layer's moments, as if no two of its matrices shared their inputs."""
    layers: Counter[str] = Counter()
    for name, shape in {tensor.name: tensor.shape for tensor in tensors if tensor.name.startswith("blk.")}.items():
        experts, rows, columns = as_matrices(shape)
        layers[name.split(".")[1]] += experts * (moments_bytes(columns, False) + moments_bytes(rows, True))
    return max(layers.values(), default=0)


def peak_disk_bytes(job: Job) -> int:
    """The job's peak disk usage in bytes, less what an earlier run has saved, assuming that is this job's.

    The KV caches for generating text are not counted: they exist only while little else is on disk.
    """
    planner, model, budget = job.planner, job.planner.model, job.budget
    assignment = budget.smallest if budget else {}
    growth = budget.limit - budget.measure(assignment) if budget else 0
    writing = planner.file_bytes(assignment) + growth
    if planner.layout == "ggml":
        writing += _stored(planner.plan(assignment).entries) + growth
    if not job.texts or not (tensors := planner.calibrated()):
        return writing
    width = model.tensors[EMBEDDING].shape[-1]
    stream, head = 4 * job.texts.tokens * width, moments_bytes(width, False)
    inputs = stream // 2 * (STAGES_PER_LAYER * hyperparameters(model).count("block_count") + 1)
    records = RECORD_BYTES * sum(as_matrices(tensor.shape)[0] for tensor in tensors) + 4 * job.texts.tokens
    saved = inputs + _stored(tensor for tensor in tensors if not tensor.kept) + records + stream + head
    measuring = _stored(stand_in_plan(model).entries) + _moments(tensors) + stream + 2 * head
    return saved + max(measuring, writing) - max(map(saved_bytes, saved_folders(job.output)), default=0)
