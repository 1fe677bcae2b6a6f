"""`general.file_type`, which names the storage that holds the most weights."""

from collections import Counter
from collections.abc import Iterable

from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.table import GGUF_TYPES


def file_type_key(tensors: Iterable[TensorInfo]) -> dict[str, int]:
    """The `general.file_type` entry. Empty if the dominant tensor type is not one that mxtile writes."""
    weights: Counter[int] = Counter()
    for tensor in tensors:
        weights[tensor.layout.gguf_type] += tensor.weights
    main = max(weights, key=weights.__getitem__, default=None)
    return {"general.file_type": GGUF_TYPES[main][1].file_type or main} if main in GGUF_TYPES else {}
