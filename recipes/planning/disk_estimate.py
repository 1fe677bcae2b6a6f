"""Estimates the peak disk usage of `quantize` on its output's disk, before any weight is read."""

from collections import Counter
from collections.abc import Iterable, Sequence

from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import Q8_0
from mxtile.formats.settings import Settings
from mxtile.recipes.calibration.saved import saved_bytes, saved_folders
from mxtile.recipes.calibration.stand_in import stand_in_plan
from mxtile.recipes.calibration.statistics import RESIDENT_BYTES
from mxtile.recipes.calibration.tuning import TEXTS_PER_STEP
from mxtile.recipes.planning.job import Job, to_calibrate
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, SECOND_EMBEDDING
from mxtile.runtime.architectures.dimensions import SECOND_WIDTH, read_dimensions
from mxtile.runtime.architectures.hyper_connections import STREAMS

STAGES_PER_LAYER = 2
RECORD_BYTES = 1024
"""An upper bound on the saved record of one matrix in one format."""


def _stored(tensors: Iterable[TensorInfo]) -> int:
    return sum(tensor.stored_bytes for tensor in tensors)


def _samples(job: Job, tensors: Sequence[PlannedTensor], tokens: int) -> int:
    """The bytes of the largest layer's samples that do not stay in memory, as if no matrices shared their inputs."""
    layers: Counter[str] = Counter()
    used = hyperparameters(job.planner.model).count("expert_used_count", 1, least=0)
    for name, shape in {tensor.name: tensor.shape for tensor in tensors if tensor.name.startswith("blk.")}.items():
        layers[name.split(".")[1]] += 2 * tokens * sum(shape[-2:]) * (used if len(shape) > 2 else 1)
    return max(max(layers.values(), default=0) - RESIDENT_BYTES, 0)


def _passed_values(keys: Settings) -> tuple[int, int]:
    """For each token, the bytes of all stages' saved inputs, and the count of numbers that stages pass on."""
    size, layers, streams = read_dimensions(keys), keys.count("block_count"), keys.count(STREAMS, 1)
    width, own, head = streams * size.width, keys.count(SECOND_WIDTH, 0, least=0), size.kv_heads * size.head_size
    inputs, beside = width * (STAGES_PER_LAYER * layers + 1), 0
    if own and streams > 1:  # One stage reads the n-grams' embedding.
        inputs, beside = inputs + width + size.width, size.width
    elif own:  # Each layer has a third stage, its own embedding, and perhaps borrowed keys and values.
        inputs, beside = inputs + width + layers * (width + own + 2 * head), layers * own + 4 * head
    return 2 * inputs, width + beside


def _writing(jobs: Sequence[Job]) -> int:
    """The files, and the largest scratch file that one of them is exported from."""
    files = scratch = 0
    for job in jobs:
        assignment, growth = job.smallest, job.growth
        files += job.planner.file_bytes(assignment) + growth
        if job.planner.layout == "ggml":
            scratch = max(scratch, _stored(job.planner.plan(assignment).entries) + growth)
    return files + scratch


def peak_disk_bytes(jobs: Sequence[Job]) -> int:
    """The peak disk usage in bytes, less what an earlier run has saved, assuming that is for these jobs.

    The KV caches for generating text are not counted: they exist only while little else is on disk.
    """
    writing, jobs = _writing(jobs), [job for job in jobs if job.texts]
    if not (tensors := to_calibrate(jobs)):
        return writing
    job, model = jobs[0], jobs[0].planner.model
    assert job.texts
    rounded = _stored(t for t in to_calibrate([each for each in jobs if not each.is_surveyed]) if not t.kept)
    rounded += sum(_stored(each.to_calibrate()) + each.growth for each in jobs if each.is_surveyed)
    tokens, width = job.texts.tokens, model.tensors[EMBEDDING].shape[-1]
    inputs, passed = _passed_values(hyperparameters(model))
    records = RECORD_BYTES * sum(as_matrices(tensor.shape)[0] for tensor in tensors) * len(jobs) + 4 * tokens
    step = tokens * (4 * passed + 2 * width)  # The stream, and a tied head's samples.
    saved = inputs * tokens + rounded + records + step
    student = max(_stored(each.planner.plan(each.smallest).entries) + each.growth for each in jobs)
    scratch = max(_samples(job, tensors, tokens), inputs * min(TEXTS_PER_STEP * job.texts.length, tokens))
    teacher = _stored(stand_in_plan(model, Q8_0).entries)
    copy = stand_in_plan(model).entries
    transposes = _stored(tensor for tensor in copy if tensor.name != SECOND_EMBEDDING)
    measuring = _stored(copy) + transposes + max(student, teacher) + scratch + step
    return saved + max(measuring, writing) - max(map(saved_bytes, saved_folders(job.output)), default=0)
