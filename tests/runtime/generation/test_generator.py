import numpy as np
import pytest

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.generation.generator import Generator
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.system.errors import MxtileError
from tests.runtime.scripted import scripted_context
from tests.tiny_tokenizer import text_model

PROMPT = [0, 10, 11]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(text_model(tmp_path_factory.mktemp("text")))


def generator(tokenizer, script, size=100, **options):
    context, engine = scripted_context(tokenizer.encode(script), size)
    return Generator(context, tokenizer, Sampler(Sampling(temperature=0), 0), **options), engine


@pytest.mark.parametrize(
    ("options", "text", "count", "finish"),
    [
        ({}, "AB🙂CD", 8, "eos"),
        ({"max_tokens": 0}, "", 0, "length"),
        ({"max_tokens": 2}, "AB", 2, "length"),
        ({"max_tokens": 4}, "AB", 4, "length"),
        ({"size": 5}, "AB", 2, "context"),
        ({"size": 3}, "", 0, "context"),
        ({"size": 5, "max_tokens": 2}, "AB", 2, "length"),
        ({"stops": ["🙂C", "X"]}, "AB", 7, "stop"),
        ({"stops": ["CDE"]}, "AB🙂CD", 8, "eos"),
    ],
)
def test_how_a_reply_ends(tokenizer, options, text, count, finish):
    reply, pieces = generator(tokenizer, "AB🙂CD<|im_end|>EF", **options)[0].start(PROMPT)
    assert "".join(pieces) == reply.text == text
    assert (reply.tokens, reply.finish) == (tokenizer.encode("AB🙂CD")[:count], finish)


@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({}, "ABCD", "eos"),
        ({"shows_special": True}, "AB<|im_start|>CD<|im_end|>", "eos"),
        ({"stops": ["<|im_start|>"]}, "AB", "stop"),
        ({"stops": ["B<|im_start|>C"]}, "A", "stop"),
        ({"stops": ["<|im_start|>X"]}, "ABCD", "eos"),
        ({"stops": ["BC"]}, "A", "stop"),
        ({"stops": ["start"]}, "ABCD", "eos"),
        ({"stops": ["start"], "shows_special": True}, "AB<|im_", "stop"),
        ({"stops": ["<|im_end|>"], "shows_special": True}, "AB<|im_start|>CD", "eos"),
        ({"turn_end": TurnEnd(ids=(1,))}, "AB", "eos"),
        ({"turn_end": TurnEnd(texts=("CD",))}, "AB", "eos"),
    ],
)
def test_special_tokens_in_a_reply(tokenizer, options, text, finish):
    reply, pieces = generator(tokenizer, "AB<|im_start|>CD<|im_end|>EF", **options)[0].start(PROMPT)
    assert ("".join(pieces), reply.text, reply.finish) == (text, text, finish)


def test_text_comes_before_the_next_token_is_computed(tokenizer):
    source, engine = generator(tokenizer, "ABC", max_tokens=3)
    reply, pieces = source.start(PROMPT)
    assert [(piece, len(engine.calls)) for piece in pieces] == [("A", 1), ("B", 2), ("C", 3)]
    assert engine.calls[1:] == [([reply.tokens[0]], 3, 1), ([reply.tokens[1]], 4, 1)]
    assert (reply.prefilled, reply.decoded) == (3, 2)
    assert reply.decode_rate == 2 / reply.decode_seconds


def test_a_second_turn_computes_only_what_is_new(tokenizer):
    source, engine = generator(tokenizer, "AB<|im_end|>")
    first, pieces = source.start(PROMPT)
    list(pieces)
    second, _ = source.start([*PROMPT, *first.tokens, 2, 12])
    assert (engine.calls[-1], second.prefilled) == (([2, 12], 5, 1), 2)


def test_logits_that_are_not_finite_end_it(tokenizer):
    source, _ = generator(tokenizer, "AB")
    _, pieces = source.start(PROMPT)
    source.context.forward = lambda *call: np.float32([[0, np.nan]])
    with pytest.raises(MxtileError, match="not finite"):
        list(pieces)
