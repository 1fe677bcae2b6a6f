"""The launches of a `DeltaNet`, and its memory."""

from typing import Any

from mxtile.native.engine import REWIND_TOKENS
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import delta_net_module, padded_head_size
from mxtile.native.ops import Convolution, DeltaNet


def _step_floats(op: DeltaNet) -> int:
    """The floats in one token's step, rounded up to a multiple of four for vector loads."""
    return 4 * divide_up(2 * op.key_heads * padded_head_size(op.key_size) + op.out.width + 2 * op.value_heads, 4)


def ring_rows(op: DeltaNet | Convolution) -> int:
    """The latest inputs that a convolution keeps, with enough to spare for a rewind."""
    return REWIND_TOKENS + op.conv_size - 1


def _parts(op: DeltaNet) -> dict[str, int]:
    """The size in floats of each part of a slot."""
    state = op.out.width * padded_head_size(op.key_size)
    return {"state": state, "log": REWIND_TOKENS * _step_floats(op), "ring": ring_rows(op) * op.source.width}


def slot_bytes(op: DeltaNet) -> int:
    return 4 * divide_up(sum(_parts(op).values()), 4) * FLOAT


def recur(memory: Memory, op: DeltaNet, operands: Fields, address: Any, tokens: int) -> list[Launch]:
    """The launches for one span. `operands` has the op's buffers and the span's inputs, and `address` is its slots'."""
    arguments = operands | {
        "taps": memory.floats(op.taps),
        "decay_scale": memory.floats(op.decay_scale),
        "decay_bias": memory.floats(op.decay_bias),
        "steps": memory.zeros("steps", (REWIND_TOKENS + tokens) * _step_floats(op) * FLOAT),
        "key_heads": op.key_heads,
        "key_size": op.key_size,
        "value_heads": op.value_heads,
        "value_size": op.value_size,
        "channels": op.source.width,
        "conv_size": op.conv_size,
        "slot_floats": slot_bytes(op) // FLOAT,
        "ring_rows": ring_rows(op),
        "step_floats": _step_floats(op),
        "tokens": tokens,
        "epsilon": op.epsilon,
    }
    for name, floats in _parts(op).items():
        arguments[name], address = address, address + floats * FLOAT
    module, heads = delta_net_module(op.key_size), 2 * op.key_heads + op.value_heads
    return [
        Launch(module, "prepare_steps", "DeltaNet", arguments, (REWIND_TOKENS + tokens, divide_up(heads, ROW_WARPS))),
        Launch(module, "recur", "DeltaNet", arguments, (divide_up(op.out.width * C.COLUMN_LANES, C.ROW_THREADS),)),
    ]
