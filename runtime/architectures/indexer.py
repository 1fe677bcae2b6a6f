"""The indexer of sparse attention: its keys, its tensors and its ops."""

from functools import partial
from typing import Any

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.checkpoint.imported import rearranged
from mxtile.formats.settings import Settings
from mxtile.native.operands import Buffer
from mxtile.native.ops import BLOCK_SIZES, Indexer
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder

HEADS, HEAD_SIZE, BUDGET = (f"attention.indexer.{key}" for key in ("head_count", "key_length", "top_k"))
BLOCK_SIZE = "attention.compress_ratios"


def _check_blocks(settings: Settings, key: str, block_size: int, budget: int) -> None:
    if block_size not in BLOCK_SIZES or budget % block_size:
        raise settings.unsupported(key, f"blocks of {', '.join(map(str, BLOCK_SIZES))} tokens that divide the budget")


def indexer_keys(config: Settings, is_indexed: list[bool]) -> Keys:
    if config.count("indexer_kv_heads") != 1:
        raise config.unsupported("indexer_kv_heads", "an indexer with one key head")
    block_size, budget = (
        config.count("indexer_compress_ratio"),
        config.count("indexer_budget", limit=limits.SPARSE_TOKENS),
    )
    _check_blocks(config, "indexer_compress_ratio", block_size, budget)
    return {
        HEADS: config.count("indexer_n_heads", limit=limits.HEADS),
        HEAD_SIZE: config.count("indexer_head_dim", limit=limits.HEAD_SIZE),
        BUDGET: budget,
        BLOCK_SIZE: np.where(is_indexed, block_size, 0).astype(np.int32),
    }


def convert_indexer(tensors: Conversion, layer: int) -> None:
    source, block = tensors.layer_prefix(layer) + "self_attn.indexer.", f"blk.{layer}.indexer."
    queries = tensors.settings.count(HEADS) * (size := tensors.settings.count(HEAD_SIZE))
    both = tensors.take(source + "index_qk_proj.weight", (queries + size, tensors.size.width))
    for letter, first, count in (("q", 0, queries), ("k", queries, size)):
        tensors.put(f"{block}{letter}_proj.weight", rearranged(partial(rows.some_rows, first=first, count=count), both))
        tensors.gain(f"{source}{letter}_layernorm.weight", f"{block}{letter}_norm.weight", size)


def add_indexer(decoder: Decoder, layer: int, source: Buffer) -> dict[str, Any]:
    """Returns the members that make the layer's `Attention` sparse. With a block size of 0 it stays dense."""
    keys, block = decoder.keys, f"blk.{layer}.indexer."
    heads, size = keys.count(HEADS, limit=limits.HEADS), keys.count(HEAD_SIZE, limit=limits.HEAD_SIZE)
    budget, block_size = (
        keys.count(BUDGET, limit=limits.SPARSE_TOKENS),
        keys.counts(BLOCK_SIZE, decoder.size.layers)[layer],
    )
    if not block_size:
        decoder.tensors.leave_out(block)
        return {}
    _check_blocks(keys, BLOCK_SIZE, block_size, budget)
    query, key = decoder.project(source, block, {"q_proj": heads * size, "k_proj": size})
    query, gain = (
        decoder.normalize(block + "q_norm", query, size),
        decoder.tensors.values(block + "k_norm.weight", size),
    )
    blocks = decoder.buffer("blocks", budget // block_size)
    decoder.ops.append(Indexer(blocks, query, key, gain, decoder.epsilon, decoder.rope, block_size))
    return {"blocks": blocks, "block_size": block_size}
