"""llama.cpp's types that have no codec here, such as the K-quants. The gguf package decodes them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.layouts import Layout


@dataclass(frozen=True)
class ForeignFormat:
    name: str
    layouts: tuple[Layout]
    has_kernels = False

    def decode(self, data: Bytes) -> Floats:
        """The weights in any whole number of blocks."""
        import gguf

        # Decoded as one row, because the package loops in Python over groups of rows.
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data.reshape(1, -1), gguf.GGMLQuantizationType(self.layouts[0].gguf_type))
        return np.asarray(values, np.float32).ravel()


def stock_name(gguf_type: int) -> str | None:
    """llama.cpp's name for a tensor type."""
    import gguf

    return next((known.name for known in gguf.GGMLQuantizationType if known == gguf_type), None)


@cache
def foreign_format(gguf_type: int) -> ForeignFormat | None:
    """The format of a llama.cpp tensor type, or None if the gguf package cannot decode it."""
    import gguf

    if (label := stock_name(gguf_type)) is None:
        return None
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(gguf_type)]
    format = ForeignFormat(label.lower(), (Layout(gguf_type, size, columns),))
    try:
        format.decode(np.zeros(size, np.uint8))  # This also builds an i-quant's tables, before threads share them.
    except NotImplementedError:
        return None
    return format
