"""Recognizes unsupported quantization methods by their tensors, since a config may no longer declare the method."""

import re
from collections.abc import Mapping

from mxtile.formats.checkpoint.quantization_config import refusal
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.system.errors import MxtileError

_ENDINGS = {
    "bitsandbytes": r"weight\.(absmax|quant_map|quant_state\.\w+)|SCB|weight_format",
    "GPTQ": "g_idx",
    "AWQ or GPTQ": "qweight|qzeros",
    "ExLlama": "q_weight|trellis",
    "HQQ": "W_q",
    "AQLM": "codebooks",
    "Quanto": r"weight\._data",
    "torchao": "_weight_qdata",
    "AWQ's or SmoothQuant's scaling of inputs": "pre_quant_scale",
}
"""The tensor name suffixes that identify each method. The first method with a match is reported."""
_INTEGERS = {"U32": "MLX", "I32": "packed integers", "I8": "8-bit integers"}
"""The method that a matrix's integer dtype implies."""
_LORA = re.compile(r"\.lora_(embedding_)?[AB](\.|$)")


def check_importable(tensors: Mapping[str, StoredTensor]) -> None:
    for method, ending in _ENDINGS.items():
        if name := next(filter(re.compile(rf"\.({ending})$").search, tensors), None):
            raise refusal(tensors[name].path, f"{method} (it has the tensor {name})")
    for name, tensor in tensors.items():
        if tensor.dtype in _INTEGERS and len(tensor.shape) > 1 and name.endswith((".weight", ".weight_packed")):
            raise refusal(tensor.path, f"{_INTEGERS[tensor.dtype]} (tensor {name} is {tensor.dtype})")
        if _LORA.search(name):
            raise MxtileError(
                f"{tensor.path} holds a LoRA adapter that is not merged (it has the tensor {name}). Save the "
                "adapter alone with peft's save_pretrained(), and give that folder to --lora"
            )
