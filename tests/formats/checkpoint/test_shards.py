"""Numbered shards without an index."""

import shutil

import pytest

from mxtile.formats.checkpoint.files import INDEX, find_checkpoint
from mxtile.system.errors import MxtileError
from tests.tiny_models import load_weights, write_checkpoint, write_shards


def numbered(folder, pattern="model-{:05}-of-00003.safetensors", first=1):
    shards = write_shards(write_checkpoint(folder, num_hidden_layers=1))
    (folder / INDEX).unlink()
    return [shard.rename(folder / pattern.format(number)) for number, shard in enumerate(shards, first)]


@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("model-{:05}-of-00003.safetensors", 1),
        ("model-{:05}-of-000003.safetensors", 1),
        ("model.safetensors-{:05}-of-00003.safetensors", 1),
        ("weights_{}-of-3.safetensors", 1),
        ("model-{:05}-of-00003.safetensors", 0),
        ("model-{:05}-of-00002.safetensors", 0),
    ],
)
def test_a_complete_set_opens_by_its_folder_or_by_any_shard(tmp_path, pattern, first):
    names = load_weights(write_checkpoint(tmp_path / "whole", num_hidden_layers=1)).keys()
    shards = numbered(folder := tmp_path / "a", pattern, first)
    (folder / "consolidated.safetensors").write_text("never read")
    for source in (folder, shards[1]):
        assert find_checkpoint(str(source)).tensors().keys() == names


@pytest.mark.parametrize("missing", range(3))
def test_a_missing_shard_is_named(tmp_path, missing):
    (shard := numbered(tmp_path)[missing]).unlink()
    with pytest.raises(MxtileError, match=f"lacks {shard.name}"):
        find_checkpoint(str(tmp_path)).tensors()


def test_what_only_an_index_could_decide_is_refused(tmp_path):
    shards = numbered(tmp_path)
    (stale := tmp_path / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(MxtileError, match="several sets of shards"):
        find_checkpoint(str(tmp_path)).tensors()
    assert find_checkpoint(str(shards[0])).tensors()
    stale.unlink()
    shutil.copy(shards[0], shards[1])
    with pytest.raises(MxtileError, match="is in both"):
        find_checkpoint(str(tmp_path)).tensors()
