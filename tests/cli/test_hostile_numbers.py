"""Numbers in a file's data that become indices: token ids, a router's choices, and what a tile's header holds."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.quant.layouts import HEADER
from mxtile.formats.rows import from_values
from mxtile.formats.tokenizer import keys
from mxtile.recipes.quantize import quantize
from tests.gguf_edits import write_tensors
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS, added_token

ROWS, SURPLUS = 320, "<surplus>"
RUN = ("-n", 3, "--temp", 0, "-t", 2, "--json")


def rewritten(model, path, tensors=(), metadata=None):
    tensors = {**model.tensors, **{tensor.name: tensor for tensor in tensors}}
    kept = {key: value for key, value in model.metadata.items() if not key.startswith("mxtile.checksum")}
    return write_tensors(path, *tensors.values(), metadata=kept | (metadata or {}))


def assert_refused(outcome, words):
    assert outcome.status == 1 and words in outcome.err and "unexpected" not in outcome.err, outcome.err


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """With experts, a recurrent state and a draft head, and in BF16, so that it can be quantized."""
    folder = write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen35moe", vocab_size=ROWS, hidden_size=64)
    quantize(str(folder), folder / "a.gguf", recipe="bf16")
    return open_gguf(folder / "a.gguf")


@pytest.fixture
def outgrown(hybrid, tmp_path):
    """Its tokenizer has one more token, just past the embedding."""
    tokenizer = json.loads(hybrid.metadata[keys.HUGGING_FACE])
    tokenizer["added_tokens"].append(added_token(ROWS, SURPLUS, special=False))
    types = np.append(hybrid.metadata[keys.TOKEN_TYPES], np.int32(keys.TokenType.USER_DEFINED))
    changed = {keys.TOKENS: [*hybrid.metadata[keys.TOKENS], SURPLUS], keys.TOKEN_TYPES: types}
    return rewritten(hybrid, tmp_path / "a.gguf", metadata=changed | {keys.HUGGING_FACE: json.dumps(tokenizer)})


@pytest.mark.parametrize("options", [(), ("--spec", "mtp"), ("--spec", "ngram"), ("--moe-stream",)], ids=str)
def test_a_token_past_the_embedding_in_a_prompt(mxtile, outgrown, options):
    assert len(mxtile("run", outgrown, "--raw", "-p", "a", *RUN, *options).json()["tokens"]) == 3
    assert_refused(mxtile("run", outgrown, "--raw", "-p", "a" + SURPLUS, *RUN, *options), "vocabulary")


@pytest.mark.parametrize("text", [SURPLUS + "z" * 6, "z" * 6 + SURPLUS], ids=["read", "only predicted"])
@pytest.mark.parametrize("is_compared", [False, True])
def test_a_token_past_the_embedding_in_an_evaluation(mxtile, outgrown, tmp_path, text, is_compared):
    (tmp_path / "a.txt").write_text(text)
    reference = ("--reference", outgrown) * is_compared
    assert_refused(mxtile("eval", outgrown, "-f", tmp_path / "a.txt", "-c", 8, *reference), "that the embedding")


def test_a_token_past_the_embedding_in_a_calibration(mxtile, outgrown, tmp_path):
    (tmp_path / "a.txt").write_text((SURPLUS + CORPUS) * 9)
    outcome = mxtile("quantize", outgrown, "--calibration", tmp_path / "a.txt", "-o", tmp_path / "b.gguf")
    assert_refused(outcome, "embedding lacks")


@pytest.mark.parametrize("name", ["blk.0.ffn_gate_inp.weight", "blk.2.ffn_gate_inp.weight"], ids=["model", "draft"])
@pytest.mark.parametrize("numbers", [[np.nan], [np.inf, -np.inf, np.nan, 1]], ids=str)
@pytest.mark.parametrize("options", [(), ("--moe-stream",)], ids=str)
def test_a_router_that_is_not_finite(mxtile, hybrid, tmp_path, free_guesses, name, numbers, options):
    router = np.zeros(hybrid.tensors[name].shape, np.float32)
    router[:, 0] = np.resize(numbers, len(router))
    path = rewritten(hybrid, tmp_path / "a.gguf", [from_values(name, router)])
    assert_refused(mxtile("run", path, "--raw", "-p", "the fox", *RUN, "--spec", "mtp", *options), "not finite")


@pytest.mark.parametrize("name", ["nextn.eh_proj", "nextn.hnorm", "attn_k", "ffn_down_exps"])
def test_a_draft_head_with_a_tensor_too_small(mxtile, hybrid, tmp_path, name):
    *others, columns = hybrid.tensors[name := f"blk.2.{name}.weight"].shape
    path = rewritten(hybrid, tmp_path / "a.gguf", [from_values(name, np.ones((*others, columns // 2), np.float32))])
    assert_refused(mxtile("run", path, "--raw", "-p", "a", *RUN, "--spec", "mtp"), f"{name} has shape")


@pytest.mark.parametrize("options", [(), ("--moe-stream",)], ids=str)
def test_the_pointers_in_a_tiles_header_are_not_followed(mxtile, tiny_mixture, tmp_path, options):
    def pointing(tensor):
        data = tensor.read().copy()
        data[8 : HEADER.size] = np.frombuffer(struct.pack("<3Q", 1, 1 << 40, (1 << 64) - 1), np.uint8)
        return replace(tensor, read=data.view)

    model = open_gguf(tiny_mixture)
    tiled = [pointing(tensor) for tensor in model.tensors.values() if tensor.layout.header_bytes]
    path, run = rewritten(model, tmp_path / "a.gguf", tiled), ("--raw", "-p", "the fox", *RUN, *options)
    assert tiled and mxtile("run", path, *run).json()["tokens"] == mxtile("run", tiny_mixture, *run).json()["tokens"]
