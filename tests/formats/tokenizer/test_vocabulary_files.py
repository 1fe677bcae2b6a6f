"""Checkpoints without a tokenizer.json. tests/oracle/test_vocabulary_files.py compares with each file's own library."""

import json
import struct
from base64 import b64encode

import pytest

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.formats.tokenizer.export import llama_cpp_obstacle
from mxtile.formats.tokenizer.pretokenizers import PRETOKENIZERS
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.faults.mock_hub import NAME
from tests.formats.checkpoint.test_hub import hub  # noqa: F401
from tests.tiny_tokenizer import edit_json

RANKED = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b"abc", b"aB"]
PIECES = [("<unk>", 0, 2), ("<s>", 0, 3), ("</s>", 0, 3), *((f"<0x{byte:02X}>", 0, 6) for byte in range(256))]
PIECES += [("ab", -2, 1), ("bc", -1, 1), ("▁a", -3, 1), *((letter, -9, 1) for letter in "▁abc")]


def opened(folder, rows=600):
    return ModelFile(folder, tokenizer_metadata(folder, {}, rows), {})


def spelled(model, text):
    return [model.metadata[keys.TOKENS][index] for index in Tokenizer(model).encode_prompt(text)]


def field(number, value):
    def varint(count):
        return bytes([count]) if count < 128 else bytes([count & 127 | 128]) + varint(count >> 7)

    if isinstance(value, bytes):
        return varint(8 * number + 2) + varint(len(value)) + value
    return varint(8 * number) + varint(value)


def sentencepiece_model(kind=2, normalizer=b""):
    pieces = (field(1, text.encode()) + b"\x15" + struct.pack("<f", score) + field(3, t) for text, score, t in PIECES)
    settings = field(2, field(3, kind) + field(35, 1)) + field(3, field(4, 0) + normalizer)
    return b"".join(field(1, piece) for piece in pieces) + settings


def write_tekken(folder, tokens=RANKED, **others):
    config = {"pattern": PRETOKENIZERS["tekken"].patterns[0], "default_num_special_tokens": 30}
    vocab = [{"rank": rank, "token_bytes": b64encode(token).decode()} for rank, token in enumerate(tokens)]
    content = {"config": config | {"default_vocab_size": 30 + 259}, "vocab": vocab, **others}
    (folder / "tekken.json").write_text(json.dumps(content))


def write_tiktoken(folder, tokens=RANKED):
    lines = (b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    listed = {len(tokens) + at: {"content": text, "special": True} for at, text in ((0, "[BOS]"), (5, "[EOS]"))}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, **settings)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, "<s> ▁a bc <0x21> </s> ▁a"),
        ({"legacy": False, "add_bos_token": False}, "▁a bc <0x21> </s> a"),
        ({"add_prefix_space": False}, "<s> a bc <0x21> </s> a"),
    ],
)
def test_sentencepiece_joins_by_score(tmp_path, settings, tokens):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    model = opened(tmp_path)
    assert spelled(model, "abc!</s>a") == tokens.split()
    assert Tokenizer(model).stop_ids == {2} and llama_cpp_obstacle(model.metadata) is None


def test_tokens_are_renamed_and_added_by_the_config(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    listed = {2: {"content": "<end>", "special": True}, len(PIECES): {"content": "<new>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<end>")
    assert Tokenizer(opened(tmp_path)).encode("<end><new>") == [2, len(PIECES)]


def test_tekken_puts_its_special_tokens_first_and_drops_the_surplus(tmp_path):
    write_tekken(tmp_path)
    model = opened(tmp_path)
    assert Tokenizer(model).encode_prompt("[INST]abc<SPECIAL_29>") == [1, 3, 30 + ord("a"), 30 + 256, 29]
    assert (model.metadata[keys.PRE], llama_cpp_obstacle(model.metadata)) == ("tekken", None)
    write_tekken(tmp_path, special_tokens=[{"rank": 1, "token_str": "<s>"}, {"rank": 3, "token_str": "[THINK]"}])
    assert Tokenizer(opened(tmp_path)).encode("[THINK]") == [3]


def test_kimi_reserves_ids_after_its_vocabulary(tmp_path):
    write_tiktoken(tmp_path)
    model = opened(tmp_path)
    assert spelled(model, "abc,aB[EOS]") == ["abc", ",", "a", "B", "[EOS]"]
    assert (tokenizer := Tokenizer(model)).stop_ids == {len(RANKED) + 5}
    assert Detokenizer(tokenizer).add(tokenizer.encode("日本 é")) == "日本 é"
    assert (model.metadata[keys.PRE], llama_cpp_obstacle(model.metadata)) == ("kimi-k2", None)


def test_another_vocabulary_is_downloaded_only_if_it_is_needed(hub):  # noqa: F811
    write_tekken(hub.folder)
    assert not (open_source(NAME, download=False).path / "tekken.json").exists()
    (hub.folder / "tokenizer_config.json").unlink()
    (hub.folder / "tokenizer.json").unlink()
    hub.older_folder = hub.folder
    assert open_source(NAME, revision="older", download=False).metadata[keys.PRE] == "tekken"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.model", sentencepiece_model(kind=1), "a Unigram tokenizer"),
        ("tokenizer.model", sentencepiece_model(normalizer=field(2, b"rules")), "rules that normalize"),
        ("tokenizer.model", sentencepiece_model(normalizer=field(4, 1)), "remove_extra_whitespaces"),
        ("tokenizer.model", sentencepiece_model()[:100], "cut short"),
        ("tokenizer.model", b"", "a part is missing"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer.model", b"IQ== 0\n", "is tiktoken's"),
        ("tiktoken.model", b"IQ== 0\n", "only for Kimi's"),
        ("tekken.json", b"{}", "default_num_special_tokens is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MxtileError, match=f"{name}.*{cause}"):
        opened(tmp_path)


def test_a_vocabulary_that_cannot_spell_every_byte(tmp_path):
    write_tiktoken(tmp_path, RANKED[1:])
    with pytest.raises(MxtileError, match="lacks one of the 256 bytes"):
        opened(tmp_path)
