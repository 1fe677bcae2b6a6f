from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.rows import from_values
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.loaders import obstacles
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.sources import open_source
from tests.export_cases import BETAS, QWEN_WORDS, YARN, split_by
from tests.gguf_edits import write_tensors
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import write_sentencepiece_tokenizer

QWEN = {"tokenizer": split_by(QWEN_WORDS)}
GEMMA = {"architecture": "gemma3", "sliding_window_pattern": 6, "rope_local_base_freq": 1e4}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architecture": "granitemoe"}, None),
        ({"architecture": "granitemoe", **BETAS}, "rope_freqs"),
        ({"architecture": "qwen3", **QWEN}, None),
        ({"architecture": "qwen3"}, "splits text"),
        ({"architecture": "qwen3", "rope_scaling": YARN, **QWEN}, "attention factor"),
        ({"architecture": "qwen35", **QWEN}, "draft head"),
        (GEMMA, None),
        (GEMMA | {"rope_local_base_freq": 300.0}, "RoPE base"),
        (GEMMA | {"tokenizer": write_sentencepiece_tokenizer}, "splits text"),
    ],
)
def test_ollama_is_named_only_where_it_follows_the_settings(tmp_path, settings, cause):
    folder = str(write_checkpoint(tmp_path, **settings))
    result = quantize(folder, recipe="q8_0", layout="ggml", dry_run=True)
    assert result.loads_in == ["mxtile", "llama.cpp", *([] if cause else ["ollama"])]
    assert not cause or cause in result.obstacles["ollama"]


@pytest.mark.parametrize(
    ("sibling", "program", "cause"),
    [("blk.0.ffn_up.scale", "ollama", "no scale beside"), ("token_embd.scale", "llama.cpp", "no place for")],
)
def test_siblings_are_judged_by_their_place(tmp_path, sibling, program, cause):
    model = open_source(str(write_checkpoint(tmp_path)))
    found = obstacles(model, [*model.tensors.values(), from_values(sibling, np.float32([2]))])
    assert next(name for name in found if found[name]) == program and cause in found[program]


def test_a_pre_tokenizer_that_is_newer_than_ollama_counts(tmp_path):
    model = open_source(str(write_checkpoint(tmp_path)))
    keys = {key: value for key, value in model.metadata.items() if "huggingface" not in key}
    found = obstacles(replace(model, metadata=keys | {"tokenizer.ggml.pre": "qwen35"}), list(model.tensors.values()))
    assert found == {"mxtile": None, "llama.cpp": None, "ollama": "ollama does not know the pre-tokenizer qwen35"}


@pytest.mark.parametrize(("architecture", "programs"), [("phi2", ["llama.cpp"]), ("unheard", [])])
def test_a_model_that_mxtile_does_not_run_is_exported_as_it_is(tiny_gguf, tmp_path, architecture, programs):
    model = open_gguf(tiny_gguf)
    keys = {**model.metadata, "general.architecture": architecture}
    source = write_tensors(tmp_path / "a.gguf", *model.tensors.values(), metadata=keys)
    result = repack(source, tmp_path / "b.gguf", "ggml")
    assert result.loads_in == programs
    assert result.obstacles["mxtile"] == f"the architecture {architecture} is not supported"
