"""The launches of an `Attention`."""

from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import head_module, padded_head_size
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.ops import Attention

F16 = 2
"""The size of an F16 in bytes."""
MAX_SPLITS = 32


def page_bytes(op: Attention) -> int:
    """The size of a page, or of a whole ring of them."""
    return (op.ring_pages or 1) * 2 * op.kv_heads * PAGE_TOKENS * padded_head_size(op.head_size) * F16


def attend(device: Device, memory: Memory, op: Attention, operands: Fields, tokens: int) -> list[Launch]:
    """The launches for one span. `operands` has the addresses of the op's buffers, its cache and the span's inputs."""
    module, padded = head_module("attention", op.head_size), padded_head_size(op.head_size)
    arguments = operands | {
        "frequencies": memory.floats(op.rope.frequencies),
        "pairs": len(op.rope.frequencies),
        "interleaved": op.rope.interleaved,
        "heads": op.heads,
        "kv_heads": op.kv_heads,
        "window": op.window,
        "tokens": tokens,
        "scale": op.scale,
    }
    if tokens == 1:
        parts = divide_up(op.heads // op.kv_heads, C.SPLIT_HEADS)
        splits = min(max(device.multiprocessors // (parts * op.kv_heads), 1), MAX_SPLITS)
        arguments["partials"] = memory.zeros("partials", op.heads * splits * (padded + C.PARTIAL_EXTRA) * FLOAT)
        arguments["arrivals"] = memory.zeros("arrivals", op.heads * FLOAT)
        block = C.SPLIT_WARPS * C.WARP, C.RDNA_SPLIT_SHARED if device.target.rdna else C.SPLIT_SHARED
        return [Launch(module, "attend_one", "Attention", arguments, (splits, parts, op.kv_heads), *block)]
    arguments["rotated"] = memory.zeros("rotated", tokens * op.heads * padded * F16)
    heads, blocks = op.heads + 2 * op.kv_heads, divide_up(tokens, C.QUERY_WARPS * C.TILE_ROWS)
    block = C.QUERY_WARPS * C.WARP, C.RDNA_QUERY_SHARED if device.target.rdna else C.QUERY_SHARED
    return [
        Launch(module, "store_heads", "Attention", arguments, (tokens, divide_up(heads, ROW_WARPS))),
        Launch(module, "attend_batch", "Attention", arguments, (op.heads, blocks), *block),
    ]
