"""Gives a program's weights in another layout, for an engine that reads only one."""

import logging
from dataclasses import fields, replace
from typing import Any

import numpy as np

from mxtile.formats.layouts import HEADER, Layout
from mxtile.formats.rows import slices
from mxtile.native.packing.binding import relay
from mxtile.native.program import Op, Program, Target, Weight

log = logging.getLogger(__name__)


def _relaid(weight: Weight, layout: Layout) -> Weight:
    source, rows, columns = weight.layout, weight.experts * weight.rows, weight.columns
    header = HEADER.pack(*((weight.scales[0], weight.input_scales[0]) if weight.experts == 1 else (1, 1)))
    parts = [np.frombuffer(header, np.uint8)[: layout.header_bytes]]
    for first, end in slices(0, rows, columns, max(source.unit_rows, layout.unit_rows)):
        body = weight.data[source.stored_bytes((first, columns)) : source.stored_bytes((end, columns))]
        parts.append(relay(source, layout, body, end - first, columns))
    return replace(weight, layout=layout, data=np.concatenate(parts))


def in_layout(program: Program, name: str) -> Program:
    """The same program, with a copy in layout `name` of every weight that is in another and whose format has it."""
    copies = {
        weight: _relaid(weight, layout)
        for weight in program.operands(Weight)
        for layout in weight.format.layouts
        if layout.name == name != weight.layout.name
    }
    if not copies:
        return program
    log.info(
        "Converting %d tensors to the %s layout; `mxtile repack --layout %s` does it once", len(copies), name, name
    )

    def rebuilt(item: Any) -> Any:
        if isinstance(item, Weight):
            return copies.get(item, item)
        if isinstance(item, tuple):
            return tuple(map(rebuilt, item))
        if not isinstance(item, Op | Target):
            return item
        return replace(item, **{field.name: rebuilt(getattr(item, field.name)) for field in fields(item)})

    return replace(program, ops=rebuilt(program.ops))
