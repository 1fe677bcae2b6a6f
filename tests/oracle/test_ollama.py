"""ollama loads the files that `loads_in` says it does, and computes from them what we do."""

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.keys import TOKENS
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.architectures import build_program
from tests.export_cases import BETAS, QWEN_WORDS, RESTATED, YARN, split_by
from tests.native.reference import reference_logits
from tests.oracle.ollama import RefusedError, serving
from tests.runtime.variants import VARIANTS
from tests.tiny_families import SETTINGS
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS

pytestmark = pytest.mark.oracle

QWEN = {"tokenizer": split_by(QWEN_WORDS)}
GEMMA = {"architecture": "gemma3", "num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4}
# ollama rounds the activations of quantized matrices, and in a random model that often tips the router to another
# expert. So quantized models use all their experts, and the choice among them is checked on unquantized ones.
ALL_EXPERTS = {
    "granitemoe": {"architecture": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 5},
    "qwen3moe": {"architecture": "qwen3moe", "num_experts": 6, "num_experts_per_tok": 6, **QWEN},
}
UNQUANTIZED = {"recipe": "bf16", "overrides": ["*=f32"]}
PROMPTS, SAME, CLOSE = 7, 0.03, 0.2


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def exported(folder, settings, options):
    ours = quantize(str(write_checkpoint(folder, **settings)), folder / "ours.gguf", **options).output
    return open_gguf(ours), repack(ours, folder / "export.gguf", "ggml")


def difference(ollama, model, export):
    """Between the log-probabilities of likely letters: the largest after a prompt, and of those the median."""
    tokenizer, tokens = Tokenizer(model), list(model.metadata[TOKENS])
    ids = tokenizer.encode_prompt(CORPUS[:110].strip())
    logits = reference_logits(build_program(model), ids)
    ours = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    letters = {token: index for index, token in enumerate(tokens) if token.isascii() and token.isalpha()}
    ends = [end for end in range(len(ids) - 1) if ours[end].argmax() in letters.values() and tokens[ids[end]] != "Ġ"]
    prompts = {end: "".join(tokens[index] for index in ids[1 : end + 1]).replace("Ġ", " ") for end in ends[-PROMPTS:]}
    found = zip(prompts, ollama.next_tokens(export.output, prompts.values()), strict=True)
    errors = [[abs(theirs[t] - ours[end, letters[t]]) for t in theirs.keys() & letters] for end, theirs in found]
    return np.median([max(each) for each in errors if each])


@pytest.mark.parametrize(
    ("recipe", "calibration"), [(None, "self"), ("mxfp6", "none"), ("mxfp4", "self"), ("mxfp4", "none")]
)
@pytest.mark.parametrize(
    "settings", [{"tie_word_embeddings": False}, *ALL_EXPERTS.values()], ids=["llama", *ALL_EXPERTS]
)
def test_a_quantized_export_loads(ollama, tmp_path, settings, recipe, calibration):
    tokens = 256 if calibration == "self" else None
    options = {"recipe": recipe, "calibration": calibration, "calibration_tokens": tokens}
    model, export = exported(tmp_path, settings, options)
    assert export.loads_in == ["mxtile", "llama.cpp", "ollama"]
    assert difference(ollama, model, export) < CLOSE


@pytest.mark.parametrize(("recipe", "settings"), [("q4_k_m", {}), ("q2_k", {}), ("iq2_s", ALL_EXPERTS["granitemoe"])])
def test_a_stock_recipe_loads_as_it_is(ollama, tmp_path, recipe, settings):
    source = write_checkpoint(tmp_path / "in", **settings, hidden_size=256, intermediate_size=256)
    written = quantize(str(source), tmp_path / "m.gguf", recipe=recipe, calibration_tokens=256)
    assert "ollama" in written.loads_in
    assert difference(ollama, open_gguf(written.output), written) < CLOSE


@pytest.mark.parametrize(
    "settings",
    [
        RESTATED["mixtral-window-betas"],
        RESTATED["granite-shifted-betas"],
        RESTATED["qwen2-shifted-betas"],
        {"architecture": "qwen3", "rope_scaling": YARN | {"attention_factor": 1.0}, **QWEN},
        {"architecture": "granitemoe"},
        {"architecture": "qwen3moe", **QWEN},
        {"architecture": "qwen35moe", "mtp_num_hidden_layers": 0, **QWEN},
        GEMMA | {"sliding_window": 100},
        GEMMA | {"sliding_window": 100, "final_logit_softcapping": 2.0},
        {"architecture": "smollm3"},
        {"architecture": "olmo2"},
        *(
            VARIANTS[name]
            for name in SETTINGS
            if name not in ("gptoss", "gemma4", "gemma4moe", "ministral3", "qwen4moe")
        ),
    ],
    ids=lambda settings: settings["architecture"],
)
def test_settings_that_it_is_said_to_follow(ollama, tmp_path, settings):
    model, export = exported(tmp_path, settings, UNQUANTIZED)
    assert "ollama" in export.loads_in
    assert difference(ollama, model, export) < SAME


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({}, {"recipe": "nvfp4", "calibration": "none"}, "no nvfp4"),
        ({"architecture": "granitemoe", **BETAS}, UNQUANTIZED, "rope_freqs"),
        ({"architecture": "qwen3", "rope_scaling": YARN, **QWEN}, UNQUANTIZED, "attention factor"),
        ({"architecture": "qwen35", **QWEN}, UNQUANTIZED, "draft head"),
        ({"architecture": "gemma3"}, UNQUANTIZED, "sliding layers"),
        *(({"architecture": name}, UNQUANTIZED, "code of its own") for name in ("gptoss", "gemma4")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_is_not_said_to_load_fails_there_or_differs(ollama, tmp_path, settings, options, cause):
    model, export = exported(tmp_path, settings, options)
    assert export.loads_in == ["mxtile", "llama.cpp"] and cause in export.obstacles["ollama"]
    try:
        found = difference(ollama, model, export)
    except RefusedError:
        found = np.inf
    assert found > CLOSE
