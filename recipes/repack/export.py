"""`quantize --layout ggml`. The scale tensors that it needs depend on the rounded weights, and the list of
tensors comes first in a file. So the weights are rounded into a scratch file, which is then repacked."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.model import ModelFile, Tensor, TensorInfo
from mxtile.formats.quant.layouts import HEADER
from mxtile.formats.quant.scales import UNCALIBRATED
from mxtile.formats.rows import from_values
from mxtile.recipes.planning.plan import Plan
from mxtile.recipes.repack.export_keys import check_export, text_changes, with_export_keys, without_export_keys
from mxtile.system.mapping import map_file
from mxtile.system.output_file import scratch_file

PLACEHOLDER_SCALE = 2.0
"""A placeholder for a scale not yet chosen, which will seldom be 1. It is a power of two, as MXFP4's will be."""


def exportable(source: ModelFile) -> ModelFile:
    """Returns the source with the tokenizer and sampling keys that llama.cpp needs. Refuses an unexportable one."""
    check_export(without_export_keys(source, keep_text=True), text := text_changes(source))
    return replace(source, metadata={**source.metadata, **text})


def _tensor(info: TensorInfo, data: Bytes) -> Tensor:
    return Tensor(info.name, info.shape, info.format, info.layout, data.view)


def mock_file(plan: Plan, path: Path) -> ModelFile:
    """A mock of the planned file for a dry run. Only its scales can be read."""
    tensors = []
    for tensor in plan.tensors:
        scales = HEADER.pack(PLACEHOLDER_SCALE, PLACEHOLDER_SCALE if tensor.calibrated else UNCALIBRATED)
        header = np.frombuffer(scales, np.uint8)
        tensors.append(tensor.source if tensor.is_copy or not tensor.weights else _tensor(tensor, header))
        tensors += [from_values(sibling.name, np.ones(sibling.shape, np.float32)) for sibling in tensor.siblings]
    return with_export_keys(ModelFile(path, plan.metadata, {tensor.name: tensor for tensor in tensors}), {})


@contextmanager
def in_scratch_file(plan: Plan, data: Iterable[Bytes], output: Path) -> Iterator[ModelFile]:
    """Writes `data` to a scratch file on the disk of `output`, and yields the planned model mapped from it."""
    ends = np.cumsum([entry.stored_bytes for entry in plan.entries])
    with scratch_file(output, int(ends[-1])) as file:
        file.writelines(np.ascontiguousarray(piece).data for piece in data)
        file.flush()
        parts = np.split(np.frombuffer(map_file(file), np.uint8), ends[:-1])
        tensors = (_tensor(*pair) for pair in zip(plan.entries, parts, strict=True))
        yield with_export_keys(ModelFile(output, plan.metadata, {tensor.name: tensor for tensor in tensors}), {})
