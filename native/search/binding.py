"""Calls search.c and feedback.c for any `BlockFormat`. The calls release the GIL."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.table import BlockFormat
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import CpuTarget, best_tool_target
from mxtile.native.library import Library, library_artifact, load
from mxtile.native.search.generic import STRIP, Rounded, Search, Workspace

FOLDER = Path(__file__).parent
MAX_TRIES = 8
"""The most scales to try: an octave of E4M3. Only F16 scales are finer, and their search is not exhaustive."""
PATCH = 128
"""Errors are fed forward inside a square of this size by the search, and between squares by matrix products."""
_NO_FEEDBACK = np.zeros((PATCH, PATCH), np.float32)


def search_artifact(target: CpuTarget, triple: str | None = None) -> Artifact:
    sources = sorted(FOLDER.glob("*.c"))
    return library_artifact(f"{target.name} scale search", FOLDER / "search.h", sources, target.cpu, triple=triple)


@cache
def _library(target: CpuTarget) -> Library:
    return load(search_artifact(target))


class ScaleSearch(Search):
    """Every method takes values whose last axis is a whole number of blocks. Threads may share an instance."""

    format: BlockFormat

    def __init__(self, format: BlockFormat, target: CpuTarget | None = None) -> None:
        library = _library(target or best_tool_target())
        self.format, self.patch_columns, self._ffi, self._lib = format, PATCH, library.ffi, library.lib
        assert format.block % 8 == 0 and format.block <= self._lib.MX_MAX_BLOCK

        usable = np.isfinite(format.scale.values) & (format.scale.values > 0)
        self._scale_codes = np.flatnonzero(usable).astype(format.scale.dtype)
        """The code of each scale that the C functions choose by index."""
        self._scales = format.scale.values[usable]
        sign_bit = 1 << (format.element.bits - 1)
        magnitudes = format.element.values[:sign_bit]
        # Subnormals and the first binade share one step, so the evenly spaced codes are two mantissas' worth.
        evenly_spaced = int((magnitudes == np.arange(sign_bit) * magnitudes[1]).sum())
        one, two = np.searchsorted(self._scales, (1, 2))
        fields = {
            "block": format.block,
            "mantissa_bits": evenly_spaced.bit_length() - 2,
            "smallest_normal": float(magnitudes[evenly_spaced // 2]),
            "largest": format.element.largest,
            "sign_bit": sign_bit if format.element.values[sign_bit] == 0 else 0,
            "scales": self._pointer("float", self._scales),
            "scale_count": len(self._scales),
            "tries": min(int(two - one), MAX_TRIES),
            "zero_scale": int(one),
        }
        self._grid = self._ffi.new("MxGrid *", fields)

    def _pointer(self, kind: str, array: NDArray[Any]) -> Any:
        return self._ffi.from_buffer(f"{kind}[]", array)

    def _blocks(self, values: Floats) -> tuple[Any, Any, int]:
        """The arguments that every function starts with."""
        blocks = np.ascontiguousarray(values, np.float32).reshape(-1, self.format.block)
        return self._grid, self._pointer("float", blocks), len(blocks)

    def _search(self, values: Floats, weight_scale: float) -> tuple[NDArray[np.uint16], NDArray[np.float64]]:
        count = values.size // self.format.block
        chosen, errors = np.empty(count, np.uint16), np.empty(count, np.float64)
        results = self._pointer("uint16_t", chosen), self._pointer("double", errors)
        self._lib.mx_search_scales(*self._blocks(values), weight_scale, *results)
        return chosen, errors

    def maxima(self, values: Floats) -> Floats:
        """Each block's largest magnitude, or NaN."""
        maxima = np.empty(values.size // self.format.block, np.float32)
        self._lib.mx_block_maxima(*self._blocks(values), self._pointer("float", maxima))
        return maxima

    def errors(self, values: Floats, weight_scale: float) -> NDArray[np.float64]:
        """Each block's squared error under its best scale."""
        return self._search(values, weight_scale)[1]

    def round(self, values: Floats, weight_scale: float) -> Rounded:
        chosen, errors = self._search(values, weight_scale)
        codes = np.empty(values.shape, np.uint8)
        arrays = self._pointer("uint16_t", chosen), self._pointer("uint8_t", codes)
        vanished = self._lib.mx_round(*self._blocks(values), weight_scale, *arrays)
        return Rounded(codes, self._scale_codes.take(chosen).reshape(len(values), -1), vanished, float(errors.sum()))

    def round_patch(self, work: Workspace, across: slice, down: slice) -> None:
        along_row, down_column, block = work.inputs.feedback, work.outputs.feedback, self.format.block
        chosen = work.scales[across.start // block : across.stop // block, down]
        columns, rows = work.codes[across, down].shape
        assert columns % block == rows % STRIP == 0 and max(columns, rows) <= min(PATCH, len(work.carried))
        arrays = {
            "weights": work.weights[across, down],
            "column_feedback": _NO_FEEDBACK if along_row is None else along_row[across, across],
            "row_feedback": _NO_FEEDBACK if down_column is None else down_column[down, down],
            "column_costs": work.inputs.costs[across],
            "offsets": work.offsets[:, down],
            "errors": work.errors[across, down],
            "carried": work.carried[:, down],
            "losses": work.losses[down],
            "codes": work.codes[across, down],
            "chosen": chosen,
        }
        pointers = {name: self._ffi.cast("void *", array.ctypes.data) for name, array in arrays.items()}
        patch = self._ffi.new("MxPatch *", pointers)
        patch.columns, patch.rows, patch.stride = columns, rows, work.weights.strides[0] // 4
        patch.column_stride = arrays["column_feedback"].strides[0] // 4
        patch.row_stride = 0 if down_column is None else down_column.strides[0] // 4
        self._lib.mx_round_patch(self._grid, patch)
        chosen[:] = self._scale_codes.take(chosen)
