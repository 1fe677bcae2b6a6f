"""Hands ops to the C engine, and runs them there."""

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.table import NVFP4
from mxtile.native import stopping
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.engine import PREFETCH
from mxtile.native.library import Library, load
from mxtile.native.operands import Buffer, KvCache, RecurrentState, Weight
from mxtile.native.ops import Embed, Experts, Op
from mxtile.native.recurrence import HostMemory
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import reserve_zeroed

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import ExpertStore

OP_TOKENS_PER_CALL = 2048
"""A large batch returns to Python after this many ops x tokens, so that Ctrl-C works without `stopping`."""
STREAMED_OPS_PER_CALL = 16


@cache
def _library(target: CpuTarget) -> Library:
    return load(target.artifact())


def map_in(target: CpuTarget, weight: Weight) -> None:
    library = _library(target)
    library.lib.mx_map_in(library.ffi.from_buffer("uint8_t[]", weight.data), weight.data.size)


class Pool:
    """The C engine's threads and working memory. It runs one batch at a time."""

    def __init__(self, target: CpuTarget, threads: int, prefetch: int = PREFETCH) -> None:
        self.library = _library(target)
        self.handle = self.library.lib.mx_engine_open(threads, prefetch)
        if not self.handle:
            raise MxtileError(f"cannot start {threads} threads; try fewer (-t)")
        self.library.lib.mx_engine_set_stop_flag(self.handle, self.library.ffi.from_buffer("uint8_t[]", stopping.FLAG))
        self.close = weakref.finalize(self, self.library.lib.mx_engine_close, self.handle)


