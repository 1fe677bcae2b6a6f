"""The matrices that llama.cpp's converter stacks into one with --fuse-qkv and --fuse-gate-up-exps."""

import re
from collections.abc import Iterator
from dataclasses import replace

from mxtile.formats import rows
from mxtile.formats.gguf.checksums import ChecksumGuard
from mxtile.formats.gguf.spec import ARCHITECTURE_KEY, CHECKSUMS_KEY, LIST_CHECKSUM_KEY
from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.quant.table import PlainFormat
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.dimensions import read_dimensions
from mxtile.system.errors import MxtileError

QKV, GATE_UP = "attn_qkv", "ffn_gate_up_exps"
PARTS = {QKV: ("attn_q", "attn_k", "attn_v"), GATE_UP: ("ffn_gate_exps", "ffn_up_exps")}

_FUSED = re.compile(rf"(blk\.[0-9]+\.)({QKV}|{GATE_UP})(\.\w+)")


def _parts(model: ModelFile, tensor: Tensor) -> Iterator[Tensor]:
    found = _FUSED.fullmatch(tensor.name)
    # A Gated DeltaNet layer has no attn_output, and its attn_qkv is one matrix.
    if not found or (found[2] == QKV and found[1] + "attn_output.weight" not in model.tensors):
        yield tensor
        return
    (block, kind, suffix), size = found.groups(), read_dimensions(hyperparameters(model))
    head = model.tensors[norm].shape[0] if (norm := block + "attn_q_norm.weight") in model.tensors else 0
    is_gemma4 = model.metadata[ARCHITECTURE_KEY] == "gemma4"  # Its heads differ by layer.
    keys, first = (tensor.shape[0] - size.heads * head) // 2 if is_gemma4 else size.kv_heads * size.head_size, 0
    counts = (tensor.shape[0] - 2 * keys, keys, keys) if kind == QKV else (size.inner, size.inner)
    is_scale = suffix not in (".weight", ".bias")
    if not is_scale and (min(counts) < 1 or sum(counts) != tensor.shape[-2:][0]):  # A draft head's shape is unchecked.
        raise MxtileError(f"{model.path}: tensor {tensor.name} has the shape {list(tensor.shape)}. Get an intact copy")
    for name, count in zip(PARTS[kind], counts, strict=True):
        yield replace(tensor if is_scale else rows.some_rows(tensor, first, count), name=block + name + suffix)
        first += count


def unfused(model: ModelFile) -> ModelFile:
    """Splits an unquantized model's fused tensors, so that recipes and calibration see each matrix.

    A quantized model is returned as it is, and so is Phi, which older programs read only fused.
    """
    is_plain = all(isinstance(tensor.format, PlainFormat) for tensor in model.tensors.values())
    if not is_plain or model.metadata[ARCHITECTURE_KEY] == "phi3":
        return model
    tensors = {part.name: part for tensor in model.tensors.values() for part in _parts(model, tensor)}
    if tensors.keys() == model.tensors.keys():
        return model
    ChecksumGuard(model).check(model.tensors.values())  # The checksums do not apply to the parts.
    metadata = {key: value for key, value in model.metadata.items() if key not in (CHECKSUMS_KEY, LIST_CHECKSUM_KEY)}
    return replace(model, metadata=metadata, tensors=tensors)
