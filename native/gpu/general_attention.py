"""The launches of an `Attention` that the tuned kernels do not take, and of its `Indexer`."""

from mxtile.native.engine import Limits
from mxtile.native.gpu.attention import F16, MAX_SPLITS, rope_fields
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import general_attention_module, indexer_module, padded_head_size
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.ops import Attention, Indexer

BLOCKS_EACH = 2
"""How many blocks a launch aims to have for each multiprocessor."""


def _run(op: Attention, tokens: int) -> int:
    """How many tokens can share a block. In sparse attention each reads positions of its own."""
    return 1 if op.blocks else tokens


def _query_blocks(op: Attention, tokens: int) -> int:
    """For one key head of one span."""
    return tokens // (run := _run(op, tokens)) * divide_up(run * op.heads // op.kv_heads, C.TILE_ROWS)


def _splits(device: Device, op: Attention, tokens: int) -> int:
    """It decides the order of the sums, so it does not depend on the other spans."""
    blocks = _query_blocks(op, tokens) * op.kv_heads
    return min(max(BLOCKS_EACH * device.multiprocessors // blocks, 1), MAX_SPLITS)


def partial_floats(device: Device, op: Attention, limits: Limits) -> int:
    """Enough for a whole batch, for a short span that fills the card with splits, and for a token of each sequence."""
    in_splits = BLOCKS_EACH * device.multiprocessors * C.TILE_ROWS
    results = max(limits.batch * op.heads, in_splits, limits.sequences * op.heads * _splits(device, op, 1))
    return int(results * (padded_head_size(op.head_size) + C.PARTIAL_EXTRA))


def attend_generally(
    memory: Memory, limits: Limits, op: Attention, operands: Fields, own: Fields, tokens: int, spans: int
) -> list[Launch]:
    """The launches for one span, or for several of one token each.

    `operands` is as for `attention.attend`, and `own` has the members `blocks` and `skipped`.
    """
    padded, rows, splits = padded_head_size(op.head_size), spans * tokens, _splits(memory.device, op, tokens)
    common = operands | rope_fields(memory, op.rope)
    common |= {name: getattr(op, name) for name in ("heads", "kv_heads", "window", "scale")}
    common |= {
        "tokens": tokens,
        "splits": splits,
        "rotated": memory.zeros("rotated", max(rows, limits.sequences) * op.heads * padded * F16),
        "partials": memory.zeros("general partials", partial_floats(memory.device, op, limits) * FLOAT),
    }
    arguments = own | {
        "common": common,
        "sinks": memory.floats(op.sinks),
        "chosen": op.blocks.width if op.blocks else 0,
        "run": _run(op, tokens),
        "stored_heads": (stored := op.heads + (0 if op.cache_of else 2 * op.kv_heads)),
        "magnitude": op.rope.magnitude,
    }
    arguments |= {name: getattr(op, name) for name in ("block_size", "soft_cap", "temperature", "temperature_period")}

    def launch(kernel: str, grid: tuple[int, ...], threads: int = C.ROW_THREADS, shared_bytes: int = 0) -> Launch:
        module = general_attention_module(op.head_size, op.cache_type)
        return Launch(module, kernel, "GeneralAttention", arguments, grid, threads, shared_bytes)

    rounding_bytes = ROW_WARPS * 2 * padded * FLOAT * (op.cache_type != "f16")
    blocks = spans * _query_blocks(op, tokens), splits, op.kv_heads
    return [
        launch("store_general", (rows, divide_up(stored, ROW_WARPS)), shared_bytes=rounding_bytes),
        launch("attend_general", blocks, C.GENERAL_WARPS * C.WARP, C.GENERAL_SHARED + C.TILE_ROWS * padded * F16),
        launch("join_general", (rows, divide_up(op.heads, ROW_WARPS))),
    ]


def index_page_bytes(op: Indexer) -> int:
    return (PAGE_TOKENS + PAGE_TOKENS // op.block_size) * padded_head_size(op.key.width) * F16


def index_floats(op: Indexer, limits: Limits) -> dict[str, int]:
    """The work space for each token."""
    turned = op.query.width // op.key.width * padded_head_size(op.key.width)
    return {"turned": turned, "scores": divide_up(limits.context, op.block_size)}


def index(memory: Memory, limits: Limits, op: Indexer, operands: Fields, tokens: int) -> list[Launch]:
    """The launches for one span. `operands` has the addresses of the op's buffers, its cache and the span's inputs."""
    size, floats = op.key.width, index_floats(op, limits)
    common = operands | rope_fields(memory, op.rope) | {"heads": (heads := op.query.width // size)}
    common["query"] = {"values": operands["query"], "width": size}
    common["key"] = {"values": operands["key"], "gain": memory.floats(op.gain), "epsilon": op.epsilon, "width": size}
    arguments = {name: memory.zeros(("index", name), tokens * count * FLOAT) for name, count in floats.items()}
    arguments |= {"common": common, "chosen": op.out.width, "block_size": op.block_size}
    arguments |= {"most_blocks": floats["scores"], "magnitude": op.rope.magnitude}
    parts = divide_up(BLOCKS_EACH * memory.device.multiprocessors, tokens)
    module, counts_bytes = indexer_module(size), 2 * (C.ROW_THREADS + ROW_WARPS) * FLOAT
    return [
        Launch(module, "store_index", "Indexer", arguments, (tokens, divide_up(heads + 1, ROW_WARPS))),
        Launch(module, "score_blocks", "Indexer", arguments, (tokens, parts)),
        Launch(module, "choose_blocks", "Indexer", arguments, (tokens,), shared_bytes=counts_bytes),
    ]
