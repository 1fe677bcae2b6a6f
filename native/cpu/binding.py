"""Hands ops to the C engine, and runs them there."""

import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.ggml_types import CODEBOOKS, codebook
from mxtile.formats.quant.table import NVFP4
from mxtile.native.cpu.read_pattern import host_read_pattern, prefetch_distance
from mxtile.native.cpu.selection import Selection, storage_of
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.engine import NO_STATE, REWIND_TOKENS, Span, StatePool, pages_for
from mxtile.native.library import Library, load
from mxtile.native.operands import Buffer, RecurrentState, Weight
from mxtile.native.ops import Embed, Experts, Op
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import reserve_zeroed
from mxtile.system.stopping import stop_flag

OP_TOKENS_PER_CALL = 2048
"""A large batch returns to Python after this many ops x tokens, so that Ctrl-C works without a stop flag."""
STREAMED_OPS_PER_CALL = 16
MOST_PARTS = 2
"""A process that has compiled this many parts of the engine is better served by the whole."""

_parts_built = itertools.count()


@cache
def whole_library(target: CpuTarget) -> Library:
    return load(target.artifact())


@cache
def _library(target: CpuTarget, selection: Selection | None) -> Library:
    """The whole engine, unless it would have to be compiled and a part will do."""
    if selection is None or target.artifact().cached():
        return whole_library(target)
    part = target.part(selection)
    return load(part) if part.cached() or next(_parts_built) < MOST_PARTS else whole_library(target)


def _constant(library: Library, name: str) -> Any:
    return getattr(library.lib, f"MX_{name.upper()}")


class Pool:
    """The C engine's threads and working memory. It runs one batch at a time."""

    def __init__(
        self, target: CpuTarget, threads: int, prefetch: int | None = None, selection: Selection | None = None
    ) -> None:
        """With a `selection`, it must be given no other ops and weights."""
        self.library = _library(target, selection)
        self.handle = self.library.lib.mx_engine_open(threads, prefetch_distance(prefetch), host_read_pattern().streams)
        if not self.handle:
            raise MxtileError(f"cannot start {threads} threads; try fewer (-t)")
        self.close = weakref.finalize(self, self.library.lib.mx_engine_close, self.handle)


def map_in(pool: Pool, weight: Weight) -> None:
    pool.library.lib.mx_map_in(pool.library.ffi.from_buffer("uint8_t[]", weight.data), weight.data.size)


@dataclass(frozen=True)
class HostMemory:
    address: Bytes
    """An array with a row for each page or slot."""

    def read(self, index: int) -> Bytes:
        copy: Bytes = self.address[index].copy()
        return copy

    def write(self, index: int, saved: Bytes) -> None:
        self.address[index] = saved


def state_bytes(pool: Pool, op: Op) -> int:
    """The size of one of the op's pages or slots. It depends only on the struct's numbers, names and widths."""
    ffi, members = pool.library.ffi, {}
    for name, _ in ffi.typeof(f"mx_{op.kind}").fields:
        if isinstance(value := getattr(op, name), str):
            members[name] = _constant(pool.library, value)
        elif isinstance(value, int | Buffer):
            members[name] = {"width": value.width} if isinstance(value, Buffer) else value
    return int(getattr(pool.library.lib, f"mx_{op.kind}_state_bytes")(ffi.new(f"mx_{op.kind} *", members)))


def allocate_state(
    pool: Pool, ops: Sequence[Op], pages: int, slots: int, reserve: Callable[[int], Bytes] | None = None
) -> StatePool:
    """`reserve` gives each op's zeroed memory, aligned to a cache line, in place of `reserve_zeroed`."""
    counts = {op: pages if op.state.is_paged else slots for op in ops if op.state}
    arrays = {op: (reserve or reserve_zeroed)(count * state_bytes(pool, op)) for op, count in counts.items()}
    return StatePool({op: HostMemory(array.reshape(counts[op], -1)) for op, array in arrays.items()}, pages, slots)


