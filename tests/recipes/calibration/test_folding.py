"""Channel scales that move from the norms into the matrices."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.rows import from_values
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.recipes.calibration.folding import LARGEST_SCALE, channel_scales, find_folds
from mxtile.recipes.calibration.stages import cut_into_stages
from mxtile.recipes.planning.job import Request, prepare
from mxtile.recipes.quantize import quantize
from mxtile.runtime.architectures import build_program
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from tests.runtime.variants import write_variant
from tests.tiny_models import load_weights, save_weights, write_checkpoint

TOKENS = list(range(5, 45))
FOLDED = {
    "llama": {"attn_norm", "ffn_norm"},
    "llama-untied-biased": {"attn_norm", "ffn_norm", "output_norm"},
    "granitemoe": {"attn_norm", "ffn_norm"},
    "qwen35moe": {"attn_norm", "post_attention_norm"},
    "gemma3": {"attn_norm", "ffn_norm"},
    "olmo2": {"output_norm"},
}


def logits(file, backend="scalar"):
    with Model.of(file).open(select_backend(backend), Limits(64, cache_type="f16")) as context:
        return context.extend_each(TOKENS).copy()


def folds_of(folder, **options):
    job = prepare(Request(str(folder), folder / "a.gguf", **options))
    return job.planner.model, list(find_folds(cut_into_stages(build_program(job.planner.model)), [job]))


@pytest.mark.parametrize("variant", FOLDED)
def test_any_scales_leave_the_logits_as_they_were(tmp_path, variant):
    (model, folds), rng = folds_of(write_variant(tmp_path, variant), recipe="mxfp6"), np.random.default_rng(0)
    assert {fold.norm.name.split(".")[-2] for fold in folds} == FOLDED[variant]
    factors = {}
    for fold in folds:
        factors |= fold.factors(2 ** rng.integers(-3, 4, fold.norm.run).astype(np.float32))
    scaled = {name: from_values(name, model.values(name) * each) for name, each in factors.items()}
    np.testing.assert_allclose(logits(replace(model, tensors={**model.tensors, **scaled})), logits(model), atol=2e-3)


def test_a_matrix_that_is_to_stay_exact_keeps_its_norm_and_neighbours_unscaled(tmp_path):
    _, folds = folds_of(write_variant(tmp_path, "llama"), overrides=["blk.0.attn_k*=keep", "blk.1.ffn_up*=f32"])
    assert [fold.norm.name for fold in folds] == ["blk.0.ffn_norm.weight", "blk.1.attn_norm.weight"]


def test_a_dead_or_huge_channel_gets_a_bounded_scale(tmp_path):
    _, (fold, *_) = folds_of(write_variant(tmp_path, "llama"))
    stream = np.random.default_rng(0).normal(size=(50, fold.norm.run)).astype(np.float32)
    stream[:, :3] *= np.float32([0, 1e-20, 1e20])
    assert list(channel_scales(fold, [stream])[:3]) == [1, 1 / LARGEST_SCALE, LARGEST_SCALE]
    assert (channel_scales(fold, [0 * stream]) == 1).all()


def test_channels_that_stand_out_are_evened_out_unless_that_is_declined(tmp_path, mxtile):
    folder = write_checkpoint(tmp_path / "in", hidden_size=256, intermediate_size=256, tie_word_embeddings=False)
    weights = load_weights(folder)
    for name, values in weights.items():
        if values.shape[-1] == 256 and not any(part in name for part in ("embed", "o_proj", "down_proj")):
            values[..., 7] *= 64 if values.ndim == 1 else 1 / 64
    save_weights(folder, weights)
    options = "--recipe", "q6_k", "--calibration-tokens", 512
    mxtile("quantize", folder, *options, "--no-fold", "-o", tmp_path / "plain.gguf")
    folded = quantize(str(folder), tmp_path / "a.gguf", recipe="q6_k", calibration_tokens=512)
    source, plain = open_source(str(folder)), open_gguf(tmp_path / "plain.gguf")
    norms = [name for name in source.tensors if "norm" in name]
    assert all(np.array_equal(plain.values(name), source.values(name)) for name in norms)
    assert all(folded.changes[name].note == "scaled" and not folded.changes[name].exact for name in norms)
    with_it, without = ((logits(one, "auto") - logits(source)).std() for one in (open_gguf(folded.output), plain))
    assert with_it < 0.7 * without
