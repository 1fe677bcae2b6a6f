import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer import Tokenizer
from mxtile.formats.vocabulary import tokenizer_metadata
from mxtile.runtime.conversation import Conversation
from tests.tiny_tokenizer import edit_json, text_model, write_tokenizer


def chat_text(*turns):
    body = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    return f"<|begin|>{body}<|im_start|>assistant\n"


def test_turns_accumulate_until_cleared(tmp_path):
    model = text_model(tmp_path)
    tokenizer = Tokenizer(model)
    conversation = Conversation(model, tokenizer, system="S")
    conversation.remember("A", "B")
    assert conversation.prompt("C") == tokenizer.encode(chat_text("system\nS", "user\nA", "assistant\nB", "user\nC"))
    conversation.clear()
    assert conversation.prompt("C") == tokenizer.encode(chat_text("system\nS", "user\nC"))


@pytest.mark.parametrize(
    ("settings", "opening", "expected"),
    [
        ({}, "", "<|begin|>"),
        ({}, "{{ ' \\n' + bos_token }}", " \n<|begin|>"),
        ({"bos_token": None, "add_bos_token": False}, "{{ bos_token }}", ""),
        ({"add_bos_token": False, "boi_token": "<|im_start|>"}, "{{ boi_token }}", "<|im_start|>"),
    ],
)
def test_bos_and_other_named_tokens(tmp_path, settings, opening, expected):
    rows = write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=opening + "{{ messages[0].content }}", **settings)
    model = ModelFile(tmp_path, tokenizer_metadata(tmp_path, {"bos_token_id": 0}, rows), {})
    tokenizer = Tokenizer(model)
    assert Conversation(model, tokenizer).prompt("A") == tokenizer.encode(expected + "A")


def test_raw_leaves_even_a_broken_template_alone(tmp_path):
    model = text_model(tmp_path, chat_template="{% if")
    tokenizer = Tokenizer(model)
    assert Conversation(model, tokenizer, raw=True).prompt("A") == tokenizer.encode("<|begin|>A")


def test_no_template_is_said(tmp_path, caplog):
    model = text_model(tmp_path, chat_template=None)
    tokenizer = Tokenizer(model)
    assert Conversation(model, tokenizer, system="S").prompt("A") == tokenizer.encode("<|begin|>S\n\nA")
    assert "no chat template, so the prompt is continued as plain text" in caplog.text


@pytest.mark.parametrize("raw", [False, True])
def test_an_empty_prompt(tmp_path, raw):
    model = text_model(tmp_path, add_bos_token=False)
    with pytest.raises(MxtileError, match="the prompt is empty"):
        Conversation(model, Tokenizer(model), raw=raw).prompt("")
