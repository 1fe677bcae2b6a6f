"""The launches that stream one product's weights past a few tokens: up to 16 on NVIDIA, and one on AMD."""

from dataclasses import dataclass
from functools import cached_property

from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.launches import FLOAT, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.products import Product

FEWEST_SLOTS = 2
RDNA_BLOCKS = 2
"""Blocks per multiprocessor on AMD. Without ring buffers, only the number of waves keeps loads in flight."""
FEW_MAX_STRIPS = 32
"""The most 16-row strips per block of `multiply_few`, which keeps partial sums for each token."""
SUMS_BYTES = C.TILE_ROWS * FLOAT
NEIGHBOUR_BYTES = C.SPLIT_SHARED + 1024
"""The shared memory that is left for a block of a kernel that overlaps, with what the driver adds to each block."""


@dataclass(frozen=True)
class Stream:
    """arguments.h's `Stream`, and the shape of its launch."""

    device: Device
    product: Product

    @property
    def _has_rings(self) -> bool:
        return not self.device.target.rdna

    @property
    def _activations(self) -> str:
        return self.product.arithmetic.of_one(self.product.format)

    @cached_property
    def _blocks(self) -> int:
        """One block for each multiprocessor, or several waves of them if a block cannot take that many strips."""
        room = self.device.multiprocessors * (1 if self._has_rings else RDNA_BLOCKS)
        groups = max((FEW_MAX_STRIPS if self._has_rings else C.STREAM_MAX_STRIPS) // self.product.parts, 1)
        return min(self.product.all_groups, room * divide_up(self.product.all_groups, room * groups))

    @cached_property
    def _strips(self) -> int:
        """The most strips that any block gets."""
        return divide_up(self.product.all_groups, self._blocks) * self.product.parts

    @cached_property
    def _staged_bytes(self) -> int:
        """Shared memory for one token's activations. The router's scores are sorted in the same place."""
        product = self.product
        keys = divide_up(product.weight.experts, C.TILE_COLUMNS) * C.TILE_COLUMNS * FLOAT
        source = product.repeats(C.EXPERTS_FAN_IN) * product.tiles * product.rounded_bytes(self._activations)
        return 0 if self._has_rings else int(max(keys, source))

    @cached_property
    def _chunk_bytes(self) -> int:
        size, tiles = self.product.unit_bytes, self.product.unit_tiles
        return int(min(max(C.STREAM_CHUNK // size, 1), C.STREAM_MAX_TILES // tiles) * size)

    @cached_property
    def _fixed_bytes(self) -> int:
        """All the shared memory but the rings."""
        sums = self.product.tokens * (self._strips + C.STREAM_WARPS) * SUMS_BYTES
        return int(ffi.sizeof("StreamPlan") + self._staged_bytes + sums)

    @property
    def _ring_chunks(self) -> int:
        """How many chunks fit in all the warps' ring buffers together."""
        room: int = self.device.shared_limit - self.device.overlaps * NEIGHBOUR_BYTES
        return (room - self._fixed_bytes) // self._chunk_bytes

    def is_possible(self) -> bool:
        if self.product.is_prefill or self._strips > C.STREAM_MAX_STRIPS:
            return False
        if self._has_rings:
            return self.product.use_of_experts == C.EXPERTS_NONE and self._ring_chunks >= FEWEST_SLOTS
        return self.product.tokens == 1 and self._fixed_bytes <= self.device.shared_limit

    def launches(self, memory: Memory) -> list[Launch]:
        module = self.product.module(self._activations)
        if not self._has_rings:
            fields = self.product.fields(memory) | {"groups": self.product.all_groups}
            arguments = {"product": fields, "staged_bytes": self._staged_bytes}
            shape = (self._blocks,), C.STREAM_WARPS * C.WARP, self._fixed_bytes
            return [Launch(module, "multiply_one", "Stream", arguments, *shape)]
        rounding = self.product.rounding_launch(memory, few=True)
        warps = min(self._ring_chunks // FEWEST_SLOTS, C.STREAM_WARPS)
        slots = min(self._ring_chunks // warps, C.STREAM_MAX_SLOTS)
        shape = (self._blocks,), warps * C.WARP, self._fixed_bytes + warps * slots * self._chunk_bytes
        arguments = {"product": rounding.arguments, "slots": slots}
        return [rounding, Launch(module, "multiply_few", "Stream", arguments, *shape)]