class BoundOps:
    """Ops bound to their buffers' arrays [rows, width]."""

    def __init__(
        self, pool: Pool, ops: Sequence[Op], buffers: Mapping[Buffer, Floats], activation_dtype: str | None = None
    ) -> None:
        self._pool, self._ffi, self._lib = pool, pool.library.ffi, pool.library.lib
        self._ops, self._buffers, self._activation_dtype = ops, buffers, activation_dtype
        self._kept_alive: list[object] = []
        """Every array that the C ops point into."""
        self._rows = limits.BATCH.most
        """The largest batch, in rows, that fits every buffer."""
        self._vocabulary = min((op.table.rows for op in ops if isinstance(op, Embed)), default=0)
        states = [state for op in ops if (state := op.keeper.state)]
        self._has_pages, self._has_slots = (any(state.is_paged == kind for state in states) for kind in (True, False))
        self._recurs = any(isinstance(state, RecurrentState) for state in states)
        self._store = next((op.store for op in ops if isinstance(op, Experts) and op.store), None)
        self._structs = self._ffi.new("mx_op[]", [self._op(op) for op in ops])
        self._state: StatePool | None = None

    def _fits(self, span: Span, state: StatePool) -> bool:
        """Whether a span stays within the embedding and the pool. Not every caller goes through `Sequences`."""
        tokens, pages = span.tokens, span.pages[: (needed := pages_for(span.position + len(span.tokens)))]
        return (
            0 <= span.outputs <= len(tokens) > 0 <= span.position
            and (not self._vocabulary or 0 <= min(tokens) <= max(tokens) < self._vocabulary)
            and (not self._has_pages or (len(pages) == needed and 0 <= min(pages) <= max(pages) < state.pages))
            and (not self._has_slots or 0 <= span.slot < state.slots)
            and (not self._recurs or 0 <= span.pending <= REWIND_TOKENS)
        )

    def _batch(self, spans: Sequence[Span], state: StatePool, ints: Callable[[Sequence[int]], Any]) -> list[Any]:
        """Checks the spans, and points the ops at the state. Returns the initializers of the `mx_span`s."""
        structs, first = [], 0
        drop_below = self._store.drop_below if self._store and self._store.is_decoding else 0
        for span in spans:
            count = len(span.tokens)
            if first + count > self._rows or not self._fits(span, state):
                raise ValueError(f"{count} rows from {span.position} would leave a buffer, the pool or the embedding")
            members = span._asdict() | {"pages": ints(span.pages), "first": first, "drop_below": drop_below}
            del members["tokens"]
            structs.append(members | {"count": count})
            first += count
        if state is not self._state:
            for op, struct in zip(self._ops, self._structs, strict=True):
                if op.keeper.state:
                    struct.state = self._address("uint8_t", state.memories[op.keeper].address)
            self._state = state
        return structs

    def run(self, spans: Sequence[Span], state: StatePool = NO_STATE, seconds: dict[Op, float] | None = None) -> None:
        """Runs the spans on the buffers' first rows. Each op's time is added to its entry in `seconds`."""
        ffi, flag, arrays = self._ffi, stop_flag.get(), []

        def ints(values: Sequence[int]) -> Any:
            arrays.append(ffi.new("int32_t[]", list(values)))
            return arrays[-1]

        structs = ffi.new("mx_span[]", self._batch(spans, state, ints))
        tokens = [token for span in spans for token in span.tokens]
        stop = ffi.NULL if flag is None else ffi.from_buffer("uint8_t[]", flag)
        batch = ffi.new("mx_batch *", (ints(tokens), len(tokens), structs, len(spans), stop))
        step = max(1, OP_TOKENS_PER_CALL // len(tokens)) if seconds is None else 1
        step = min(step, STREAMED_OPS_PER_CALL) if self._store else step
        for first in range(0, len(self._ops), step):
            length, started = min(step, len(self._ops) - first), time.perf_counter()
            is_done = self._lib.mx_engine_run(self._pool.handle, self._structs + first, length, batch)
            if not is_done and self._lib.mx_engine_stopped(self._pool.handle):
                raise KeyboardInterrupt
            if self._store and (not is_done or first + length == len(self._ops)):
                self._store.require_sound()
            if not is_done:
                raise MxtileError(f"out of memory while running a batch of {len(tokens)} tokens")
            if seconds is not None:
                seconds[self._ops[first]] += time.perf_counter() - started

    def _constant(self, name: str) -> Any:
        return _constant(self._pool.library, name)

    def _address(self, kind: str, array: Bytes | Floats) -> Any:
        return self._ffi.cast(f"{kind} *", self._ffi.from_buffer(array))

    def _pointer(self, kind: str, array: Bytes | Floats) -> Any:
        self._kept_alive.append(array)
        return self._address(kind, array)

    def _floats(self, array: Floats) -> Any:
        return self._pointer("float", np.require(array, np.float32, ["C", "A"]))

    def _buffer(self, buffer: Buffer) -> dict[str, Any]:
        rows = self._buffers[buffer]
        if rows.dtype != np.float32 or rows.shape[1:] != (buffer.width,):
            raise ValueError(f"an array {rows.shape} of {rows.dtype} cannot hold {buffer}")
        self._rows = min(self._rows, len(rows))
        return {"rows": self._pointer("float", rows), "width": buffer.width}

    def _weight(self, weight: Weight) -> dict[str, Any]:
        layout = weight.layout
        return {
            "storage": self._constant(storage_of(weight)),
            "rows": weight.rows,
            "columns": weight.columns,
            "body": self._pointer("uint8_t", weight.data) + layout.header_bytes,
            "group_bytes": layout.body_bytes((self._lib.MX_GROUP_ROWS, weight.columns)),
            "expert_bytes": layout.body_bytes((weight.rows, weight.columns)),
            "scales": self._floats(weight.scales),
            "codebook": self._pointer("uint16_t", codebook(weight.format.name))
            if weight.format.name in CODEBOOKS
            else self._ffi.NULL,
            **self._activation_rounding(weight),
        }

    def _activation_rounding(self, weight: Weight) -> dict[str, Any]:
        """Activation rounding, for formats that GPUs multiply natively: FP4 for NVFP4 if asked, otherwise FP8."""
        if self._activation_dtype not in ("fp8", "fp4") or not weight.takes_input_scale:
            return {}
        kind = self._lib.MX_FP4 if self._activation_dtype == "fp4" and weight.format is NVFP4 else self._lib.MX_FP8
        return {"activation_dtype": kind, "input_limits": self._floats(weight.input_limits)}

    def _value(self, ctype: Any, value: Any) -> Any:
        if isinstance(value, Buffer):
            return self._buffer(value)
        if isinstance(value, Weight):
            return self._weight(value)
        if isinstance(value, np.ndarray):
            return self._floats(value)
        if isinstance(value, tuple):
            return [self._value(ctype.item, item) for item in value]
        if isinstance(value, str):
            return self._constant(value)
        if ctype.kind == "pointer":
            return self._ffi.cast(ctype, value.handle)
        return self._struct(ctype, value) if ctype.kind == "struct" else value

    def _struct(self, ctype: Any, source: object) -> dict[str, Any]:
        """Fills a C struct from `source`'s attributes of the same names. None stays zero."""
        members = ((name, field.type, getattr(source, name)) for name, field in ctype.fields)
        return {name: self._value(kind, value) for name, kind, value in members if value is not None}

    def _op(self, op: Op) -> dict[str, Any]:
        """The initializer of an `mx_op`."""
        return {"kind": self._constant(op.kind), op.kind: self._struct(self._ffi.typeof(f"mx_{op.kind}"), op)}
