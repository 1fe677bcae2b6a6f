"""Tells a language model's GGUF from the other things that llama.cpp keeps in one."""

from mxtile.formats.gguf.spec import ARCHITECTURE_KEY, RECIPE_KEY
from mxtile.formats.model import ModelFile
from mxtile.system.errors import MxtileError

_INSTEAD = "Name the model's own GGUF"
_NO_POOLING = ("0", "-1", str((1 << 32) - 1))
"""llama.cpp's `none` and `unspecified`, the latter signed or not."""


def _other_kind(model: ModelFile) -> tuple[str, str] | None:
    """What the file is, and what to do about it."""
    keys, tensors = model.metadata, model.tensors
    kind, architecture = str(keys.get("general.type")), str(keys.get(ARCHITECTURE_KEY))
    if kind == "adapter" or "adapter.type" in keys or any(name.endswith((".lora_a", ".lora_b")) for name in tensors):
        return "a LoRA adapter", "Merge it into its base model with llama-export-lora, and name the result"
    if kind == "imatrix":
        return "an importance matrix", f"{_INSTEAD}; `mxtile quantize --imatrix` takes this one"
    if kind in ("mmproj", "clip-vision", "projector") or architecture == "clip":
        return "a vision or audio projector (mmproj)", _INSTEAD
    if architecture == "controlvector":
        return "a control vector", _INSTEAD
    if not tensors and "tokenizer.ggml.tokens" in keys:
        return "a vocabulary without weights", _INSTEAD
    pooling, labels = f"{architecture}.pooling_type", f"{architecture}.classifier.output_labels"
    if labels in keys:
        return f"a reranker or classifier (it has {labels})", "Use llama.cpp for it"
    if str(keys.get(pooling, 0)) not in _NO_POOLING and RECIPE_KEY not in keys:  # Our own files keep opening.
        return f"an embedding model or reranker (it has {pooling})", "Use llama.cpp for it"
    return None


def check_is_model(model: ModelFile) -> None:
    if other := _other_kind(model):
        raise MxtileError(f"{model.path} is {other[0]}, not a model that generates text. {other[1]}")
