"""Another tool's GGUF in the `cpu` layout. Its keys stay as they are, so that the way back gives the same bytes."""

from collections.abc import Mapping
from typing import Any

from mxtile.formats.gguf.checksums import stored_checksums
from mxtile.formats.gguf.spec import WRITER_KEYS
from mxtile.formats.model import ModelFile
from mxtile.formats.quant.ggml_types import ForeignFormat

STOCK_FILE_KEY = "mxtile.stock_file"
"""Marks such a file. It is also the prefix of any of the writer's keys that the other tool had copied."""


def keeps_its_keys(model: ModelFile, layout: str) -> bool:
    """Whether the model is such a file, or becomes one in `layout`."""
    has_blocks = any(isinstance(t.format, ForeignFormat) and t.format.has_kernels for t in model.tensors.values())
    return STOCK_FILE_KEY in model.metadata or (layout == "cpu" and has_blocks and not stored_checksums(model))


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
