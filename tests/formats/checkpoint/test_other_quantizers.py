import numpy as np
import pytest

from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.runtime.test_sources import contents
from tests.tiny_models import edit_config, load_weights, save_weights, write_checkpoint

ATTENTION = "model.layers.0.self_attn."


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("method", "stored"),
    [
        ("bitsandbytes", {"weight": "u1", "weight.absmax": "u1", "weight.quant_state.bitsandbytes__nf4": "u1"}),
        ("bitsandbytes", {"weight": "i1", "SCB": "f4"}),
        ("with GPTQ", {"qweight": "i4", "qzeros": "i4", "scales": "f2", "g_idx": "i4"}),
        ("AWQ", {"qweight": "i4", "qzeros": "i4", "scales": "f2"}),
        ("ExLlama", {"trellis": "i2", "suh": "f2"}),
        ("HQQ", {"W_q": "u1", "scale": "f2"}),
        ("MLX", {"weight": "u4", "scales": "f2", "biases": "f2"}),
        ("packed integers", {"weight_packed": "i4", "weight_scale": "f2"}),
        ("8-bit integers", {"weight": "i1", "weight_scale": "f2"}),
        ("LoRA adapter that is not merged", {"base_layer.weight": "f2", "lora_A.default.weight": "f2"}),
    ],
)
def test_weights_without_their_config_are_named(folder, method, stored):
    weights = load_weights(folder)
    del weights[ATTENTION + "q_proj.weight"]
    save_weights(folder, weights | {f"{ATTENTION}q_proj.{name}": np.ones((64, 1), t) for name, t in stored.items()})
    with pytest.raises(MxtileError, match=rf"model\.safetensors.*{method}"):
        open_source(str(folder))


@pytest.mark.parametrize(
    ("method", "declared"), [("bitsandbytes", {"load_in_4bit": True}), ("MLX", {"bits": 4, "group_size": 64})]
)
def test_a_declaration_without_a_method_is_named(folder, method, declared):
    edit_config(folder, quantization_config=declared)
    with pytest.raises(MxtileError, match=f"quantized with {method}"):
        open_source(str(folder))


@pytest.mark.parametrize(
    "names",
    [
        ("k_proj.k_bias", "v_proj.v_bias"),
        ("k_proj.k_scale", "k_proj.k_bias", "v_proj.v_scale", "v_proj.v_bias"),
        ("attn.k_scale", "attn.k_bias", "k_bmm_quantizer._bias_value", "v_bmm_quantizer._amax"),
    ],
)
def test_what_only_a_quantized_kv_cache_needs_is_left_out(folder, names):
    clean = contents(folder)
    save_weights(folder, load_weights(folder) | {ATTENTION + name: np.ones((1, 2, 1, 32), "f4") for name in names})
    assert contents(folder) == clean


def test_a_bias_that_may_be_the_models_own_is_not_left_out(folder):
    save_weights(folder, load_weights(folder) | {ATTENTION + "v_bias": np.ones(64, "f4")})
    with pytest.raises(MxtileError, match=r"no place for tensor .*v_bias"):
        open_source(str(folder))
