"""A matrix product, and its launches for a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mxtile.formats.arrays import Floats
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import C
from mxtile.native.gpu.launches import FLOAT, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.retiling import device_format
from mxtile.native.gpu.targets import Module, product_module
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
    def weight(self) -> Weight:
        return self.matrices[0].weight

    @property
    def module(self) -> Module:
        return product_module(device_format(self.weight))

    @property
    def groups(self) -> int:
        strips = sum(divide_up(matrix.weight.rows, C.TILE_ROWS) for matrix in self.matrices)
        return strips // (1 + self.paired)

    def repeats(self, use_of_experts: int) -> int:
        return self.routing["top_k"] if self.use_of_experts == use_of_experts else 1

    @property
    def narrowed_bytes(self) -> int:
        columns: int = divide_up(self.weight.columns, C.TILE_COLUMNS) * C.TILE_COLUMNS
        return self.tokens * self.repeats(C.EXPERTS_FAN_IN) * columns * BF16

    def fields(self, memory: Memory) -> Fields:
        return vars(self) | {"matrices": [matrix.fields(memory) for matrix in self.matrices], "groups": self.groups}

    def narrowing(self, memory: Memory, few: bool) -> Launch:
        """The launch that rounds a batch's source. The product's own launch takes the same arguments."""
        arguments = self.fields(memory) | {"narrowed": memory.zeros("narrowed", self.narrowed_bytes), "few": few}
        rows, shared_bytes = self.tokens * self.repeats(C.EXPERTS_FAN_IN), C.ROW_THREADS // C.WARP * FLOAT
        return Launch(self.module, "narrow", "Product", arguments, (rows,), shared_bytes=shared_bytes)

    def for_batch(self, device: Device, memory: Memory) -> list[Launch]:
        narrowing, strips = self.narrowing(memory, few=False), self.groups * (1 + self.paired)
        grid = divide_up(self.tokens, C.BATCH_TOKENS), divide_up(strips, C.BATCH_WARPS), self.weight.experts
        # Blocks that start early go where there is room first, even two to a multiprocessor while others stay idle.
        # Where each can have its own, they ask for too much shared memory to share one.
        sparse = math.prod(grid) <= device.multiprocessors
        shared_bytes = max(C.BATCH_SHARED, device.shared_limit // 2 if sparse else 0)
        shape = grid, C.BATCH_WARPS * C.WARP, shared_bytes
        return [narrowing, Launch(self.module, "multiply_batch", "Product", narrowing.arguments, *shape)]
