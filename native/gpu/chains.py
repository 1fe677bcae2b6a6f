"""Joins one token's consecutive products into launches of `multiply_one`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import C, ffi
from mxtile.native.gpu.launches import FLOAT, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.products import Product
from mxtile.native.gpu.retiling import device_format, device_layout
from mxtile.native.gpu.targets import product_module

FEWEST_SLOTS = 2
SUMS_BYTES = C.TILE_ROWS * FLOAT
ATTENTION_ROOM = C.SPLIT_SHARED + 1024
"""The shared memory of a block of `attend_one`, with what the driver adds to each block."""


def _groups(product: Product) -> int:
    return product.groups * product.repeats(C.EXPERTS_FAN_OUT)


def _parts(product: Product) -> int:
    """The strips in a group."""
    return product.repeats(C.EXPERTS_FAN_IN) * (1 + product.paired)


@dataclass(frozen=True)
class Chain:
    """The struct of that name in arguments.h, and the shape of its launch."""

    device: Device
    links: tuple[Product, ...]

    @cached_property
    def _blocks(self) -> int:
        """One to a multiprocessor. A single link has no barrier, so it may take several waves."""
        first, room = self.links[0], self.device.multiprocessors
        if len(self.links) == 1:
            room *= divide_up(_groups(first), room * max(C.STREAM_MAX_STRIPS // _parts(first), 1))
        return min(max(map(_groups, self.links)), room)

    @cached_property
    def _strips(self) -> list[int]:
        """The most that a block has of each link."""
        return [divide_up(_groups(link), self._blocks) * _parts(link) for link in self.links]

    @cached_property
    def _staged_bytes(self) -> int:
        """The router's scores are sorted in the same place."""
        keys = divide_up(self.links[0].weight.experts, C.TILE_COLUMNS) * C.TILE_COLUMNS * FLOAT
        return max(keys, *(link.narrowed_bytes for link in self.links))

    @cached_property
    def _chunk_bytes(self) -> int:
        tile = device_layout(self.links[0].weight).body_bytes((C.TILE_ROWS, C.TILE_COLUMNS))
        return int(max(C.STREAM_CHUNK // tile, 1) * tile)

    @cached_property
    def _fixed_bytes(self) -> int:
        """All the shared memory but the rings."""
        return int(ffi.sizeof("StreamNotes") + self._staged_bytes + (max(self._strips) + C.STREAM_WARPS) * SUMS_BYTES)

    @property
    def _ring_chunks(self) -> int:
        """How many fit, in all the warps' rings together."""
        room: int = self.device.shared_limit - self.device.overlaps * ATTENTION_ROOM
        return (room - self._fixed_bytes) // self._chunk_bytes

    def is_possible(self) -> bool:
        first, *others = self.links
        return (
            first.tokens == 1
            and len(self.links) <= C.STREAM_MAX_LINKS
            and all(device_format(link.weight) is device_format(first.weight) for link in others)
            and all(link.use_of_experts != C.EXPERTS_FAN_OUT for link in others)
            and sum(self._strips) <= C.STREAM_MAX_STRIPS
            and self._ring_chunks >= FEWEST_SLOTS
        )

    def launch(self, memory: Memory) -> Launch:
        warps = min(self._ring_chunks // FEWEST_SLOTS, C.STREAM_WARPS)
        slots = min(self._ring_chunks // warps, C.STREAM_MAX_SLOTS)
        arguments = {
            "links": [link.fields(memory) | {"groups": _groups(link)} for link in self.links],
            "first_strips": [0, *accumulate(self._strips[:-1])],
            "length": len(self.links),
            "slots": slots,
            "staged_bytes": self._staged_bytes,
            "arrived": memory.zeros("arrived", FLOAT),
        }
        module = product_module(device_format(self.links[0].weight))
        shared_bytes = self._fixed_bytes + warps * slots * self._chunk_bytes
        shape = (self._blocks,), warps * C.WARP, shared_bytes
        return Launch(module, "multiply_one", "Chain", arguments, *shape, together=len(self.links) > 1)


def can_stream(device: Device, product: Product) -> bool:
    """False if there are more tokens than one, or if one's activations are too many for shared memory."""
    return Chain(device, (product,)).is_possible()


def join_products(device: Device, memory: Memory, steps: Iterable[Launch | Product]) -> Iterator[Launch]:
    """Makes each chain as long as it can be. Every product must be one that can stream."""
    links: tuple[Product, ...] = ()
    for step in steps:
        if links and (isinstance(step, Launch) or not Chain(device, (*links, step)).is_possible()):
            yield Chain(device, links).launch(memory)
            links = ()
        if isinstance(step, Launch):
            yield step
        else:
            links += (step,)
    if links:
        yield Chain(device, links).launch(memory)
