"""The launch of each op that has no weights and no state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxtile.native.gpu.launches import (
    FLOAT,
    FUSED_ACTIVATIONS,
    ROW_WARPS,
    Fields,
    Launch,
    activation_code,
    columns_grid,
    divide_up,
)
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import NETWORKS, ROWS, STREAMS
from mxtile.native.operands import Buffer
from mxtile.native.ops import Copy, Gate, Inject, MatchStreams, MixStreams, Norm, Op, Route, Scale, SoftCap


@dataclass(frozen=True)
class Tokens:
    """Neighbouring rows of the buffers."""

    memory: Memory
    address: Callable[[Buffer], Any]
    count: int

    def addresses(self, **buffers: Buffer) -> Fields:
        return {name: self.address(buffer) for name, buffer in buffers.items()}

    def normalized(self, norm: Norm) -> Fields:
        gain = self.memory.floats(norm.gain)
        return {"values": self.address(norm.source), "gain": gain, "epsilon": norm.epsilon, "width": norm.run}


def _normalize(tokens: Tokens, op: Norm) -> Launch:
    runs = tokens.count * op.source.width // op.run
    arguments = {"source": tokens.normalized(op), "out": tokens.address(op.out), "runs": runs}
    grid = (divide_up(runs, ROW_WARPS),)
    if op.groups > 1:
        arguments = {"norm": arguments, "groups": op.groups, "accumulate": op.accumulate}
        return Launch(ROWS, "normalize_groups", "GroupedNorm", arguments, grid)
    return Launch(ROWS, "add_normalized" if op.accumulate else "normalize", "Normalization", arguments, grid)


def _gate(tokens: Tokens, op: Gate) -> Launch:
    arguments = tokens.addresses(gate=op.gate, out=op.out)
    arguments |= {"width": op.out.width, "gate_width": op.gate.width, "activation": activation_code(op.activation)}
    grid, source = columns_grid(tokens.count, op.out.width), tokens.address(op.source)
    if op.activation in FUSED_ACTIVATIONS:
        return Launch(ROWS, "gate", "Gating", arguments | {"source": source}, grid)
    return Launch(NETWORKS, "activate_rows", "Activating", arguments | {"up": source}, grid)


def _cap(tokens: Tokens, op: SoftCap) -> Launch:
    arguments = tokens.addresses(source=op.source, out=op.out) | {"width": op.out.width, "limit": op.limit}
    return Launch(ROWS, "soft_cap", "Capping", arguments, columns_grid(tokens.count, op.out.width))


def _scale(tokens: Tokens, op: Scale) -> Launch:
    arguments = {"out": tokens.address(op.buffer), "width": op.buffer.width, "factor": op.factor}
    return Launch(ROWS, "scale", "Scale", arguments, columns_grid(tokens.count, op.buffer.width))


def _copy(tokens: Tokens, op: Copy) -> Launch:
    pitches = {"source_pitch": op.source.width // op.runs, "out_pitch": op.out.width // op.runs}
    arguments = tokens.addresses(source=op.source, out=op.out) | {"length": min(pitches.values())}
    arguments["out" if op.out.width > op.source.width else "source"] += op.start * FLOAT
    return Launch(ROWS, "copy", "Copying", arguments | pitches, (tokens.count * op.runs,))


def _route(tokens: Tokens, op: Route) -> Launch:
    arguments = tokens.addresses(source=op.source, out=op.out) | {"bias": tokens.memory.floats(op.bias)}
    arguments |= {"experts": op.out.width, "top_k": op.top_k, "groups": op.groups, "used_groups": op.used_groups}
    room = 4 * op.out.width * FLOAT
    return Launch(NETWORKS, "route_by_sigmoid", "Route", arguments, (tokens.count,), shared_bytes=room)


def _mix_streams(tokens: Tokens, op: MixStreams) -> Launch:
    arguments = tokens.addresses(source=op.source, gate=op.gate, out=op.out)
    arguments |= {"streams": op.source.width // op.out.width, "width": op.out.width}
    return Launch(STREAMS, "mix_streams", "Streams", arguments, columns_grid(tokens.count, op.out.width))


def _inject(tokens: Tokens, op: Inject) -> Launch:
    arguments = tokens.addresses(source=op.source, gate=op.gate, out=op.out)
    arguments |= {"streams": op.gate.width, "width": op.source.width, "accumulate": op.accumulate, "scale": op.scale}
    grid = *columns_grid(tokens.count, op.source.width), op.gate.width
    return Launch(STREAMS, "inject", "Streams", arguments, grid)


def _match_streams(tokens: Tokens, op: MatchStreams) -> Launch:
    arguments = tokens.addresses(source=op.query, gate=op.key, out=op.out)
    arguments |= {"streams": op.out.width, "width": op.key.width // op.out.width, "least": op.least}
    return Launch(STREAMS, "match_streams", "Streams", arguments, (tokens.count, divide_up(op.out.width, ROW_WARPS)))


TOKENWISE: dict[type[Op], Callable[[Tokens, Any], Launch]] = {
    Norm: _normalize,
    Gate: _gate,
    SoftCap: _cap,
    Scale: _scale,
    Copy: _copy,
    Route: _route,
    MixStreams: _mix_streams,
    Inject: _inject,
    MatchStreams: _match_streams,
}
