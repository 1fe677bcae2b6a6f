"""Token ids, chat templates and sampling filters against transformers."""

import numpy as np
import pytest

from mxtile.formats.checkpoint.files import find_checkpoint
from mxtile.formats.model import ModelFile
from mxtile.formats.text import read_json
from mxtile.formats.tokenizer.bpe import SHORT_TEXT
from mxtile.formats.tokenizer.chat_template import ChatTemplate
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata
from mxtile.runtime.generation.conversation import Conversation
from mxtile.runtime.generation.sampling import Sampler, Sampling
from tests.tokenizer_families import AWKWARD

pytestmark = pytest.mark.oracle

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    """Our model file and transformers' tokenizer.

    The generic class follows tokenizer.json. From transformers 5, AutoTokenizer rebuilds SmolLM2's pre-tokenizer as
    GPT-2's and loses its digit step, which changes the ids of several spaces before a digit.
    """
    from transformers import PreTrainedTokenizerFast

    folder = find_checkpoint(request.param).folder
    config = read_json(folder / "config.json")
    model = ModelFile(folder, tokenizer_metadata(folder, config, config["vocab_size"]), {})
    return model, PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("text", [*AWKWARD, "".join(AWKWARD).ljust(SHORT_TEXT + 1)], ids=range(len(AWKWARD) + 1))
def test_ids_and_streamed_text(pair, text):
    model, theirs = pair
    ours = Tokenizer(model)
    ids = ours.encode_prompt(text)
    assert ids == theirs.encode(text)
    stream = Detokenizer(ours)
    expected = theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert "".join(stream.add([index]) for index in ids) == expected


@pytest.mark.parametrize("system", [None, "Be brief.\n"])
def test_a_conversation(pair, system):
    model, theirs = pair
    ours = Tokenizer(model)
    conversation = Conversation(model, ours, system)
    template = ChatTemplate(model.metadata["tokenizer.chat_template"], ours.role_texts, model.path)
    messages = [{"role": "system", "content": system}] if system else []
    for question, answer in zip(AWKWARD[::2], AWKWARD[1::2], strict=False):
        messages.append({"role": "user", "content": question})
        rendered = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert template.render(messages) == rendered
        assert conversation.prompt(question) == theirs.encode(rendered, add_special_tokens=False)
        messages.append({"role": "assistant", "content": answer})
        conversation.remember(question, conversation.control_tokens.split(answer))


def test_control_tokens_in_a_message_are_split_as_text(pair):
    model, theirs = pair
    text = "Look: " + " or\n".join(theirs.all_special_tokens) + ", then."
    ids = Conversation(model, Tokenizer(model)).prompt(text)
    harmless = theirs.apply_chat_template([{"role": "user", "content": "\0"}], add_generation_prompt=True)["input_ids"]
    place = harmless.index(*theirs.encode("\0"))
    assert ids == [*harmless[:place], *theirs.encode(text, split_special_tokens=True), *harmless[place + 1 :]]


@pytest.mark.parametrize("settings", [Sampling(), Sampling(1.5, 3000, 0.8, 0.001, 1.3)])
def test_sampling_filters(settings):
    import torch
    import transformers

    logits = np.random.default_rng(0).normal(0, 3, 49152).astype(np.float32)
    history = [int(index) for index in np.argsort(logits)[[-1, -3, -3, 0]]]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repeat_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits[None]))
    ids, weights = Sampler(settings, 0).distribution(logits, history)
    ours = np.zeros_like(logits)
    ours[ids] = weights / weights.sum()
    np.testing.assert_allclose(ours, scores[0].softmax(0).numpy(), rtol=1e-4)
