"""The tensors that no recipe quantizes."""

from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.table import F32, Format, PlainFormat

F32_SUFFIXES = (
    "ffn_gate_inp.weight",
    "ffn_gate_inp_shexp.weight",
    "_conv1d.weight",
    "shortconv.conv.weight",
    "ssm_a",
    "ssm_d",
    "ssm_norm.weight",
    "_exps.bias",
)
"""MoE routers, convolution kernels, and vectors that are stored in two dimensions."""
INDEXER_SUFFIXES = ("indexer.q_proj.weight", "indexer.k_proj.weight")
"""They only choose, so no gradient shows calibration what their errors would cost. They keep the source's type."""


def unrounded_format(tensor: TensorInfo) -> Format | None:
    """The tensor's format in every file, or None if that is for the recipe to say."""
    if tensor.name.endswith(INDEXER_SUFFIXES):
        return tensor.format if isinstance(tensor.format, PlainFormat) else F32
    return F32 if len(tensor.shape) == 1 or tensor.name.endswith(F32_SUFFIXES) else None
