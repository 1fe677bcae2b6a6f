"""No key that transformers or llama.cpp acts on is passed over."""

import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.settings import Settings, Watched
from mxtile.recipes.quantize import quantize
from mxtile.runtime.architectures import ARCHITECTURES, build_program
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.fused_files import STACKS, fuse
from tests.gguf_edits import write_tensors
from tests.oracle import llama_cpp
from tests.runtime.variants import TOKENS, VOCABULARY, write_variant
from tests.tiny_families import SETTINGS

pytestmark = pytest.mark.oracle

FAMILIES = ("llama", "mixtral", "granite", "granitemoe", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma3")
FAMILIES += ("smollm3", "olmo2", *SETTINGS)
NO_EFFECT_ON_LOGITS = {
    # Training, and what a call returns or sets aside.
    *("attention_dropout", "initializer_range", "router_aux_loss_coef", "router_jitter_noise"),
    *("gradient_checkpointing", "return_dict", "output_router_logits", "number_of_conv_states"),
    *("resid_pdrop", "rescale_prenorm_residual", "num_logits_to_keep"),
    # The precision of the arithmetic, and the kernels.
    *("dtype", "fusion_config", "chunk_size", "mamba_chunk_size", "use_mamba_kernels"),
    # What the hashes of n-grams and the size of their table were made from. A checkpoint holds the results.
    *("seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"),
    # The parts of other kinds of model.
    *("decoder", "generator", "text_encoder"),
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
}


def keys_that_transformers_reads(folder, monkeypatch):
    """While it loads the model and generates, whether the config has them or not. Sampling settings are left out."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

    config, read, original = AutoConfig.from_pretrained(folder), set(), PreTrainedConfig.__getattribute__

    def watch(self, key):
        read.add(key)
        return original(self, key)

    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedConfig, "__getattribute__", watch)
        model = AutoModelForCausalLM.from_pretrained(folder, config=config)
        model.generate(torch.tensor([TOKENS[:3]]), max_new_tokens=2, do_sample=False)
    settings = (key for key in read if not key.startswith("_") and not callable(getattr(type(config), key, None)))
    found = {key for key in settings if key in config.to_dict() or not hasattr(type(config), key)}
    return found - GenerationConfig().to_dict().keys()


@pytest.mark.parametrize("name", [*FAMILIES, "mistral", "llama-yarn"])
def test_we_read_every_key_that_transformers_reads(tmp_path, monkeypatch, name):
    folder, ours, original = write_variant(tmp_path, name), set(), Settings.get
    theirs = keys_that_transformers_reads(folder, monkeypatch)
    monkeypatch.setattr(Settings, "get", lambda self, key, *rest: (ours.add(key), original(self, key, *rest))[1])
    open_source(str(folder))
    assert {"hidden_size", "is_causal"} <= theirs
    assert not (missed := theirs - ours - NO_EFFECT_ON_LOGITS), " ".join(sorted(missed))


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(f"the {n} lamps of the harbour burn" for n in range(40)))
    return path


def exported(tmp_path, name):
    """In F32, since llama.cpp rounds the inputs of a BF16 matrix."""
    options = {"recipe": "bf16", "overrides": ["*=f32"], "layout": "ggml"}
    return quantize(str(write_variant(tmp_path, name)), tmp_path / "plain.gguf", **options).output


def with_keys(model, keys):
    prefix = model.metadata["general.architecture"]
    return replace(model, metadata={**model.metadata, **{f"{prefix}.{key}": value for key, value in keys.items()}})


def written(model, path):
    return write_tensors(path, *model.tensors.values(), metadata=model.metadata)


def keys_of_llama_cpp():
    """Those under an architecture's name: the gguf package's, and any more that the build itself spells out."""
    groups = (group for group in vars(gguf.Keys).values() if isinstance(group, type))
    names = (name for group in groups for name in vars(group).values() if isinstance(name, str))
    found = {name.removeprefix("{arch}.") for name in names if re.fullmatch(r"\{arch\}\.[\w.]+", name)}
    folder = llama_cpp.program("llama-perplexity").resolve().parent
    for binary in {path.resolve() for at in (folder, folder.parent / "lib") for path in at.glob("libllama.*")}:
        found |= {name.decode() for name in re.findall(rb"\0%s\.([a-z][\w.]+)(?=\0)", binary.read_bytes())}
    return found


READ_WITHOUT_EFFECT = {"embedding_length_out": 128, "vocab_size": VOCABULARY, "expert_used_count": 0, "pooling_type": 3}
READ_WITHOUT_EFFECT |= {"expert_group_used_count": 3, "rope.scaling.finetuned": False, "rope.scale_linear": 3.0}
READ_WITHOUT_EFFECT |= {"rope.scaling.original_context_length": 16, "deepstack_mapping": np.int32([0, 1])}
READ_WITHOUT_EFFECT |= {"expert_feed_forward_length": 64, "rope.freq_base_swa": 70.0}
"""Keys that llama.cpp loads though they do not change a text's logits, each with a value of its type."""


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_acts_on_no_key_that_we_pass_over(tmp_path, text, name):
    """It refuses a key that it reads if that has the wrong type, and none has the type int8."""
    llama_cpp.require_architecture(name)
    known, path = keys_of_llama_cpp(), exported(tmp_path, name)
    model, passed_over = open_gguf(path), {}
    prefix, watched = model.metadata["general.architecture"], Watched(model.metadata)
    next(each for each in ARCHITECTURES if each.name == prefix).build(replace(model, metadata=watched))
    for key in sorted(known):
        changed = with_keys(model, {key: np.int8(7)})
        try:
            build_program(changed)
        except MxtileError:
            continue
        if f"{prefix}.{key}" not in {*watched.read, *model.metadata}:
            passed_over[key] = READ_WITHOUT_EFFECT.get(key, np.int8(7))
    assert "ssm.dt_b_c_rms" in passed_over and "attention.causal" in known - passed_over.keys()
    crowded = written(with_keys(model, passed_over), tmp_path / "crowded.gguf")
    assert llama_cpp.perplexity(crowded, text, chunks=1) == llama_cpp.perplexity(path, text, chunks=1)


def divergence(mxtile, path, text, ours=None):
    """Of our logits from llama.cpp's."""
    llama_cpp.perplexity(path, text, chunks=1, save=(saved := path.with_suffix(".kld")))
    found = mxtile("eval", ours or path, "--text", text, "--reference", saved, "--json").json()
    return found["results"][0]["kld_mean"]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granite", {"rope.scaling.finetuned": False}),
        ("granite", {"attention.scale": 0.0, "residual_scale": 0.0, "embedding_scale": 0.0}),
        *((name, {"rope.scaling.attn_factor": 1.4}) for name in ("llama", "llama-yarn", "qwen35", "gemma3")),
        ("gemma3", {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 64}),
    ],
)
def test_a_key_that_we_implement_acts_as_in_llama_cpp(tmp_path, mxtile, text, name, keys):
    plain = exported(tmp_path, name)
    changed = written(with_keys(open_gguf(plain), keys), tmp_path / "changed.gguf")
    assert divergence(mxtile, changed, text) < 2e-4 < divergence(mxtile, changed, text, plain) / 3


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3-yarn-attn-factor", {"rope.scaling.yarn_attn_factor": 0.8782488}),
        ("mixtral", {"attention.head_count_kv": np.int32([2, 2]), "feed_forward_length": np.int32([64, 64])}),
        ("qwen3-yarn-attention-factor", {}),
    ],
)
def test_other_files_give_the_logits_of_llama_cpp(tmp_path, mxtile, text, name, keys):
    changed = written(with_keys(open_gguf(exported(tmp_path, name)), keys), tmp_path / "changed.gguf")
    assert divergence(mxtile, changed, text) < 2e-4


@pytest.mark.parametrize("name", ["llama-untied-biased", "qwen35moe"])
def test_fused_files_give_the_logits_of_llama_cpp(tmp_path, mxtile, text, name):
    # Build 9222 crashes on a Qwen3.5 with fused Q, K and V.
    stacks = ["ffn_gate_up_exps"] if name == "qwen35moe" and llama_cpp.is_build_9222() else STACKS
    assert divergence(mxtile, fuse(exported(tmp_path, name), tmp_path / "fused.gguf", stacks=stacks), text) < 2e-4
