"""Refuses the settings of a checkpoint that transformers or llama.cpp's converter applies to any architecture.

Most keys of a config.json mean nothing to either, so an unknown one is no error. tests/oracle/test_settings.py watches
which keys transformers reads, and fails for one that neither this file nor the architecture looks at.
"""

from pathlib import PurePosixPath

from mxtile.formats.checkpoint.files import INDEX, WEIGHTS
from mxtile.formats.settings import Settings
from mxtile.runtime.architectures.base import Architecture
from mxtile.system.errors import MxtileError

HADAMARD_PACKING = "hadamard_packing.json"

_OFF = {
    "use_bidirectional_attention": "causal attention",
    "is_encoder_decoder": "decoders without an encoder",
    "per_layer_config": "the same settings in every layer",
    "kv_sharing_modes": "a KV cache for each layer",
    "num_kv_shared_layers": "a KV cache for each layer",
    "configuration_files": "the settings in config.json itself",
}
"""Keys that must be absent, false or empty, with what mxtile implements instead."""
_OTHER_HEADS = ("Classification", "QuestionAnswering")
"""Suffixes of the transformers auto classes that do not generate text."""


def _check_own_code(config: Settings, published: str | None) -> None:
    for auto_class, own in config.table("auto_map").items():
        is_published = published and str(own).rpartition(".")[2] in (
            published,
            published.replace("ForCausalLM", "Model"),
        )
        if own and not is_published and auto_class.startswith("AutoModel") and not auto_class.endswith(_OTHER_HEADS):
            raise MxtileError(
                f"{config.path}: its auto_map gives the model a class of its own ({str(own)[:200]}), whose code "
                "mxtile does not run. If the model works in transformers without trust_remote_code, remove auto_map"
            )


def check_shared_settings(config: Settings, architecture: Architecture) -> None:
    """Refuses unsupported settings. Called for both the top level of a config and its `text_config`."""
    if (path := config.path.with_name(HADAMARD_PACKING)).exists():
        raise MxtileError(
            f"{path} says that the weights are stored under a Hadamard rotation, which mxtile does not implement. "
            "Use llama.cpp, or a checkpoint from before the rotation"
        )
    _check_own_code(config, architecture.own_class)
    # transformers' attention masks treat null as false here.
    if not config.flag("is_causal", "is_causal" not in config.values):
        raise config.unsupported("is_causal", "causal attention")
    for key, implemented in _OFF.items():
        if key not in architecture.own_settings and config.get(key):
            raise config.unsupported(key, implemented)
    if PurePosixPath(config.text("transformers_weights", WEIGHTS)).as_posix() not in (WEIGHTS, INDEX):
        raise MxtileError(
            f"{config.path}: transformers_weights names other weights than {WEIGHTS}. Remove that key, and name "
            "the .safetensors file to use"
        )
