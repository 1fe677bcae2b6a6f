import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.recipes.planning.plan import make_plan, report_plan
from mxtile.recipes.planning.recipe import AUTO, Recipe, Rule, load_recipe, preset_names
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.tiny_models import write_checkpoint


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return open_source(str(write_checkpoint(tmp_path_factory.mktemp("tied"), attention_bias=True)))


@pytest.fixture(scope="module")
def untied_moe(tmp_path_factory):
    return open_source(str(write_checkpoint(tmp_path_factory.mktemp("moe"), "granitemoe", tie_word_embeddings=False)))


def formats(model, recipe, *overrides):
    plan = make_plan(model, load_recipe(recipe).with_overrides(overrides))
    report_plan(model, plan)
    return {entry.name: entry.format.name for entry in plan.entries}


@pytest.mark.parametrize("preset", [name for name in preset_names() if load_recipe(name).rules[0].format is not AUTO])
def test_presets_suit_dense_tied_and_sparse_untied_models(tied, untied_moe, preset):
    dense, sparse = formats(tied, preset), formats(untied_moe, preset)
    preset = {"keep": "bf16", "mxfp6_m": "mxfp6"}.get(preset, preset)
    ends = "mxfp6" if preset.endswith("4") else preset
    assert dense["token_embd.weight"] == sparse["output.weight"] == ends
    assert dense["blk.0.ffn_up.weight"] == sparse["blk.1.ffn_down_exps.weight"] == preset
    assert dense["blk.0.attn_output.weight"] == preset
    assert dense["output_norm.weight"] == dense["blk.0.attn_q.bias"] == sparse["blk.0.ffn_gate_inp.weight"] == "f32"
    assert ("blk.1.ffn_down_exps.scale" in sparse) == (preset not in ("bf16", "q8_0"))
    assert not any(name.endswith(".scale") for name in dense)


def test_the_last_matching_rule_decides(tied):
    found = formats(tied, "nvfp4", "blk.0.*=mxfp8", "*.ffn_down=q8_0", "*norm*=f32")
    assert [found[f"blk.{name}.weight"] for name in ("0.ffn_up", "0.ffn_down", "1.ffn_up", "0.ffn_norm")] == [
        *("mxfp8", "q8_0", "nvfp4", "f32")
    ]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("token_embed.weight=bf16", "matches no tensor .did you mean token_embd.weight"),
        ("output.weight=bf16", "head is tied"),
        ("*norm*=nvfp4", "never quantized"),
    ],
)
def test_a_rule_without_effect_is_an_error(tied, override, cause):
    with pytest.raises(MxtileError, match=cause):
        formats(tied, "mxfp6", override)


def test_a_matrix_without_a_rule_is_an_error(tied):
    with pytest.raises(MxtileError, match="no rule for token_embd"):
        make_plan(tied, Recipe("mine", "", (Rule("blk.*", MXFP6),)))


@pytest.mark.parametrize(
    ("architecture", "inner", "name", "fallback", "reason"),
    [
        ("llama", 96, "blk.0.ffn_down.weight", "q8_0", "96 columns"),
        ("llama", 72, "blk.0.ffn_down.weight", "bf16", "72 columns"),
        ("granitemoe", 40, "blk.0.ffn_gate_exps.weight", "q8_0", "40 rows"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, caplog, architecture, inner, name, fallback, reason):
    found = formats(open_source(str(write_checkpoint(tmp_path, architecture, intermediate_size=inner))), "mxfp6")
    assert (found[name], found["blk.0.attn_q.weight"]) == (fallback, "mxfp6")
    assert f"{name} gets {fallback} instead of mxfp6" in caplog.text
    assert reason in caplog.text


def test_the_file_type_is_that_of_most_weights(tied):
    for recipe, file_type in {"mxfp6": 50, "nvfp4": 1000, "bf16": 32}.items():
        assert make_plan(tied, load_recipe(recipe)).metadata["general.file_type"] == file_type
