from dataclasses import replace

import pytest

from mxtile.formats.tokenizer import long_text
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.runtime.evaluation.chunks import read_chunks
from tests.tiny_tokenizer import CORPUS, text_model, write_sentencepiece_tokenizer, write_tokenizer


@pytest.mark.parametrize("bos", [True, False])
def test_bos_begins_the_text_and_replaces_each_chunks_first_token(tmp_path, bos):
    model = text_model(tmp_path)
    tokenizer = Tokenizer(replace(model, metadata=model.metadata | {"tokenizer.ggml.add_bos_token": bos}))
    (tmp_path / "text").write_text("ABCDEFGHIJKLMNOPQ"[bos:] + "\n")
    found = read_chunks(tmp_path / "text", tokenizer, 6)
    assert found.tokens.tolist() == [[0] * bos + tokenizer.encode("ABCDEF"[bos:]), tokenizer.encode("GHIJKL")]
    assert found.inputs(1) == [0] * bos + tokenizer.encode("GHIJK"[bos:])
    assert found.following().tolist() == tokenizer.encode("EFKL")


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece_tokenizer])
def test_tokenizing_in_windows_changes_nothing(tmp_path, monkeypatch, write):
    monkeypatch.setattr(long_text, "WINDOW", 150)
    monkeypatch.setattr(long_text, "OVERLAP", 60)
    tokenizer, path = Tokenizer(text_model(tmp_path, write)), tmp_path / "text"
    text = (CORPUS + "  1234567   é\n\n \n" + "日本" * 200 + ".\n the") * 3
    path.write_text(text, encoding="utf-8")
    whole = tokenizer.encode_prompt(text)
    assert read_chunks(path, tokenizer, 1).tokens.ravel().tolist() == whole
    assert read_chunks(path, tokenizer, 50, 7).tokens.ravel().tolist() == whole[:350]


def test_line_ends_become_lf_unless_they_are_to_be_kept(tmp_path):
    tokenizer, path = Tokenizer(text_model(tmp_path)), tmp_path / "text"
    path.write_bytes(b"the\r\ndog")
    for keep, text in ((False, "the\ndog"), (True, "the\r\ndog")):
        assert read_chunks(path, tokenizer, 1, keep_line_ends=keep).tokens.ravel().tolist() == tokenizer.encode_prompt(
            text
        )


@pytest.mark.parametrize("unit", ["日本語", "a", "1234567", " ", "the dog\n"])
def test_one_chunk_reads_only_the_start_of_a_text(tmp_path, unit):
    """The bytes at the end would be refused."""
    tokenizer, path = Tokenizer(text_model(tmp_path)), tmp_path / "text"
    path.write_bytes((unit * (300_000 // len(unit))).encode() + b"\xff")
    assert read_chunks(path, tokenizer, 64, 1).tokens.tolist() == [tokenizer.encode_prompt(unit * 200)[:64]]
