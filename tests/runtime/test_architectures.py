import json
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.rows import from_values
from mxtile.native.engine import Limits
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.operands import Weight
from mxtile.recipes.quantize import quantize
from mxtile.runtime.architectures import build_program, trained_context
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.native.reference import reference_logits
from tests.runtime.variants import STORED, STORED_LOGITS, TOKENS, VARIANTS, write_variant
from tests.tiny_models import write_checkpoint


@pytest.mark.parametrize("name", VARIANTS)
def test_a_checkpoint_and_its_bf16_file_give_the_logits_of_transformers(tmp_path, name):
    folder = str(write_variant(tmp_path, name))
    path = quantize(folder, tmp_path / "model.gguf", recipe="bf16").output
    programs = (with_kv_cache(build_program(m), Limits(len(TOKENS))) for m in (open_source(folder), open_gguf(path)))
    direct, stored = (reference_logits(program, TOKENS) for program in programs)
    np.testing.assert_array_equal(direct, stored)
    # The tolerance is for the F16 cache.
    np.testing.assert_allclose(stored[STORED], json.loads(STORED_LOGITS.read_text())[name], atol=0.01)


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return open_gguf(tiny_gguf)


def test_weights_are_views_of_the_file_and_a_tied_head_is_the_embedding(model):
    weights = build_program(model).operands(Weight)
    assert sorted(weight.name for weight in weights) == sorted(n for n, t in model.tensors.items() if len(t.shape) > 1)
    assert all(np.shares_memory(weight.data, model.tensors[weight.name].read()) for weight in weights)
    assert trained_context(model) == 256


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "mamba is not supported.*llama, granitemoe"),
        ("general.architecture", None, "general.architecture is missing"),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.block_count", "2", "block_count is '2', and should be a whole number"),
        ("llama.block_count", 0, "block_count is 0"),
        ("llama.block_count", 1, "blk.1.attn_norm.weight has no place"),
        ("llama.block_count", 2000, "lacks the tensor blk.2.attn_norm"),
        ("llama.embedding_length", 64, r"token_embd.weight has shape \[400, 128\].*\[400, 64\]"),
        ("llama.attention.head_count_kv", 3, "4 attention heads cannot share 3"),
        ("llama.attention.key_length", 1 << 30, "numbers in a head, and the limit"),
        ("llama.attention.key_length", 33, "heads of size"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.rope.freq_base", np.float64(-1), "freq_base is -1"),
        ("llama.rope.dimension_count", 16, "dimension_count = 16 is not supported"),
        ("llama.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("llama.rope.scaling.attn_factor", -1.0, "attn_factor is -1"),
    ],
)
def test_wrong_hyperparameters_are_named(model, key, value, cause):
    with pytest.raises(MxtileError, match=cause):
        build_program(replace(model, metadata={**model.metadata, key: value}))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("blk.0.ffn_up.bias", np.zeros(192), "ffn_up.bias has no place"),
        ("output_norm.weight", np.full(128, np.nan), "output_norm.weight holds NaN"),
        ("blk.0.attn_q.bias", np.zeros(64), "attn_q.bias has shape"),
        ("rope_freqs.weight", np.zeros(16), "not positive"),
    ],
)
def test_wrong_tensors_are_named(model, name, values, cause):
    with pytest.raises(MxtileError, match=cause):
        build_program(replace(model, tensors={**model.tensors, name: from_values(name, np.float32(values))}))


@pytest.mark.parametrize(
    "changed",
    [
        {"no_rope_layers": [1, 0, 1, 0]},
        {"no_rope_layer_interval": 2},
        {"use_sliding_window": True, "sliding_window": 1 << 20},
    ],
)
def test_smollm3_with_another_pattern_of_layers_is_refused(tmp_path, changed):
    with pytest.raises(MxtileError, match=next(iter(changed))):
        open_source(str(write_checkpoint(tmp_path, "smollm3", **changed)))
