"""Calls stock.c and codebook.c for llama.cpp's types, and says which scales they try."""

from typing import Any

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.layouts import Layout
from mxtile.formats.quant.stock_types import RUN_SCALES, SUPER_BLOCK, StockFormat
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import CpuTarget, best_tool_target
from mxtile.native.library import load
from mxtile.native.packing.binding import convert_layout
from mxtile.native.search.patches import Rounded, Search, Workspace, search_artifact

Try = tuple[float, float]
"""A reach and a shift, as search.h's `MxStock` defines them."""


def _peaks(*spans: tuple[float, float, int]) -> list[Try]:
    return [(reach, 0) for span in spans for reach in np.linspace(*span).tolist()]


def _ranges(least: float, most: float, count: int, shift: float, shifts: int) -> list[Try]:
    across = np.linspace(-shift, shift, shifts).tolist()
    return [(reach, each) for reach in np.linspace(least, most, count).tolist() for each in across]


_IQ4 = _peaks((-148, -108, 12), (100, 135, 8))
TRIES: dict[str, tuple[float, list[Try]]] = {
    "q6_k": (-28, _peaks((-33, -27, 24))),
    "q5_1": (31, _ranges(29.5, 32.2, 12, 0.4, 5)),
    "q5_k": (29.3, _ranges(29.5, 32.2, 8, 0.5, 7)),
    "q5_0": (-16, _peaks((-17.2, -14, 16))),
    "q4_1": (15, _ranges(14.2, 16.5, 8, 0.5, 5)),
    "q4_k": (14.1, _ranges(14.2, 16.5, 8, 0.5, 7)),
    "q4_0": (-8, _peaks((-9.4, -6.8, 12), (6.8, 8, 4))),
    "iq4_nl": (-127, _IQ4),
    "iq4_xs": (-110, _IQ4),
    "q3_k": (-3.5, _peaks((-5, -3, 12), (2.8, 3.8, 4))),
    "q2_k": (3.35, _ranges(2.7, 4.6, 8, 0.5, 7)),
    "iq3_s": (8.9, []),
    "iq3_xxs": (9.2, []),
    "iq2_s": (3.85, []),
    "iq2_xs": (3.85, []),
    "iq2_xxs": (3.85, []),
}
"""Each type's usual reach, and what is tried around it. These gave the least error on normal and on real weights."""


def stock_search_artifact(target: CpuTarget, triple: str | None = None) -> Artifact:
    return search_artifact("K-quant search", ("codebook.c", "stock.c"), target, triple)


class StockSearch(Search):
    format: StockFormat
    scale_dtype, patch_columns = RUN_SCALES, SUPER_BLOCK

    def __init__(self, format: StockFormat, target: CpuTarget | None = None) -> None:
        super().__init__(load(stock_search_artifact(target or best_tool_target())))
        self.format, self.run, levels, (usual, tries) = format, format.run, format.levels, TRIES[format.name]
        assert len(tries) % self._lib.MX_TOGETHER == 0
        reaches, shifts = np.array(tries, np.float32).reshape(-1, 2).T.copy()
        is_uneven = bool((np.diff(levels) != 1).any())
        self._fields = {  # They own the memory that the struct points to.
            "block": format.block,
            "run": format.run,
            "least_factor": format.factors[0],
            "most_factor": format.factors[-1],
            "has_minimum": format.has_minimum,
            "lowest": float(levels[0]),
            "highest": float(levels[-1]),
            "uneven": is_uneven,
            "levels": levels.tolist() if is_uneven else [],
            "usual_reach": usual,
            "tries": len(tries),
            "reaches": self._pointer("float", reaches),
            "shifts": self._pointer("float", shifts),
            "codebook": self._codebook() if format.group > 1 else self._ffi.NULL,
        }
        self._type = self._ffi.new("MxStock *", self._fields)

    def _codebook(self) -> Any:
        entries, group = self.format.entries, self.format.group
        halves, indices = np.unique(entries.reshape(-1, group // 2), axis=0, return_inverse=True)
        assert len(halves) <= self._lib.MX_MAX_HALVES and len(entries) <= self._lib.MX_MAX_ENTRIES
        self._tables = {
            "half_levels": self._pointer("float", halves),
            "entry_halves": self._pointer("int32_t", indices.astype(np.int32)),
            "squares": self._pointer("float", np.square(entries).T.copy()),
        }
        counts = {"group": group, "entries": len(entries), "halves": len(halves), "even_signs": self.format.even_signs}
        return self._ffi.new("MxCodebook *", self._tables | counts)

    def round_patch(self, work: Workspace, across: slice, down: slice) -> None:
        patch, scales = self._patch(work, across, down)
        self._lib.mx_round_stock_patch(self._type, patch, self._corner(scales))

    def pack(self, layout: Layout, rounded: Rounded) -> Bytes:
        body = self.format.pack(rounded.codes.view(np.uint8), rounded.scales)
        return convert_layout(self.format.layouts[0], layout, body, *rounded.codes.shape)
