"""Speculation on real engines, with drafts far longer and worse than pacing would allow."""

import contextlib
import itertools
from collections import Counter

import numpy as np
import pytest

from mxtile.formats.progress import silent
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.generation.generator import Generator
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from mxtile.runtime.speculation.draft_model import MOST_BEHIND, ModelDrafter
from mxtile.runtime.speculation.drafter import DraftToken
from mxtile.runtime.speculation.method import Method
from mxtile.runtime.speculation.ngram import NgramDrafter
from mxtile.runtime.speculation.pacing import Speculation
from tests.native.programs import relative_error
from tests.runtime.test_draft_head import draft_by_hand
from tests.runtime.variants import write_variant
from tests.tiny_models import load_weights, write_checkpoint

PROMPT = [5, 6, 7, 8, 5, 6, 9, 30, 31, 5]
LIMITS = Limits(100, threads=2)
WARM = Sampling(temperature=1, top_k=20, top_p=1, min_p=0, repeat_penalty=1.3)


class Eager(Speculation):
    def __init__(self, drafter, lengths=(3, 15, 0, 1, 7)):
        super().__init__(drafter)
        self.lengths = itertools.cycle(lengths)

    def draft(self, tokens, sampler, room):
        guesses = itertools.islice(self._drafter.propose(tokens, sampler), min(room, next(self.lengths)))
        return [guess.token for guess in guesses]


