"""Hugging Face names, through the real library, from a mock of the hub and of a mirror."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.hf_api import api

from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes import quantize as quantizing
from mxtile.system.errors import MxtileError
from tests.faults.mock_hub import NAME, OLDER_COMMIT, environment, serving
from tests.tiny_models import edit_config, write_checkpoint, write_shards
from tests.tiny_tokenizer import CORPUS


def quantize(*arguments, **options):
    return quantizing.quantize(*arguments, calibration="none", **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_shards(remote := write_checkpoint(tmp_path / "remote", num_hidden_layers=1))
    (remote / "consolidated.safetensors").touch()
    with serving(remote) as hub:
        for key, value in (env := environment(hub.server_port, tmp_path / "home")).items():
            monkeypatch.delenv(key) if value is None else monkeypatch.setenv(key, str(value))
        address, cache = env["HF_ENDPOINT"], tmp_path / "home" / "hub"
        for key, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr(api, "endpoint", address)
        monkeypatch.chdir(tmp_path)
        hub.is_mirror, hub.downloaded = True, lambda: sorted(path.stem for path in cache.glob("*/*/*/*.safetensors"))
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_dry_run_downloads_no_weights_and_a_real_one_only_the_shards(hub, is_mirror):
    hub.is_mirror = is_mirror
    planned = quantize(NAME, dry_run=True)
    assert hub.downloaded() == []
    written = quantize(NAME)
    assert hub.downloaded() == ["part-0", "part-1", "part-2"]
    assert (written.output.name, written.bytes) == ("tiny-mxfp6.gguf", planned.bytes)
    assert open_gguf(written.output).metadata["general.name"] == "tiny"


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.folder, model_type="mamba")
    with pytest.raises(MxtileError, match="mamba"):
        quantize(NAME)
    assert hub.downloaded() == []


def test_a_mistyped_rule_and_a_taken_output_are_refused_before_the_weights_are_fetched(hub, tmp_path):
    with pytest.raises(MxtileError, match="matches no tensor"):
        quantize(NAME, overrides=["typo=nvfp4"])
    (tmp_path / "tiny-mxfp6.gguf").touch()
    with pytest.raises(MxtileError, match="--force"):
        quantize(NAME)
    assert hub.downloaded() == []


def test_a_merged_model_that_still_has_its_adapter_config(hub):
    shutil.rmtree(hub.folder)
    (write_checkpoint(hub.folder) / "adapter_config.json").write_text("{}")
    assert quantize(NAME).output.exists()


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_model_without_safetensors(hub, dry_run):
    (hub.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(MxtileError, match=f"{NAME} has no model.safetensors"):
        quantize(NAME, dry_run=dry_run)


def test_numbered_shards_without_an_index_are_found_in_the_listing(hub, tmp_path):
    whole = open_gguf(quantize(str(hub.folder), tmp_path / "local.gguf").output)
    (hub.folder / "model.safetensors.index.json").unlink()
    for number in range(3):
        (hub.folder / f"part-{number}.safetensors").rename(hub.folder / f"model-0000{number + 1}-of-00003.safetensors")
    hub.is_mirror = False
    key = "mxtile.checksum.tensors"
    assert list(open_gguf(quantize(NAME).output).metadata[key]) == list(whole.metadata[key])


@pytest.mark.parametrize("revision", ["older", OLDER_COMMIT])
def test_a_revision_gives_its_own_files(hub, mxtile, tmp_path, revision):
    hub.older_folder = write_checkpoint(tmp_path / "older", num_hidden_layers=3)
    line = ("quantize", NAME, "--recipe", "bf16", "--force", "-o", "a.gguf")
    for flags, layers in (([], 1), (["--revision", revision], 3)):
        assert mxtile(*line, *flags).status == 0
        assert open_gguf(tmp_path / "a.gguf").metadata["llama.block_count"] == layers
    (tmp_path / "text").write_text(CORPUS)
    line = ("eval", "a.gguf", "--text", "text", "-c", 32, "--chunks", 1, "--reference", NAME, "--json")
    assert mxtile(*line, "--revision", revision).json()["results"][0]["kld_mean"] < 1e-4


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_unknown_revision_and_one_of_a_folder_are_refused(hub, is_mirror):
    hub.is_mirror = is_mirror
    with pytest.raises(MxtileError, match=f"{NAME} at revision typo"):
        quantize(NAME, revision="typo")
    with pytest.raises(MxtileError, match="--revision is for a model on Hugging Face"):
        quantize("remote", revision="main")


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "part-1.safetensors"])
def test_a_file_that_is_refused_is_not_taken_for_absent_and_the_cause_is_named(hub, file):
    hub.fails_on = file
    with pytest.raises(MxtileError, match=f"{file} answers with HTTP status 403"):
        quantize(NAME)


def test_a_cached_model_serves_while_the_server_is_out_of_order(hub, tmp_path):
    first = quantize(NAME).output.read_bytes()
    hub.refusal = 503
    assert quantize(NAME, tmp_path / "again.gguf").output.read_bytes() == first
