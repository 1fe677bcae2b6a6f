"""Another tool's GGUF in the `cpu` layout. Its keys stay as they are, so that the way back gives the same bytes."""

from collections.abc import Mapping
from typing import Any

from mxtile.formats.gguf.checksums import stored_checksums
from mxtile.formats.gguf.spec import WRITER_KEYS
from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.formats.quant.table import MXFP4, NVFP4
from mxtile.recipes.repack.layout_conversion import loads_scale_tensors

STOCK_FILE_KEY = "mxtile.stock_file"
"""Marks such a file. It is also the prefix of any of the writer's keys that the other tool had copied."""


def _comes_back(model: ModelFile, tensor: Tensor) -> bool:
    """Whether the `ggml` layout can give the tensor back without the keys that an export records."""
    if tensor.layout.header_bytes:
        return False
    has_own_scales = tensor.format is NVFP4 and loads_scale_tensors(model, tensor.name)
    return has_own_scales or tensor.format not in (NVFP4, MXFP4) or not model.siblings(tensor.name)


def keeps_its_keys(model: ModelFile, layout: str) -> bool:
    """Whether the model is such a file, or becomes one in `layout`."""
    has_blocks = any(isinstance(t.format, ForeignFormat) and t.format.has_kernels for t in model.tensors.values())
    is_stock = not stored_checksums(model) and all(_comes_back(model, tensor) for tensor in model.tensors.values())
    return STOCK_FILE_KEY in model.metadata or (layout == "cpu" and has_blocks and is_stock)


def is_stock_again(model: ModelFile, layout: str) -> bool:
    """Whether `layout` gives back the other tool's file, to which the writer must add no key."""
    return layout == "ggml" and STOCK_FILE_KEY in model.metadata


def stock_file_keys(model: ModelFile, layout: str) -> Mapping[str, Any]:
    keys, prefix = model.metadata, STOCK_FILE_KEY + "."
    if is_stock_again(model, layout):
        return {key.removeprefix(prefix): keys[key] for key in keys if key not in (STOCK_FILE_KEY, *WRITER_KEYS)}
    if STOCK_FILE_KEY in keys:
        return keys
    return {prefix + key if key in WRITER_KEYS else key: value for key, value in keys.items()} | {STOCK_FILE_KEY: True}