class Informed:
    """Knows the text, but for every fifth token."""

    def __init__(self, text):
        self.text = [token + (index % 5 == 0) for index, token in enumerate(text)]

    def begin(self, prompt, progress):
        pass

    def propose(self, tokens, sampler):
        return (DraftToken(token, 1) for token in self.text[len(tokens) :])


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:
        yield lambda model: stack.enter_context(model.open(select_backend("auto"), LIMITS))


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model.load(tiny_gguf)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return Model.of(open_source(str(write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen35", vocab_size=400))))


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


@pytest.mark.parametrize("method", ["ngram", "mtp", "itself"])
def test_a_recurrent_state_is_rolled_back_through_a_chat(tokenizer, tmp_path, mxtile, method):
    path = tmp_path / "m.gguf"
    assert mxtile("quantize", write_variant(tmp_path / "m", "qwen35"), "--calibration", "none", "-o", path).status == 0
    hybrid, replies = Model.load(path), {}
    for name in ("off", str(path) if method == "itself" else method):
        with contextlib.ExitStack() as stack:
            ((context, drafter),) = Method(name, hybrid).open(
                select_backend("auto"), EngineOptions(), Limits(300, 16), stack
            )
            generator = Generator(context, tokenizer, Sampler(WARM, 1), 40, (), drafter and Eager(drafter))
            prompt, replies[name] = list(range(5, 100)), []
            for _ in range(2):
                reply, tokens = generator.start_tokens(prompt)
                replies[name].append((list(tokens), reply.prefilled))
                prompt = [*prompt[:-2], *reply.tokens[10:], 7]
    assert replies[name] == replies["off"]
    assert reply.drafted > 0
    assert reply.prefilled < 60


@pytest.mark.parametrize("kept", [12, 10])
def test_a_reply_that_ends_within_a_draft_leaves_the_next_turn_as_plain_decoding_does(tokenizer, opened, hybrid, kept):
    text, turns = reply_of(opened(hybrid), tokenizer, WARM).tokens, []
    informed = Informed([])
    informed.text = PROMPT + text
    for speculation in (None, Eager(informed, [15])):
        generator = Generator(opened(hybrid), tokenizer, Sampler(WARM, 1, range(299, 400)), 60, (), speculation)
        generator.turn_end = TurnEnd((text[11],))
        assert list(generator.start_tokens(PROMPT)[1]) == text[:11]
        reply, _ = generator.start_tokens([*PROMPT, *text[: kept - 1], *text[11:14] * 7])
        turns.append((reply.prefilled, generator.context.extend([1]).tolist()))
    assert turns[0] == turns[1]


def test_a_recurrent_draft_model_keeps_its_cache_between_turns(opened, hybrid, monkeypatch):
    drafter, prompt, sampler = ModelDrafter(context := opened(hybrid), 400, 400), list(range(5, 60)), Sampler(WARM, 1)
    drafter.begin(prompt, silent)
    forward, counts = context.forward, []
    monkeypatch.setattr(context, "forward", lambda spans: counts.append(len(spans[0].tokens)) or forward(spans))
    for length in range(1, 20):
        list(itertools.islice(drafter.propose(prompt + [7] * length, sampler), 3))
    drafter.begin([*prompt[:-2], 8, 9, 10], silent)
    assert max(counts) == 3


def test_a_draft_model_far_behind_skips_ahead(model, opened):
    drafter = ModelDrafter(context := opened(model), 400, 400)
    drafter.begin(PROMPT, silent)
    next(drafter.propose([*PROMPT, *range(80)], Sampler(WARM, 1)))
    assert context.tokens == [*PROMPT, *range(80 - MOST_BEHIND, 80)]


@pytest.mark.parametrize("calls", [0, 1, 3, 5])
def test_the_turn_after_an_interrupted_head_is_right(tokenizer, hybrid, monkeypatch, calls):
    prompt, replies = list(range(5, 60)), []
    for name in ("off", "mtp"):
        with contextlib.ExitStack() as stack:
            ((context, drafter),) = Method(name, hybrid).open(
                select_backend("auto"), EngineOptions(), Limits(100, 16), stack
            )
            generator = Generator(context, tokenizer, Sampler(Sampling(0), 1), 9, (), drafter and Eager(drafter))
            if drafter:
                forward, count = drafter._head.run, itertools.count()

                def interrupted(*call, forward=forward, count=count, **arrays):
                    if next(count) == calls:
                        raise KeyboardInterrupt
                    return forward(*call, **arrays)

                monkeypatch.setattr(drafter._head, "run", interrupted)
                with pytest.raises(KeyboardInterrupt):
                    list(generator.start_tokens(prompt)[1])
            replies.append(list(generator.start_tokens(prompt)[1]))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("batch", [4, 64])
def test_the_head_guesses_from_the_right_tokens_and_hidden_states(tokenizer, tmp_path, monkeypatch, batch):
    """Through rejected drafts and stretches without any, against the head worked out by hand on the whole text."""
    weights, seen = load_weights(write_variant(tmp_path, "qwen35")), []
    hybrid, sampler = Model.of(open_source(str(tmp_path))), Sampler(WARM, 1)
    sample_ahead = sampler.sample_ahead
    monkeypatch.setattr(sampler, "sample", lambda logits, history: sample_ahead(logits, history, len(history)))
    monkeypatch.setattr(
        sampler, "sample_ahead", lambda *c: seen.append((c[0].copy(), list(c[1]), c[2])) or sample_ahead(*c)
    )
    with contextlib.ExitStack() as stack:
        ((context, drafter),) = Method("mtp", hybrid).open(
            select_backend("scalar"), EngineOptions(), Limits(100, batch), stack
        )
        speculation = Eager(drafter, [2, 3, *[0] * 40, 2, 1, 0, 3])
        list(Generator(context, tokenizer, sampler, 55, (), speculation).start_tokens(PROMPT)[1])
    assert {ahead for *_, ahead in seen} == {0, 1, 2}
    with hybrid.open(select_backend("scalar"), Limits(100), draft=True) as context:
        for logits, tokens, ahead in seen:
            context.forward([Span(tokens[: len(tokens) - 1 - ahead], 0, 0)])
            hidden = context.hidden
            for _ in range(ahead):
                hidden = np.vstack([hidden, draft_by_hand(weights, tokens[1 : len(hidden) + 1], hidden)[1][-1]])
            assert relative_error(logits, draft_by_hand(weights, tokens[1:], hidden)[0][-1]) < 5e-3
