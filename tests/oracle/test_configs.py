"""A key that config.json leaves out means what it means to transformers."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

from mxtile.formats.settings import Settings
from mxtile.runtime.architectures import architecture_for
from mxtile.system.errors import MxtileError
from tests.runtime.variants import MISTRAL
from tests.tiny_families import SETTINGS
from tests.tiny_models import CONFIGS

pytestmark = pytest.mark.oracle

ALL = CONFIGS | {"mistral": CONFIGS["llama"] | MISTRAL}
SIZES = {"num_attention_heads": 64, "hidden_size": 256, "num_hidden_layers": 12}
SIZES |= {"linear_num_value_heads": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
"""They go with any default, and no default number of key heads equals these heads."""
OWN_SIZES = {
    name: {"num_attention_heads": 32, "num_key_value_heads": 1} for name in ("nemotron", "gptoss", "glm4moe", "lfm2")
}
OWN_SIZES["qwen4moe"] = {"num_experts": 12, "head_dim": 32, "indexer_head_dim": 256}


def our_keys(config):
    settings = Settings(Path("config.json"), config)
    return {key: np.asarray(value).tolist() for key, value in architecture_for(settings).keys(settings).items()}


def completed(config):
    from transformers import AutoConfig

    return json.loads(AutoConfig.for_model(**copy.deepcopy(config)).to_json_string(use_diff=False))


def is_refused_when_completed(config):
    """Whether transformers' default for a missing key does not suit the other keys either."""
    from huggingface_hub.errors import StrictDataclassError

    try:
        our_keys(completed(config))
    except (MxtileError, StrictDataclassError):
        return True
    return False


@pytest.mark.parametrize("name", ALL)
def test_a_missing_key_is_refused_by_name_or_takes_their_default(name):
    whole, accepted = ALL[name] | OWN_SIZES.get(name, {} if name in SETTINGS else SIZES), set()
    for key in whole.keys() - {"model_type"}:
        config = {other: value for other, value in whole.items() if other != key}
        try:
            found = our_keys(config)
        except MxtileError as error:
            assert key in str(error) or (name in SETTINGS and is_refused_when_completed(config)), key
        else:
            assert found == our_keys(completed(config)), key
            accepted.add(key)
    assert accepted >= {"max_position_embeddings", "rms_norm_eps"}
    assert name in SETTINGS or accepted >= {"num_key_value_heads", "rope_theta"}


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text"])
def test_a_text_config_may_leave_out_every_key(model_type):
    config = {"model_type": model_type}
    assert our_keys(config) == our_keys(completed(config))
