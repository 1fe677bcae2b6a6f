"""What a downloaded folder's names and links may lead to."""

import json
import os
import re

import pytest

from mxtile.formats.checkpoint.files import INDEX
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.tiny_models import write_checkpoint, write_shards


@pytest.fixture
def folder(tmp_path):
    folder = write_checkpoint(tmp_path / "snapshots" / "main", num_hidden_layers=1, hidden_size=64)
    write_shards(folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def move_and_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(path.rename(target), path.parent))


def rename_shard(folder, name):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace('"part-0.safetensors"', json.dumps(name)))


@pytest.mark.parametrize(
    "place", ["blobs/{number}", "blobs/ab/{number}", "other disk/{name}", "snapshots/main/x/{number}"]
)
def test_links_as_caches_and_people_make_them(folder, tmp_path, place):
    wanted = open_source(str(folder))
    wanted = {name: wanted.values(name).tobytes() for name in wanted.tensors}
    for number, path in enumerate(sorted(folder.iterdir())):
        move_and_link(path, tmp_path / place.format(number=number, name=path.name))
    (tmp_path / "alias").symlink_to(folder)
    model = open_source(str(tmp_path / "alias"))
    assert {name: model.values(name).tobytes() for name in model.tensors} == wanted


@pytest.mark.parametrize("name", ["../part-0.safetensors", "x/../../part-0.safetensors", "up/part-0.safetensors", None])
def test_a_shard_name_cannot_lead_out(folder, name):
    outside = (folder / "part-0.safetensors").rename(folder.parent / "part-0.safetensors")
    (folder / "up").symlink_to("..")
    rename_shard(folder, name or str(outside))
    with pytest.raises(MxtileError, match="outside its folder"):
        open_source(str(folder))


@pytest.mark.parametrize("name", [r"..\a", r"x\..\..\a", r"C:\a", "C:a", r"\a", r"\\server\share\a"])
def test_nor_can_one_in_the_spelling_of_windows(folder, name):
    rename_shard(folder, f"{name}.safetensors")
    with pytest.raises(MxtileError, match="outside its folder"):
        open_source(str(folder))


@pytest.mark.parametrize("name", ["part-0.safetensors", "chat_template.jinja"])
def test_a_link_cannot_bring_in_a_private_file(folder, tmp_path, name):
    move_and_link(folder / name, tmp_path / "private")
    with pytest.raises(MxtileError, match=f"{re.escape(name)} leads to .*private, outside its folder"):
        open_source(str(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", INDEX, "part-1.safetensors", "chat_template.jinja"])
@pytest.mark.posix
def test_a_pipe_is_not_waited_for(folder, name):
    (folder / name).unlink()
    os.mkfifo(folder / name)
    with pytest.raises(MxtileError, match=f"{re.escape(name)} is not a regular file"):
        open_source(str(folder))
