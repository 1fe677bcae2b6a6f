"""Hands ops to the C engine, and runs them there."""

import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.mapping import untouched
from mxtile.formats.table import NVFP4
from mxtile.native import stopping
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.engine import PREFETCH
from mxtile.native.library import Library, load
from mxtile.native.program import (
    Attention,
    Buffer,
    Copy,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Gated,
    KeepOutputs,
    Norm,
    Op,
    Project,
    Weight,
)
from mxtile.native.recurrence import HostMemory

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import ExpertStore

OP_TOKENS_PER_CALL = 2048
"""A large batch comes back to Python after this many ops x tokens, so that Ctrl-C is heard without `stopping`."""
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
        self.library.lib.mx_engine_heed(self.handle, self.library.ffi.from_buffer("uint8_t[]", stopping.FLAG))
        self.close = weakref.finalize(self, self.library.lib.mx_engine_close, self.handle)


class BoundOps:
    """Ops over the arrays [rows, width] of their buffers, with a KV cache of `context` positions for each text."""

    def __init__(
        self,
        pool: Pool,
        ops: Sequence[Op],
        buffers: Mapping[Buffer, Floats],
        context: int = 0,
        texts: int = 1,
        narrowing: str | None = None,
        store: "ExpertStore | None" = None,
    ) -> None:
        self._store = store
        self._pool, self._ffi, self._lib = pool, pool.library.ffi, pool.library.lib
        self._buffers, self._context, self._texts, self._narrowing = buffers, context, texts, narrowing
        self._lent: list[object] = []
        """Every array that the C ops point into."""
        self.memories: list[HostMemory] = []
        """Those of the recurrent ops."""
        self._rows = limits.BATCH.most
        """Those of the shortest buffer."""
        self._tables = {at: op.table.rows for at, op in enumerate(ops) if isinstance(op, Embed)}
        self._attends = any(isinstance(op, Attention) for op in ops)
        self._ops = self._ffi.new("mx_op[]", [self._op(op) for op in ops])

    def _has_room(self, ops: range, count: int, tokens: Sequence[int], position: int, outputs: int) -> bool:
        """Not every caller is an engine, which has explained any misfit already."""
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
        if not self._has_room(range(start, stop), count, tokens, position, outputs):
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
        self._lent.append(array)
        return self._ffi.cast(f"{kind} *", self._ffi.from_buffer(array))

    def _floats(self, array: Floats | None) -> Any:
        return self._ffi.NULL if array is None else self._pointer("float", np.require(array, np.float32, ["C", "A"]))

    def _operands(self, **operands: Buffer | Weight) -> dict[str, Any]:
        return {name: self._operand(operand) for name, operand in operands.items()}

    def _operand(self, operand: Buffer | Weight) -> dict[str, Any]:
        if isinstance(operand, Buffer):
            rows = self._buffers[operand]
            if rows.dtype != np.float32 or rows.shape[1:] != (operand.width,):
                raise ValueError(f"an array {rows.shape} of {rows.dtype} cannot hold {operand}")
            self._rows = min(self._rows, len(rows))
            return {"rows": self._pointer("float", rows), "width": operand.width}
        layout = operand.layout
        return {
            "storage": self._constant(f"{operand.format.name}_{layout.name}"),
            "rows": operand.rows,
            "columns": operand.columns,
            "body": self._pointer("uint8_t", operand.data) + layout.header_bytes,
            "group_bytes": layout.body_bytes((self._lib.MX_GROUP_ROWS, operand.columns)),
            "expert_bytes": layout.body_bytes((operand.rows, operand.columns)),
            "scales": self._floats(operand.scales),
            **self._narrowed(operand),
        }

    def _narrowed(self, weight: Weight) -> dict[str, Any]:
        """Only the formats that a GPU multiplies as they are have their inputs narrowed, and only NVFP4 to FP4."""
        if not self._narrowing or not weight.takes_input_scale:
            return {}
        kind = self._lib.MX_FP4 if self._narrowing == "fp4" and weight.format is NVFP4 else self._lib.MX_FP8
        return {"narrowing": kind, "input_limits": self._floats(weight.input_limits)}

    def _op(self, op: Op) -> dict[str, Any]:
        """The initializer of an `mx_op`."""
        match op:
            case Embed():
                kind, fields = "embed", self._operands(out=op.out, table=op.table) | {"scale": op.scale}
            case Norm():
                kind, fields = "norm", self._operands(out=op.out, source=op.source)
                fields |= {"gain": self._floats(op.gain), "run": op.gain.size, "epsilon": op.epsilon}
                fields["accumulate"] = op.accumulate
            case Project():
                kind, fields = "project", self._operands(source=op.source)
                targets = [
                    self._operands(out=t.out, weight=t.weight) | {"bias": self._floats(t.bias)} for t in op.targets
                ]
                fields |= {"targets": targets, "target_count": len(targets)}
                fields |= {"scale": op.scale, "accumulate": op.accumulate}
            case Gated():
                kind, fields = "gated", self._operands(out=op.out, source=op.source, gate=op.gate, up=op.up)
                fields["activation"] = self._constant(op.activation)
            case Gate():
                kind, fields = "gate", self._operands(out=op.out, source=op.source, gate=op.gate)
                fields["activation"] = self._constant(op.activation)
            case Copy():
                kind, fields = "copy", self._operands(out=op.out, source=op.source)
                fields |= {"start": op.start, "runs": op.runs}
            case DeltaNet():
                kind, fields = "delta_net", self._operands(out=op.out, source=op.source, decay=op.decay, rate=op.rate)
                shape = op.key_heads, op.value_heads, op.key_size, op.value_size, len(op.taps)
                size = self._lib.mx_delta_net_bytes(self._ffi.new("mx_delta_sizes *", shape))
                self.memories.append(HostMemory(memory := untouched(self._texts * size)))
                fields |= {"shape": shape, "taps": self._floats(op.taps), "epsilon": op.epsilon}
                fields |= {"decay_scale": self._floats(op.decay_scale), "decay_bias": self._floats(op.decay_bias)}
                fields["memory"] = self._pointer("uint8_t", memory)
            case Attention():
                kind, fields = "attention", self._operands(out=op.out, query=op.query, key=op.key, value=op.value)
                cache_bytes = self._lib.mx_cache_bytes(self._context, op.kv_heads, op.head_size)
                fields |= {"heads": op.heads, "kv_heads": op.kv_heads, "head_size": op.head_size, "scale": op.scale}
                fields["window"] = min(op.window, self._context)
                fields["rope"] = (self._floats(op.rope.frequencies), len(op.rope.frequencies), op.rope.interleaved)
                fields["cache"] = self._pointer("uint16_t", untouched(self._texts * cache_bytes))
                fields["cache_bytes"] = cache_bytes
            case Experts():
                kind, fields = "experts", self._operands(out=op.out, source=op.source, router=op.router)
                fields |= self._operands(gate=op.gate, up=op.up, down=op.down) | {"top_k": op.top_k, "scale": op.scale}
                if self._store:
                    fields |= {
                        "store": self._ffi.cast("mx_store *", self._store.handle),
                        "layer": self._store.layers[op],
                    }
                if op.forecast:
                    fields |= self._operands(forecast=op.forecast) | {"foreseen": op.foreseen}
            case KeepOutputs():
                kind, fields = "keep_outputs", self._operands(buffer=op.buffer)
        return {"kind": self._constant(kind), kind: fields}
