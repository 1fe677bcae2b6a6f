"""Names for the array types that cross module borders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ids = NDArray[np.int32]
Indices = NDArray[np.intp]
Codes = NDArray[np.unsignedinteger[Any]]
Scales = NDArray[Any]
Blocks = tuple[Codes, Scales]
"""A quantized matrix: a code for each weight [rows, columns], and its codec's scales [rows, blocks]."""
Shape = tuple[int, ...]
"""In numpy's order, the reverse of GGUF's: (columns,), (rows, columns) or (experts, rows, columns)."""
