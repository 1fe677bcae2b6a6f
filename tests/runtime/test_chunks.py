from dataclasses import replace

import pytest

from mxtile.formats.tokenizer import Tokenizer
from mxtile.runtime import chunks
from mxtile.runtime.chunks import read_chunks
from tests.tiny_tokenizer import CORPUS, text_model


@pytest.mark.parametrize("bos", [True, False])
def test_bos_begins_the_text_and_replaces_each_chunks_first_token(tmp_path, bos):
    model = text_model(tmp_path)
    tokenizer = Tokenizer(replace(model, metadata=model.metadata | {"tokenizer.ggml.add_bos_token": bos}))
    (tmp_path / "text").write_text("ABCDEFGHIJKLMNOPQ"[bos:] + "\n")
    found = read_chunks(tmp_path / "text", tokenizer, 6)
    assert found.tokens.tolist() == [[0] * bos + tokenizer.encode("ABCDEF"[bos:]), tokenizer.encode("GHIJKL")]
    assert found.inputs(1) == [0] * bos + tokenizer.encode("GHIJK"[bos:])
    assert found.following().tolist() == tokenizer.encode("EFKL")


def test_tokenizing_only_the_start_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHARACTERS_PER_TOKEN", 1)
    tokenizer, path = Tokenizer(text_model(tmp_path)), tmp_path / "text"
    path.write_text(CORPUS * 40)
    assert read_chunks(path, tokenizer, 50, 7).tokens.tolist() == read_chunks(path, tokenizer, 50).tokens[:7].tolist()
