"""Under Wine, Windows' Python writes the files and the tokens that Linux's does."""

import filecmp
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.commands_elsewhere import Elsewhere
from tests.oracle.texts import EVALUATION, write_text
from tests.tiny_models import write_checkpoint
from tests.windows import wine

pytestmark = pytest.mark.other_system
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Grüße aus 東京. Once upon a time"
GREEDY = "-n", 48, "--temp", 0, "--json"


@pytest.fixture(scope="module")
def windows():
    wine.set_up()
    return Elsewhere(wine.command(), wine.environment(), wine.windows_path)


@pytest.fixture
def same_file(windows, mxtile, tmp_path):
    """Runs a command on both systems, and returns the file that both wrote."""

    def write(name, *arguments):
        (folder := tmp_path / "мои модели 模型").mkdir(exist_ok=True)
        windows(*arguments, "-o", folder / name, "--json").json()
        mxtile(*arguments, "-o", tmp_path / name, "--json").json()
        assert filecmp.cmp(folder / name, tmp_path / name, shallow=False)
        return folder / name

    return write


def assert_same_replies(windows, mxtile, model):
    wanted = mxtile("run", model, "-p", PROMPT, *GREEDY).json()
    found = windows("run", model, *GREEDY, given=PROMPT).json()
    assert (found["prompt_tokens"], found["tokens"]) == (wanted["prompt_tokens"], wanted["tokens"])
    with windows.serving(model) as complete:
        assert complete(PROMPT, 48) == mxtile("run", model, "-p", PROMPT, "--raw", *GREEDY).json()["text"]


def test_a_tiny_mixture(windows, mxtile, same_file, tmp_path):
    source = write_checkpoint(tmp_path / "mixture", "granitemoe")
    model = same_file("tiny.gguf", "quantize", source, "--calibration-tokens", 256)
    assert_same_replies(windows, mxtile, model)


@pytest.mark.full
def test_smollm2(windows, mxtile, same_file, tmp_path):
    source = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))
    model = same_file("smol.gguf", "quantize", source)
    same_file("cpu.gguf", "repack", model, "--layout", "cpu")
    same_file("ggml.gguf", "repack", model, "--layout", "ggml")
    assert_same_replies(windows, mxtile, model)
    text = write_text(tmp_path / "text", EVALUATION)
    scoring = "eval", model, "--text", text, "--reference", source, "--chunks", 2, "--json"
    found, wanted = (run(*scoring).json()["results"][0] for run in (windows, mxtile))
    assert (found["ppl"], found["kld_mean"]) == pytest.approx((wanted["ppl"], wanted["kld_mean"]), rel=1e-5)
    timing = "bench", model, "-p", 64, "-n", 16, "-r", 1, "--json"
    found, wanted = (run(*timing).json()["results"] for run in (windows, mxtile))
    assert [(each["fault"], each["token_hashes"]) for each in found] == [(None, w["token_hashes"]) for w in wanted]


@pytest.mark.full
def test_granite_streams(windows, mxtile, same_file):
    source = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    model = same_file("granite.gguf", "quantize", source, "--calibration", "none")
    streamed = windows("run", model, "-p", PROMPT, *GREEDY, "--moe-stream", "--cache-mb", 300).json()
    assert 0 < streamed["hit_rate"] < 1
    assert streamed["tokens"] == mxtile("run", model, "-p", PROMPT, *GREEDY).json()["tokens"]
