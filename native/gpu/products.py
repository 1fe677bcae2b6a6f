"""Chooses the kernels for a matrix product, and the shape of their launches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mxtile.formats.arrays import Floats
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import C, ffi
from mxtile.native.gpu.launches import FLOAT, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.retiling import device_format, device_layout
from mxtile.native.gpu.targets import product_module
from mxtile.native.program import Weight

BF16 = 2
"""Bytes."""


@dataclass(frozen=True)
class Matrix:
    weight: Weight
    out: Any
    bias: Floats | None = None

    def fields(self, memory: Memory) -> Fields:
        weight = self.weight
        return {
            "weights": memory.weight(weight),
            "scales": memory.floats(weight.scales),
            "bias": memory.floats(self.bias),
            "out": self.out,
            "rows": weight.rows,
        }


@dataclass(frozen=True)
class Product:
    """The struct of that name in arguments.h. Its matrices share a format."""

    source: Fields
    matrices: Sequence[Matrix]
    tokens: int
    finish: int = C.FINISH_STORE
    scale: float = 1.0
    paired: bool = False
    use_of_experts: int = C.EXPERTS_NONE
    routing: Fields = field(default_factory=dict)

    def gated(self) -> list["Product"]:
        """silu(first matrix's result) x the second's."""
        gate, up = self.matrices
        if device_format(gate.weight) is device_format(up.weight):
            return [replace(self, paired=True)]
        return [replace(self, matrices=[gate]), replace(self, matrices=[up], finish=C.FINISH_GATE)]

    @property
    def _weight(self) -> Weight:
        return self.matrices[0].weight

    @property
    def _groups(self) -> int:
        strips = sum(divide_up(matrix.weight.rows, C.TILE_ROWS) for matrix in self.matrices)
        return strips // (1 + self.paired)

    def _repeats(self, use_of_experts: int) -> int:
        return self.routing["top_k"] if self.use_of_experts == use_of_experts else 1

    @property
    def _narrowed_bytes(self) -> int:
        columns: int = divide_up(self._weight.columns, C.TILE_COLUMNS) * C.TILE_COLUMNS
        return self.tokens * self._repeats(C.EXPERTS_FAN_IN) * columns * BF16

    def _fields(self, memory: Memory) -> Fields:
        return vars(self) | {"matrices": [matrix.fields(memory) for matrix in self.matrices], "groups": self._groups}

    def for_one(self, device: Device, memory: Memory) -> Launch | None:
        """None if there are more tokens than one, or if one's activations are too many for shared memory."""
        parts = self._repeats(C.EXPERTS_FAN_IN) * (1 + self.paired)
        if self.tokens > 1 or parts > C.STREAM_MAX_STRIPS:
            return None
        groups = self._groups * self._repeats(C.EXPERTS_FAN_OUT)
        waves = divide_up(groups, device.multiprocessors * (C.STREAM_MAX_STRIPS // parts))
        blocks = min(groups, waves * device.multiprocessors)
        tile_bytes = device_layout(self._weight).body_bytes((C.TILE_ROWS, C.TILE_COLUMNS))
        ring_bytes = max(2, C.STREAM_RING // tile_bytes) * tile_bytes
        sums_bytes = C.TILE_ROWS * FLOAT
        fixed = ffi.sizeof("StreamNotes") + self._narrowed_bytes + divide_up(groups, blocks) * parts * sums_bytes
        # That many warps fill a multiprocessor, so the blocks spread evenly even when they start early.
        most = C.STREAM_WARPS >> (ring_bytes > C.STREAM_RING)
        warps = min(most, (device.shared_limit - fixed) // (ring_bytes + sums_bytes))
        if warps < 1:
            return None
        module, arguments = product_module(device_format(self._weight)), self._fields(memory) | {"groups": groups}
        shared_bytes = fixed + warps * (ring_bytes + sums_bytes)
        return Launch(module, "multiply_one", "Product", arguments, (blocks,), warps * C.WARP, shared_bytes)

    def for_batch(self, device: Device, memory: Memory) -> list[Launch]:
        module = product_module(device_format(self._weight))
        arguments = self._fields(memory) | {"narrowed": memory.zeros("narrowed", self._narrowed_bytes)}
        rows, strips = self.tokens * self._repeats(C.EXPERTS_FAN_IN), self._groups * (1 + self.paired)
        grid = divide_up(self.tokens, C.BATCH_TOKENS), divide_up(strips, C.BATCH_WARPS), self._weight.experts
        # Blocks that start early go where there is room first, even two to a multiprocessor while others stay idle.
        # Where each can have its own, they ask for too much shared memory to share one.
        few = math.prod(grid) <= device.multiprocessors
        shared_bytes = max(C.BATCH_SHARED, device.shared_limit // 2 if few else 0)
        return [
            Launch(module, "narrow", "Product", arguments, (rows,), shared_bytes=C.ROW_THREADS // C.WARP * FLOAT),
            Launch(module, "multiply_batch", "Product", arguments, grid, C.BATCH_WARPS * C.WARP, shared_bytes),
        ]
