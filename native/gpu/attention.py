"""The launches of an `Attention` that the tuned kernels take."""

from typing import NamedTuple

from mxtile.formats.limits import CACHE_BITS
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Extent, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import attention_module, padded_head_size
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.ops import Attention, Rope

F16 = 2
"""The size of an F16 in bytes."""
MAX_SPLITS = 32


class SingleAttention(NamedTuple):
    """Attention for one token: a step of a chain, or else its own launch."""

    op: Attention
    launch: Launch

    @property
    def sources(self) -> list[Extent]:
        return [
            (self.launch.arguments[name]["values"], getattr(self.op, name).width) for name in ("query", "key", "value")
        ]

    @property
    def results(self) -> list[Extent]:
        return [(self.launch.arguments["out"], self.op.out.width)]


def page_bytes(op: Attention) -> int:
    """The size of a page, or of a whole ring of them."""
    numbers = (op.ring_pages or 1) * 2 * op.kv_heads * PAGE_TOKENS * padded_head_size(op.head_size)
    return int(numbers * CACHE_BITS[op.cache_type]) // 8


def rope_fields(memory: Memory, rope: Rope) -> Fields:
    return {"frequencies": memory.floats(rope.frequencies), "pairs": rope.pairs, "interleaved": rope.interleaved}


def attend(memory: Memory, op: Attention, operands: Fields, tokens: int, spans: int, most_spans: int) -> list[Launch]:
    """The launches for one span, or for several of one token each.

    `operands` has the addresses of the op's buffers, its cache and the first span's inputs. `most_spans` is the most
    that a call can have, or 0 in a chain, where no barrier keeps the work space of one attention from the next.
    """
    device, padded, is_quantized = memory.device, padded_head_size(op.head_size), op.cache_type != "f16"
    module, heads, rows = (
        attention_module(op.head_size, op.cache_type),
        spans * tokens * op.heads,
        max(tokens, most_spans),
    )
    arguments = operands | rope_fields(memory, op.rope)
    arguments |= {
        "heads": op.heads,
        "kv_heads": op.kv_heads,
        "window": op.window,
        "tokens": tokens,
        "scale": op.scale,
        "out_width": padded if is_quantized else op.head_size,
        "rotated": memory.zeros("rotated", rows * op.heads * padded * F16),
    }
    after = []
    if is_quantized:
        arguments["out"] = memory.zeros("spread", rows * op.heads * padded * FLOAT)
        restoring = {"source": arguments["out"], "out": operands["out"], "heads": heads, "size": op.head_size}
        after.append(Launch(module, "restore_heads", "Restoring", restoring, (divide_up(heads, ROW_WARPS),)))
    grid, room = (tokens, divide_up(op.heads + 2 * op.kv_heads, ROW_WARPS), spans), ROW_WARPS * 2 * padded * FLOAT
    storing = Launch(module, "store_heads", "Attention", arguments, grid, shared_bytes=room * is_quantized)
    if tokens > 1:
        blocks = op.heads, divide_up(tokens, C.QUERY_WARPS * C.TILE_ROWS)
        block = C.QUERY_WARPS * C.WARP, C.RDNA_QUERY_SHARED if device.target.rdna else C.QUERY_SHARED
        return [storing, Launch(module, "attend_batch", "Attention", arguments, blocks, *block), *after]
    parts = divide_up(op.heads // op.kv_heads, C.SPLIT_HEADS) * op.kv_heads
    splits, owner = min(max(device.multiprocessors // parts, 1), MAX_SPLITS), None if most_spans else op
    arguments = arguments | {
        "splits": splits,
        "partials": memory.zeros(("partials", owner), rows * op.heads * splits * (padded + C.PARTIAL_EXTRA) * FLOAT),
        "arrivals": memory.zeros(("arrivals", owner), rows * op.heads * FLOAT),
    }
    shape = (splits * parts, 1, spans), C.SPLIT_WARPS * C.WARP, C.SPLIT_SHARED
    return [*[storing] * is_quantized, Launch(module, "attend_one", "Attention", arguments, *shape), *after]
