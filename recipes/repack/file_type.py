"""`general.file_type`, which names the storage that holds the most weights."""

from collections import Counter
from collections.abc import Iterable

from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.table import GGUF_TYPES

STOCK_FILE_TYPES = {8: 7, 30: 32, 39: 38, 40: 39}
"""File types by tensor type, where llama.cpp numbers the two differently: Q8_0, BF16, MXFP4 and NVFP4."""


def file_type_key(tensors: Iterable[TensorInfo]) -> dict[str, int]:
    """The `general.file_type` entry. Empty if the dominant tensor type is not one that mxtile writes."""
    weights: Counter[int] = Counter()
    for tensor in tensors:
        weights[tensor.layout.gguf_type] += tensor.weights
    main = max(weights, key=weights.__getitem__, default=None)
    return {"general.file_type": STOCK_FILE_TYPES.get(main, main)} if main in GGUF_TYPES else {}
