"""Where a file keeps a tensor's weight and input scales. `ModelFile.scales` reads them back."""

from mxtile.formats.arrays import Floats, Shape
from mxtile.formats.model import INPUT_SCALE_SUFFIX, WEIGHT_SCALE_SUFFIX, Tensor, sibling_name
from mxtile.formats.quant.elements import E4M3
from mxtile.formats.quant.layouts import HEADER
from mxtile.formats.quant.table import NVFP4, Format
from mxtile.formats.rows import from_values

UNCALIBRATED = 1.0
"""The input scale of a matrix whose inputs were never measured."""


def input_range(format: Format) -> float:
    """The divisor that turns the largest input into an input scale: NVFP4's range for NVFP4, and otherwise E4M3's."""
    return E4M3.largest * (NVFP4.element.largest if format is NVFP4 else 1)


def sibling_tensors(name: str, weight: Floats | None, inputs: Floats | None = None) -> tuple[Tensor, ...]:
    """The `.scale` and `.input_scale` tensors for `name`. Input scales are left out if none is calibrated."""
    is_calibrated = inputs is not None and (inputs != UNCALIBRATED).any()
    scales = {WEIGHT_SCALE_SUFFIX: weight, INPUT_SCALE_SUFFIX: inputs if is_calibrated else None}
    return tuple(from_values(sibling_name(name, end), values) for end, values in scales.items() if values is not None)


def header_and_siblings(name: str, shape: Shape, weight: Floats, inputs: Floats) -> tuple[bytes, tuple[Tensor, ...]]:
    """The header and scale tensors in the tile and cpu layouts. Dense scales go in the header, experts' in tensors."""
    if len(shape) < 3:
        return HEADER.pack(weight[0], inputs[0]), ()
    return HEADER.pack(1, 1), sibling_tensors(name, weight, inputs)
