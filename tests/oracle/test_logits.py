"""Files made with the bf16 recipe give transformers' logits."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.kv_cache import with_kv_cache
from mxtile.recipes.quantize import quantize
from mxtile.runtime.architectures import build_program
from tests.native.programs import open_sequences
from tests.runtime.variants import STORED, STORED_LOGITS, TOKENS, VARIANTS, write_variant
from tests.tiny_families import SETTINGS

pytestmark = pytest.mark.oracle

MAX_MEAN_KL = 0.001
TEXT = (
    "A lighthouse keeper trims the wick, winds the clockwork and writes the weather into a log. On 12 March 1887 the "
    "entry read: wind NW, 40 knots; two ships sighted.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Question: What is the capital of Japan? Answer: Tokyo (東京), which lies on the island of Honshu."
)


def their_logits(source, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    # Its default attention leaves out Gemma 2's soft cap.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def our_logits(path, tokens, backend):
    """Half of the tokens as one batch, and the rest one by one."""
    half, limits = len(tokens) // 2, Limits(len(tokens), threads=2)
    with open_sequences(backend, with_kv_cache(build_program(open_gguf(path)), limits), limits) as engine:
        parts = [engine.forward(tokens[:half], 0, half).copy()]
        parts += [engine.forward(tokens[at : at + 1], at).copy() for at in range(half, len(tokens))]
    return np.concatenate(parts)


def divergences(reference, logits):
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (np.float64(reference), np.float64(logits)))
    return (np.exp(p) * (p - q)).sum(-1)


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_variants(tmp_path, name):
    folder = str(write_variant(tmp_path, name))
    expected = their_logits(folder, TOKENS)
    path = quantize(folder, tmp_path / "model.gguf", recipe="bf16").output
    np.testing.assert_allclose(our_logits(path, TOKENS, select_backend("scalar")), expected, atol=0.02)
    np.testing.assert_allclose(json.loads(STORED_LOGITS.read_text())[name], expected[STORED], atol=2e-4)


def test_a_checkpoint_saved_again_by_transformers_gives_the_same_logits(tmp_path):
    from transformers import AutoModelForCausalLM

    for name in (
        "llama-llama3-rope",
        "mistral-window",
        "granitemoe",
        "mixtral",
        "qwen2",
        "qwen3moe",
        "qwen35moe",
        "gemma3",
        *SETTINGS,
    ):
        folder = write_variant(tmp_path / name, name)
        model = AutoModelForCausalLM.from_pretrained(folder)
        (folder / "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size="200KB")
        path = quantize(str(folder), folder / "model.gguf", recipe="bf16").output
        logits = our_logits(path, TOKENS, select_backend("scalar"))
        np.testing.assert_allclose(logits[STORED], json.loads(STORED_LOGITS.read_text())[name], atol=0.02)


QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "model_type", "tower"),
    [("qwen35", "qwen3_5", QWEN_TOWER), ("qwen35moe", "qwen3_5_moe", QWEN_TOWER), ("gemma3", "gemma3", GEMMA_TOWER)],
)
def test_a_model_that_transformers_saved_with_a_vision_tower(tmp_path, name, model_type, tower):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = AutoModelForCausalLM.from_pretrained(folder := write_variant(tmp_path, name))
    parts = {"text_config": text.config.to_dict(), "vision_config": tower}
    config = AutoConfig.for_model(model_type, **parts, tie_word_embeddings=text.config.tie_word_embeddings)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    (folder / "model.safetensors").unlink()
    whole.save_pretrained(folder)
    path = quantize(str(folder), folder / "model.gguf", recipe="bf16").output
    logits = our_logits(path, TOKENS, select_backend("scalar"))
    np.testing.assert_allclose(logits[STORED], json.loads(STORED_LOGITS.read_text())[name], atol=0.02)


@pytest.mark.parametrize(
    "source",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.full),
        pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.full),
        pytest.param("allenai/OLMo-2-0425-1B-Instruct", marks=pytest.mark.full),
        pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.full),
    ],
)
def test_real_models(tmp_path, source):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(source)(TEXT).input_ids
    expected = their_logits(source, tokens)
    path = quantize(source, tmp_path / "model.gguf", recipe="bf16", threads=2).output
    try:
        for name in ("scalar", "auto"):
            found = divergences(expected, our_logits(path, tokens, select_backend(name)))
            print(
                f"{source} on {name}: KL mean {found.mean():.2g}, median {np.median(found):.2g}, most {found.max():.2g}"
            )
            assert found.mean() < MAX_MEAN_KL
    finally:
        path.unlink()


def store_logits():
    lines = []
    for name in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            logits = np.float64(their_logits(write_variant(Path(folder), name), TOKENS)[STORED]).round(4)
        rows = ",\n".join(f"  {row}" for row in logits.tolist())
        lines.append(f' "{name}": [\n{rows}\n ]')
    STORED_LOGITS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store_logits()
