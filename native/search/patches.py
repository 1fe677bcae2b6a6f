"""What the searches share: rounding a matrix with error feedback, a patch at a time. The calls release the GIL."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Codes, Scales
from mxtile.formats.quant.codec import Codec, Metric
from mxtile.formats.quant.layouts import Layout
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.library import Library, library_artifact

FOLDER = Path(__file__).parent
PATCH = 128
"""Errors are fed forward inside a patch of this many rows by the search, and between patches by matrix products."""
STRIP = 8
"""How many rows are rounded together, with no feedback among them: search.h's MX_STRIP."""
ROW_PADDING = 16
"""Row padding of the working arrays. Without it, a column of a patch would map to a single cache set."""


def search_artifact(name: str, files: Sequence[str], target: CpuTarget, triple: str | None) -> Artifact:
    sources = [FOLDER / file for file in files]
    return library_artifact(f"{target.name} {name}", FOLDER / "search.h", sources, target.cpu, triple=triple)


@dataclass(frozen=True)
class Rounded:
    codes: Codes
    scales: Scales
    vanished: int
    """The number of non-zero blocks that were rounded to all zeros."""
    squared_error: float
    loss: float = 0.0
    """The cost of the errors under the metrics, if they were fed back."""

    @classmethod
    def joined(cls, runs: Sequence["Rounded"]) -> "Rounded":
        """The same rows' runs of columns, side by side."""
        if len(runs) == 1:
            return runs[0]
        codes, scales, vanished, errors, losses = zip(*(vars(run).values() for run in runs), strict=True)
        return cls(np.hstack(codes), np.hstack(scales), sum(vanished), sum(errors), sum(losses))


class Workspace:
    """A matrix that is being rounded with error feedback. search.h's `MxPatch` describes the arrays.

    They are [column][row] in the metrics' orders. `carried` and `offsets` hold only the current patch's columns.
    """

    def __init__(self, search: "Search", inputs: Metric, outputs: Metric) -> None:
        self.inputs, self.outputs, width = inputs, outputs, search.patch_columns
        columns, rows = len(inputs.order), -(-len(outputs.order) // STRIP) * STRIP
        assert outputs.feedback is None or rows == len(outputs.order)
        self.weights, self.errors = np.zeros((2, columns, rows + ROW_PADDING), np.float32)[..., :rows]
        self.carried, self.offsets = np.zeros((2, width, rows + ROW_PADDING), np.float32)[..., :rows]
        self.codes = np.empty((columns, rows + ROW_PADDING), np.uint8)[:, :rows]
        self.scales = np.empty((columns // search.run, rows + ROW_PADDING), search.scale_dtype)[:, :rows]
        self.losses = np.zeros(rows, np.float32)


class Search(ABC):
    """Finds a format's codes and scales. Threads may share an instance."""

    format: Codec
    run: int
    """How many weights share an entry of the scales."""
    scale_dtype: np.dtype[Any]
    patch_columns: int

    def __init__(self, library: Library) -> None:
        self._ffi, self._lib = library.ffi, library.lib

    def _pointer(self, kind: str, array: NDArray[Any]) -> Any:
        return self._ffi.from_buffer(f"{kind}[]", array)

    def _corner(self, array: NDArray[Any]) -> Any:
        return self._ffi.cast("void *", array.ctypes.data)

    def _patch(self, work: Workspace, across: slice, down: slice) -> tuple[Any, Scales]:
        """The `MxPatch`, and its part of the scales."""
        along_row, down_column = work.inputs.feedback, work.outputs.feedback
        columns, rows = work.codes[across, down].shape
        assert columns % self.format.block == rows % STRIP == 0 and columns <= len(work.carried) and rows <= PATCH
        arrays = {
            "weights": work.weights[across, down],
            "column_costs": work.inputs.costs[across],
            "offsets": work.offsets[:, down],
            "errors": work.errors[across, down],
            "carried": work.carried[:, down],
            "losses": work.losses[down],
            "codes": work.codes[across, down],
        }
        patch = self._ffi.new("MxPatch *", {name: self._corner(array) for name, array in arrays.items()})
        patch.columns, patch.rows, patch.stride = columns, rows, work.weights.strides[0] // 4
        if along_row is not None:
            patch.column_feedback, patch.column_stride = self._corner(along_row[across, across]), len(along_row)
        if down_column is not None:
            patch.row_feedback, patch.row_stride = self._corner(down_column[down, down]), len(down_column)
        return patch, work.scales[across.start // self.run : across.stop // self.run, down]

    @abstractmethod
    def round_patch(self, work: Workspace, across: slice, down: slice) -> None:
        """Rounds `patch_columns` columns of some rows, given the feedback from the patches above and to the left."""

    @abstractmethod
    def pack(self, layout: Layout, rounded: Rounded) -> Bytes:
        """The bytes after the header."""
