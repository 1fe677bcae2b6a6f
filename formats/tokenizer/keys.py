"""The GGUF keys that describe a model's text: its tokenizer, chat template and sampling defaults."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from mxtile.formats.model import ModelFile
from mxtile.system.errors import MxtileError

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
MERGES = "tokenizer.ggml.merges"
SCORES = "tokenizer.ggml.scores"
ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
HUGGING_FACE = "tokenizer.huggingface.json"
CHAT_TEMPLATE = "tokenizer.chat_template"
TEMPLATE_TOKENS = "mxtile.template_tokens"
"""A JSON object of the special tokens that the chat template knows by name."""

ROLE_IDS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
}
"""The GGUF key of each special token's id, by its name in tokenizer_config.json and in chat templates."""

END_IDS = (ROLE_IDS["eos_token"], "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
STOP_IDS = "mxtile.stop_token_ids"
"""All the tokens that end a reply: llama.cpp's keys have room for only three."""
EOS_IDS = "tokenizer.ggml.eos_token_ids"
"""The same stop tokens, under the key that ollama reads."""

SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
"""The GGUF key of each sampling setting, by its name in generation_config.json."""
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
"""The values that disable each setting. If a model gives only some settings, the others take these."""
PENALTY_WINDOW = "general.sampling.penalty_last_n"

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
GEMMA4 = "gemma4"
"""The name of a tokenizer model, and of the pre-tokenizer that it implies."""


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _kind(value: object) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, np.ndarray):
        return "a list of numbers"
    return "a list of texts" if isinstance(value, Sequence) else "a number or a flag"


_KINDS = {
    "text": (MODEL, PRE, PREPEND_SCHEME, HUGGING_FACE, CHAT_TEMPLATE, TEMPLATE_TOKENS),
    "a list of texts": (TOKENS, MERGES),
    "a list of numbers": (TOKEN_TYPES, SCORES, STOP_IDS, EOS_IDS, SUPPRESSED),
    "a number or a flag": (ADD_BOS, ADD_EOS, ADD_SPACE_PREFIX, *ROLE_IDS.values(), *END_IDS),
}


def check_kinds(model: ModelFile) -> None:
    """Refuses a file in which one of these keys holds the wrong kind of value."""
    for kind, keys in _KINDS.items():
        for key in keys:
            value = model.metadata.get(key)
            is_empty_list = kind.startswith("a list") and isinstance(value, Sequence | np.ndarray) and not len(value)
            if value is not None and not is_empty_list and _kind(value) != kind:
                raise MxtileError(f"{model.path}: {key} should be {kind}, not {_kind(value)}. Get an intact copy")
