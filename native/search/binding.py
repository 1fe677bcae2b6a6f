"""Calls search.c and feedback.c for any block format of the table. The calls release the GIL."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Codes, Floats
from mxtile.formats.quant.table import BlockFormat
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import CpuTarget, best_tool_target
from mxtile.native.library import Library, library_artifact, load

FOLDER = Path(__file__).parent
MAX_REACH = 8
"""The most scales to try: an octave of E4M3. Only F16 scales are finer, and their search is not exhaustive."""
STRIP, MAX_PATCH = 8, 256
"""search.h's MX_STRIP and MX_MAX_PATCH."""


def search_artifact(target: CpuTarget, triple: str | None = None) -> Artifact:
    sources = sorted(FOLDER.glob("*.c"))
    return library_artifact(f"{target.name} scale search", FOLDER / "search.h", sources, target.cpu, triple=triple)


@cache
def _library(target: CpuTarget) -> Library:
    return load(search_artifact(target))


@dataclass(frozen=True)
class Rounded:
    codes: Bytes
    scales: Codes
    vanished: int
    """The number of non-zero blocks that were rounded to all zeros."""
    squared_error: float


@dataclass(frozen=True)
class Patch:
    """search.h's `MxPatch`. The arrays are views whose last axis is contiguous."""

    weights: Floats
    column_feedback: Floats
    row_feedback: Floats | None
    column_costs: Floats
    errors: Floats
    carried: Floats
    offsets: Floats
    losses: Floats
    codes: Bytes
    chosen: NDArray[np.uint16]

    def fits(self, block: int) -> bool:
        """Whether each array has all that C reads or writes for these weights, at the distances that C assumes."""
        (columns, rows), stride = self.weights.shape, self.weights.strides[0] // 4
        alike = (self.errors, self.carried, self.offsets, self.codes)
        return (
            all(array.shape == (columns, rows) for array in alike)
            and all(array.strides == (stride * array.itemsize, array.itemsize) for array in (*alike, self.chosen))
            and len(self.chosen) >= columns // block
            and self.chosen.shape[1] == len(self.losses) == rows
            and min(*self.column_feedback.shape, len(self.column_costs)) >= columns
            and (self.row_feedback is None or min(self.row_feedback.shape) >= rows)
        )


class ScaleSearch:
    """Every method takes values whose last axis is a whole number of blocks. Threads may share an instance."""

    def __init__(self, format: BlockFormat, target: CpuTarget | None = None) -> None:
        library = _library(target or best_tool_target())
        self.format, self._ffi, self._lib = format, library.ffi, library.lib
        assert format.block % 8 == 0 and format.block <= self._lib.MX_MAX_BLOCK

        usable = np.isfinite(format.scale.values) & (format.scale.values > 0)
        self.scale_codes = np.flatnonzero(usable).astype(format.scale.dtype)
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
            "reach": min(int(two - one), MAX_REACH),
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
        """Codes [rows, columns] and scales [rows, blocks] for finite values [rows, columns]."""
        chosen, errors = self._search(values, weight_scale)
        codes = np.empty(values.shape, np.uint8)
        arrays = self._pointer("uint16_t", chosen), self._pointer("uint8_t", codes)
        vanished = self._lib.mx_round(*self._blocks(values), weight_scale, *arrays)
        return Rounded(codes, self.scale_codes.take(chosen).reshape(len(values), -1), vanished, float(errors.sum()))

    def round_patch(self, patch: Patch) -> None:
        (columns, rows), stride = patch.weights.shape, patch.weights.strides[0] // 4
        assert columns % self.format.block == rows % STRIP == 0 and max(columns, rows) <= MAX_PATCH
        assert patch.fits(self.format.block), "the kernel would leave an array"
        fields = {"columns": columns, "rows": rows, "stride": stride}
        fields["column_stride"] = patch.column_feedback.strides[0] // 4
        fields["row_stride"] = 0 if patch.row_feedback is None else patch.row_feedback.strides[0] // 4
        for name, array in vars(patch).items():
            if array is not None:
                fields[name] = self._ffi.cast("void *", array.ctypes.data)
        self._lib.mx_round_patch(self._grid, self._ffi.new("MxPatch *", fields))
