"""The small number types that codes and block scales are written in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mxtile.formats.arrays import Codes, Floats


@dataclass(frozen=True)
class Element:
    """A number type with few enough codes to list every value."""

    name: str
    bits: int
    _tabulate: Callable[[], ArrayLike]

    @cached_property
    def values(self) -> Floats:
        """The value of each code; NaN for the codes that must never be written."""
        return np.asarray(self._tabulate(), np.float32)

    @cached_property
    def largest(self) -> float:
        return float(self.values[np.isfinite(self.values)].max())

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger[Any]]:
        """The type of an array that holds one code per entry."""
        return np.dtype(np.uint8 if self.bits <= 8 else np.uint16)

    def decode(self, codes: Codes) -> Floats:
        return self.values[codes]

    def encode(self, values: ArrayLike) -> Codes:
        """The nearest codes. A tie goes to the even code, and a value past the range to its end."""
        wanted = np.asarray(values, np.float64)
        finite = np.flatnonzero(np.isfinite(self.values))
        # -0 sorts before +0, so that a small value keeps its sign.
        codes = finite[np.lexsort((~np.signbit(self.values[finite]), self.values[finite]))]
        ladder = self.values[codes].astype(np.float64)
        borders = (ladder[:-1] + ladder[1:]) / 2
        below = codes[np.searchsorted(borders, wanted, "left")]
        above = codes[np.searchsorted(borders, wanted, "right")]
        take_below = np.where(wanted == 0, np.signbit(wanted), below % 2 == 0)
        return np.where(take_below, below, above).astype(self.dtype)


def _minifloat(exponent_bits: int, mantissa_bits: int, *, last_is_nan: bool = False) -> ArrayLike:
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    magnitude = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if last_is_nan:
        magnitude[-1] = np.nan
    return np.concatenate([magnitude, -magnitude])


E2M1 = Element("E2M1", 4, lambda: _minifloat(2, 1))
E2M3 = Element("E2M3", 6, lambda: _minifloat(2, 3))
E4M3 = Element("E4M3", 8, lambda: _minifloat(4, 3, last_is_nan=True))
E5M2 = Element("E5M2", 8, lambda: (np.arange(256, dtype=np.uint16) << 8).view(np.float16))
E8M0 = Element("E8M0", 8, lambda: np.append(2.0 ** np.arange(-127, 128), np.nan))
INT8 = Element("INT8", 8, lambda: np.arange(256, dtype=np.uint8).view(np.int8))
HALF = Element("F16", 16, lambda: np.arange(1 << 16, dtype=np.uint16).view(np.float16))
