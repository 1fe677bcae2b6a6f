"""The constants of the GGUF container, shared by its reader and its writer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

MAGIC = b"GGUF"
VERSION = 3
ARCHITECTURE_KEY = "general.architecture"
DRAFT_LAYERS = "nextn_predict_layers"
"""A key prefixed with the architecture's name: how many of the last blocks form the draft (MTP) head."""
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

FORMAT_VERSION_KEY = "mxtile.format_version"
FORMAT_VERSION = 1
FILE_TYPE_KEY = "general.file_type"
RECIPE_KEY = "mxtile.recipe"
RECIPE_NAME_KEY = "mxtile.recipe_name"
CALIBRATION_KEY = "mxtile.calibration.method"
CALIBRATION_TOKENS_KEY = "mxtile.calibration.tokens"
CHECKSUMS_KEY = "mxtile.checksum.tensors"
LIST_CHECKSUM_KEY = "mxtile.checksum.list"
PART_KEY, PARTS_KEY, ALL_TENSORS_KEY = SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
WRITER_KEYS = (FORMAT_VERSION_KEY, LIST_CHECKSUM_KEY, CHECKSUMS_KEY)
"""The keys with which the writer ends a file's metadata."""

UINT32, FLOAT32, BOOL, STRING, ARRAY = 4, 6, 7, 8, 9
_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"}
NUMBER_TYPES = {code: np.dtype(name) for code, name in _NUMBERS.items()}


def alignment(metadata: Mapping[str, Any]) -> int:
    return int(metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT))


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
