from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxtile.formats.text import read_json
from mxtile.formats.tokenizer.bpe import SHORT_TEXT, compile_tokenizer
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.system.errors import MxtileError
from tests.tiny_tokenizer import CORPUS, edit_json, text_model, write_sentencepiece_tokenizer, write_tokenizer

WORDS = st.sampled_from([*CORPUS.split(), " ", " ", "  ", "\r\n", "é", "日本", "🙂", "12"])
TEXTS = st.lists(WORDS | st.sampled_from("etsT\0\x7f\xadĠ\u0301"), max_size=20).map("".join)


@pytest.fixture(scope="module", params=[write_tokenizer, write_sentencepiece_tokenizer])
def model(request, tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text"), request.param, padding=3)


@pytest.fixture(scope="module")
def library(model):
    return compile_tokenizer(read_json(model.path.parent / "tokenizer.json"))


@settings(max_examples=20)
@given(text=TEXTS)
def test_ids_are_the_whole_tokenizers_and_stream_back(model, library, text):
    tokenizer = Tokenizer(model)
    ids = tokenizer.encode(text)
    assert ids == list(library.encode(text, add_special_tokens=False).ids)
    stream = Detokenizer(tokenizer, starts_text=True)
    assert "".join(stream.add([index]) for index in ids) == text


def test_long_text_with_special_tokens(model, library):
    text = (CORPUS + " </s><|im_end|>") * (SHORT_TEXT // len(CORPUS) + 1)
    ids = Tokenizer(model).encode(text)
    assert ids == list(library.encode(text, add_special_tokens=False).ids)
    assert ids.count(2) == text.count("</s>")


def test_a_split_character_comes_out_whole(model):
    tokenizer = Tokenizer(model)
    stream = Detokenizer(tokenizer)
    assert [stream.add([index]) for index in tokenizer.encode("🙂")[-4:]] == ["", "", "", "🙂"]


def test_a_continuation_keeps_its_space(model):
    tokenizer = Tokenizer(model)
    assert Detokenizer(tokenizer).add(tokenizer.encode("a the")[-1:]) == " the"


def test_bos_comes_once(model):
    tokenizer, bos = Tokenizer(model), model.metadata["tokenizer.ggml.bos_token_id"]
    for text in ("the dog", tokenizer.role_texts["bos_token"] + "the dog", ""):
        ids = tokenizer.encode_prompt(text)
        assert (ids[0], ids.count(bos)) == (bos, 1)
    without = Tokenizer(replace(model, metadata=model.metadata | {"tokenizer.ggml.add_bos_token": False}))
    assert bos not in without.encode_prompt("the dog")


def test_padding_and_special_tokens_print_nothing(model):
    tokenizer, rows = Tokenizer(model), len(model.metadata["tokenizer.ggml.tokens"])
    assert tokenizer.padding_ids(rows) == [rows - 3, rows - 2, rows - 1]
    assert Detokenizer(tokenizer).add([2, rows - 1]) == ""


def test_bytes_from_the_command_line(model):
    assert Tokenizer(model).encode("caf\udcc3\udca9") == Tokenizer(model).encode("café")
    with pytest.raises(MxtileError, match="not valid UTF-8 at position 4"):
        Tokenizer(model).encode("caf\udce9")


@pytest.mark.parametrize(
    "changed",
    [
        {"tokenizer.huggingface.json": "{"},
        {"tokenizer.huggingface.json": '{"model": {"vocab": {"a": 0, "b": 1, "c": 2}}, "added_tokens": []}'},
        {"tokenizer.ggml.bos_token_id": 10**6},
        {"mxtile.stop_token_ids": 1},
    ],
)
def test_damaged_metadata(model, changed):
    with pytest.raises(MxtileError, match=r"model\.gguf: the tokenizer is (damaged|not valid JSON)"):
        Tokenizer(replace(model, metadata=model.metadata | changed)).encode("a")


def test_added_tokens_that_the_normalizer_respells(tmp_path):
    def write(folder):
        rows = write_sentencepiece_tokenizer(folder)
        added = [token | {"normalized": True} for token in read_json(folder / "tokenizer.json")["added_tokens"]]
        edit_json(folder / "tokenizer.json", added_tokens=added)
        return rows

    ids, text = Tokenizer(text_model(tmp_path, write)).encode, "<s> the dog </s>"
    library = compile_tokenizer(read_json(tmp_path / "tokenizer.json"))
    assert ids(text) == list(library.encode(text, add_special_tokens=False).ids)
    assert (ids(text)[0], ids(text)[-1]) == (1, 2)
