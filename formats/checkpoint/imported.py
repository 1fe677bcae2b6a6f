"""Matrices that a checkpoint holds already quantized, and their conversion to llama.cpp's names and row order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mxtile.formats import rows
from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.model import Tensor
from mxtile.formats.quant.layouts import Layout, as_matrices
from mxtile.formats.quant.scales import header_and_siblings
from mxtile.formats.quant.table import F32, BlockFormat, PlainFormat

BYTE = PlainFormat("byte", (Layout(gguf_type=-1, unit_bytes=1),))
"""A placeholder format that lets `rows` rearrange codes like plain numbers. It is never decoded or written."""


@dataclass(frozen=True)
class Coded:
    """The codes and scales of a matrix, or of stacked experts, that one of our formats holds exactly."""

    format: BlockFormat
    codes: Tensor
    scales: Tensor
    weight_scales: Floats
    """[experts, parts]. There are two parts where fused gate and up matrices have a scale each."""
    input_scales: Floats


@dataclass(frozen=True)
class Imported(rows.RowTensor):
    """A tensor that the checkpoint holds quantized. Reading it gives the dequantized F32 values."""

    stored_as: str
    coded: Coded | str
    """The exact codes and scales, or the reason why none of our formats holds them."""


def imported(values: Tensor, stored_as: str, coded: Coded | str) -> Imported:
    assert isinstance(values, rows.RowTensor)
    return Imported(**vars(values), stored_as=stored_as, coded=coded)


def rearranged(arrange: Callable[..., Tensor], *tensors: Tensor, part: int = 0) -> Tensor:
    """Applies `arrange`, which moves rows or blocks, to the tensors and, if quantized, to their codes and scales.

    Several tensors are one for each expert. `part` says which half of a fused gate and up matrix the result is.
    """
    values, found = arrange(*tensors), [tensor for tensor in tensors if isinstance(tensor, Imported)]
    if not found:
        return values
    stored_as = " and ".join(sorted({t.stored_as if isinstance(t, Imported) else t.format.name for t in tensors}))
    if obstacle := next((tensor.coded for tensor in found if isinstance(tensor.coded, str)), None):
        return imported(values, stored_as, obstacle)
    coded = [tensor.coded for tensor in found if isinstance(tensor.coded, Coded)]
    if len(coded) < len(tensors) or len({each.format for each in coded}) > 1:
        return imported(values, stored_as, "its experts differ in format")

    def joined(scales: Sequence[Floats]) -> Floats:
        found = np.concatenate([each[:, part % each.shape[1], None] for each in scales])
        return np.resize(found, (as_matrices(values.shape)[0], 1))  # One matrix may have been cut into several.

    blocks = arrange(*(each.codes for each in coded)), arrange(*(each.scales for each in coded))
    scales = joined([each.weight_scales for each in coded]), joined([each.input_scales for each in coded])
    return imported(values, stored_as, Coded(coded[0].format, *blocks, *scales))


def with_columns_reordered(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Applies `rows.reorder_columns`, keeping the codes and scales unless the new order splits blocks."""
    if isinstance(tensor, Imported) and isinstance(tensor.coded, Coded) and tensor.coded.scales.shape[-1] % len(order):
        tensor = replace(tensor, coded="its columns are reordered within blocks")
    return rearranged(partial(rows.reorder_columns, order=order), tensor)


def concatenated(shards: Sequence[Tensor]) -> Tensor:
    """Shards of rows as one matrix. Each may have a weight scale of its own, so quantized ones are decoded."""
    values = rows.concatenate(*shards)
    stored_as = next((shard.stored_as for shard in shards if isinstance(shard, Imported)), None)
    return imported(values, stored_as, "it is stored in shards") if stored_as else values


def transposed(tensor: Tensor) -> Tensor:
    values = rows.transpose_experts(tensor)
    return imported(values, tensor.stored_as, "it is stored transposed") if isinstance(tensor, Imported) else values


def scaled_experts(tensor: Imported, factors: Tensor) -> Tensor:
    """Multiplies each expert by its factor. It keeps its codes, unless a factor is negative."""
    height = tensor.shape[1]

    def reader(start: int, stop: int) -> Bytes:
        own = rows.row_values(factors, 0, 1)[0, np.arange(start, stop) // height, None]
        return F32.encode(rows.row_values(tensor, start, stop) * own)

    values = rows.row_tensor(tensor.name, tensor.shape, F32, reader, (*tensor.origins, *factors.origins))
    coded = tensor.coded
    if isinstance(coded, Coded) and all(origin.path.exists() for origin in factors.origins):  # A dry run has no data.
        scales = coded.weight_scales * rows.row_values(factors, 0, 1).T
        coded = replace(coded, weight_scales=scales) if (scales >= 0).all() else "an expert's factor is negative"
    return imported(values, tensor.stored_as, coded)


def as_stored(tensor: Tensor) -> list[Tensor]:
    """A tensor as a GGUF stores it, plus its scale tensors. It stays `Imported` if tiles cannot hold it exactly."""
    if not isinstance(tensor, Imported) or isinstance(coded := tensor.coded, str):
        return [tensor]
    layout = coded.format.layouts[0]
    if problem := layout.shape_error(tensor.shape):
        return [replace(tensor, coded=problem)]
    # Tools give a matrix of zeros the scale 0, which a header cannot hold.
    empty, height = coded.weight_scales[:, 0] == 0, as_matrices(tensor.shape)[1]
    weight = np.where(empty, np.float32(1), coded.weight_scales[:, 0])
    header, siblings = header_and_siblings(tensor.name, tensor.shape, weight, coded.input_scales[:, 0])

    def body(start: int, stop: int) -> Bytes:
        codes, scales = (part.rows(start, stop).reshape(stop - start, -1) for part in (coded.codes, coded.scales))
        if empty.any():
            codes = codes * ~empty[np.arange(start, stop) // height, None]
        return layout.pack(codes, scales)

    def whole() -> Bytes:
        slices = rows.slices(0, math.prod(tensor.shape[:-1]), tensor.shape[-1], layout.unit_rows)
        return np.concatenate([np.frombuffer(header, np.uint8), *(body(*part) for part in slices)])

    stored = tensor.name, tensor.shape, coded.format, layout, whole, body
    return [rows.RowTensor(*stored, head=header, origins=tensor.origins), *siblings]
