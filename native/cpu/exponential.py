"""The engine's e^x. numpy's differs between its builds in a rare last bit, which would change a calibrated file."""

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.binding import whole_library
from mxtile.native.cpu.targets import best_cpu_target


def exponentiate(values: Floats) -> Floats:
    """Works in place on numbers below 88. Those below -87 give 0."""
    flat, library = values.ravel("K"), whole_library(best_cpu_target())
    assert flat.dtype == np.float32 and not flat.flags.owndata
    library.lib.mx_exponentiate(library.ffi.from_buffer("float[]", flat, require_writable=True), values.size)
    return values
