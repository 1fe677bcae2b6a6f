"""The types of llama.cpp that mxtile writes: K-quants, i-quants, and Q4_0 to Q5_1.

In all of them, a weight is a level times a scale, plus a minimum in some. A run of 16 or 32 weights shares those two.
In a super-block of 256, they are small whole multiples of two F16 numbers; otherwise they are F16 numbers themselves.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Scales
from mxtile.formats.quant import stock_blocks as blocks
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.ggml_types import ForeignFormat, codebook_entries, stock_layouts
from mxtile.formats.quant.layouts import Layout

SUPER_BLOCK = 256
LARGEST_HALF = float(np.finfo(np.float16).max)
RUN_SCALES = np.dtype([("halves", np.float32, 2), ("factors", np.float32, 2)])
"""What the search finds for a run: its block's F16 scale and minimum, and its own multiples of those."""


class StockFormat(ForeignFormat, Codec):
    nesting = (SUPER_BLOCK, 32, 16, 8)

    def __init__(
        self,
        name: str,
        layout: Layout,
        fields: Callable[[blocks.Parts], blocks.Fields],
        levels: Sequence[float],
        noise: float,
        *,
        run: int = 32,
        factors: range = range(1, 2),
        has_minimum: bool = False,
        group: int = 1,
        even_signs: bool = False,
    ) -> None:
        """With a `group`, that many weights share an entry of a codebook, and `levels` are the magnitudes in it.

        `even_signs` means that an even number of each 8 weights are negative.
        """
        super().__init__(name, stock_layouts(name, layout))
        self._fields, self.levels, self.noise, self.block = (
            fields,
            np.array(levels, np.float32),
            noise,
            layout.unit_columns,
        )
        self.run, self.factors, self.has_minimum, self.group, self.even_signs = (
            run,
            factors,
            has_minimum,
            group,
            even_signs,
        )
        self.largest = LARGEST_HALF * factors[-1] * (1 if has_minimum else levels[-1])

    @property
    def entries(self) -> Floats:
        """The codebook's magnitudes, [entry, weight]."""
        return self.levels[codebook_entries(self.name)]

    def pack(self, codes: Bytes, scales: Scales) -> Bytes:
        """Stock blocks, from codes [rows, columns] and `RUN_SCALES` [rows, runs]."""
        runs = scales.reshape(-1, self.block // self.run)
        halves, factors = runs["halves"][:, 0].T.astype(np.float16), runs["factors"].astype(np.int8).transpose(2, 0, 1)
        fields = self._fields(blocks.Parts(codes.reshape(-1, self.block), *halves, *factors))
        return np.hstack(
            [np.ascontiguousarray(field).reshape(len(runs), -1).view(np.uint8) for field in fields]
        ).ravel()

    @cached_property
    def _half_places(self) -> Bytes:
        """Which 16-bit words of a block are F16 numbers."""
        scales = np.zeros((1, self.block // self.run), RUN_SCALES)
        without = self.pack(codes := np.zeros((1, self.block), np.uint8), scales)
        scales["halves"] = 1
        return np.asarray(self.pack(codes, scales).view(np.uint16) != without.view(np.uint16))

    def damage(self, body: Bytes) -> str | None:
        """Describes any number in these stock blocks that no quantizer writes."""
        halves = body.view(np.float16).reshape(-1, len(self._half_places))[:, self._half_places]
        return None if np.isfinite(halves).all() else "has a block scale that is NaN or infinite"


def _block(gguf_type: int, size: int, file_type: int) -> Layout:
    return Layout(gguf_type, size, 32, file_type=file_type)


def _super_block(gguf_type: int, size: int, file_type: int) -> Layout:
    return Layout(gguf_type, size, SUPER_BLOCK, file_type=file_type)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ3_XXS, _IQ2 = (1, 3, 5, 7, 9, 11, 13, 15.5), (1, 3.125, 5.375)
_ODD, _SIGNED = range(1, 32, 2), range(-32, 32)

STOCK_FORMATS = {
    format.name: format
    for format in (
        StockFormat(
            "q6_k", _super_block(14, 210, 18), blocks.q6_k, range(-32, 32), 0.00027, run=16, factors=range(-128, 128)
        ),
        StockFormat("q5_1", _block(7, 24, 9), blocks.q5_1, range(32), 0.0011, has_minimum=True),
        StockFormat(
            "q5_k", _super_block(13, 176, 17), blocks.q5_k, range(32), 0.0012, factors=range(64), has_minimum=True
        ),
        StockFormat("q5_0", _block(6, 22, 8), blocks.q5_0, range(-16, 16), 0.0016),
        StockFormat("q4_1", _block(3, 20, 3), blocks.q4_1, range(16), 0.0048, has_minimum=True),
        StockFormat(
            "q4_k", _super_block(12, 144, 15), blocks.q4_k, range(16), 0.0049, factors=range(64), has_minimum=True
        ),
        StockFormat("q4_0", _block(2, 18, 2), blocks.q4_0, range(-8, 8), 0.0065),
        StockFormat("iq4_nl", _block(20, 18, 25), blocks.q4_0, _IQ4, 0.0054),
        StockFormat("iq4_xs", _super_block(23, 136, 30), blocks.iq4_xs, _IQ4, 0.0055, factors=_SIGNED),
        StockFormat("q3_k", _super_block(11, 110, 12), blocks.q3_k, range(-4, 4), 0.021, run=16, factors=_SIGNED),
        StockFormat("iq3_s", _super_block(21, 110, 26), blocks.iq3_s, range(1, 16, 2), 0.017, factors=_ODD, group=4),
        StockFormat(
            "iq3_xxs", _super_block(18, 98, 23), blocks.iq3_xxs, _IQ3_XXS, 0.032, factors=_ODD, group=4, even_signs=True
        ),
        StockFormat(
            "q2_k", _super_block(10, 84, 10), blocks.q2_k, range(4), 0.068, run=16, factors=range(16), has_minimum=True
        ),
        StockFormat("iq2_s", _super_block(22, 82, 29), blocks.iq2_s, _IQ2, 0.058, run=16, factors=_ODD, group=8),
        StockFormat(
            "iq2_xs",
            _super_block(17, 74, 20),
            blocks.iq2_xs,
            _IQ2,
            0.082,
            run=16,
            factors=_ODD,
            group=8,
            even_signs=True,
        ),
        StockFormat(
            "iq2_xxs", _super_block(16, 66, 19), blocks.iq2_xxs, _IQ2, 0.11, factors=_ODD, group=8, even_signs=True
        ),
    )
}
