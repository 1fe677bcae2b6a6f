"""Opens a checkpoint as a `ModelFile`, like a GGUF: with llama.cpp's keys and tensor names."""

from pathlib import Path

from mxtile.formats.checkpoint.adapters import find_model
from mxtile.formats.checkpoint.files import check_revision, published_name
from mxtile.formats.checkpoint.quantization_config import read_declaration
from mxtile.formats.checkpoint.quantized_tensors import group_quantized
from mxtile.formats.gguf.reader import is_gguf, open_gguf
from mxtile.formats.gguf.spec import ARCHITECTURE_KEY
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.formats.text import read_json
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata
from mxtile.runtime.architectures import architecture_for, build_program
from mxtile.runtime.architectures.config_keys import check_shared_settings
from mxtile.runtime.architectures.conversion import EMBEDDING, Conversion
from mxtile.runtime.architectures.dimensions import read_dimensions
from mxtile.runtime.architectures.fused import unfused
from mxtile.system.errors import MxtileError


def open_source(
    source: str, *, revision: str | None = None, lora: str | None = None, download: bool = True
) -> ModelFile:
    """Opens a checkpoint folder, a .safetensors file in one, a Hugging Face name, or a GGUF.

    `revision` is a branch, tag or commit of a model on Hugging Face. `lora` is a PEFT adapter to merge, and a source
    that is an adapter is merged into the base that it names.
    The configuration is checked before any weights are fetched. Without `download` only their headers are, which is
    enough for a plan but not for reading a tensor.

    A matrix that is already quantized comes in the tile layout where that holds it exactly, and otherwise as F32.
    """
    check_revision(source, revision)
    if (path := Path(source)).is_file() and (path.suffix == ".gguf" or is_gguf(path)):
        if lora is not None:
            raise MxtileError(f"--lora merges into a checkpoint, and {path} is a GGUF. Name the base's checkpoint")
        model = open_gguf(path)
        build_program(model)  # Checks the architecture and every shape.
        return unfused(model)
    checkpoint, adapter = find_model(source, revision, lora)
    config = checkpoint.config
    declared = read_declaration(config)
    architecture = architecture_for(config)
    top = read_json(config.path)  # In `config`, the keys of `text_config` hide those at the top, and both count.
    for level in (Settings(config.path, top), config):
        check_shared_settings(level, architecture)
    keys = architecture.keys(config)
    size = read_dimensions(Settings(config.path, keys))

    stored = group_quantized(checkpoint.tensors(download=download), declared)
    if adapter:
        config, stored = adapter.merged(config, stored, download=download)
    conversion = Conversion(config, keys, size, stored)
    architecture.convert(conversion)
    tensors = conversion.finish()

    keys = conversion.keys | {"vocab_size": tensors[EMBEDDING].shape[0]}
    metadata = {ARCHITECTURE_KEY: architecture.name, "general.type": "model"}
    # A local folder's name is left out, so that a file's bytes do not depend on where its source lay.
    tuned = adapter.location.folder if adapter else None
    if name := published_name(tuned or checkpoint.folder):
        metadata["general.name"] = name
    metadata |= {f"{architecture.name}.{key}": value for key, value in keys.items()}
    metadata |= tokenizer_metadata(checkpoint.folder, top, keys["vocab_size"], tuned)
    return ModelFile(checkpoint.folder, metadata, tensors)
