"""Rounds floats to Q8_0 without a search, for weights that were quantized before."""

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Codes, Floats
from mxtile.formats.quant.elements import INT8
from mxtile.formats.quant.table import Q8_0

_HALF = np.finfo(np.float16)


def nearest_scales(steps: NDArray[np.floating]) -> NDArray[np.float16]:
    """Rounds scales to F16, but never to infinity or to zero, which would erase a block."""
    return np.asarray(np.clip(steps, float(_HALF.smallest_subnormal), float(_HALF.max)), np.float16)


def round_to_q8(values: Floats) -> tuple[Codes, Codes]:
    """Codes and scales for finite values [rows, columns]. Each block's largest magnitude becomes 127, if F16 allows."""
    blocks = values.reshape(-1, Q8_0.block)
    largest = np.abs(blocks).ravel()
    while len(largest) > len(blocks):  # Far quicker than a maximum along so short an axis.
        largest = np.maximum(largest[0::2], largest[1::2])
    scales = nearest_scales(largest / INT8.largest)
    steps = blocks / scales.astype(np.float32)[:, None]
    codes = np.rint(steps.clip(-INT8.largest, INT8.largest, out=steps), out=steps).astype(np.int8)
    return codes.view(np.uint8).reshape(values.shape), scales.view(np.uint16).reshape(len(values), -1)
