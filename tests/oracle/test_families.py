"""Tokenizers and templates with each family's structure against transformers."""

import json
import tempfile
from pathlib import Path

import pytest

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.system.errors import MxtileError
from tests.tokenizer_families import DIALOGUE, FAMILIES, STORED_DIGESTS, digests, our_prompts, our_texts

pytestmark = pytest.mark.oracle


def load(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def their_texts(tokenizer, texts):
    encoded = map(tokenizer.encode, texts)
    return [[ids, tokenizer.decode(ids, skip_special_tokens=True)] for ids in encoded]


def their_prompts(tokenizer, system):
    messages, found = [{"role": "system", "content": system}] if system else [], []
    for question, answer in DIALOGUE:
        messages.append({"role": "user", "content": question})
        found.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        messages.append({"role": "assistant", "content": answer})
    return found


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return request.param, FAMILIES[request.param].write(folder), load(folder)


def test_ids_and_streamed_text(case):
    name, model, theirs = case
    expected = their_texts(theirs, FAMILIES[name].texts)
    assert our_texts(model, FAMILIES[name].texts) == expected
    assert json.loads(STORED_DIGESTS.read_text())[name] == digests(expected)


@pytest.mark.parametrize("system", [None, " Be brief.\r\n"])
def test_a_conversation(case, system):
    name, model, theirs = case
    if system and name == "mistral":
        with pytest.raises(Exception, match="There is no system role"):
            their_prompts(theirs, system)
        with pytest.raises(MxtileError, match="There is no system role"):
            our_prompts(model, system)
    else:
        assert our_prompts(model, system) == their_prompts(theirs, system)


def test_stop_tokens(case):
    from transformers import GenerationConfig

    name, model, theirs = case
    expected = {theirs.eos_token_id, *GenerationConfig.from_pretrained(model.path).eos_token_id}
    ends_turns = {theirs.sep_token_id} if name == "tokens that are only named" else set()
    assert Tokenizer(model).stop_ids == expected | ends_turns


if __name__ == "__main__":
    stored = {}
    for name, family in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            family.write(Path(folder))
            stored[name] = digests(their_texts(load(folder), family.texts))
    STORED_DIGESTS.write_text(json.dumps(stored, indent=1) + "\n")
