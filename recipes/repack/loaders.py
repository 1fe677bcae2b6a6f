"""Which programs load a file and compute from it what mxtile does."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mxtile.formats.gguf.spec import ARCHITECTURE_KEY
from mxtile.formats.model import ModelFile, TensorInfo
from mxtile.formats.quant.table import MXFP4, layout_of, stock_format
from mxtile.formats.settings import Settings
from mxtile.formats.tokenizer import keys as tokenizer_keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.export import llama_cpp_obstacle
from mxtile.recipes.repack.layout_conversion import loads_scale_tensors
from mxtile.recipes.repack.stock_settings import HYBRIDS, UnexportableError, export_changes
from mxtile.runtime.architectures import build_program
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.gemma import PERIOD
from mxtile.runtime.architectures.layer_kinds import PATTERN, WINDOW
from mxtile.runtime.architectures.rope import DEFAULT_BASE, FACTORS, is_yarn, rope_magnitude
from mxtile.system.errors import MxtileError

OLLAMA_TYPES = {*range(31), layout_of(MXFP4, "ggml").gguf_type}
OLLAMA_EXPERTS = 512
OLLAMA_PRE_TOKENIZERS = {
    *("default", "gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "gigachat", "a.x-4.0"),
    *("mellum", "exaone4", "smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    *("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "dbrx", "smaug-bpe", "glm4"),
    *("chatglm-bpe", "qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "megrez", "kormo", "tekken", "pixtral"),
    *("gpt-4o", "llama4", "minimax-m2", "deepseek-v3", "hunyuan-dense", "deepseek-coder", "deepseek-llm", "falcon"),
    *("seed-coder", "poro-chat", "viking", "bloom", "gpt3-finnish", "chameleon", "superbpe", "kimi-k2", "grok-2"),
    *("bailingmoe", "bailingmoe2", "llada-moe", "afmoe", "roberta-bpe"),
}
"""The pre-tokenizers known to the llama.cpp inside ollama 0.24. It uses `default` for any other name."""
QWEN_PRE_TOKENIZERS = ("qwen2", "deepseek-r1-qwen", "kormo", "qwen35")
OWN_ENGINE = ("qwen3", "qwen3moe", *HYBRIDS, "gemma3")
"""The architectures that ollama runs on its own engine, which hard-codes many settings."""
UNLIKE_IN_OLLAMA = ("gpt-oss", "gemma4", "mistral3")
"""It runs these on that engine too, with results that differ from transformers' for a test model."""
NOT_IN_OLLAMA = ("qwen4exp",)
FUSED_TENSORS = (".attn_qkv_gate.", ".ssm_beta_alpha.", ".ffn_gate_up_exps.")
GEMMA_SCALED_LAYERS, GEMMA_FACTOR = (34, 48, 62), 8


def _refusal(load: Callable[[ModelFile], object], model: ModelFile) -> str | None:
    """Why `load` refuses the model, without the path and the advice; None if it succeeds."""
    try:
        load(model)
    except MxtileError as error:
        said = str(error).replace(f"{model.path}: ", "").replace(str(model.path), "it")
        return said.split(". ")[0]
    return None


def why_not_run(model: ModelFile) -> str | None:
    """Why mxtile has no forward pass for a GGUF. It then cannot know what llama.cpp should compute."""
    return _refusal(tokenizer_keys.check_kinds, model) or _refusal(build_program, model)


def _is_stock_architecture(model: ModelFile) -> bool:
    import gguf

    return str(model.metadata.get(ARCHITECTURE_KEY)) in gguf.MODEL_ARCH_NAMES.values()


def _llama_cpp(model: ModelFile, tensors: Sequence[TensorInfo], runs: bool) -> str | None:
    own = [tensor for tensor in tensors if tensor.layout.name in ("tile", "cpu")]
    if lacking := next((tensor.format for tensor in own if not stock_format(tensor.format)), None):
        return f"{lacking.name} is no stock type"
    if not runs and not _is_stock_architecture(model):
        return "the architecture is not known"
    try:
        cause = export_changes(model).cause if runs else None
    except UnexportableError as error:
        return error.cause
    if cause := f"the {own[0].layout.name} layout is not llama.cpp's" if own else cause:
        return f"{cause} (export it with --layout ggml)"
    for name in (tensor.name for tensor in tensors if runs and not tensor.weights):
        if not loads_scale_tensors(model, name.rpartition(".")[0] + ".weight") and "gate_up_exps.scale" not in name:
            return f"llama.cpp has no place for {name}"
    return llama_cpp_obstacle(model.metadata)


