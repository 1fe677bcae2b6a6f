"""The scales of a quantized matrix in a checkpoint: one in all, one for each row, or one for each block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.formats.quant.elements import E8M0
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import BlockFormat
from mxtile.formats.rows import slices
from mxtile.system.errors import MxtileError

USUAL_BLOCK = (128, 128)
E8M0_BIAS = 127


@dataclass(frozen=True)
class ScaleGrid:
    stored: StoredTensor | None
    """None if every scale is 1."""
    matrices: tuple[int, int, int]
    """The experts, rows and columns of the weights."""
    block: tuple[int, int]
    """The rows and columns that share a scale. The last block of each may be partial."""

    @classmethod
    def of(cls, stored: StoredTensor | None, shape: Shape, declared: Sequence[tuple[int, int]]) -> Self:
        experts, rows, columns = matrices = as_matrices(shape)
        if stored is None or math.prod(stored.shape) in (1, experts):
            return cls(stored, matrices, (rows, columns))
        grid = stored.shape[len(shape) - 2 :]
        grid = grid[::2] if grid[1::2] == (1, 1) and len(grid) == 4 else (*grid, 1) if len(grid) == 1 else grid
        if len(grid) == 2 and 0 not in grid and experts * math.prod(grid) == math.prod(stored.shape):
            even = [] if rows % grid[0] or columns % grid[1] else [(rows // grid[0], columns // grid[1])]
            for block in (*declared, USUAL_BLOCK, *even):
                if grid == (-(-rows // block[0]), -(-columns // block[1])):
                    return cls(stored, matrices, block)
        raise MxtileError(
            f"{stored.path}: tensor {stored.name} has shape {list(stored.shape)}, which does not fit weights of shape "
            f"{list(shape)}. Get an intact copy of the checkpoint"
        )

    @property
    def holds_exponents(self) -> bool:
        return self.stored is not None and self.stored.dtype in ("U8", "F8_E8M0")

    @property
    def _counts(self) -> tuple[int, int]:
        """The number of rows and columns in one expert's grid of scales."""
        return -(-self.matrices[1] // self.block[0]), -(-self.matrices[2] // self.block[1])

    def _read(self, first: int, end: int) -> Floats:
        """Reads rows of the grid, numbered consecutively across experts."""
        across = self._counts[1]
        if self.stored is None:
            return np.ones((end - first, 1), np.float32)
        shared = math.prod(self.stored.shape) == 1
        found = self.stored.numbers(0, 1) if shared else self.stored.numbers(first * across, end * across)
        if not (np.isfinite(found) & (found >= 0)).all():
            raise MxtileError(
                f"{self.stored.path}: tensor {self.stored.name} holds a scale that is negative or not finite. "
                "Get an intact copy of the checkpoint"
            )
        return np.resize(found, (end - first, across))

    def expanded(self, start: int, stop: int, run: int) -> Floats:
        """The scale of every `run` consecutive columns, for rows `start` to `stop` of the weights."""
        expert, row = np.divmod(np.arange(start, stop), self.matrices[1])
        down = expert * self._counts[0] + row // self.block[0]
        across = np.arange(0, self.matrices[2], run) // self.block[1]
        grid = self._read(int(down[0]), int(down[-1]) + 1)
        return np.asarray(grid.take(down - down[0], axis=0).take(across, axis=1))

    def common_factors(self, readable: bool) -> Floats | None:
        """Each expert's factor f such that all its scales are f times an E8M0 value; None if an expert has none."""
        experts, (down, across) = self.matrices[0], self._counts
        factors = np.ones(experts, np.float32)
        if self.holds_exponents or not readable:
            return factors if self.holds_exponents or down * across == 1 else None
        if down * across == 1:
            return self._read(0, experts).ravel()
        for expert in range(experts):
            factors[expert] = 2 * np.frexp(self._read(expert * down, expert * down + 1)[0, 0])[0]
            for rows in slices(expert * down, (expert + 1) * down, across):
                mantissas, exponents = np.frexp(self._read(*rows))
                if not factors[expert] or (2 * mantissas != factors[expert]).any() or exponents.min() <= -E8M0_BIAS:
                    return None
        return factors

    def codes(self, start: int, stop: int, format: BlockFormat, factors: Floats) -> Bytes:
        """The format's block scales for these rows: E4M3 as stored, or E8M0 after dividing by the `common_factors`."""
        if format.scale is E8M0:
            own = factors[np.arange(start, stop) // self.matrices[1], None]
            exponents = np.frexp(self.expanded(start, stop, format.block))[1] - np.frexp(own)[1]
            return np.asarray(exponents + E8M0_BIAS, np.uint8).ravel()
        assert self.stored
        codes = self.stored.entries(start * self._counts[1], stop * self._counts[1])
        if codes.max() >= 0x7F:
            self._read(start, stop)  # Raises unless those codes are all negative zeros.
        return codes & np.uint8(0x7F)
