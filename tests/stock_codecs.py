"""Three of llama.cpp's types as codecs, to show that the source has room for them without knowing them."""

import gguf
import numpy as np

from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.layouts import BlockLayout
from mxtile.formats.quant.table import FORMATS, GGUF_TYPES

LARGEST_HALF = float(np.finfo(np.float16).max)


def register(monkeypatch, codec):
    """Stands for the codec's entry in the table."""
    monkeypatch.setitem(FORMATS, codec.name, codec)
    for layout in codec.layouts:
        monkeypatch.setitem(GGUF_TYPES, layout.gguf_type, (codec, layout))


def halves(values):
    return np.clip(values, -LARGEST_HALF, LARGEST_HALF).astype("<f2")


def ratio(above, below):
    """0 where the divisor is."""
    return above / np.where(below == 0, np.inf, below.astype(np.float32))


def as_bytes(array):
    """[n, ...] as [n, bytes]."""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)


def join_runs(codes, run):
    """Each two runs of 4-bit codes in the low and the high nibbles of one."""
    pairs = codes.reshape(len(codes), -1, 2, run)
    return as_bytes(pairs[:, :, 0] | pairs[:, :, 1] << 4)


def split_runs(joined, run):
    runs = joined.reshape(len(joined), -1, run)
    return as_bytes(np.stack([runs & 15, runs >> 4], axis=2))


class Q4KBlocks(BlockLayout):
    """Two F16 factors, eight scales and eight minimums of 6 bits in 12 bytes, and 128 bytes of codes."""

    def pack(self, codes, scales):
        scales = scales.ravel()
        steps, minimums = scales["steps"], scales["minimums"]
        sixes = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (steps, minimums)]
        nibbles = steps[:, 4:] & 15 | minimums[:, 4:] << 4
        return np.hstack([as_bytes(scales["factors"]), *sixes, nibbles, join_runs(codes.reshape(-1, 256), 32)]).ravel()

    def unpack(self, body, rows, columns):
        blocks = body.reshape(-1, self.unit_bytes)
        scales, nibbles = np.empty(len(blocks), Q4K.scale_dtype), blocks[:, 12:16]
        scales["factors"] = blocks[:, :4].copy().view("<f2")
        for name, sixes, low in (("steps", blocks[:, 4:8], nibbles & 15), ("minimums", blocks[:, 8:12], nibbles >> 4)):
            scales[name] = np.hstack([sixes & 63, low | sixes >> 6 << 4])
        return split_runs(blocks[:, 16:], 32).reshape(rows, columns), scales.reshape(rows, -1)


