"""Converts formats that have no kernels to one that has, such as the ternary types."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.quant.q8_rounding import round_to_q8
from mxtile.formats.quant.table import F32, Q8_0, Format
from mxtile.formats.rows import row_values, tensor_slices
from mxtile.runtime.architectures.ngram_embedding import is_hashed_table
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes

log = logging.getLogger(__name__)


def foreign_types(model: ModelFile) -> list[str]:
    return sorted({tensor.format.name for tensor in model.tensors.values() if not tensor.format.has_kernels})


def _target_format(exact: bool) -> Format:
    return F32 if exact else Q8_0


def loaded_bytes(model: ModelFile, exact: bool) -> int:
    """The memory that the weights take up in an engine. A table of n-grams stays in its GGUF, if it has kernels."""
    layout = _target_format(exact).layouts[0]
    return sum(
        (tensor.layout if tensor.format.has_kernels else layout).stored_bytes(tensor.shape)
        for tensor in model.tensors.values()
        if not (tensor.place and tensor.format.has_kernels and is_hashed_table(model, tensor.name))
    )


def _converted(model: ModelFile, tensor: Tensor, exact: bool, pool: ThreadPoolExecutor) -> Tensor:
    format, columns = _target_format(exact), tensor.shape[-1]
    rows, layout = math.prod(tensor.shape[:-1]), format.layouts[0]
    data = np.empty((rows, layout.body_bytes((columns,))), np.uint8)

    def convert(part: tuple[int, int]) -> None:
        if not np.isfinite(values := row_values(tensor, *part)).all():
            raise MxtileError(f"{model.path}: tensor {tensor.name} holds NaN or infinity. Get an intact copy")
        body = F32.encode(values) if exact else Q8_0.layouts[0].pack(*round_to_q8(values))
        data[slice(*part)] = body.reshape(-1, data.shape[1])

    list(pool.map(convert, tensor_slices(tensor)))
    return Tensor(tensor.name, tensor.shape, format, layout, data.ravel)


def substitute(model: ModelFile, exact: bool, threads: int) -> ModelFile:
    """The model with the tensors that lack kernels converted: to F32 if `exact`, and otherwise rounded to Q8_0."""
    if not (foreign := [tensor for tensor in model.tensors.values() if not tensor.format.has_kernels]):
        return model
    types, size = ", ".join(foreign_types(model)), loaded_bytes(model, exact)
    if size > (memory := memory_bytes()):
        raise MxtileError(
            f"{model.path}: there are no kernels for {types}, and converted the weights take {size / 1e9:.1f} GB, "
            f"more than the {memory / 1e9:.1f} that are available. Use llama.cpp for this file"
        )
    log.info(
        "%s: there are no kernels for %s, so %d tensors are converted %s %s; the weights take %.0f MB of memory",
        model.path,
        types,
        len(foreign),
        "exactly to" if exact else "to the nearest",
        _target_format(exact).name,
        size / 1e6,
    )
    with ThreadPoolExecutor(threads) as pool:
        copies = {tensor.name: _converted(model, tensor, exact, pool) for tensor in foreign}
    return replace(model, tensors={**model.tensors, **copies})
