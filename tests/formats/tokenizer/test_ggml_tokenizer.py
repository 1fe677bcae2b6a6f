from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.formats.tokenizer.pretokenizers import PRETOKENIZERS, SYNONYMS
from mxtile.system.errors import MxtileError
from tests.formats.tokenizer.test_encoding import TEXTS
from tests.tiny_tokenizer import text_model, write_sentencepiece_tokenizer, write_tokenizer


def by_keys(model, changed=None, *removed):
    gone = (keys.HUGGING_FACE, keys.STOP_IDS, *removed)
    kept = {key: value for key, value in model.metadata.items() if key not in gone}
    return Tokenizer(replace(model, metadata=kept | (changed or {})))


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text"), write_tokenizer, padding=3)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text"), write_sentencepiece_tokenizer, padding=3)


@settings(max_examples=8)
@given(text=TEXTS)
def test_the_keys_give_the_original_tokenizer(byte_level, pieces, text):
    for model in (byte_level, pieces):
        ours, original = by_keys(model), Tokenizer(model)
        assert ours.encode_prompt(f"{text}</s><|im_end|>a") == original.encode_prompt(f"{text}</s><|im_end|>a")
        assert Detokenizer(ours, starts_text=True).add(ours.encode(text)) == text
        assert ours.padding_ids(400) == original.padding_ids(400)


def test_every_pretokenizer_keeps_the_text_whole(byte_level):
    text = "It's 12345 o'clock,\n\n  日本語 (x+=1)"
    assert set(SYNONYMS.values()) <= set(PRETOKENIZERS)
    for name in (*(name for name, pretokenizer in PRETOKENIZERS.items() if pretokenizer.byte_level), "refact"):
        tokenizer = by_keys(byte_level, {keys.PRE: name})
        assert Detokenizer(tokenizer).add(tokenizer.encode(text)) == text


def test_absent_keys_mean_what_they_do_in_llama_cpp(byte_level, pieces, caplog):
    old = by_keys(pieces, None, keys.ADD_BOS, keys.ADD_SPACE_PREFIX, *keys.ROLE_IDS.values())
    assert (old.encode_prompt("the"), old.stop_ids) == (Tokenizer(pieces).encode_prompt("the"), {2})
    assert by_keys(byte_level, None, keys.ADD_BOS).bos is None
    assert by_keys(byte_level, {keys.PRE: "llama3"}, keys.ADD_BOS).bos == 0
    assert by_keys(byte_level, {keys.ROLE_IDS["eos_token"]: 1, keys.ROLE_IDS["pad_token"]: 2**32 - 1}).stop_ids == {
        1,
        2,
    }
    assert not caplog.text
    by_keys(byte_level, None, keys.PRE)
    assert "does not say how its text is split" in caplog.text


@pytest.mark.parametrize("pretokenizer", ["gpt-2", "default"])
def test_like_llama_cpp_special_tokens_are_text(byte_level, pretokenizer):
    tokenizer = Tokenizer(
        replace(byte_level, metadata=byte_level.metadata | {keys.PRE: pretokenizer}), like_llama_cpp=True
    )
    assert Detokenizer(tokenizer).add(tokenizer.encode("a<|im_end|>")) == "a<|im_end|>"


@pytest.mark.parametrize(
    ("changed", "removed", "cause"),
    [
        ({keys.PRE: "runic"}, "", "pre-tokenizer runic"),
        ({keys.PREPEND_SCHEME: "always"}, "", "prepend_scheme = always"),
        ({keys.MODEL: "bert"}, "", "tokenizer model bert"),
        ({}, keys.TOKENS, "holds no tokenizer"),
        ({}, keys.MERGES, "damaged"),
        ({keys.TOKEN_TYPES: np.ones(3, np.int32)}, "", "fewer entries"),
        ({keys.MERGES: np.ones(3, np.int32)}, "", "damaged"),
    ],
)
def test_what_cannot_be_built_is_named(byte_level, changed, removed, cause):
    with pytest.raises(MxtileError, match=rf"model\.gguf.*{cause}"):
        by_keys(byte_level, changed, removed)


def test_an_end_mark_with_the_wrong_type_is_a_control_token(byte_level):
    tokenizer = by_keys(byte_level, None, keys.TOKEN_TYPES)
    assert (tokenizer.encode("<|im_end|>"), tokenizer.special_text(2)) == ([2], "<|im_end|>")


@pytest.mark.parametrize(
    ("changed", "text", "tokens"),
    [
        ({keys.PRE: "sarvam-moe"}, "a the\né", ["a", "▁the", "<0x0A>", "<0xC3>", "<0xA9>"]),
        ({keys.PRE: "domyn-small", keys.PREPEND_SCHEME: "first"}, "the</s>a", ["▁the", "</s>", "a"]),
        ({keys.MODEL: "gemma4"}, " the", ["▁the"]),
    ],
)
def test_merges_of_characters_and_not_of_bytes(pieces, changed, text, tokens):
    merges = {keys.MODEL: keys.BYTE_LEVEL, keys.MERGES: ["▁ t", "▁t h", "▁th e"]}
    tokenizer = by_keys(pieces, merges | changed)
    assert [pieces.metadata[keys.TOKENS][index] for index in tokenizer.encode(text)] == tokens
    assert Detokenizer(tokenizer, starts_text=True).add(tokenizer.encode(text)) == text.replace("</s>", "")
