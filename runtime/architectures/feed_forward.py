"""A layer's feed-forward network, dense or with experts: its tensors and its ops."""

from mxtile.native.operands import Buffer
from mxtile.native.ops import Activation, Gated
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.experts import SOFTMAX, Mixture, add_experts, convert_experts, matrices_of


def convert_network(tensors: Conversion, source: str, names: str, inner: int, activation: Activation = "silu") -> None:
    """Converts a dense network. `names` is a format string that takes `gate`, `up` or `down`."""
    for part in matrices_of(activation):
        shape = (tensors.size.width, inner) if part == "down" else (inner, tensors.size.width)
        tensors.rename(f"{source}{part}_proj.weight", names.format(part) + ".weight", *shape)


def convert_feed_forward(
    tensors: Conversion,
    layer: int,
    *,
    source_norm: str = "post_attention_layernorm",
    norm: str | None = "ffn_norm",
    activation: Activation = "silu",
    mixture: Mixture = SOFTMAX,
) -> None:
    """Converts a layer's network or its experts, and any norm before them."""
    source, block, size = tensors.layer_prefix(layer) + "mlp.", f"blk.{layer}.", tensors.size
    if norm:
        tensors.norm(layer, source_norm, norm)
    if not size.experts or layer < mixture.dense_layers:
        convert_network(tensors, source, block + "ffn_{}", size.dense_inner, activation)
        return
    convert_experts(tensors, layer, activation, mixture)
    if size.shared and mixture.gates_shared:
        tensors.rename(source + "shared_expert_gate.weight", block + "ffn_gate_inp_shexp.weight", 1, size.width)
    if size.shared:
        shared = source + ("shared_expert." if mixture.gates_shared else "shared_experts.")
        convert_network(tensors, shared, block + "ffn_{}_shexp", size.shared, activation)


def gate_and_up(decoder: Decoder, names: str, source: Buffer, width: int, activation: Activation) -> Buffer:
    """Adds the first half of a dense network. `names` is a format string that takes `gate` or `up`."""
    parts = matrices_of(activation)[:-1]
    found = {part: decoder.tensors.weight(names.format(part) + ".weight", width, source.width) for part in parts}
    inner = decoder.buffer("inner", width)
    decoder.ops.append(Gated(inner, source, found.get("gate"), found["up"], activation))
    return inner


def add_network(decoder: Decoder, layer: int, normed: Buffer, activation: Activation, mixture: Mixture) -> None:
    """Adds the routed experts and any shared expert, which sees every token; or else the dense network."""
    block, size = f"blk.{layer}.", decoder.size
    if not size.experts or layer < mixture.dense_layers:
        inner = gate_and_up(decoder, block + "ffn_{}", normed, size.dense_inner, activation)
        decoder.add_to_stream(block + "ffn_down", inner)
        return
    widths = {"ffn_gate_inp": size.experts}
    widths |= {"ffn_gate_inp_shexp": 1} if size.shared and mixture.gates_shared else {}
    widths |= {"ffn_latent_down": mixture.latent} if mixture.latent else {}
    found = dict(zip(widths, decoder.project(normed, block, widths), strict=True))
    source = found.get("ffn_latent_down", normed)
    out = decoder.buffer("mixed", mixture.latent) if mixture.latent else None
    add_experts(decoder, layer, out, source, found["ffn_gate_inp"], activation, mixture)
    if out:
        decoder.add_to_stream(block + "ffn_latent_up", out)
    if size.shared:
        inner = gate_and_up(decoder, block + "ffn_{}_shexp", normed, size.shared, activation)
        share = found.get("ffn_gate_inp_shexp")
        decoder.add_to_stream(block + "ffn_down_shexp", decoder.gate(inner, share, "sigmoid") if share else inner)


def add_feed_forward(
    decoder: Decoder,
    layer: int,
    *,
    norm: str | None = "ffn_norm",
    activation: Activation = "silu",
    post_norm: str | None = None,
    mixture: Mixture = SOFTMAX,
) -> None:
    """Adds the second half of a layer. With a `post_norm` it has to be dense."""
    block = f"blk.{layer}."
    normed = decoder.begin_stage(norm and block + norm)
    if post_norm:
        inner = gate_and_up(decoder, block + "ffn_{}", normed, decoder.size.dense_inner, activation)
        decoder.add_to_stream(block + "ffn_down", inner, block + post_norm)
    else:
        add_network(decoder, layer, normed, activation, mixture)
