"""Converts formats that have no kernels to one that has: ternary types, and on GPUs K-quants and i-quants too."""

import logging
import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.formats.quant.q8_rounding import round_to_q8
from mxtile.formats.quant.table import F32, Q8_0, Format
from mxtile.formats.rows import row_values, tensor_slices
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes

log = logging.getLogger(__name__)


def _lacks_kernels(format: Format, is_cpu: bool) -> bool:
    return not format.has_kernels or (not is_cpu and isinstance(format, ForeignFormat))


def foreign_types(model: ModelFile, *, is_cpu: bool = True) -> list[str]:
    return sorted({tensor.format.name for tensor in model.tensors.values() if _lacks_kernels(tensor.format, is_cpu)})


def _target_format(exact: bool) -> Format:
    return F32 if exact else Q8_0


def loaded_bytes(model: ModelFile, exact: bool, *, is_cpu: bool = True) -> int:
    """The memory that the weights take up in an engine."""
    layout = _target_format(exact).layouts[0]
    return sum(
        (layout if _lacks_kernels(tensor.format, is_cpu) else tensor.layout).stored_bytes(tensor.shape)
        for tensor in model.tensors.values()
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


def substitute(
    model: ModelFile, exact: bool, threads: int, *, is_cpu: bool = True, streamed: Collection[str] = ()
) -> ModelFile:
    """The model with the tensors that lack kernels converted: to F32 if `exact`, and otherwise rounded to Q8_0.

    The `streamed` tensors stay on disk, and are the CPU's work.
    """
    loaded = replace(model, tensors={name: tensor for name, tensor in model.tensors.items() if name not in streamed})
    if not (foreign := [tensor for tensor in loaded.tensors.values() if _lacks_kernels(tensor.format, is_cpu)]):
        return model
    types, size = ", ".join(foreign_types(loaded, is_cpu=is_cpu)), loaded_bytes(loaded, exact, is_cpu=is_cpu)
    kernels, other = ("kernels", "llama.cpp") if is_cpu else ("GPU kernels", "the CPU")
    if size > (memory := memory_bytes()):
        raise MxtileError(
            f"{model.path}: there are no {kernels} for {types}, and converted the weights take {size / 1e9:.1f} GB, "
            f"more than the {memory / 1e9:.1f} that are available. Use {other} for this file"
        )
    log.info(
        "%s: there are no %s for %s, so %d tensors are converted %s %s; the weights take %.0f MB of memory",
        model.path,
        kernels,
        types,
        len(foreign),
        "exactly to" if exact else "to the nearest",
        _target_format(exact).name,
        size / 1e6,
    )
    with ThreadPoolExecutor(threads) as pool:
        copies = {tensor.name: _converted(model, tensor, exact, pool) for tensor in foreign}
    return replace(model, tensors={**model.tensors, **copies})
