import pytest

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata
from mxtile.runtime.generation.conversation import Conversation
from mxtile.system.errors import MxtileError
from tests.tiny_tokenizer import edit_json, text_model, write_tokenizer


def chat_text(*turns):
    body = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    return f"<|begin|>{body}<|im_start|>assistant\n"


def test_turns_accumulate_until_cleared(tmp_path):
    model = text_model(tmp_path)
    tokenizer = Tokenizer(model)
    conversation = Conversation(model, tokenizer, system="S")
    conversation.remember("A", ["B"])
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


@pytest.mark.parametrize(
    ("opening", "expected", "is_said"),
    [
        ("{{ 'off' if enable_thinking is false }}", "off", False),
        ("{{ 'on' if thinking is not defined or thinking }}", "", False),
        ("<think>{{ '\\n' }}", "<think>\n\n</think>\n\n", False),
        ("!", "!", True),
    ],
)
def test_thinking_is_turned_off_as_the_template_allows(tmp_path, caplog, opening, expected, is_said):
    model = text_model(tmp_path, chat_template="{{ messages[0].content }}" + opening)
    tokenizer = Tokenizer(model)
    assert Conversation(model, tokenizer, thinks=False).prompt("A") == tokenizer.encode_prompt("A" + expected)
    assert ("--no-think changes nothing" in caplog.text) == is_said


def test_a_variable_that_nothing_reads_is_named(tmp_path, caplog):
    model = text_model(tmp_path)
    Conversation(model, Tokenizer(model), variables={"add_generation_prompt": False, "thinkng": False})
    assert [record.args[1] for record in caplog.records] == ["thinkng"]


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [(0, ["A", "<|begin|>", "<|im_end|>"]), (8, ["A", "<|begin|>", "<|"]), (10, ["A", "<|begin|>", ""]), (19, ["A"])],
)
def test_a_transcript_marks_only_generated_control_tokens(tmp_path, dropped, expected):
    model = text_model(tmp_path)
    tokenizer = Tokenizer(model)
    tokens = [*tokenizer.encode("A<|begin|><|im_"), *tokenizer.encode("end|>")]
    assert Conversation(model, tokenizer).transcript(tokens, dropped) == expected


def test_a_long_prompt_that_fits_is_gathered_whole(tmp_path):
    model = text_model(tmp_path)
    conversation, blocks = Conversation(model, Tokenizer(model)), [" the" * 20_000] * 3
    assert conversation.gather(blocks, 60_000) == "".join(blocks)
    with pytest.raises(MxtileError, match="longer than the context of 59999"):
        conversation.gather(blocks, 59_999)
