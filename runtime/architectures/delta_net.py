"""Qwen3.5's linear attention: its keys, its tensors and its ops."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.checkpoint.imported import rearranged, with_columns_reordered
from mxtile.formats.settings import Settings
from mxtile.native.ops import Activation, DeltaNet
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.system.errors import MxtileError

LENGTH_EPSILON = 1e-6
"""The epsilon of the queries' and keys' L2 norms. It does not follow `rms_norm_eps`."""


def delta_net_keys(config: Settings) -> Keys:
    size, heads = config.count("linear_key_head_dim"), config.count("linear_num_value_heads")
    if config.count("linear_value_head_dim") != size:
        raise config.unsupported("linear_value_head_dim", "values as long as the keys")
    keys = {
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim"),
        "ssm.state_size": size,
        "ssm.group_count": config.count("linear_num_key_heads"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    _Sizes.of(Settings(config.path, keys))
    return keys


@dataclass(frozen=True)
class _Sizes:
    conv_kernel: int
    head: int
    key_heads: int
    value_heads: int

    @classmethod
    def of(cls, keys: Settings) -> Self:
        bounds = {"conv_kernel": limits.TAPS, "state_size": limits.STATE_SIZE}
        bounds |= dict.fromkeys(("group_count", "time_step_rank"), limits.HEADS)
        size = cls(*(keys.count("ssm." + key, limit=limit) for key, limit in bounds.items()))
        if size.value_heads % size.key_heads:
            raise MxtileError(
                f"{keys.path}: {size.value_heads} value heads cannot share {size.key_heads} key heads. "
                "Get an intact copy"
            )
        if keys.count("ssm.inner_size") != size.values:
            raise keys.unsupported("ssm.inner_size", "values as long as the keys")
        return size

    @property
    def values(self) -> int:
        return self.value_heads * self.head

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.head + self.values


def convert_delta_net(tensors: Conversion, layer: int, *, normed: bool = True) -> None:
    """Converts a layer. A checkpoint groups the value heads by key head, and a GGUF interleaves the groups."""
    size, width = _Sizes.of(tensors.settings), tensors.size.width
    source, block = tensors.layer_prefix(layer) + "linear_attn.", f"blk.{layer}."
    qkv = tensors.take(source + "in_proj_qkv.weight", (size.channels, width))
    order = np.arange(size.value_heads).reshape(size.key_heads, -1).T.ravel().tolist()
    by_head = partial(rows.reorder_rows, order=order)
    by_channel = partial(rows.reorder_rows, order=[*range(first := 2 * size.key_heads), *(first + h for h in order)])

    if normed:
        tensors.norm(layer, "input_layernorm", "attn_norm")
    tensors.put(block + "attn_qkv.weight", rearranged(by_channel, qkv))
    for letter, name in {"z": "attn_gate", "b": "ssm_beta", "a": "ssm_alpha"}.items():
        shape = size.values if letter == "z" else size.value_heads, width
        matrix = tensors.take(f"{source}in_proj_{letter}.weight", shape)
        tensors.put(f"{block}{name}.weight", rearranged(by_head, matrix))
    taps = tensors.take(source + "conv1d.weight", (size.channels, 1, size.conv_kernel))
    tensors.put(block + "ssm_conv1d.weight", by_channel(rows.as_matrix(taps)))
    logs, bias = (
        rows.reorder_columns(tensors.take(source + n, (size.value_heads,)), order) for n in ("A_log", "dt_bias")
    )
    tensors.put(block + "ssm_a", rows.mapped(logs, lambda values: -np.exp(values.astype(np.float64))))
    tensors.put(block + "ssm_dt.bias", bias)
    tensors.rename(source + "norm.weight", block + "ssm_norm.weight", size.head)
    out = tensors.take(source + "out_proj.weight", (width, size.values))
    tensors.put(block + "ssm_out.weight", with_columns_reordered(out, order))


def add_delta_net(decoder: Decoder, layer: int, *, norm: str = "attn_norm", activation: Activation = "silu") -> None:
    size, block, values = _Sizes.of(decoder.keys), f"blk.{layer}.", decoder.tensors.values
    pairs = {  # llama.cpp's converter may have fused either pair of matrices into one.
        "attn_qkv_gate": {"attn_qkv": size.channels, "attn_gate": size.values},
        "ssm_beta_alpha": {"ssm_beta": size.value_heads, "ssm_alpha": size.value_heads},
    }
    mixed, gate, rate, decay = decoder.project_stacked(decoder.begin_layer(block + norm), block, pairs)
    taps = values(block + "ssm_conv1d.weight", size.channels, size.conv_kernel).T
    decays = values(block + "ssm_a", size.value_heads), values(block + "ssm_dt.bias", size.value_heads)
    out = decoder.buffer("recalled", size.values)
    decoder.ops.append(DeltaNet(out, mixed, decay, rate, taps, *decays, size.key_heads, LENGTH_EPSILON))
    normed = decoder.normalize(block + "ssm_norm", out, size.head)
    decoder.add_to_stream(block + "ssm_out", decoder.gate(normed, gate, activation))
