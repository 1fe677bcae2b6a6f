import json

import numpy as np
import pytest
import tokenizers

from mxtile.formats.model import ModelFile
from mxtile.formats.text import read_json
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata
from mxtile.system.errors import MxtileError
from tests.tiny_tokenizer import BYTE_LEVEL, edit_json, write_sentencepiece_tokenizer, write_tokenizer

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def rows(tmp_path):
    return write_tokenizer(tmp_path)


def ggml_keys(folder, rows, config=None):
    """The metadata in plain Python, without the common prefix and without the JSON copy."""
    metadata = tokenizer_metadata(folder, config or {}, rows)
    del metadata["tokenizer.huggingface.json"]
    return {
        key.removeprefix("tokenizer.ggml."): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
    }


DEEPSEEK_CODER = "[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def split(pattern):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [step, BYTE_LEVEL | {"use_regex": False}]}


def edit_model(folder, **changed):
    edit_json(folder / "tokenizer.json", model=read_json(folder / "tokenizer.json")["model"] | changed)


def test_byte_level_keys_with_padding(tmp_path, rows):
    found = ggml_keys(tmp_path, rows + 2)
    assert (found["model"], found["pre"], found["merges"][:2]) == ("gpt2", "gpt-2", ["Ġ t", "Ġt h"])
    assert found["tokens"][-2:] == [f"[PAD{rows}]", f"[PAD{rows + 1}]"]
    assert found["token_type"] == [3] * 3 + [1] * (rows - 3) + [5] * 2
    assert (found["bos_token_id"], found["eos_token_id"], found["add_bos_token"]) == (0, 2, True)


def test_sentencepiece_keys(tmp_path):
    found = ggml_keys(tmp_path, write_sentencepiece_tokenizer(tmp_path))
    assert (found["model"], found["add_space_prefix"], found["add_bos_token"]) == ("llama", True, True)
    assert (found["eos_token_id"], found["add_eos_token"]) == (2, False)
    assert found["token_type"][:260] == [2, 3, 3] + [6] * 256 + [1]
    scores = dict(zip(found["tokens"], found["scores"], strict=True))
    assert scores["▁t"] > scores["▁th"] > scores["▁the"] > scores["t"]


@pytest.mark.parametrize(("scheme", "adds"), [("first", True), ("never", False)])
def test_metaspace_says_whether_a_space_is_added(tmp_path, scheme, adds):
    rows = write_sentencepiece_tokenizer(tmp_path)
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    edit_json(tmp_path / "tokenizer.json", normalizer=None, pre_tokenizer=metaspace)
    assert ggml_keys(tmp_path, rows)["add_space_prefix"] is adds


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece_tokenizer])
def test_other_forms_of_the_file_give_the_same_keys(tmp_path, write):
    rows, path = write(tmp_path), tmp_path / "tokenizer.json"
    clean = ggml_keys(tmp_path, rows)
    edit_model(tmp_path, merges=[" ".join(pair) for pair in read_json(path)["model"]["merges"]])
    assert ggml_keys(tmp_path, rows) == clean
    path.write_text(tokenizers.Tokenizer.from_file(str(path)).to_str(), "utf-16")
    assert ggml_keys(tmp_path, rows) == clean


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "name"),
    [
        (split(LLAMA3), True, "llama-bpe"),
        (split(LLAMA3), False, "dbrx"),
        (split(LLAMA3.replace("{1,3}", "")), False, "qwen2"),
        (split(LLAMA3.replace("{1,3}", "{1}").replace(r"\r\n", "\r\n")), True, "qwen2"),
        (
            {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]},
            0,
            "smollm",
        ),
        (split(r"\w+"), False, "default"),
        (
            {
                "type": "Sequence",
                "pretokenizers": [
                    *(split(pattern)["pretokenizers"][0] for pattern in DEEPSEEK_CODER),
                    {"type": "Digits", "individual_digits": True},
                    BYTE_LEVEL | {"use_regex": False},
                ],
            },
            False,
            "deepseek-coder",
        ),
    ],
)
def test_pre_follows_the_structure(tmp_path, rows, pre_tokenizer, ignore_merges, name):
    edit_json(tmp_path / "tokenizer.json", pre_tokenizer=pre_tokenizer)
    edit_model(tmp_path, ignore_merges=bool(ignore_merges))
    assert ggml_keys(tmp_path, rows)["pre"] == name


