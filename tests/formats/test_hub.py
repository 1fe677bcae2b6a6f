"""Hugging Face names, with the library's three calls served from a local folder."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_reader import open_gguf
from mxtile.recipes.quantize import quantize
from tests.tiny_models import edit_config, write_checkpoint, write_shards

NAME = "someone/tiny-1.0"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, cache = write_checkpoint(tmp_path / "remote"), tmp_path / "models--someone--tiny-1.0/snapshots/abc"
    write_shards(remote)
    (remote / "consolidated.safetensors").touch()
    cache.mkdir(parents=True)

    def find(name, file, revision):
        assert (name, revision) == (NAME, "abc")
        if not (remote / file).exists():
            raise errors.EntryNotFoundError(file)
        return remote / file

    def snapshot(name, allow_patterns, tqdm_class):
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    def header(name, file, revision):
        data = find(name, file, revision).read_bytes()
        entries = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        del entries["__metadata__"]
        return SimpleNamespace(tensors={key: SimpleNamespace(**entry) for key, entry in entries.items()})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: shutil.copy(find(*a, **k), cache))
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(remote=remote, downloaded=lambda: sorted(path.stem for path in cache.glob("*.safetensors")))


def test_a_dry_run_downloads_no_weights_and_a_real_one_only_the_shards(hub):
    planned = quantize(NAME, dry_run=True)
    assert hub.downloaded() == []
    written = quantize(NAME)
    assert hub.downloaded() == ["part-0", "part-1", "part-2"]
    assert (written.output.name, written.bytes) == ("tiny-1.0-mxfp6.gguf", planned.bytes)
    assert open_gguf(written.output).metadata["general.name"] == "tiny-1.0"


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.remote, model_type="mamba")
    with pytest.raises(MxtileError, match="mamba"):
        quantize(NAME)
    assert hub.downloaded() == []


def test_a_mistyped_rule_and_a_taken_output_are_refused_before_the_weights_are_fetched(hub, tmp_path):
    with pytest.raises(MxtileError, match="matches no tensor"):
        quantize(NAME, overrides=["typo=nvfp4"])
    (tmp_path / "tiny-1.0-mxfp6.gguf").touch()
    with pytest.raises(MxtileError, match="--force"):
        quantize(NAME)
    assert hub.downloaded() == []


def test_a_merged_model_that_still_has_its_adapter_config(hub):
    shutil.rmtree(hub.remote)
    (write_checkpoint(hub.remote) / "adapter_config.json").write_text("{}")
    assert quantize(NAME).output.exists()


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_model_without_safetensors(hub, dry_run):
    (hub.remote / "model.safetensors.index.json").unlink()
    with pytest.raises(MxtileError, match=f"{NAME} has no model.safetensors"):
        quantize(NAME, dry_run=dry_run)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (errors.GatedRepoError, "gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.LocalEntryNotFoundError, "network"),
        (ConnectionError, "network"),
    ],
)
@pytest.mark.parametrize("call", ["snapshot_download", "hf_hub_download"])
def test_failures_are_explained(hub, monkeypatch, call, kind, cause):
    def fail(*arguments, **options):
        raise kind.__new__(kind)  # The constructors want a response, of a class that depends on the version.

    monkeypatch.setattr(huggingface_hub, call, fail)
    with pytest.raises(MxtileError, match=f"{NAME}.*{cause}"):
        quantize(NAME)
