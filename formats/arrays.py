"""Names for the array types that cross module borders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ids = NDArray[np.int32]
Codes = NDArray[np.unsignedinteger[Any]]
Shape = tuple[int, ...]
"""In numpy's order, the reverse of GGUF's: (columns,), (rows, columns) or (experts, rows, columns)."""
