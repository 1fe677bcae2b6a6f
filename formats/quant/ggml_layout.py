"""The `ggml` layout: stock llama.cpp's blocks, row after row, with no header."""

import numpy as np

from mxtile.formats.arrays import Blocks, Bytes, Codes, Scales
from mxtile.formats.quant.layouts import BlockLayout


class Q8Blocks(BlockLayout):
    """An F16 scale, then 32 signed bytes."""

    def pack(self, codes: Codes, scales: Scales) -> Bytes:
        # Records are copied several times as fast as rows of 32 single bytes.
        blocks = np.empty(scales.size, [("scale", "<u2"), ("codes", "V32")])
        blocks["scale"], blocks["codes"] = scales.ravel(), np.ascontiguousarray(codes, np.uint8).ravel().view("V32")
        return blocks.view(np.uint8)

    def unpack(self, body: Bytes, rows: int, columns: int) -> Blocks:
        return body.reshape(-1, self.unit_bytes)[:, 2:].reshape(rows, columns), self.unpack_scales(body, rows, columns)

    def unpack_scales(self, body: Bytes, rows: int, columns: int) -> Scales:
        return body.view("<u2")[:: self.unit_bytes // 2].reshape(rows, -1)


class NibbleBlocks(BlockLayout):
    """A scale byte for each block, then the blocks, each with its first half in the low nibbles of its bytes."""

    @property
    def _blocks(self) -> int:
        return self.unit_bytes - self.unit_columns // 2

    def pack(self, codes: Codes, scales: Scales) -> Bytes:
        units = codes.size // self.unit_columns
        halves = np.ascontiguousarray(codes, np.uint8).view(np.uint64).reshape(units, self._blocks, 2, -1)
        joined = (halves[:, :, 0] | (halves[:, :, 1] << 4)).view(np.uint8)
        return np.concatenate([scales.reshape(units, -1), joined.reshape(units, -1)], axis=1, dtype=np.uint8).ravel()

    def unpack(self, body: Bytes, rows: int, columns: int) -> Blocks:
        units = body.reshape(-1, self.unit_bytes)
        joined = units[:, self._blocks :].copy().view(np.uint64).reshape(len(units), self._blocks, -1)
        codes = np.stack([joined, joined >> 4], axis=2).view(np.uint8) & np.uint8(0x0F)
        return codes.reshape(rows, columns), self.unpack_scales(body, rows, columns)

    def unpack_scales(self, body: Bytes, rows: int, columns: int) -> Scales:
        return body.reshape(-1, self.unit_bytes)[:, : self._blocks].reshape(rows, -1)
