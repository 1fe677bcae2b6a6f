"""Hands a program to the C engine, and owns the memory that it computes in."""

import mmap
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.errors import MxtileError
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.library import Library, load
from mxtile.native.program import (
    Attention,
    Buffer,
    Embed,
    Experts,
    Gated,
    KeepOutputs,
    Limits,
    Norm,
    Op,
    Program,
    Project,
    Weight,
)

OP_TOKENS_PER_CALL = 2048
"""A large batch comes back to Python after this many ops x tokens, so that Ctrl-C is heard."""


@cache
def _library(target: CpuTarget) -> Library:
    return load(target.artifact())


def _untouched(size: int) -> Bytes:
    """Zeros, aligned to a page, that take up memory only once they are used."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    try:
        return np.frombuffer(mmap.mmap(-1, max(size, 1), flags=flags), np.uint8, size)
    except (OSError, OverflowError) as error:
        raise MxtileError(f"cannot reserve {size / 1e6:.0f} MB of memory; try a shorter context (-c)") from error


class CpuEngine:
    def __init__(self, target: CpuTarget, program: Program, limits: Limits) -> None:
        library = _library(target)
        self._ffi, self._lib = library.ffi, library.lib
        self._limits, self._vocabulary = limits, program.vocabulary
        self._lent: list[object] = []
        """Every array that the C ops point into."""
        self._buffers = {
            buffer: _untouched(4 * limits.batch * buffer.width).view(np.float32).reshape(limits.batch, buffer.width)
            for buffer in program.operands(Buffer)
        }
        self._logits = self._buffers[program.logits]
        self._ops = self._ffi.new("mx_op[]", [self._op(op) for op in program.ops])
        for weight in program.operands(Weight):
            self._lib.mx_map_in(self._ffi.from_buffer("uint8_t[]", weight.data), weight.data.size)
        self._engine = self._lib.mx_engine_open(limits.threads)
        if not self._engine:
            raise MxtileError(f"cannot start {limits.threads} threads; try fewer (-t)")
        self._close_engine = weakref.finalize(self, self._lib.mx_engine_close, self._engine)

    def forward(self, tokens: Sequence[int], position: int, outputs: int = 1) -> Floats:
        if not self._close_engine.alive:
            raise ValueError("the engine is closed")
        self._limits.check(self._vocabulary, tokens, position, outputs)
        ids = self._ffi.new("int32_t[]", list(tokens))
        batch = self._ffi.new("mx_batch *", (ids, len(tokens), position, outputs))
        step = max(1, OP_TOKENS_PER_CALL // len(tokens))
        for first in range(0, len(self._ops), step):
            if not self._lib.mx_engine_run(self._engine, self._ops + first, min(step, len(self._ops) - first), batch):
                raise MxtileError(f"out of memory while running a batch of {len(tokens)} tokens")
        return self._logits[:outputs]

    def close(self) -> None:
        self._close_engine()
        self._lent.clear()
        self._buffers.clear()

    def _pointer(self, kind: str, array: Bytes | Floats) -> Any:
        self._lent.append(array)
        return self._ffi.cast(f"{kind} *", self._ffi.from_buffer(array))

    def _floats(self, array: Floats | None) -> Any:
        return self._ffi.NULL if array is None else self._pointer("float", np.require(array, np.float32, ["C", "A"]))

    def _operands(self, **operands: Buffer | Weight) -> dict[str, Any]:
        return {name: self._operand(operand) for name, operand in operands.items()}

    def _operand(self, operand: Buffer | Weight) -> dict[str, Any]:
        if isinstance(operand, Buffer):
            return {"rows": self._pointer("float", self._buffers[operand]), "width": operand.width}
        layout = operand.layout
        return {
            "storage": getattr(self._lib, f"MX_{operand.format.name}_{layout.name}".upper()),
            "rows": operand.rows,
            "columns": operand.columns,
            "body": self._pointer("uint8_t", operand.data) + layout.header_bytes,
            "group_bytes": layout.body_bytes((self._lib.MX_GROUP_ROWS, operand.columns)),
            "expert_bytes": layout.body_bytes((operand.rows, operand.columns)),
            "scales": self._floats(operand.scales),
        }

    def _op(self, op: Op) -> dict[str, Any]:
        """The initializer of an `mx_op`."""
        match op:
            case Embed():
                kind, fields = "embed", self._operands(out=op.out, table=op.table) | {"scale": op.scale}
            case Norm():
                kind, fields = "norm", self._operands(out=op.out, source=op.source)
                fields |= {"gain": self._floats(op.gain), "run": op.gain.size, "epsilon": op.epsilon}
            case Project():
                kind, fields = "project", self._operands(source=op.source)
                targets = [
                    self._operands(out=t.out, weight=t.weight) | {"bias": self._floats(t.bias)} for t in op.targets
                ]
                fields |= {"targets": targets, "target_count": len(targets)}
                fields |= {"scale": op.scale, "accumulate": op.accumulate}
            case Gated():
                kind, fields = "gated", self._operands(out=op.out, source=op.source, gate=op.gate, up=op.up)
            case Attention():
                kind, fields = "attention", self._operands(out=op.out, query=op.query, key=op.key, value=op.value)
                cache_bytes = self._lib.mx_cache_bytes(self._limits.context, op.kv_heads, op.head_size)
                fields |= {"heads": op.heads, "kv_heads": op.kv_heads, "head_size": op.head_size, "scale": op.scale}
                fields["window"] = min(op.window, self._limits.context)
                fields["rope"] = (self._floats(op.rope.frequencies), len(op.rope.frequencies), op.rope.interleaved)
                fields["cache"] = self._pointer("uint16_t", _untouched(cache_bytes))
            case Experts():
                kind, fields = "experts", self._operands(out=op.out, source=op.source, router=op.router)
                fields |= self._operands(gate=op.gate, up=op.up, down=op.down) | {"top_k": op.top_k, "scale": op.scale}
            case KeepOutputs():
                kind, fields = "keep_outputs", self._operands(buffer=op.buffer)
        return {"kind": getattr(self._lib, f"MX_{kind.upper()}"), kind: fields}
