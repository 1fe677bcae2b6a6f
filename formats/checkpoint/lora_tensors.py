"""Sorts an adapter's tensors by PEFT's names for them, and finds the names that they share with the base's."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mxtile.formats.checkpoint.lora_settings import MERGE_WITH_PEFT, LoraSettings
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.system.errors import MxtileError

_WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
_SPELLINGS = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
    r"\.router\.layer\.": ".router.",
    r"^embeddings\.": "embed_tokens.",
}
"""transformers renames some tensors as it loads them, and an adapter has the names of the loaded model."""
_OTHER_MODALITY = re.compile(r"[^.]*(vision|visual|audio|projector|connector)")
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "bias",
    "lora_embedding_A": "embedding A",
    "lora_embedding_B": "embedding B",
    "lora_magnitude_vector": "magnitudes",
    "lora_magnitude_vector.weight": "magnitudes",
}
_LORA = re.compile(r"(?P<module>.+?)(?P<inner>(\.base_layer)*)\.(?P<role>lora_.*)")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_ORIGINAL = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")

log = logging.getLogger(__name__)


def shared_name(name: str) -> str:
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


class Wrapper(NamedTuple):
    """One LoRA layer. PEFT nests them where it adapts several parameters of one module."""

    module: str
    depth: int


@dataclass
class LoraTensors:
    path: Path
    layers: dict[Wrapper, dict[str, StoredTensor]] = field(default_factory=lambda: defaultdict(dict))
    """The tensors of each layer, by their role."""
    tokens: dict[str, StoredTensor] = field(default_factory=dict)
    """The rows of trained tokens, by module."""
    originals: dict[str, StoredTensor] = field(default_factory=dict)
    """By shared name, what overwrites a tensor of the base and any that is tied to it, such as a resized embedding."""
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    """By shared name, the tensors of `modules_to_save`, which were trained as copies that are tied to nothing."""


def sort_tensors(path: Path, tensors: Iterable[StoredTensor], settings: LoraSettings) -> LoraTensors:
    found, foreign = LoraTensors(path), 0
    copied = (".modules_to_save.", *(f"{module}." for module in settings.names("modules_to_save")))
    for tensor in tensors:
        name = tensor.name.removeprefix("base_model.model.")
        if _OTHER_MODALITY.match(shared_name(name)):
            foreign += 1
            continue
        tensor.open()  # Checks its type and size.
        if lora := _LORA.fullmatch(name):
            if lora["role"] not in _ROLES:
                raise MxtileError(f"{tensor.path}: mxtile does not know what tensor {name} is for. {MERGE_WITH_PEFT}")
            found.layers[Wrapper(lora["module"], lora["inner"].count("."))][_ROLES[lora["role"]]] = tensor
        elif name.endswith(_TOKENS):
            found.tokens[name.removesuffix(_TOKENS)] = tensor
        elif _ORIGINAL.search(name) or not any(module in name for module in copied):
            found.originals[shared_name(_ORIGINAL.sub("", name))] = tensor
        else:
            found.copies[shared_name(name.replace(copied[0], "."))] = tensor
    if foreign:
        log.info("Leaving out %d vision or audio tensors of the adapter; only the language model is kept", foreign)
    return found