class Q4K(Codec):
    """A super-block of eight blocks, each with a step and a minimum: weight = step x code - minimum."""

    name, block, bits, largest = "q4_k", 256, 4, 63 * LARGEST_HALF
    layouts = (Q4KBlocks(12, 144, 256, file_type=15),)
    scale_dtype = np.dtype([("factors", "<f2", 2), ("steps", "u1", 8), ("minimums", "u1", 8)])

    def _lines(self, scales):
        factors = scales["factors"].astype(np.float32)
        return factors[..., :1] * scales["steps"], factors[..., 1:] * scales["minimums"]

    def decode(self, codes, scales):
        steps, minimums = self._lines(scales)
        return (steps[..., None] * codes.reshape(*steps.shape, 32) - minimums[..., None]).reshape(codes.shape)

    def candidate_scales(self, values, importance):
        blocks, shrinking = values.reshape(-1, 8, 32), np.float32([1, 0.93, 0.86])[:, None, None]
        minimums = -blocks.min(axis=2).clip(max=0) * shrinking
        steps = (blocks.max(axis=2).clip(min=0) * shrinking + minimums) / 15
        scales = np.empty(steps.shape[:2], self.scale_dtype)
        for index, (name, wanted) in enumerate({"steps": steps, "minimums": minimums}.items()):
            scales["factors"][..., index] = factor = halves(wanted.max(axis=2) / 63)
            scales[name] = np.rint(ratio(wanted, factor[..., None])).clip(0, 63)
        return scales

    def nearest(self, values, scales, columns, importance):
        steps, minimums = (each[..., columns // 32] for each in self._lines(scales))
        codes = np.rint(ratio(values + minimums, steps)).clip(0, 15)
        return codes.astype(np.uint8), steps * codes - minimums


class Iq4NlBlocks(BlockLayout):
    def pack(self, codes, scales):
        return np.hstack([as_bytes(scales.ravel()), join_runs(codes.reshape(-1, 32), 16)]).ravel()

    def unpack(self, body, rows, columns):
        blocks = body.reshape(-1, self.unit_bytes)
        return split_runs(blocks[:, 2:], 16).reshape(rows, columns), blocks[:, :2].copy().view("<f2").reshape(rows, -1)


class Iq4NlPlanes(BlockLayout):
    """A layout for CPUs, as kernels might want it: our header, then the blocks of 16 rows, byte by byte."""

    name, header_bytes, unit_rows = "cpu", 32, 16
    stock = Iq4NlBlocks(20, 18, 32, file_type=25)

    def pack(self, codes, scales):
        stored = self.stock.pack(codes, scales).reshape(len(codes), -1)
        stored = np.pad(stored, ((0, -len(codes) % 16), (0, 0)))
        return stored.reshape(-1, 16, stored.shape[1]).swapaxes(1, 2).ravel()

    def unpack(self, body, rows, columns):
        width = self.stock.body_bytes((columns,))
        return self.stock.unpack(body.reshape(-1, width, 16).swapaxes(1, 2).ravel()[: rows * width], rows, columns)


class Iq4Nl(Codec):
    """A codebook of 16 numbers with no zero among them, times a scale of either sign."""

    name, block, bits, largest = "iq4_nl", 32, 4, 127 * LARGEST_HALF
    layouts = (Iq4NlPlanes(2020, 16 * 18, 32), Iq4NlPlanes.stock)
    scale_dtype = np.dtype("<f2")
    codebook = np.float32(gguf.quants.IQ4_NL.kvalues)

    def decode(self, codes, scales):
        return (self.codebook[codes].reshape(*scales.shape, 32) * scales[..., None]).reshape(codes.shape)

    def candidate_scales(self, values, importance):
        peaks = np.take_along_axis(values, np.abs(values).argmax(axis=1)[:, None], axis=1).T
        return halves(peaks / np.float32([-140, -127, -115, 113, 125])[:, None])

    def nearest(self, values, scales, columns, importance):
        codes = np.searchsorted((self.codebook[1:] + self.codebook[:-1]) / 2, ratio(values, scales[..., None]))
        return codes.astype(np.uint8), self.codebook[codes] * scales[..., None]


class Iq3SBlocks(BlockLayout):
    """An F16 factor, the low bytes of 64 indices, their ninth bits, 256 signs, and eight scales of 4 bits."""

    def pack(self, codes, scales):
        groups, scales = codes.reshape(-1, 64, 4), scales.ravel()
        bits = (np.packbits(part, axis=1, bitorder="little") for part in (groups[..., 1], Iq3S.signs(groups)))
        return np.hstack([as_bytes(scales["factor"]), groups[..., 0], *bits, join_runs(scales["steps"], 1)]).ravel()

    def unpack(self, body, rows, columns):
        blocks = body.reshape(-1, self.unit_bytes)
        scales = np.empty(len(blocks), Iq3S.scale_dtype)
        scales["factor"], scales["steps"] = blocks[:, :2].copy().view("<f2")[:, 0], split_runs(blocks[:, 106:], 1)
        ninth, signs = np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little"), split_runs(blocks[:, 74:106], 1)
        codes = np.stack([blocks[:, 2:66], ninth, signs, np.zeros_like(signs)], axis=2)
        return codes.reshape(rows, columns), scales.reshape(rows, -1)


class Iq3S(Codec):
    """A codebook of 512 groups of four magnitudes. A group's bytes of code hold its index in two, then its signs."""

    name, block, group, bits, largest = "iq3_s", 256, 4, 3.25, 15 * 31 * LARGEST_HALF
    layouts = (Iq3SBlocks(21, 110, 256, file_type=26),)
    scale_dtype = np.dtype([("factor", "<f2"), ("steps", "u1", 8)])

    def __init__(self):
        gguf.quants.IQ3_S.init_grid()
        self.codebook = gguf.quants.IQ3_S.grid.reshape(512, 4)

    @staticmethod
    def signs(groups):
        return np.unpackbits(groups[..., 2:3], axis=-1, count=4, bitorder="little").reshape(len(groups), -1)

    def _steps(self, scales):
        return scales["factor"][..., None] * (1 + 2 * scales["steps"].astype(np.float32))

    def decode(self, codes, scales):
        groups, steps = codes.reshape(len(codes), -1, 4), self._steps(scales)
        magnitudes = self.codebook[groups[..., 0] + 256 * groups[..., 1].astype(int)].reshape(*steps.shape, 32)
        return np.where(self.signs(groups), np.float32(-1), 1) * (steps[..., None] * magnitudes).reshape(codes.shape)

    def candidate_scales(self, values, importance):
        wanted = np.abs(values).reshape(-1, 8, 32).max(axis=2) / np.float32([15, 17])[:, None, None]
        scales = np.empty(wanted.shape[:2], self.scale_dtype)
        scales["factor"] = factor = halves(wanted.max(axis=2) / 31)
        scales["steps"] = np.rint((ratio(wanted, factor[..., None]) - 1) / 2).clip(0, 15)
        return scales

    def nearest(self, values, scales, columns, importance):
        groups, weights = values.reshape(*scales.shape, -1, 4), importance.reshape(-1, 4)
        steps = self._steps(scales)[..., columns[::4] // 32, None]
        pull = (ratio(np.abs(groups), steps) * weights).reshape(-1, 4) @ self.codebook.T
        indices = (weights @ self.codebook.T**2 / 2 - pull.reshape(*groups.shape[:-1], -1)).argmin(axis=-1)
        signs = np.packbits(groups < 0, axis=-1, bitorder="little")[..., 0]
        codes = np.stack([indices % 256, indices // 256, signs, np.zeros_like(signs)], axis=-1).astype(np.uint8)
        return codes.reshape(values.shape), np.copysign(steps * self.codebook[indices], groups).reshape(values.shape)


CODECS = Q4K(), Iq4Nl(), Iq3S()
