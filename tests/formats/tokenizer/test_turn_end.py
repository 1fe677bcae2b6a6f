from dataclasses import replace

import pytest

from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.chat_template import ChatTemplate
from mxtile.formats.tokenizer.control_tokens import ControlTokens
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.export import for_llama_cpp
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.generation.conversation import Conversation
from tests.tokenizer_families import FAMILIES, SMOLLM2

NAMES = ("<end>", "<eos>", "<user>", "<assistant>")
CONTROL = ControlTokens({name: index for index, name in enumerate(NAMES)})
OPENING = "{{ '<assistant>' if add_generation_prompt }}"


def each(turn, after=OPENING):
    return "{% for m in messages %}" + turn + "{% endfor %}" + after


@pytest.mark.parametrize(
    ("source", "tokens", "texts"),
    [
        (each("<{{ m.role }}>{{ m.content }} <end>\n"), ["<end>"], []),
        (each("<{{ m.role }}>{{ m.content }}"), ["<user>"], []),
        (each("<{{ m.role }}>{{ m.content }}", "<assistant>"), ["<user>"], []),
        (each("<{{ m.role }}>{{ m.content }}{{ '<eos>' if loop.last else '<end>' }}"), ["<eos>", "<end>"], []),
        (
            each("{{ m.thinking + '<end>' if m.thinking }}{{ m.content }}{{ '<eos>' if loop.last else '<end>' }}"),
            ["<eos>"],
            [],
        ),
        (each("{{ m.content }}{{ '</answer><end>' if m.role == 'assistant' }}"), ["<end>"], []),
        (each("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", ""), [], ["<|im_end|>"]),
        (each("### {{ m.role | title }}:\n{{ m.content }}\n\n", ""), [], ["\n\n### User:"]),
        (each("{{ m.role }}\n{{ m.content }}\n", ""), [], ["\nuser\n"]),
        (each("{{ m.content }}.\n", ""), [], []),
        (each("{{ raise_exception('no') if m.role == 'assistant' }}{{ m.content }}<end>"), [], []),
    ],
    ids=range(11),
)
def test_what_ends_a_turn(source, tokens, texts):
    assert ChatTemplate(source, {}, "m.gguf").turn_end(CONTROL) == (tuple(map(NAMES.index, tokens)), tuple(texts))


@pytest.mark.parametrize(
    ("name", "token"),
    [("llama2", "</s>"), ("llama3", "<|eot_id|>"), ("qwen3", "<|im_end|>"), ("gemma3", "<end_of_turn>")],
)
def test_each_familys_end(tmp_path, name, token):
    model = FAMILIES[name].write(tmp_path)
    conversation = Conversation(model, tokenizer := Tokenizer(model))
    conversation.prompt("A")
    assert conversation.turn_end == TurnEnd(tuple(tokenizer.encode(token)))


@pytest.fixture(scope="module", params=[True, False], ids=["special", "not special"])
def fine_tune(request, tmp_path_factory):
    """All its files name the base model's EOS, and its turns end in a token that nobody knows by name."""
    template = each("<|im_start|>{{ m.role }}\n{{ m.content }}<done>\n", "")
    family = replace(SMOLLM2, settings={"eos_token": "<|endoftext|>"}, template=template, ends=("<|endoftext|>",))
    return replace(family, last={"<done>": {"special": request.param}}).write(tmp_path_factory.mktemp("tuned"))


def test_a_new_file_names_the_end_for_llama_cpp_and_ollama(fine_tune):
    ends = Tokenizer(fine_tune).encode("<|endoftext|><done>")
    assert [fine_tune.metadata[key] for key in keys.END_IDS[:2]] == fine_tune.metadata[keys.EOS_IDS].tolist() == ends


@pytest.mark.parametrize("gone", [(), (keys.HUGGING_FACE, keys.TEMPLATE_TOKENS)], ids=["ours", "another's"])
def test_a_file_that_does_not_name_the_end(fine_tune, gone):
    gone = (*gone, *keys.END_IDS[1:], keys.STOP_IDS, keys.EOS_IDS)
    older = replace(fine_tune, metadata={key: value for key, value in fine_tune.metadata.items() if key not in gone})
    conversation = Conversation(older, tokenizer := Tokenizer(older))
    conversation.prompt("A")
    (done,) = tokenizer.encode("<done>")
    assert (done in tokenizer.stop_ids, conversation.turn_end.ids) == (False, (done,))
    assert for_llama_cpp(older).get(keys.END_IDS[1]) == (None if keys.HUGGING_FACE in gone else done)
