"""Calls search.c and feedback.c for any `BlockFormat`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.layouts import Layout
from mxtile.formats.quant.table import BlockFormat
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import CpuTarget, best_tool_target
from mxtile.native.library import load
from mxtile.native.packing.binding import pack
from mxtile.native.search.patches import PATCH, Rounded, Search, Workspace, search_artifact

MAX_TRIES = 8
"""The most scales to try: an octave of E4M3. Only F16 scales are finer, and their search is not exhaustive."""


def scale_search_artifact(target: CpuTarget, triple: str | None = None) -> Artifact:
    return search_artifact("scale search", ("search.c", "feedback.c"), target, triple)


class ScaleSearch(Search):
    """Every method takes values whose last axis is a whole number of blocks."""

    format: BlockFormat
    scale_dtype, patch_columns = np.dtype(np.uint16), PATCH

    def __init__(self, format: BlockFormat, target: CpuTarget | None = None) -> None:
        super().__init__(load(scale_search_artifact(target or best_tool_target())))
        self.format, self.run = format, format.block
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
        """Rounds finite values [rows, columns] without feedback."""
        chosen, errors = self._search(values, weight_scale)
        codes = np.empty(values.shape, np.uint8)
        arrays = self._pointer("uint16_t", chosen), self._pointer("uint8_t", codes)
        vanished = self._lib.mx_round(*self._blocks(values), weight_scale, *arrays)
        return Rounded(codes, self._scale_codes.take(chosen).reshape(len(values), -1), vanished, float(errors.sum()))

    def round_patch(self, work: Workspace, across: slice, down: slice) -> None:
        patch, chosen = self._patch(work, across, down)
        self._lib.mx_round_patch(self._grid, patch, self._corner(chosen))
        chosen[:] = self._scale_codes.take(chosen)

    def pack(self, layout: Layout, rounded: Rounded) -> Bytes:
        return pack(layout, rounded.codes, rounded.scales)
