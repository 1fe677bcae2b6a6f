"""The launches that stream weights: chains of products for one token, and single products for a few."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.launches import FLOAT, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import Module
from mxtile.native.gpu.products import Product
from mxtile.native.gpu.retiling import device_format

DECODING_WARPS = 8
DECODING_RINGS = 108_000
"""The most bytes in a block's ring buffers for one token. More in flight delays attention's and barriers' loads."""
FEWEST_SLOTS = 2
RDNA_BLOCKS = 2
"""Blocks per multiprocessor on AMD. Without ring buffers, only the number of waves keeps loads in flight."""
FEW_MAX_STRIPS = 32
"""The most 16-row strips per block of `multiply_few`, which keeps partial sums for each token."""
SUMS_BYTES = C.TILE_ROWS * FLOAT
ATTENTION_SHARED_BYTES = C.SPLIT_SHARED + 1024
"""The shared memory of a block of `attend_one`, with what the driver adds to each block."""


def _groups(product: Product) -> int:
    return product.groups * product.repeats(C.EXPERTS_FAN_OUT)


def _parts(product: Product) -> int:
    """The number of 16-row strips that make up one group of 16 outputs."""
    return product.repeats(C.EXPERTS_FAN_IN) * (1 + product.paired)


def _activations(product: Product) -> str:
    return product.arithmetic.of_one(product.format) if product.tokens == 1 else "bf16"


def _module(product: Product) -> Module:
    return product.module(_activations(product))


def _staged_bytes(product: Product) -> int:
    """Shared memory for one token's activations. FP8 is stored as two terms, so it is as large as BF16."""
    activations = _activations(product)
    each = product.rounded_bytes(activations) + C.TILE_COLUMNS * (activations == "fp8")
    return int(product.repeats(C.EXPERTS_FAN_IN) * product.tiles * each)


@dataclass(frozen=True)
class Chain:
    """Consecutive matmuls (links) in one kernel: arguments.h's `Chain`, and the shape of its launch."""

    device: Device
    links: tuple[Product, ...]

    @property
    def _tokens(self) -> int:
        return self.links[0].tokens

    @property
    def _has_rings(self) -> bool:
        return not self.device.target.rdna

    @cached_property
    def _blocks(self) -> int:
        """The number of blocks: one per multiprocessor. A single link has no barrier, so it may take several waves."""
        first, room = self.links[0], self.device.multiprocessors * (1 if self._has_rings else RDNA_BLOCKS)
        if len(self.links) == 1:
            strips = C.STREAM_MAX_STRIPS if self._tokens == 1 else FEW_MAX_STRIPS
            room *= divide_up(_groups(first), room * max(strips // _parts(first), 1))
        return min(max(map(_groups, self.links)), room)

    @cached_property
    def _strips(self) -> list[int]:
        """For each link, the most strips that any block gets."""
        return [divide_up(_groups(link), self._blocks) * _parts(link) for link in self.links]

    @cached_property
    def _staged_bytes(self) -> int:
        """Shared memory for the activations. The router's scores are sorted in the same place."""
        keys = divide_up(self.links[0].weight.experts, C.TILE_COLUMNS) * C.TILE_COLUMNS * FLOAT
        return max(keys, *map(_staged_bytes, self.links)) if self._tokens == 1 else 0

    @cached_property
    def _chunk_bytes(self) -> int:
        tile = device_format(self.links[0].weight).layouts[0].body_bytes((C.TILE_ROWS, C.TILE_COLUMNS))
        return int(min(max(C.STREAM_CHUNK // tile, 1), C.STREAM_MAX_TILES) * tile)

    @cached_property
    def _fixed_bytes(self) -> int:
        """All the shared memory but the rings."""
        sums = self._tokens * (max(self._strips) + C.STREAM_WARPS) * SUMS_BYTES
        return int(ffi.sizeof("ChainPlan") + self._staged_bytes + sums)

    @property
    def _ring_chunks(self) -> int:
        """How many chunks fit in all the warps' ring buffers together."""
        room: int = self.device.shared_limit - self.device.overlaps * ATTENTION_SHARED_BYTES
        return (room - self._fixed_bytes) // self._chunk_bytes

    def is_possible(self) -> bool:
        first, *others = self.links
        if any(link.is_prefill for link in self.links):
            return False
        if not self._has_rings:
            fits = self._strips[0] <= C.STREAM_MAX_STRIPS and self._fixed_bytes <= self.device.shared_limit
            return self._tokens == 1 and not others and fits
        return (
            len(self.links) <= (C.STREAM_MAX_LINKS if self._tokens == 1 else 1)
            and all(link.tokens == self._tokens for link in others)
            and all(_module(link) == _module(first) for link in others)
            and all(link.use_of_experts != C.EXPERTS_FAN_OUT for link in others)
            and sum(self._strips) <= C.STREAM_MAX_STRIPS
            and self._ring_chunks >= FEWEST_SLOTS
        )

    def launches(self, memory: Memory) -> list[Launch]:
        if self._tokens == 1:
            return [self._launch("multiply_one", [link.fields(memory) for link in self.links], memory)]
        rounding = self.links[0].rounding_launch(memory, few=True)
        return [rounding, self._launch("multiply_few", [rounding.arguments], memory)]

    def _rings(self) -> tuple[int, int]:
        """The number of warps, and the slots in each one's ring."""
        if not self._has_rings:
            return C.STREAM_WARPS, 0
        chunks, warps = self._ring_chunks, C.STREAM_WARPS
        if self._tokens == 1:
            warps = DECODING_WARPS if _activations(self.links[0]) == "bf16" else warps  # Other types compute more.
            chunks = min(chunks, max(DECODING_RINGS // self._chunk_bytes, FEWEST_SLOTS * warps))
        warps = min(chunks // FEWEST_SLOTS, warps)
        return warps, min(chunks // warps, C.STREAM_MAX_SLOTS)

    def _launch(self, kernel: str, links: list[Fields], memory: Memory) -> Launch:
        warps, slots = self._rings()
        arguments = {
            "links": [fields | {"groups": _groups(link)} for fields, link in zip(links, self.links, strict=True)],
            "first_strips": [0, *accumulate(self._strips[:-1])],
            "length": len(self.links),
            "slots": slots,
            "staged_bytes": self._staged_bytes,
            "arrived": memory.zeros("arrived", FLOAT),
        }
        shared_bytes = self._fixed_bytes + warps * slots * self._chunk_bytes
        shape = (self._blocks,), warps * C.WARP, shared_bytes
        return Launch(_module(self.links[0]), kernel, "Chain", arguments, *shape, together=len(self.links) > 1)


def can_stream(device: Device, product: Product) -> bool:
    """Whether a streaming kernel can run the product: few tokens, and activations that fit in shared memory."""
    return Chain(device, (product,)).is_possible()


def join_products(device: Device, memory: Memory, steps: Iterable[Launch | Product]) -> Iterator[Launch]:
    """Merges consecutive products into the longest possible chains. Each must pass `can_stream`."""
    links: tuple[Product, ...] = ()
    for step in steps:
        if links and (isinstance(step, Launch) or not Chain(device, (*links, step)).is_possible()):
            yield from Chain(device, links).launches(memory)
            links = ()
        if isinstance(step, Launch):
            yield step
        else:
            links += (step,)
    if links:
        yield from Chain(device, links).launches(memory)
