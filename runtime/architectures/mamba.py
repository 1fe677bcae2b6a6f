"""Mamba2 layers: their keys, their tensors and their ops."""

from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.settings import Settings
from mxtile.native.ops import Convolution, Norm, StateSpace
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.system.errors import MxtileError

INNER = "ssm.inner_size"
_LIMITS = {
    "ssm.conv_kernel": limits.TAPS,
    "ssm.state_size": limits.STATE_SIZE,
    "ssm.group_count": limits.HEADS,
    "ssm.time_step_rank": limits.HEADS,
    INNER: limits.WIDTH,
}


@dataclass(frozen=True)
class MambaSizes:
    conv_kernel: int
    state: int
    groups: int
    heads: int
    inner: int

    @classmethod
    def of(cls, keys: Settings) -> Self:
        size = cls(*(keys.count(key, limit=limit) for key, limit in _LIMITS.items()))
        if size.inner % size.heads or size.heads % size.groups:
            raise MxtileError(
                f"{keys.path}: {size.inner} channels cannot form {size.heads} Mamba heads in {size.groups} groups. "
                "Get an intact copy"
            )
        return size

    @property
    def channels(self) -> int:
        """Those of the convolution."""
        return self.inner + 2 * self.groups * self.state

    @property
    def projected(self) -> int:
        """The gate, the convolution's channels and each head's step."""
        return self.inner + self.channels + self.heads


def mamba_keys(config: Settings, size: MambaSizes, biases: tuple[str, ...]) -> Keys:
    """`biases` are the config's switches for a bias in the projections."""
    for key in biases:
        if config.flag(key, False):
            raise config.unsupported(key, "Mamba projections without a bias")
    for key in ("time_step_limit", "mamba_dt_limit"):
        if config.get(key) not in (None, [0, inf], [0, {"__float__": "Infinity"}]):
            raise config.unsupported(key, "steps without a limit")
    keys = dict(zip(_LIMITS, vars(size).values(), strict=True))
    MambaSizes.of(Settings(config.path, keys))
    return keys


def convert_mamba(tensors: Conversion, layer: int, has_bias: bool) -> None:
    """`has_bias` is for the convolution. llama.cpp needs one, so it gets zeros otherwise."""
    size, width = MambaSizes.of(tensors.settings), tensors.size.width
    source, block = tensors.layer_prefix(layer) + "mamba.", f"blk.{layer}."
    tensors.norm(layer, "input_layernorm", "attn_norm")
    tensors.rename(source + "in_proj.weight", block + "ssm_in.weight", size.projected, width)
    taps = tensors.take(source + "conv1d.weight", (size.channels, 1, size.conv_kernel))
    tensors.put(block + "ssm_conv1d.weight", rows.as_matrix(taps))
    if has_bias:
        tensors.rename(source + "conv1d.bias", block + "ssm_conv1d.bias", size.channels)
    else:
        tensors.put(block + "ssm_conv1d.bias", rows.from_values("", np.zeros(size.channels, np.float32)))
    tensors.rename(source + "dt_bias", block + "ssm_dt.bias", size.heads)
    logs, skip = (rows.folded(tensors.take(source + name, (size.heads,)), size.heads) for name in ("A_log", "D"))
    tensors.put(block + "ssm_a", rows.mapped(logs, lambda values: -np.exp(values.astype(np.float64))))
    tensors.put(block + "ssm_d", skip)
    tensors.put(
        block + "ssm_norm.weight", rows.folded(tensors.take(source + "norm.weight", (size.inner,)), size.groups)
    )
    tensors.rename(source + "out_proj.weight", block + "ssm_out.weight", width, size.inner)


def add_mamba(decoder: Decoder, layer: int) -> None:
    size, block, values = MambaSizes.of(decoder.keys), f"blk.{layer}.", decoder.tensors.values
    (projected,) = decoder.project(decoder.begin_layer(block + "attn_norm"), block, {"ssm_in": size.projected})
    gate, inputs, step = decoder.parts(projected, size.inner, size.channels, size.heads)
    taps = values(block + "ssm_conv1d.weight", size.channels, size.conv_kernel).T
    bias = decoder.tensors.optional_values(block + "ssm_conv1d.bias", size.channels)
    mixed, scanned = decoder.buffer("convolved", size.channels), decoder.buffer("scanned", size.inner)
    decays, skip = (values(block + name, size.heads, 1).ravel() for name in ("ssm_a", "ssm_d"))
    decoder.ops.append(Convolution(mixed, inputs, taps, bias, "silu"))
    decoder.ops.append(
        StateSpace(scanned, mixed, step, decays, values(block + "ssm_dt.bias", size.heads), skip, size.groups)
    )
    gated, normed = decoder.gate(scanned, gate, "silu"), decoder.buffer("normed scan", size.inner)
    gain = values(block + "ssm_norm.weight", size.groups, size.inner // size.groups).ravel()
    decoder.ops.append(Norm(normed, gated, gain, decoder.epsilon, groups=size.groups))
    decoder.add_to_stream(block + "ssm_out", normed)
