import json

import pytest

from mxtile.formats.checkpoint.quantization_config import read_declaration
from mxtile.formats.settings import Settings
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.tiny_models import edit_config, write_checkpoint


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int"}}}}, "integer"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        ({"quantization": {"quant_algo": "INT4_AWQ"}}, "INT4_AWQ"),
    ],
)
def test_other_kinds_of_quantization_are_refused_before_the_weights_are_looked_at(tmp_path, declared, cause):
    (write_checkpoint(tmp_path, num_hidden_layers=1) / "model.safetensors").unlink()
    if "quantization" in declared:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    else:
        edit_config(tmp_path, quantization_config=declared)
    with pytest.raises(MxtileError, match=f"quantized with .*{cause}"):
        open_source(str(tmp_path))


def blocks(tmp_path, size):
    declared = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"block_structure": size}}}}
    return read_declaration(Settings(tmp_path / "config.json", {"quantization_config": declared})).blocks


@pytest.mark.parametrize("size", [[64, 32], [64.0, 32.0], "64x32"])
def test_a_block_size_in_every_spelling(tmp_path, size):
    assert blocks(tmp_path, size) == ((64, 32),)


@pytest.mark.parametrize("size", [["64", "32"], [64], [0, 32], "big"])
def test_a_block_size_that_cannot_be_read_is_never_ignored(tmp_path, size):
    with pytest.raises(MxtileError, match=r"config\.json.*FP8 block"):
        blocks(tmp_path, size)
