"""The launches of a `Convolution` and of a `StateSpace`, and their memory.

`operands` has the addresses of the op's buffers and of the span's inputs, and `address` is that of its slots.
"""

from typing import Any

from mxtile.native.engine import REWIND_TOKENS
from mxtile.native.gpu.delta_net import ring_rows
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, Fields, Launch, activation_code, columns_grid, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import CONVOLUTION, padded_head_size, state_space_module
from mxtile.native.ops import Convolution, StateSpace


def ring_bytes(op: Convolution) -> int:
    return ring_rows(op) * op.source.width * FLOAT


def convolve(memory: Memory, op: Convolution, operands: Fields, address: Any, tokens: int) -> list[Launch]:
    arguments = operands | {
        "taps": memory.floats(op.taps),
        "bias": memory.floats(op.bias),
        "rings": address,
        "channels": op.source.width,
        "conv_size": op.conv_size,
        "ring_rows": ring_rows(op),
        "tokens": tokens,
        "activation": activation_code(op.activation),
        "accumulate": op.accumulate,
        "chunk": (chunk := max(C.CONVOLVED_TOKENS, op.conv_size - 1)),
    }
    grid = columns_grid(divide_up(tokens, chunk), op.out.width)
    return [Launch(CONVOLUTION, "convolve", "Convolution", arguments, grid)]


def state_space_bytes(op: StateSpace) -> int:
    return (op.out.width * padded_head_size(op.state_size) + REWIND_TOKENS * (op.source.width + op.heads)) * FLOAT


def scan(memory: Memory, op: StateSpace, operands: Fields, address: Any, tokens: int) -> list[Launch]:
    arguments = operands | {name: memory.floats(getattr(op, name)) for name in ("decay_scale", "step_bias", "skip")}
    arguments |= {name: getattr(op, name) for name in ("heads", "groups", "state_size")}
    arguments |= {"slots": address, "slot_floats": state_space_bytes(op) // FLOAT}
    arguments |= {"head_size": op.out.width // op.heads, "tokens": tokens}
    module = state_space_module(op.state_size)
    logging = columns_grid(min(tokens, REWIND_TOKENS), op.source.width + op.heads)
    return [
        Launch(module, "scan", "StateSpace", arguments, (divide_up(op.out.width * C.COLUMN_LANES, C.ROW_THREADS),)),
        Launch(module, "log_tokens", "StateSpace", arguments, logging),
    ]