def _pre_tokenizer(model: ModelFile) -> str | None:
    """The pre-tokenizer's name, if the tokenizer is byte-level."""
    is_byte_level = str(model.metadata.get(tokenizer_keys.MODEL)) == tokenizer_keys.BYTE_LEVEL
    return str(model.metadata.get(tokenizer_keys.PRE, "default")) if is_byte_level else None


def _ollama_gemma(keys: Settings) -> str | None:
    window, pattern = keys.count(WINDOW, 0, least=0), keys.get(PATTERN, PERIOD)
    if isinstance(pattern, np.ndarray):
        pattern = PERIOD if np.array_equal(pattern, np.arange(1, len(pattern) + 1) % PERIOD > 0) else None
    if not window or pattern != PERIOD or keys.number("rope.freq_base_swa", DEFAULT_BASE) != DEFAULT_BASE:
        return "ollama takes the published Gemma 3's sliding layers and their RoPE base for granted"
    is_scaled = keys.count("block_count") in GEMMA_SCALED_LAYERS and window < keys.count("context_length")
    if is_yarn(keys) or (is_scaled and keys.number("rope.scaling.factor", 1) != GEMMA_FACTOR):
        return "ollama takes the published Gemma 3's RoPE scaling for granted"
    return None


def _ollama_engine(model: ModelFile, tensors: Sequence[TensorInfo]) -> str | None:
    architecture, keys = model.metadata[ARCHITECTURE_KEY], hyperparameters(model)
    fused = FUSED_TENSORS if architecture in HYBRIDS else (*FUSED_TENSORS, ".attn_qkv.")
    if name := next((tensor.name for tensor in tensors if any(part in tensor.name for part in fused)), None):
        return f"ollama does not read the fused tensor {name}"
    if not math.isclose(rope_magnitude(keys), 1, rel_tol=1e-4):
        return f"ollama leaves out YaRN's attention factor in {architecture}"
    if model.draft_tensors:
        return "ollama takes the draft head for one of the model's layers"
    if pre_tokenizer := _pre_tokenizer(model):
        splits_alike = pre_tokenizer in (("gpt-2",) if architecture == "gemma3" else QWEN_PRE_TOKENIZERS)
    else:
        splits_alike = architecture == "gemma3" and not model.metadata.get(tokenizer_keys.ADD_SPACE_PREFIX, False)
    if not splits_alike:
        return f"ollama splits text as the published {architecture} models do, and this tokenizer does not"
    return _ollama_gemma(keys) if architecture == "gemma3" else None


def _ollama(model: ModelFile, tensors: Sequence[TensorInfo], runs: bool) -> str | None:
    """Why ollama cannot run a file that llama.cpp loads, or None if it can."""
    if unknown := next((tensor for tensor in tensors if tensor.layout.gguf_type not in OLLAMA_TYPES), None):
        return f"ollama has no {unknown.format.name}"
    if not runs:
        return "mxtile cannot tell what ollama makes of this model"
    if sibling := next((tensor for tensor in tensors if not tensor.weights), None):
        return f"ollama reads no scale beside a matrix, such as {sibling.name}"
    if (architecture := model.metadata[ARCHITECTURE_KEY]) in UNLIKE_IN_OLLAMA:
        return f"ollama runs {architecture} with code of its own, which mxtile cannot vouch for"
    if architecture in NOT_IN_OLLAMA:
        return f"ollama has no {architecture}"
    if architecture in OWN_ENGINE:
        return _ollama_engine(model, tensors)
    if hyperparameters(model).count("expert_count", 0, least=0) > OLLAMA_EXPERTS:
        return f"ollama takes at most {OLLAMA_EXPERTS} experts"
    if FACTORS in model.tensors and architecture != "llama":
        return f"ollama's Granite has no {FACTORS}"
    if (pre_tokenizer := _pre_tokenizer(model)) and pre_tokenizer not in OLLAMA_PRE_TOKENIZERS:
        return f"ollama does not know the pre-tokenizer {pre_tokenizer}"
    return None


def obstacles(
    model: ModelFile, tensors: Sequence[TensorInfo], not_run: str | None = None, parts: int = 1
) -> dict[str, str | None]:
    """Why each program cannot run `model` stored as `tensors`, or None if it can. `not_run` is from `why_not_run`."""
    in_mxtile = not_run or (None if tokenizer_keys.HUGGING_FACE in model.metadata else _refusal(Tokenizer, model))
    in_llama_cpp = _llama_cpp(model, tensors, not not_run)
    in_ollama = in_llama_cpp or _ollama(model, tensors, not not_run)
    if parts > 1:
        in_ollama = in_ollama or "ollama reads no split GGUF"
    return {"mxtile": in_mxtile, "llama.cpp": in_llama_cpp, "ollama": in_ollama}
