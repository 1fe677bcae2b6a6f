"""Prepares a model whose routed experts stay on disk."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

from mxtile.formats.model import ModelFile
from mxtile.native.operands import Buffer, KvCache, RecurrentState
from mxtile.native.ops import Copy, Experts, Gate, MixStreams, Norm, Op, Project, Route
from mxtile.native.program import Program
from mxtile.native.streaming.binding import ExpertStore, SlotPools
from mxtile.runtime.architectures import build_program
from mxtile.runtime.streaming.eligibility import resident_tensors
from mxtile.runtime.streaming.settings import LEAST, MEGABYTE, Streaming
from mxtile.system.direct_reader import open_uncached, read_uncached
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import PAGE_BYTES, reserve_zeroed
from mxtile.system.memory import memory_bytes

WORKING_BYTES = 200 * MEGABYTE
"""For a batch's activations, and Python."""
STATE_COPIES = 3
"""Memory in recurrent-state sizes: the state and its snapshot, each with a log of about half its size."""
AUTO_SHARE = 0.85
"""The expert cache's share of the spare memory. The rest is for the system and whatever else starts meanwhile."""
PREFETCH_SHARE = 0.75
"""The share of the next layer's top-k experts that is prefetched. The rest are mispredicted too often."""

log = logging.getLogger(__name__)


def _with_private_copies(file: ModelFile, names: Collection[str]) -> ModelFile:
    """Copies tensors to private memory: the OS evicts mapped ones under pressure, and copies outlast file damage."""
    places = {name: tensor.place for name, tensor in file.tensors.items() if tensor.place and name in names}
    memory = reserve_zeroed(
        sum(file.tensors[name].stored_bytes + PAGE_BYTES for name in places), "a smaller recipe", huge=True
    )
    tensors, end = dict(file.tensors), 0
    with ExitStack() as stack:
        opened = {part: stack.enter_context(open_uncached(part)) for part in {part for part, _ in places.values()}}
        for name, (part, offset) in places.items():
            start = end + (offset - end) % PAGE_BYTES  # aligned as in the file
            end = start + tensors[name].stored_bytes
            read_uncached(opened[part], offset, memory[start:end])
            tensors[name] = replace(tensors[name], read=memory[start:end].view)
    return replace(file, tensors=tensors)


def _prediction(earlier: Sequence[Op], router: Buffer, ahead: Callable[[Buffer], Buffer]) -> list[Op]:
    """Copies of the last of the `earlier` ops that make `router` from the stream. They write to `ahead`'s buffers."""
    wanted, copies = {router}, list[Op]()
    for op in reversed(earlier):
        if not (written := wanted.intersection(op.writes)):
            continue
        wanted -= written
        if isinstance(op, Norm):
            copies.append(replace(op, out=ahead(op.out)))
            continue
        assert isinstance(op, Project | Route | Copy | Gate | MixStreams)
        wanted.update(op.reads)
        moved: dict[str, Any] = {name: ahead(value) for name, value in vars(op).items() if isinstance(value, Buffer)}
        if isinstance(op, Project):
            moved["targets"] = tuple(replace(each, out=ahead(each.out)) for each in op.targets if each.out in written)
        copies.append(replace(op, **moved))
    return copies[::-1]


def with_next_routers(program: Program) -> Program:
    """Makes each layer also run the next layer's router, which predicts most of the experts to prefetch."""
    places = [(index, op) for index, op in enumerate(program.ops) if isinstance(op, Experts)]
    ahead, found = cache(lambda buffer: Buffer(f"next {buffer.name}", buffer.width)), list(program.ops)
    for (place, op), (later, following) in reversed(list(itertools.pairwise(places))):
        count = math.ceil(PREFETCH_SHARE * op.top_k)
        predicting = replace(op, next_router=ahead(following.router), prefetch_count=count)
        found[place : place + 1] = *_prediction(program.ops[:later], following.router, ahead), predicting
    return replace(program, ops=tuple(found))


def _megabytes(size: float) -> str:
    return f"{-(-size // MEGABYTE):.0f} MB"


def _context_bytes(program: Program, context: int) -> int:
    recurrent = sum(op.state.bytes for op in program.ops if isinstance(op.state, RecurrentState))
    rings = [op.state for op in program.ops if isinstance(op.state, KvCache) and not op.state.is_paged]
    snapshot = sum(ring.sequence_bytes(context) for ring in rings)
    return program.cache_bytes(context) + snapshot + STATE_COPIES * recurrent


def _cache_budget(file: ModelFile, program: Program, fixed: int, streaming: Streaming) -> int:
    """The expert cache's size in bytes. `fixed` is the memory that everything else is yet to take."""
    pools, available = SlotPools(program), streaming.memory or memory_bytes()
    if streaming.cache_mb == LEAST:
        return pools.least_bytes
    account = f"{_megabytes(available)} are available, and all but the experts takes {_megabytes(fixed)}"
    if streaming.cache_mb is None:
        if available - fixed < pools.least_bytes:
            raise MxtileError(f"{file.path} leaves no room for a cache of experts: {account}. Free some, or lower -c")
        return max(pools.least_bytes, int(AUTO_SHARE * (available - fixed)))
    if (budget := streaming.cache_mb * MEGABYTE) < pools.least_bytes:
        raise MxtileError(
            f"a cache of {streaming.cache_mb} MB is too small for {file.path}: to compute one expert while another is "
            f"read takes {_megabytes(pools.least_bytes)}, and to hold all {_megabytes(pools.whole_bytes)}. "
            "Raise --cache-mb"
        )
    if min(budget, pools.whole_bytes) > available - fixed + WORKING_BYTES / 2:
        log.warning(
            "a cache of %d MB may not fit: %s. --cache-mb auto chooses one that does", streaming.cache_mb, account
        )
    return budget


def _open_store(file: ModelFile, program: Program, budget: int, streaming: Streaming) -> ExpertStore:
    pools = SlotPools(program)
    places = {name: tensor.place for name, tensor in file.tensors.items() if tensor.place}
    store = ExpertStore(pools, places, budget, streaming.io_threads, streaming.overlap, streaming.drop_below)
    log.log(
        logging.DEBUG if streaming.cache_mb == LEAST else logging.INFO,
        "%s: a cache of %s%s holds %d of the %d experts; %s reads",
        file.path,
        _megabytes(store.bytes),
        " (auto)" * (streaming.cache_mb is None),
        store.slots,
        len(pools.ops) * pools.experts,
        "direct" if store.is_direct else "buffered",
    )
    return store


def open_streamed(
    file: ModelFile, program: Program, context: int, streaming: Streaming, with_draft: bool
) -> tuple[ModelFile, Program, ExpertStore]:
    """Copies the dense weights, and any wanted draft head's, to memory. The program's experts come from the store."""
    resident = resident_tensors(file, program, with_draft)
    fixed = sum(resident.values()) + _context_bytes(program, context) + streaming.other_bytes + WORKING_BYTES
    budget = _cache_budget(file, program, fixed, streaming)
    file = _with_private_copies(file, resident)
    program = with_next_routers(build_program(file)) if streaming.overlap else build_program(file)
    store, layers = _open_store(file, program, budget, streaming), itertools.count()
    ops = (replace(op, store=store, layer=next(layers)) if isinstance(op, Experts) else op for op in program.ops)
    return file, replace(program, ops=tuple(ops)), store
