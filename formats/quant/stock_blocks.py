"""The bytes of llama.cpp's blocks. Each function gives the fields of one type's blocks, in order."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes

Fields = list[NDArray[Any]]


class Parts(NamedTuple):
    """What the search has found, with a row for each block."""

    codes: Bytes
    """Each weight's level, counted from the lowest. With a codebook, the top bit is the weight's sign instead, and the
    other bits of a group's first two bytes are the index of its entry."""
    scale: NDArray[np.float16]
    minimum: NDArray[np.float16]
    factors: NDArray[np.int8]
    """For each run of a super-block, the multiple of `scale` that it has."""
    minimum_factors: NDArray[np.int8]


def _bits(values: NDArray[Any], lowest: int, count: int, run: int) -> Bytes:
    """`count` bits of each value, from bit `lowest`. Successive runs of `run` values fill a run of bytes upwards."""
    runs = ((values >> lowest).astype(np.uint8) & (1 << count) - 1).reshape(len(values), -1, 8 // count, run)
    packed: Bytes = runs[:, :, 0].copy()
    for place in range(1, 8 // count):
        packed |= runs[:, :, place] << place * count
    return packed


def _six_bit_factors(parts: Parts) -> Fields:
    """The first four runs' numbers have a byte each. The others' are split between its top bits and a nibble."""
    both = parts.factors.view(np.uint8), parts.minimum_factors.view(np.uint8)
    return [*(each[:, :4] | each[:, 4:] >> 4 << 6 for each in both), both[0][:, 4:] & 15 | both[1][:, 4:] << 4]


def _indices(parts: Parts, group: int) -> NDArray[np.uint16]:
    low, high = ((parts.codes[:, at::group] & 127).astype(np.uint16) for at in (0, 1))
    return np.asarray(low | high << 7)


def _signs(parts: Parts) -> Bytes:
    return np.packbits(parts.codes >> 7, axis=1, bitorder="little")


def _signs_and_factors(parts: Parts) -> NDArray[np.uint32]:
    """A word for each run: four times 7 signs, whose eighth follows from parity, and then half of the odd factor."""
    signs = (_signs(parts) & 127).astype(np.uint32).reshape(len(parts.codes), -1, 4)
    words = np.bitwise_or.reduce(signs << np.arange(0, 28, 7, dtype=np.uint32), axis=2)
    return np.asarray(words | parts.factors.astype(np.uint32) >> 1 << 28)


def q4_0(parts: Parts) -> Fields:
    return [parts.scale, _bits(parts.codes, 0, 4, 16)]


def q4_1(parts: Parts) -> Fields:
    return [parts.scale, parts.minimum, _bits(parts.codes, 0, 4, 16)]


def q5_0(parts: Parts) -> Fields:
    return [parts.scale, _bits(parts.codes, 4, 1, 1), _bits(parts.codes, 0, 4, 16)]


def q5_1(parts: Parts) -> Fields:
    return [parts.scale, parts.minimum, _bits(parts.codes, 4, 1, 1), _bits(parts.codes, 0, 4, 16)]


def q2_k(parts: Parts) -> Fields:
    return [parts.factors | parts.minimum_factors << 4, _bits(parts.codes, 0, 2, 32), parts.scale, parts.minimum]


def q3_k(parts: Parts) -> Fields:
    codes, factors = parts.codes, parts.factors + 32
    return [
        _bits(codes, 2, 1, 32),
        _bits(codes, 0, 2, 32),
        _bits(factors, 0, 4, 8),
        _bits(factors, 4, 2, 4),
        parts.scale,
    ]


def q4_k(parts: Parts) -> Fields:
    return [parts.scale, parts.minimum, *_six_bit_factors(parts), _bits(parts.codes, 0, 4, 32)]


def q5_k(parts: Parts) -> Fields:
    codes = _bits(parts.codes, 4, 1, 32), _bits(parts.codes, 0, 4, 32)
    return [parts.scale, parts.minimum, *_six_bit_factors(parts), *codes]


def q6_k(parts: Parts) -> Fields:
    return [_bits(parts.codes, 0, 4, 64), _bits(parts.codes, 4, 2, 32), parts.factors, parts.scale]


def iq4_xs(parts: Parts) -> Fields:
    factors = parts.factors + 32
    return [parts.scale, _bits(factors, 4, 2, 1), _bits(factors, 0, 4, 1), _bits(parts.codes, 0, 4, 16)]


def iq3_s(parts: Parts) -> Fields:
    indices = _indices(parts, 4)
    return [
        parts.scale,
        indices.astype(np.uint8),
        _bits(indices, 8, 1, 1),
        _signs(parts),
        _bits(parts.factors, 1, 4, 1),
    ]


def iq3_xxs(parts: Parts) -> Fields:
    return [parts.scale, _indices(parts, 4).astype(np.uint8), _signs_and_factors(parts)]


def iq2_s(parts: Parts) -> Fields:
    indices = _indices(parts, 8)
    return [
        parts.scale,
        indices.astype(np.uint8),
        _signs(parts),
        _bits(indices, 8, 2, 1),
        _bits(parts.factors, 1, 4, 1),
    ]


def iq2_xs(parts: Parts) -> Fields:
    return [parts.scale, _indices(parts, 8) | _signs(parts).astype(np.uint16) << 9, _bits(parts.factors, 1, 4, 1)]


def iq2_xxs(parts: Parts) -> Fields:
    indices = _indices(parts, 8).astype(np.uint8).view(np.uint32)
    return [parts.scale, np.stack([indices, _signs_and_factors(parts)], axis=2)]
