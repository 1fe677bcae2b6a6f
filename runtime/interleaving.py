"""Converts tiles to the `cpu` layout when a model is loaded on a CPU, which then decodes faster to the same bits."""

import logging
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.quant.layouts import GroupedLayout
from mxtile.formats.quant.table import layout_of
from mxtile.native.packing.binding import convert_units, packing_library
from mxtile.system.mapping import PAGE_BYTES, drop_pages, reserve_zeroed
from mxtile.system.memory import memory_bytes

MEMORY_SHARE = 0.8
"""The most of the available memory that a model and its KV cache may take. The system cannot evict the copies."""
UNITS_AT_ONCE = 4096
LINE_BYTES = 64

log = logging.getLogger(__name__)


def interleave_tiles(file: ModelFile, names: Collection[str], needed_bytes: int, threads: int) -> ModelFile:
    """The model with private copies of those tensors' tiles, whose mapped pages are dropped.

    It is `file` if memory is short of `needed_bytes`, which are for all the weights and the KV cache.
    """
    if not (tiles := [one for name, one in file.tensors.items() if one.layout.name == "tile" and name in names]):
        return file
    if needed_bytes > MEMORY_SHARE * memory_bytes():
        log.info(
            "%s: memory is too short to convert its tiles. It would decode faster after `repack --layout cpu`",
            file.path,
        )
        return file
    memory = reserve_zeroed(sum(tensor.stored_bytes + PAGE_BYTES for tensor in tiles), "a smaller recipe", huge=True)
    copies, end = {}, 0
    for tensor in tiles:
        layout = layout_of(tensor.format, "cpu")
        start = end + -(end + layout.header_bytes) % LINE_BYTES  # The units begin on a cache line.
        end = start + layout.stored_bytes(tensor.shape)
        memory[start : start + layout.header_bytes].data[:] = tensor.header()
        copies[tensor.name] = replace(tensor, layout=layout, read=memory[start:end].view, place=None)

    def parts() -> Iterator[tuple[Tensor, int]]:
        for tensor in tiles:
            count = tensor.layout.body_bytes(tensor.shape) // tensor.layout.unit_bytes
            yield from ((tensor, first) for first in range(0, count, UNITS_AT_ONCE))

    def convert(part: tuple[Tensor, int]) -> None:
        (source, first), target = part, copies[part[0].name]
        assert isinstance(source.layout, GroupedLayout) and isinstance(target.layout, GroupedLayout)
        units, results = (
            one.read()[one.layout.header_bytes + first * one.layout.unit_bytes :][
                : UNITS_AT_ONCE * one.layout.unit_bytes
            ]
            for one in (source, target)
        )
        convert_units(source.layout, target.layout, units, results)
        drop_pages(units)

    packing_library()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(convert, parts()))
    return replace(file, tensors={**file.tensors, **copies})
