"""The sizes that every decoder has: from config.json to GGUF keys, and from those keys to checked numbers."""

from dataclasses import dataclass
from typing import Any

from mxtile.formats import limits
from mxtile.formats.gguf.spec import DRAFT_LAYERS
from mxtile.formats.settings import Settings
from mxtile.system.errors import MxtileError

DEFAULT_EPSILON = 1e-6
KV_HEADS, VALUE_SIZE, DENSE_INNER = "attention.head_count_kv", "attention.value_length", "feed_forward_length"
SECOND_WIDTH = "embedding_length_per_layer_input"
SHARED_INNER, SHARED_COUNT = "expert_shared_feed_forward_length", "expert_shared_count"


def decoder_keys(
    config: Settings,
    context: int = 2048,
    head_size: int | None = None,
    epsilon: float = DEFAULT_EPSILON,
    kv_heads: int | None = None,
    activation: tuple[str, ...] = ("hidden_act", "silu", "swish"),
) -> dict[str, Any]:
    """The GGUF keys of every decoder. The arguments are transformers' defaults for what the config omits.

    A null `num_key_value_heads` is not an omission: it means one KV head for each head.
    `activation` is the config key of the activation function, followed by its accepted names.
    """
    if config.flag("mlp_bias", False):
        raise config.unsupported("mlp_bias", "biases in attention only")
    key, *names = activation
    if config.text(key, names[0]) not in names:
        raise config.unsupported(key, f"the activation {names[0]}")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", head_size or width // heads)
    kv_heads = None if "num_key_value_heads" in config.values else kv_heads
    return {
        "block_count": config.count("num_hidden_layers", limit=limits.LAYERS),
        "context_length": config.count("max_position_embeddings", context),
        "embedding_length": width,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", kv_heads or heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", epsilon),
        "rope.dimension_count": head_size,
    }


@dataclass(frozen=True)
class Dimensions:
    layers: int
    """The number of layers, not counting a draft head's."""
    width: int
    inner: int
    """The intermediate size of the feed-forward network, or of one expert."""
    dense_inner: int
    """That of a layer without experts. Where layers differ, this and `kv_heads` are the largest."""
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    """0 in a dense model."""
    top_k: int
    shared: int
    """The inner size of a shared expert, or 0."""


def read_dimensions(keys: Settings) -> Dimensions:
    width = keys.count("embedding_length", limit=limits.WIDTH)
    heads = keys.count("attention.head_count", limit=limits.HEADS)
    drafting = keys.count(DRAFT_LAYERS, 0, least=0)
    layers = keys.count("block_count", least=1 + drafting, limit=limits.LAYERS) - drafting
    kv_heads = max(keys.counts(KV_HEADS, layers, heads)) or heads
    head_size = keys.count("attention.key_length", width // heads, limit=limits.HEAD_SIZE)
    experts = keys.count("expert_count", 0, least=0, limit=limits.EXPERTS)
    top_k = keys.count("expert_used_count") if experts else 0
    if heads % kv_heads:
        raise MxtileError(f"{keys.path}: {heads} attention heads cannot share {kv_heads} key heads. Get an intact copy")
    if head_size % 2:
        raise MxtileError(f"{keys.path}: heads of size {head_size} are not supported, only even sizes")
    if top_k > experts:
        raise MxtileError(f"{keys.path}: cannot choose {top_k} of {experts} experts. Get an intact copy")
    inner = experts and keys.count("expert_feed_forward_length", 0, least=0, limit=limits.WIDTH)
    dense_inner = max(keys.counts(DENSE_INNER, layers, inner or None, limit=limits.WIDTH))
    shared_count = keys.count(SHARED_COUNT, 0, least=0)
    shared = keys.count(SHARED_INNER, 0, least=0, limit=limits.WIDTH) or inner * shared_count
    return Dimensions(
        layers, width, inner or dense_inner, dense_inner, heads, kv_heads, head_size, experts, top_k, shared
    )
