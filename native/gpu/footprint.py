"""How much of a GPU's memory the parts of a model take, before any launch is planned."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from mxtile.formats.quant.table import Format
from mxtile.native.engine import Limits, pages_for
from mxtile.native.gpu.attention import MAX_SPLITS
from mxtile.native.gpu.coverage import cpu_only, is_plain
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.general_attention import index_floats, partial_floats
from mxtile.native.gpu.launches import FLOAT
from mxtile.native.gpu.modules import padded_head_size
from mxtile.native.gpu.networks import is_fused
from mxtile.native.gpu.plan import STATE_BYTES
from mxtile.native.gpu.retiling import device_format, device_size, table_format
from mxtile.native.gpu.uploads import LANDING_BYTES
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Attention, DeltaNet, Embed, Experts, Gated, Indexer, Op, ProjectHeads
from mxtile.native.program import Program, operands

RESERVE_BYTES = 300_000_000
"""Left free for the driver's modules and graphs, and for what a desktop goes on to take."""
ALLOCATION_SLACK = 1.01
"""The driver rounds each allocation up."""
OP_BYTES = 1 << 12
"""For an op's scales, its chain's step and the like."""


def _copies(ops: Iterable[Op]) -> set[tuple[Weight, Format]]:
    return {
        copy
        for op in ops
        for copy in (
            [(op.table, table_format(op.table))]
            if isinstance(op, Embed)
            else ((w, device_format(w)) for w in op.weights)
        )
    }


def _scratch_floats(op: Op, limits: Limits) -> int:
    """At least what an op takes for each token besides its buffers. All ops of a kind share that."""
    if isinstance(op, Experts):
        return op.top_k * ((3 - is_fused(op)) * op.up.rows + 2 * op.out.width) + op.router.width
    if isinstance(op, Gated):
        return op.source.width + (0 if is_fused(op) else op.out.width)
    if isinstance(op, ProjectHeads):
        return int(op.source.width + op.heads * (2 + C.TILE_COLUMNS))
    if isinstance(op, Indexer):
        return sum(index_floats(op, limits).values())
    if isinstance(op, Attention):
        return (1 + is_plain(op)) * op.heads * padded_head_size(op.head_size)
    if isinstance(op, DeltaNet):
        return 4 * (op.key_heads * padded_head_size(op.key_size) + op.source.width)
    return max((buffer.width for buffer in op.reads), default=0) if op.weights else 0


def _partial_floats(op: Op) -> int:
    if isinstance(op, Attention) and is_plain(op):
        return op.heads * MAX_SPLITS * 2 * padded_head_size(op.head_size)
    return 0


def table_bytes(op: Op) -> int:
    """Of a convolution's taps, or the experts' biases."""
    return sum(value.size * FLOAT for value in vars(op).values() if isinstance(value, np.ndarray) and value.ndim > 1)


class Footprint:
    """Errs on the large side."""

    def __init__(self, device: Device, programs: Sequence[Program], limits: Limits) -> None:
        ops = [op for program in programs for op in program.ops]
        self._device, self._limits, self._on_cpu = device, limits, cpu_only(ops)
        self._ops = tuple(op for op in ops if op not in self._on_cpu)
        self._sharing_pages = set(programs[0].ops)
        """A later program, such as a draft head, has a pool of pages for each sequence."""

    @cached_property
    def usable_bytes(self) -> int:
        self._device.enter()
        return int(max(self._device.free_memory()[0] - RESERVE_BYTES, 0) * self._limits.gpu_share)

    @cached_property
    def work_bytes(self) -> int:
        """What a card needs if it runs any of the ops."""
        scratch: dict[type[Op], int] = {}
        for op in self._ops:
            scratch[type(op)] = max(scratch.get(type(op), 0), _scratch_floats(op, self._limits))
        for_each_token = sum(buffer.width for buffer in operands(self._ops, Buffer)) + sum(scratch.values())
        partials = self._limits.sequences * max(map(_partial_floats, self._ops))
        general = (op for op in self._ops if isinstance(op, Attention) and not is_plain(op))
        partials += max((partial_floats(self._device, op, self._limits) for op in general), default=0)
        landing = min(LANDING_BYTES, max((weight.data.size for weight, _ in _copies(self._ops)), default=0))
        return (self._limits.batch * for_each_token + partials) * FLOAT + landing

    def _own_bytes(self, op: Op) -> int:
        """An op's state, gains and mailboxes."""
        limits, widths = self._limits, sum(buffer.width for buffer in (*op.reads, *op.writes))
        own = (2 * widths + _partial_floats(op) + _scratch_floats(op, limits)) * FLOAT + table_bytes(op) + OP_BYTES
        if not op.state:
            return own
        pages = (op in self._sharing_pages and limits.pages) or limits.sequences * pages_for(limits.context)
        return own + (pages if op.state.is_paged else limits.sequences) * STATE_BYTES[type(op)](op)

    def bytes(self, ops: Sequence[Op], beside: Sequence[Op] = ()) -> int:
        """What the ops add to a card that already has the ops `beside`."""
        ops = [op for op in ops if op not in self._on_cpu]
        weights = sum(device_size(self._device.target, *copy) for copy in _copies(ops) - _copies(beside))
        return int((weights + sum(map(self._own_bytes, ops))) * ALLOCATION_SLACK)