def test_every_eos_stops(tmp_path, rows):
    edit_json(tmp_path / "generation_config.json", eos_token_id=[7, 8, 2])
    edit_json(tmp_path / "special_tokens_map.json", eos_token="<|im_start|>")
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={2: {"content": "<|im_end|>"}})
    metadata = tokenizer_metadata(tmp_path, {"eos_token_id": 9, "text_config": {"eos_token_id": [10, -1]}}, rows)
    assert Tokenizer(ModelFile(tmp_path, metadata, {})).stop_ids == {1, 2, 7, 8, 9, 10}
    assert [metadata[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot", "eom")] == [2, 7, 8]


def test_tokenizer_json_alone(tmp_path, rows):
    (tmp_path / "tokenizer_config.json").unlink()
    found = ggml_keys(tmp_path, rows, {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None})
    assert (found["bos_token_id"], found["eos_token_id"], found["add_bos_token"]) == (0, 2, False)
    assert "tokenizer.chat_template" not in found


def test_templates_in_order_of_precedence(tmp_path, rows):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert ggml_keys(tmp_path, rows)["tokenizer.chat_template"] == "listed"
    edit_json(tmp_path / "chat_template.json", chat_template="from json")
    assert ggml_keys(tmp_path, rows)["tokenizer.chat_template"] == "from json"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffrom\r\njinja")
    assert ggml_keys(tmp_path, rows)["tokenizer.chat_template"] == "from\njinja"


def test_a_list_of_templates_without_a_default(tmp_path, rows, caplog):
    edit_json(tmp_path / "tokenizer_config.json", chat_template=[{"name": "rag", "template": "listed"}])
    assert ggml_keys(tmp_path, rows)["tokenizer.chat_template"] == "listed"
    assert "the one named rag is kept" in caplog.text


def test_a_named_token_without_an_id_takes_a_spare_row_if_there_is_one(tmp_path, rows):
    clean = ggml_keys(tmp_path, rows)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<pad>")
    assert ggml_keys(tmp_path, rows) == clean
    assert ggml_keys(tmp_path, rows + 1)["padding_token_id"] == rows


def test_tokens_added_only_in_the_config(tmp_path, rows, caplog):
    added = {str(rows): {"content": "<think>"}, str(rows + 1): {"content": "<image>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    metadata = tokenizer_metadata(tmp_path, {}, rows + 2)
    assert list(metadata["tokenizer.ggml.token_type"][-2:]) == [4, 3]
    assert Tokenizer(ModelFile(tmp_path, metadata, {})).encode("<image><think>") == [rows + 1, rows]
    assert ggml_keys(tmp_path, rows + 1)["tokens"][-1] == "<think>"
    assert "cannot use the added tokens from <image> on" in caplog.text
    with pytest.raises(MxtileError, match="rows"):
        ggml_keys(tmp_path, rows + 1, {"eos_token_id": rows + 1})


def test_fewer_rows_than_tokens(tmp_path, rows):
    with pytest.raises(MxtileError, match=f"has {rows} tokens, but .* only {rows - 1} rows"):
        ggml_keys(tmp_path, rows - 1)


def test_sampling_defaults(tmp_path, rows):
    edit_json(tmp_path / "generation_config.json", temperature=1, top_k=20, top_p=None, repetition_penalty=1.05)
    found = {key.rpartition(".")[2]: value for key, value in ggml_keys(tmp_path, rows).items() if ".sampling." in key}
    assert found == {"temp": 1, "top_k": 20, "top_p": 1, "min_p": 0, "penalty_repeat": 1.05}
    assert isinstance(found["temp"], float)
    edit_json(tmp_path / "generation_config.json", do_sample=False)
    assert ggml_keys(tmp_path, rows)["general.sampling.temp"] == 0


def test_sampling_that_is_only_switched_on_is_neutral(tmp_path, rows):
    assert "general.sampling.temp" not in ggml_keys(tmp_path, rows)
    edit_json(tmp_path / "generation_config.json", do_sample=True)
    found = ggml_keys(tmp_path, rows)
    assert (found["general.sampling.temp"], found["general.sampling.top_k"]) == (1, 0)


def test_other_generation_settings_are_kept_or_named(tmp_path, rows, caplog):
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[5, 9999], typical_p=1.0, no_repeat_ngram_size=3)
    model = ModelFile(tmp_path, tokenizer_metadata(tmp_path, {}, rows + 1), {})
    assert Tokenizer(model).banned_ids(rows + 1) == [rows, 5]
    assert "generation_config.json sets no_repeat_ngram_size, which" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", {}, "'model' is missing"),
        ("tokenizer.json", {"model": {"type": "Unigram"}}, "is a Unigram tokenizer"),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}}, "can be loaded"),
        ("tokenizer_config.json", {"chat_template": 3}, "chat_template should be text"),
        ("tokenizer_config.json", {"add_bos_token": "perhaps"}, "add_bos_token should be true or false"),
        ("tokenizer_config.json", {"eos_token": 2}, "2 is not the text of a token"),
        ("generation_config.json", {"eos_token_id": "two"}, "eos_token_id = 'two' is not a token id"),
        ("generation_config.json", {"top_p": "high"}, "top_p should be a number"),
    ],
)
def test_bad_files(tmp_path, rows, file, content, cause):
    (tmp_path / file).unlink(missing_ok=True)
    if content is not None:
        (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(MxtileError, match=cause):
        ggml_keys(tmp_path, rows)
