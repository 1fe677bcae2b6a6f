"""The functions that define an architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxtile.formats.gguf.spec import ARCHITECTURE_KEY
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.conversion import Conversion

Keys = dict[str, Any]
"""GGUF keys and values, without the architecture's name in front."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """llama.cpp's name for the architecture."""
    model_types: tuple[str, ...]
    """The values of config.json's `model_type` that it serves."""
    keys: Callable[[Settings], Keys]
    """Translates config.json, and refuses what it does not implement."""
    convert: Callable[[Conversion], None]
    """Gives the checkpoint's tensors llama.cpp's names and order of rows."""
    build: Callable[[ModelFile], Program]
    build_draft: Callable[[ModelFile], Program] | None = None
    """Builds the draft head, which predicts the next token from a token and the previous hidden state."""
    takes: Callable[[Settings], bool] = lambda config: True
    """Whether it is the one for a config, where llama.cpp has several architectures for one `model_type`."""
    own_class: str | None = None
    """The class in the publisher's `auto_map`, whose code transformers has since taken in."""
    own_settings: tuple[str, ...] = ()
    """The keys that `keys` reads, among those that `config_keys.py` refuses for other architectures."""


def hyperparameters(model: ModelFile) -> Settings:
    """The GGUF keys under the architecture's name, such as `llama.`."""
    return Settings(model.path, model.metadata, Settings(model.path, model.metadata).text(ARCHITECTURE_KEY) + ".")


def class_name(config: Settings) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def model_type(config: Settings) -> str:
    """A checkpoint's `model_type` or, lacking that, the one that its class implies."""
    return config.text("model_type", class_name(config).partition("For")[0].lower() or None)
