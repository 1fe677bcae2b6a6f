"""The ops of a layer's attention."""

from dataclasses import replace
from typing import Any

import numpy as np

from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Rope
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.fused import QKV
from mxtile.runtime.architectures.indexer import add_indexer

NO_ROPE = Rope(np.zeros(0, np.float32), interleaved=False)


def attend(
    decoder: Decoder, query: Buffer, key: Buffer, value: Buffer, scale: float, rope: Rope, **more: Any
) -> Buffer:
    """Adds an `Attention` with `more` of its members, and returns its result."""
    heads = decoder.size.heads
    head, kv_heads = query.width // heads, key.width * heads // query.width
    if 2 * rope.pairs == head:  # GPUs' tuned attention has no magnitude for RoPE.
        rope, scale = replace(rope, magnitude=1.0), scale * rope.magnitude**2
    out = decoder.buffer("attended", value.width // kv_heads * heads)
    decoder.ops.append(Attention(out, query, key, value, heads, kv_heads, head, scale, rope, **more))
    return out


def add_attention(
    decoder: Decoder,
    layer: int,
    *,
    scale: float | None = None,
    norm: str | None = "attn_norm",
    head_norms: bool = False,
    whole_norms: bool = False,
    gated: bool = False,
    indexed: bool = False,
    rope: Rope | None = None,
    post_norm: str | None = None,
    **more: Any,
) -> None:
    """If `gated`, an output gate follows each head's query. `rope` overrides the model's, and `more` is for `attend`.

    Queries and keys are normalized head by head with `head_norms`, and all heads together with `whole_norms`.
    """
    block, size, head = f"blk.{layer}.", decoder.size, decoder.size.head_size
    queries, keys = size.heads * head, size.kv_heads * head
    widths = {"attn_q": queries * (1 + gated), "attn_k": keys, "attn_v": keys}
    source = decoder.begin_layer(norm and block + norm)
    more |= add_indexer(decoder, layer, source) if indexed else {}
    query, key, value = decoder.project_stacked(source, block, {QKV: widths})
    if whole_norms:
        query, key = decoder.normalize(block + "attn_q_norm", query), decoder.normalize(block + "attn_k_norm", key)
    if gated:
        query, gate = (decoder.part(query, start, head, size.heads) for start in (0, head))
    rope = rope or decoder.rope
    if head_norms:  # The norms' gains can scale just the dimensions that RoPE rotates.
        factors = np.where(np.arange(head) < 2 * rope.pairs, np.float32(rope.magnitude), np.float32(1))
        query = decoder.normalize(block + "attn_q_norm", query, head, factors)
        key = decoder.normalize(block + "attn_k_norm", key, head, factors)
        rope = replace(rope, magnitude=1.0)
    out = attend(decoder, query, key, value, head**-0.5 if scale is None else scale, rope, **more)
    out = decoder.gate(out, gate, "sigmoid") if gated else out
    decoder.add_to_stream(block + "attn_output", out, post_norm and block + post_norm)