class BoundOps:
    """Ops bound to their buffers' arrays [rows, width], with a KV cache of `context` positions per sequence."""

    def __init__(
        self,
        pool: Pool,
        ops: Sequence[Op],
        buffers: Mapping[Buffer, Floats],
        context: int = 0,
        texts: int = 1,
        activation_dtype: str | None = None,
        store: "ExpertStore | None" = None,
        allocate: Callable[[int], Bytes] | None = None,
    ) -> None:
        """`allocate` gives the zeroed memory for each op's state, in place of `reserve_zeroed`."""
        self._store, self._allocate = store, allocate or reserve_zeroed
        self.state_sizes: dict[Op, int] = {}
        """The bytes of state that each op has, for all sequences together."""
        self._pool, self._ffi, self._lib = pool, pool.library.ffi, pool.library.lib
        self._buffers, self._context, self._texts, self._activation_dtype = buffers, context, texts, activation_dtype
        self._kept_alive: list[object] = []
        """Every array that the C ops point into."""
        self.memories: list[HostMemory] = []
        """The states of the recurrent ops."""
        self._rows = limits.BATCH.most
        """The largest batch, in rows, that fits every buffer."""
        self._tables = {at: op.table.rows for at, op in enumerate(ops) if isinstance(op, Embed)}
        self._attends = any(isinstance(op.state, KvCache) for op in ops)
        self._ops = self._ffi.new("mx_op[]", [self._op(op) for op in ops])

    def _batch_fits(self, ops: range, count: int, tokens: Sequence[int], position: int, outputs: int) -> bool:
        """Whether the batch fits the buffers, cache and embeddings. Not every caller has run `Limits.check`."""
        tables = (rows for at, rows in self._tables.items() if at in ops)
        return (
            0 <= outputs <= count <= self._rows
            and position >= 0
            and (not self._attends or position + count // self._texts <= self._context)
            and all(len(tokens) == count and 0 <= min(tokens) <= max(tokens) < rows for rows in tables)
        )

    def run(
        self,
        count: int,
        tokens: Sequence[int] = (),
        position: int = 0,
        outputs: int | None = None,
        seconds: list[float] | None = None,
        pending: int = 0,
        part: slice = slice(None),
    ) -> None:
        """Runs the first `count` rows.

        Each op's time is added to its place in `seconds`. `pending` is from a `Recurrence`, and `part` picks the ops.
        """
        outputs = count if outputs is None else outputs
        start, stop, _ = part.indices(len(self._ops))
        if not self._batch_fits(range(start, stop), count, tokens, position, outputs):
            raise ValueError(f"{count} rows from position {position} would leave a buffer, the cache or the embedding")
        ids = self._ffi.new("int32_t[]", list(tokens))
        drop_below = self._store.drop_below if self._store and self._store.is_decoding else 0
        batch = self._ffi.new("mx_batch *", (ids, count, position, outputs, self._texts, pending, drop_below))
        step = 1 if seconds else max(1, OP_TOKENS_PER_CALL // count)
        step = min(step, STREAMED_OPS_PER_CALL) if self._store else step
        for first in range(start, stop, step):
            ops, length, started = self._ops + first, min(step, stop - first), time.perf_counter()
            is_done = self._lib.mx_engine_run(self._pool.handle, ops, length, batch)
            if not is_done and self._lib.mx_engine_stopped(self._pool.handle):
                raise KeyboardInterrupt
            if self._store and (not is_done or first + length == stop):
                self._store.require_sound()
            if not is_done:
                raise MxtileError(f"out of memory while running a batch of {count} tokens")
            if seconds:
                seconds[first] += time.perf_counter() - started

    def _constant(self, name: str) -> Any:
        return getattr(self._lib, f"MX_{name.upper()}")

    def _pointer(self, kind: str, array: Bytes | Floats) -> Any:
        self._kept_alive.append(array)
        return self._ffi.cast(f"{kind} *", self._ffi.from_buffer(array))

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
            "storage": self._constant(f"{weight.format.name}_{layout.name}"),
            "rows": weight.rows,
            "columns": weight.columns,
            "body": self._pointer("uint8_t", weight.data) + layout.header_bytes,
            "group_bytes": layout.body_bytes((self._lib.MX_GROUP_ROWS, weight.columns)),
            "expert_bytes": layout.body_bytes((weight.rows, weight.columns)),
            "scales": self._floats(weight.scales),
            **self._activation_rounding(weight),
        }

    def _activation_rounding(self, weight: Weight) -> dict[str, Any]:
        """Activation rounding, for formats that GPUs multiply natively: FP4 for NVFP4 if asked, otherwise FP8."""
        if not self._activation_dtype or not weight.takes_input_scale:
            return {}
        kind = self._lib.MX_FP4 if self._activation_dtype == "fp4" and weight.format is NVFP4 else self._lib.MX_FP8
        return {"narrowing": kind, "input_limits": self._floats(weight.input_limits)}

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
        return self._struct(ctype, value, {}) if ctype.kind == "struct" else value

    def _struct(self, ctype: Any, source: object, given: Mapping[str, Any]) -> dict[str, Any]:
        """Fills a C struct from `given`, then from `source`'s attributes of the same names. None stays zero."""
        members = ((name, field.type, getattr(source, name)) for name, field in ctype.fields if name not in given)
        return {name: self._value(kind, value) for name, kind, value in members if value is not None} | dict(given)

    def _state_memory(self, op: Op, size: int) -> Bytes:
        self.state_sizes[op] = self._texts * size
        return self._allocate(self.state_sizes[op])

    def _supplied(self, op: Op) -> dict[str, Any]:
        """The members that the engine supplies: the memory for the op's state, and where its experts come from."""
        if isinstance(state := op.state, KvCache):
            size = self._lib.mx_cache_bytes(self._context, state.heads, state.head_size)
            cache = self._pointer("uint16_t", self._state_memory(op, size))
            return {"cache": cache, "cache_bytes": size, "window": min(state.window, self._context)}
        if isinstance(state, RecurrentState):
            shape = self._struct(self._ffi.typeof(f"mx_{op.kind}_shape"), op, {})
            size = getattr(self._lib, f"mx_{op.kind}_bytes")(self._ffi.new(f"mx_{op.kind}_shape *", shape))
            self.memories.append(HostMemory(memory := self._state_memory(op, size)))
            return {"shape": shape, "memory": self._pointer("uint8_t", memory)}
        if isinstance(op, Experts):
            store, layer = (self._store.handle, self._store.layers[op]) if self._store else (0, 0)
            return {"store": self._ffi.cast("mx_store *", store), "layer": layer}
        return {}

    def _op(self, op: Op) -> dict[str, Any]:
        """The initializer of an `mx_op`."""
        members = self._struct(self._ffi.typeof(f"mx_{op.kind}"), op, self._supplied(op))
        return {"kind": self._constant(op.kind), op.kind: members}
