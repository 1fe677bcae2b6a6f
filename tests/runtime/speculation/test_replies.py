"""Speculation on real engines, with drafts far longer and worse than pacing would allow."""

import contextlib
import itertools
from collections import Counter

import numpy as np
import pytest

from mxtile.formats.tokenizer import Tokenizer
from mxtile.native.backends import select_backend
from mxtile.native.program import Limits
from mxtile.runtime.generation import Generator
from mxtile.runtime.model import Model
from mxtile.runtime.sampling import Sampler, Sampling
from mxtile.runtime.sources import open_source
from mxtile.runtime.speculation.draft_model import ModelDrafter
from mxtile.runtime.speculation.drafter import Guess
from mxtile.runtime.speculation.ngram import NgramDrafter
from mxtile.runtime.speculation.pacing import Speculation
from tests.tiny_models import write_checkpoint

PROMPT = [5, 6, 7, 8, 5, 6, 9, 30, 31, 5]
LIMITS = Limits(100, threads=2)
WARM = Sampling(temperature=1, top_k=20, top_p=1, min_p=0, repeat_penalty=1.3)


class Eager(Speculation):
    def __init__(self, drafter, lengths=(3, 15, 0, 1, 7)):
        super().__init__(drafter)
        self.lengths = itertools.cycle(lengths)

    def draft(self, tokens, sampler, room):
        guesses = itertools.islice(self._drafter.guesses(tokens, sampler), min(room, next(self.lengths)))
        return [guess.token for guess in guesses]


class Informed:
    """Knows the text, but for every fifth token."""

    def __init__(self, text):
        self.text = [token + (index % 5 == 0) for index, token in enumerate(text)]

    def begin(self, prompt, progress):
        pass

    def guesses(self, tokens, sampler):
        return (Guess(token, 1) for token in self.text[len(tokens) :])


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:
        yield lambda model: stack.enter_context(model.open(select_backend("auto"), LIMITS))


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model.load(tiny_gguf)


@pytest.fixture(scope="module")
def tokenizer(model):
    found = Tokenizer(model.file)
    found.stop_ids = frozenset()
    return found


def reply_of(context, tokenizer, sampling, speculation=None, seed=1, count=60):
    sampler = Sampler(sampling, seed, range(299, 400))
    reply, tokens = Generator(context, tokenizer, sampler, count, (), speculation).start_tokens(PROMPT)
    assert list(tokens) == reply.tokens
    return reply


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), WARM], ids=["greedy", "sampled"])
@pytest.mark.parametrize("count", [60, None], ids=["to -n", "to the end of the context"])
def test_no_drafter_changes_the_reply(model, tokenizer, opened, tmp_path, sampling, count):
    context = opened(model)
    plain = reply_of(context, tokenizer, sampling, count=count)
    other = Model.of(open_source(str(write_checkpoint(tmp_path / "other", vocab_size=304))))
    drafters = {
        "ngram": NgramDrafter(),
        "other": ModelDrafter(opened(other), 304, 400),
        "informed": Informed(PROMPT + plain.tokens),
        "itself": ModelDrafter(opened(model), 400, 400),
    }
    replies = {name: reply_of(context, tokenizer, sampling, Eager(d), count=count) for name, d in drafters.items()}
    for reply in replies.values():
        assert (reply.tokens, reply.finish) == (plain.tokens, plain.finish)
        assert reply.drafted > 0
    assert 0 < replies["informed"].accepted < replies["informed"].drafted
    assert replies["itself"].accepted == replies["itself"].drafted


def test_sampled_replies_keep_the_models_distribution(model, tokenizer, opened, tmp_path):
    """A chi-squared test of three tokens together, against probabilities worked out from plain logits."""
    context, sampling, runs = opened(model), Sampling(temperature=1, top_k=2, top_p=1, min_p=0), 600
    chances = {(): 1.0}
    for _ in range(3):
        for start, chance in list(chances.items()):
            logits = context.extend(context.rewind_for([*PROMPT, *start]))[:299].astype(np.float64)
            best = np.argsort(-logits)[:2].tolist()
            del chances[start]
            chances |= {(*start, t): chance * np.exp(logits[t]) / np.exp(logits[best]).sum() for t in best}
    other = Model.of(open_source(str(write_checkpoint(tmp_path / "other", vocab_size=400, rope_theta=300))))
    speculation = Eager(ModelDrafter(opened(other), 400, 400), [2])
    replies = [reply_of(context, tokenizer, sampling, speculation, seed, 4) for seed in range(runs)]
    assert 0.1 < sum(r.accepted for r in replies) / sum(r.drafted for r in replies) < 0.9
    counts = Counter(tuple(reply.tokens[:3]) for reply in replies)
    assert counts.keys() <= chances.keys()
    statistic = sum((counts[key] - runs * chance) ** 2 / (runs * chance) for key, chance in chances.items())
    assert statistic < 24.3  # 7 degrees of freedom pass this once in a thousand.
