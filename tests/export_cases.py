"""Tiny models with a setting that stock llama.cpp would get wrong."""

from tests.runtime.variants import LLAMA3, MISTRAL
from tests.tiny_tokenizer import BYTE_LEVEL, edit_json, write_tokenizer

WINDOW = 64
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
BETAS = {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 5.0}}
SHIFTED_BETAS = {"rope_scaling": YARN | {"beta_fast": 128.0, "beta_slow": 4.0}}
LLAMA3_ROPE = {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(pattern):
    """A `tokenizer` for `write_checkpoint`."""

    def write(folder):
        rows = write_tokenizer(folder)
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps = [split, BYTE_LEVEL | {"use_regex": False}]
        edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
        return rows

    return write


RESTATED = {
    "mistral-window": MISTRAL | {"sliding_window": WINDOW},
    "mixtral-window-betas": {"architecture": "mixtral", "sliding_window": WINDOW, **BETAS},
    "llama-betas": BETAS,
    "llama-betas-attention-factor": {"rope_scaling": BETAS["rope_scaling"] | {"attention_factor": 0.7}},
    "granite-shifted-betas": {"architecture": "granite", **SHIFTED_BETAS},
    "granitemoe-betas": {"architecture": "granitemoe", **BETAS},
    "qwen2-shifted-betas": {"architecture": "qwen2", **SHIFTED_BETAS},
    "qwen3-shifted-betas": {"architecture": "qwen3", **SHIFTED_BETAS},
    "qwen35-sections": {
        "architecture": "qwen35",
        "rope_parameters": {"rope_type": "default", "mrope_section": [8, 0, 0]},
    },
    "qwen35-shifted-betas": {"architecture": "qwen35", **SHIFTED_BETAS},
}
REFUSED = {
    "qwen2-llama3-rope": ({"architecture": "qwen2", **LLAMA3_ROPE}, "qwen2 has no llama3 RoPE scaling"),
    "qwen3moe-llama3-rope": ({"architecture": "qwen3moe", **LLAMA3_ROPE}, "qwen3moe has no llama3 RoPE scaling"),
    "qwen3-betas": ({"architecture": "qwen3", **BETAS}, "beta_fast and beta_slow"),
    "qwen3-biased": ({"architecture": "qwen3", "attention_bias": True}, "attention_bias"),
    "gemma3-biased": ({"architecture": "gemma3", "attention_bias": True}, "attention_bias"),
    "qwen35-biased": ({"architecture": "qwen35", "attention_bias": True}, "attention_bias"),
    "qwen35-epsilon": ({"architecture": "qwen35", "rms_norm_eps": 0.1}, "rms_norm_eps = 0.1"),
    "qwen2-wide-heads": ({"architecture": "qwen2", "head_dim": 64}, "head_dim to be 128 / 4"),
    "unnamed-pre-tokenizer": ({"tokenizer": split_by(r"\p{L}{1,2}|\P{L}")}, "no pre-tokenizer"),
}
