"""Gemma 4's tokenizer under llama.cpp's keys."""

from dataclasses import replace

import pytest

from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.export import llama_cpp_obstacle
from mxtile.formats.tokenizer.keys import TokenType
from tests.formats.tokenizer.test_vocabulary_files import opened
from tests.gguf_edits import write_gguf
from tests.oracle import llama_cpp
from tests.tiny_tokenizer import added_token, edit_json
from tests.tokenizer_families import FAMILIES

SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|tool_response>", "<|channel>"]
MERGES = [["\n", "\n"], ["b", "c"], ["a", "b"], ["ab", "c"], ["▁", "a"], ["<", "/"], ["s", ">"], ["</", "s>"]]
TEXT = "<|turn>abc ab\n\n\n</s>é<turn|> a"


def gemma4(folder, merges=MERGES):
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcs</>\n", *map("".join, merges)]
    parts = FAMILIES["gemma3"].parts
    model = parts["model"] | {"type": "BPE", "vocab": {token: at for at, token in enumerate(tokens)}, "merges": merges}
    added = [added_token(*numbered) for numbered in enumerate(SPECIALS)]
    edit_json(folder / "tokenizer.json", version="1.0", added_tokens=added, **parts | {"model": model})
    edit_json(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>", add_bos_token=True)
    return opened(folder, len(tokens))


def by_keys(model, **changed):
    kept = {key: value for key, value in model.metadata.items() if key.startswith("tokenizer.ggml.")}
    return Tokenizer(replace(model, metadata=kept | changed))


def test_the_keys_keep_the_merges(tmp_path):
    model = gemma4(tmp_path)
    tokens, ids = model.metadata[keys.TOKENS], by_keys(model).encode_prompt(TEXT)
    assert (model.metadata[keys.MODEL], llama_cpp_obstacle(model.metadata)) == ("gemma4", None)
    assert ids == Tokenizer(model).encode_prompt(TEXT)
    assert [tokens[index] for index in ids[:4]] == ["<bos>", "<|turn>", "a", "bc"]  # By scores it would be "abc".
    assert model.metadata[keys.TOKEN_TYPES][tokens.index("<|channel>")] == TokenType.USER_DEFINED


def test_replies_end_at_its_own_marks_and_not_at_html(tmp_path):
    model = gemma4(tmp_path)
    ends = {model.metadata[keys.TOKENS][index] for index in by_keys(model).stop_ids}
    assert ends == {"<eos>", "<turn|>", "<|tool_response>"}


def test_a_token_across_lines_is_an_obstacle(tmp_path):
    assert "splits at line feeds" in llama_cpp_obstacle(gemma4(tmp_path, [*MERGES, [">", "\n"]]).metadata)


@pytest.mark.oracle
def test_llama_cpp_gives_the_same_ids(tmp_path):
    model = gemma4(tmp_path)
    write_gguf(tmp_path / "a.gguf", {"general.architecture": "llama", **model.metadata}, [], [])
    (tmp_path / "a.txt").write_bytes(TEXT.encode())
    theirs = llama_cpp.tokenize(tmp_path / "a.gguf", tmp_path / "a.txt", parse_special=True)
    assert theirs == Tokenizer(model).encode_prompt(TEXT)
