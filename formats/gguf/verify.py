"""Looks for damage in a GGUF's tensor data: the function behind `mxtile inspect --verify`.

Opening the file has already checked that every tensor has a possible shape and lies within it, clear of the others.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.gguf import spec
from mxtile.formats.gguf.checksums import stored_checksums
from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.ggml_types import InterleavedBlocks
from mxtile.formats.quant.layouts import HEADER, BlockLayout
from mxtile.formats.quant.stock_types import StockFormat
from mxtile.formats.quant.table import BlockFormat, PlainFormat
from mxtile.formats.rows import tensor_slices


@dataclass(frozen=True)
class Verdict:
    checksum: str
    """`match`, `mismatch`, `absent`, or `stale` where another tool rewrote the weights and copied the keys."""
    problems: list[str]


def _bad_numbers(tensor: Tensor, body: Bytes, rows: int) -> Iterator[str]:
    format, layout = tensor.format, tensor.layout
    if isinstance(format, PlainFormat):
        if not np.isfinite(values := format.decode(body)).all():
            yield "holds NaN or infinity"
        elif not tensor.weights and values.min() <= 0:
            yield "holds a scale that is not positive"
    elif isinstance(format, StockFormat):
        stock = layout.stock_blocks(body, rows, tensor.shape[-1]) if isinstance(layout, InterleavedBlocks) else body
        if damage := format.damage(stock):
            yield damage
    elif isinstance(format, BlockFormat):
        assert isinstance(layout, BlockLayout)
        if damage := format.damage(layout, body, rows, tensor.shape[-1]):
            yield damage


def _bad_scales(model: ModelFile, tensor: Tensor) -> Iterator[str]:
    if header := tensor.header():
        for kind, scale in zip(("weight", "input"), HEADER.unpack(header), strict=True):
            # Other writers may leave a scale at 0, which reads as 1.
            if not math.isfinite(scale) or (scale <= 0 and spec.FORMAT_VERSION_KEY in model.metadata):
                yield f"has the {kind} scale {scale:g} in its header"
    for sibling in model.siblings(tensor.name):
        experts = math.prod(tensor.shape[:-2])
        if not isinstance(sibling.format, PlainFormat) or sibling.shape not in ((1,), (experts,)):
            yield f"has {sibling.name} beside it, which does not hold a scale for each of its {experts} matrices"


def _trailing_bytes(model: ModelFile) -> Iterator[str]:
    """Reports bytes after the last tensor. mxtile leaves no gaps, so the tensors determine the size of its files."""
    if spec.CHECKSUMS_KEY in model.metadata and len(model.parts) == 1 and model.tensors:
        after = min(t.place.file.size - t.place.offset - t.stored_bytes for t in model.tensors.values() if t.place)
        if after >= spec.alignment(model.metadata):
            yield f"{after} bytes follow the last tensor"


def verify(model: ModelFile, progress: Progress = silent) -> Verdict:
    """Checks sizes, scales and checksums in one pass over the file."""
    checksums, problems = stored_checksums(model), list(_trailing_bytes(model))
    listed = set(np.ravel(model.metadata.get(spec.CHECKSUMS_KEY, ())).tolist())
    mismatch, recognized = False, 0
    done, total = 0, sum(tensor.stored_bytes for tensor in model.tensors.values())
    for name, tensor in model.tensors.items():
        found, checksum = list(_bad_scales(model, tensor)), zlib.crc32(tensor.header())
        for start, stop in tensor_slices(tensor):
            body = tensor.rows(start, stop)
            found += _bad_numbers(tensor, body, stop - start)
            checksum, done = zlib.crc32(body.data, checksum), done + body.size
            progress(done, total, name)
        if checksums and checksums[name] != checksum:
            found.append("does not match its checksum")
            mismatch = True
        recognized += tensor.stored_bytes * (checksum in listed)
        problems += [f"tensor {name} {problem}" for problem in dict.fromkeys(found)]
    if checksums is None:
        # If the header is damaged, most data still matches some stored checksum. After requantizing, it does not.
        if 2 * recognized < total:
            return Verdict("stale", problems)
        return Verdict("mismatch", ["the checksums are for other tensors, so the header is damaged", *problems])
    return Verdict("mismatch" if mismatch else "match" if checksums else "absent", problems)
