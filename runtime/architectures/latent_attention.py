"""Multi-head latent attention: its keys, its tensors and its ops.

The cache holds one head, of a rotated key and a latent vector. Each query is taken into the latent space by its head's
key matrix, and each result out of it by the value matrix, so no head's keys or values are ever formed.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from mxtile.formats import limits, rows
from mxtile.formats.checkpoint.imported import rearranged, transposed
from mxtile.formats.settings import Settings
from mxtile.native.operands import Buffer
from mxtile.native.ops import Copy, ProjectHeads
from mxtile.runtime.architectures.attention import attend
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import KV_HEADS, VALUE_SIZE
from mxtile.system.errors import MxtileError

QUERY_RANK, RANK, KEY, VALUE = (
    "attention." + name for name in ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")
)
EPSILON = 1e-6
"""That of the two latent norms, which does not follow `rms_norm_eps`."""


@dataclass(frozen=True)
class _Sizes:
    query_rank: int
    """0 if queries are projected in one step."""
    rank: int
    rotated: int
    unrotated: int
    value: int

    @classmethod
    def of(cls, keys: Settings) -> Self:
        if keys.get(KEY) is None:
            raise MxtileError(
                f"{keys.path} lacks {keys.prefix}{KEY}: it was converted before llama.cpp split attn_kv_b by head. "
                "Get a newer conversion, or quantize the checkpoint"
            )
        rank, rotated = keys.count(RANK), keys.count("rope.dimension_count")
        cached = {"attention.key_length": rank + rotated, VALUE_SIZE: rank, KV_HEADS: 1}
        for key, wanted in cached.items():
            if keys.count(key) != wanted:
                raise keys.unsupported(key, f"only {wanted} for this latent attention")
        unrotated = keys.count(KEY, least=rotated + 1, limit=limits.HEAD_SIZE) - rotated
        return cls(keys.count(QUERY_RANK, 0, least=0), rank, rotated, unrotated, keys.count(VALUE))


def latent_attention_keys(config: Settings) -> Keys:
    if config.flag("attention_bias", False):
        raise config.unsupported("attention_bias", "latent attention without biases")
    if not config.flag("rope_interleave", True):
        raise config.unsupported("rope_interleave", "RoPE on adjacent pairs in latent attention")
    rank, rotated = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    return {
        QUERY_RANK: config.count("q_lora_rank", 0, least=0),
        RANK: rank,
        KEY: config.count("qk_nope_head_dim") + rotated,
        VALUE: config.count("v_head_dim"),
        KV_HEADS: 1,
        "attention.key_length": rank + rotated,
        VALUE_SIZE: rank,
        "rope.dimension_count": rotated,
    }


def convert_latent_attention(tensors: Conversion, layer: int) -> None:
    size, heads, width = _Sizes.of(tensors.settings), tensors.size.heads, tensors.size.width
    source, block = tensors.layer_prefix(layer) + "self_attn.", f"blk.{layer}.attn_"
    queries = heads * (size.unrotated + size.rotated)
    tensors.norm(layer, "input_layernorm", "attn_norm")
    if size.query_rank:
        tensors.rename(source + "q_a_proj.weight", block + "q_a.weight", size.query_rank, width)
        tensors.rename(source + "q_a_layernorm.weight", block + "q_a_norm.weight", size.query_rank)
        tensors.rename(source + "q_b_proj.weight", block + "q_b.weight", queries, size.query_rank)
    else:
        tensors.rename(source + "q_proj.weight", block + "q.weight", queries, width)
    tensors.rename(source + "kv_a_proj_with_mqa.weight", block + "kv_a_mqa.weight", size.rank + size.rotated, width)
    tensors.rename(source + "kv_a_layernorm.weight", block + "kv_a_norm.weight", size.rank)
    both = tensors.take(source + "kv_b_proj.weight", (heads * (size.unrotated + size.value), size.rank))
    both = rearranged(partial(rows.as_experts, count=heads), both)
    tensors.put(
        block + "k_b.weight", transposed(rearranged(partial(rows.some_rows, first=0, count=size.unrotated), both))
    )
    tensors.put(block + "v_b.weight", rearranged(partial(rows.some_rows, first=size.unrotated, count=size.value), both))
    tensors.rename(source + "o_proj.weight", block + "output.weight", width, heads * size.value)


def _by_head(decoder: Decoder, name: str, source: Buffer, outputs: int) -> Buffer:
    heads = decoder.size.heads
    out = decoder.buffer(name.rpartition(".")[2], heads * outputs)
    weight = decoder.tensors.weight(name + ".weight", heads, outputs, source.width // heads)
    decoder.ops.append(ProjectHeads(out, source, weight))
    return out


def _joined(decoder: Decoder, name: str, rotated: Buffer, latent: Buffer, heads: int) -> Buffer:
    """Heads that begin with the part for RoPE."""
    out = decoder.buffer(name, rotated.width + latent.width)
    decoder.ops += [Copy(out, rotated, 0, heads), Copy(out, latent, rotated.width // heads, heads)]
    return out


def add_latent_attention(decoder: Decoder, layer: int, gain: float) -> None:
    """`gain` multiplies the whole of both queries and keys, in place of RoPE's magnitude."""
    size, block, heads = _Sizes.of(decoder.keys), f"blk.{layer}.", decoder.size.heads
    head = size.unrotated + size.rotated
    widths = {"attn_q_a": size.query_rank} if size.query_rank else {"attn_q": heads * head}
    widths["attn_kv_a_mqa"] = size.rank + size.rotated
    query, compressed = decoder.project(decoder.begin_layer(block + "attn_norm"), block, widths)
    if size.query_rank:
        normed = decoder.normalize(block + "attn_q_a_norm", query, epsilon=EPSILON)
        (query,) = decoder.project(normed, block, {"attn_q_b": heads * head})
    unrotated, rotated = decoder.parts(query, size.unrotated, size.rotated, runs=heads)
    query = _joined(decoder, "query", rotated, _by_head(decoder, block + "attn_k_b", unrotated, size.rank), heads)
    latent, rotated = decoder.parts(compressed, size.rank, size.rotated)
    latent = decoder.normalize(block + "attn_kv_a_norm", latent, epsilon=EPSILON)
    key, rope = _joined(decoder, "key", rotated, latent, 1), replace(decoder.rope, magnitude=1.0)
    out = attend(decoder, query, key, latent, gain**2 * head**-0.5, rope)
    decoder.add_to_stream(block + "attn_output", _by_head(decoder, block + "attn_v_b", out, size.value))
