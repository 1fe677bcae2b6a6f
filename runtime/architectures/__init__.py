"""The architectures by name. Each is a file that maps a checkpoint to llama.cpp's names and lists its ops."""

from dataclasses import replace

from mxtile.formats.gguf.file_kinds import check_is_model
from mxtile.formats.gguf.spec import ARCHITECTURE_KEY
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings, Watched
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, class_name, hyperparameters, model_type
from mxtile.runtime.architectures.conversion import EMBEDDING
from mxtile.runtime.architectures.deepseek import DEEPSEEK
from mxtile.runtime.architectures.gemma import GEMMA2, GEMMA3
from mxtile.runtime.architectures.gemma4 import GEMMA4
from mxtile.runtime.architectures.gguf_keys import check_hadamard, check_unread
from mxtile.runtime.architectures.glm import GLM4_MOE
from mxtile.runtime.architectures.gpt_oss import GPT_OSS
from mxtile.runtime.architectures.granite import GRANITE, GRANITE_4, GRANITE_HYBRID, GRANITE_MOE
from mxtile.runtime.architectures.lfm import LFM2, LFM2_MOE
from mxtile.runtime.architectures.llama import LLAMA
from mxtile.runtime.architectures.minimax import MINIMAX_M2
from mxtile.runtime.architectures.ministral import MINISTRAL3
from mxtile.runtime.architectures.nemotron import NEMOTRON, NEMOTRON_MOE
from mxtile.runtime.architectures.olmo import OLMO2, OLMO3
from mxtile.runtime.architectures.phi import PHI3
from mxtile.runtime.architectures.qwen import QWEN2, QWEN3, QWEN3_MOE
from mxtile.runtime.architectures.qwen4 import QWEN4
from mxtile.runtime.architectures.qwen35 import QWEN35, QWEN35_MOE
from mxtile.runtime.architectures.smollm import SMOLLM3
from mxtile.system.errors import MxtileError

ARCHITECTURES = (
    *(LLAMA, GRANITE_MOE, GRANITE, GRANITE_4, GRANITE_HYBRID, QWEN2, QWEN3, QWEN3_MOE, QWEN35, QWEN35_MOE),
    *(GEMMA2, GEMMA3, GEMMA4, SMOLLM3, OLMO2, OLMO3, NEMOTRON_MOE, NEMOTRON, GPT_OSS, GLM4_MOE, DEEPSEEK, MINIMAX_M2),
    *(MINISTRAL3, PHI3, LFM2, LFM2_MOE, QWEN4),
)


def architecture_for(config: Settings) -> Architecture:
    wanted, named = model_type(config), class_name(config)
    for architecture in ARCHITECTURES:
        types = (known.replace("_", "") for known in architecture.model_types)
        if wanted.replace("_", "") in types and architecture.takes(config):
            return architecture
    known = ", ".join(dict.fromkeys(name for architecture in ARCHITECTURES for name in architecture.model_types))
    found = f"{wanted} ({named})" if named else wanted
    raise MxtileError(f"{config.path}: the architecture {found} is not supported. Supported model types: {known}")


def _architecture_of(model: ModelFile) -> Architecture:
    name = Settings(model.path, model.metadata).text(ARCHITECTURE_KEY)
    for architecture in ARCHITECTURES:
        if name == architecture.name:
            return architecture
    known = ", ".join(dict.fromkeys(architecture.name for architecture in ARCHITECTURES))
    raise MxtileError(f"{model.path}: the architecture {name} is not supported. Supported architectures: {known}")


def build_program(model: ModelFile) -> Program:
    """Builds the forward pass, with a GGUF's weights as views of its mapping. Refuses unimplemented settings."""
    check_is_model(model)
    architecture, keys, watched = _architecture_of(model), hyperparameters(model), Watched(model.metadata)
    check_hadamard(keys)
    program = architecture.build(replace(model, metadata=watched))
    check_unread(keys, watched.read)
    return program


def has_draft(model: ModelFile) -> bool:
    """Whether the model has a draft head that mxtile can run."""
    return bool(model.draft_tensors and _architecture_of(model).build_draft)


def build_draft(model: ModelFile) -> Program:
    """The forward pass of the model's own draft head."""
    if (build := _architecture_of(model).build_draft) is None or not model.draft_tensors:
        raise MxtileError(f"{model.path} has no draft head (multi-token prediction) that mxtile can run")
    return build(model)


def vocabulary_size(model: ModelFile) -> int:
    """The width of the logits, found without reading any weights."""
    return model.tensors[EMBEDDING].shape[0]


def trained_context(model: ModelFile) -> int:
    return hyperparameters(model).count("context_length")
