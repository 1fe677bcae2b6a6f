"""Whatever else the scheduler is doing, a reply has the bits that it has alone."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.generation import prefixes, scheduler
from mxtile.runtime.generation.decoding import Decoding, Reply
from mxtile.runtime.generation.prefixes import OwnHistory, PrefixCache
from mxtile.runtime.generation.reply_text import ReplyText
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.runtime.generation.scheduler import Scheduler, Slot
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from mxtile.runtime.speculation.method import Method
from mxtile.system.errors import MxtileError
from tests.runtime.speculation.test_replies import Eager
from tests.tiny_models import write_checkpoint

CONTEXT, BATCH = 700, 128
TEXT = np.random.default_rng(0).integers(3, 299, CONTEXT).tolist()


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_gguf, tiny_mixture):
    found = {"dense": Model.load(tiny_gguf), "mixture": Model.load(tiny_mixture)}
    for name, family in (("recurrent", "qwen35"), ("windowed", "gemma3")):
        found[name] = Model.of(open_source(str(write_checkpoint(tmp_path_factory.mktemp(name), family))))
    return found


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def open_scheduler(model, slots=1, pages=None, spec="off", alone=False, cache_type="f16", idle=None):
            limits = Limits(CONTEXT, BATCH, 2, sequences=slots, pages=pages, cache_type=cache_type)
            pairs = Method(spec, model).open(select_backend(), EngineOptions(), limits, stack, reply=1)
            cache = OwnHistory() if alone else PrefixCache(pairs[0][0].sequences, idle)
            return Scheduler([Slot(context, drafter and Eager(drafter)) for context, drafter in pairs], cache)

        yield open_scheduler


def start(runner, model, prompt, count=8, seed=1, **options):
    """A reply whose `seen` gathers each token with its log-probability, which shows a change in the last bit."""
    tokenizer = Tokenizer(model.file)
    sampler = Sampler(Sampling(temperature=1), seed, tokenizer.banned_ids(model.program.logits.width))
    decoding = Decoding(Reply(list(prompt)), sampler, ReplyText(tokenizer), (), count, top_logprobs=0, **options)
    decoding.seen = []
    decoding.listener = lambda piece: decoding.seen.append(piece.logprobs)
    runner.add(decoding)
    return decoding


def finish(runner):
    for _ in range(5000):
        if not (runner.running or runner.waiting):
            return
        runner.step()
    pytest.fail("the scheduler makes no progress")


def reply(runner, *arguments, **options):
    decoding = start(runner, *arguments, **options)
    finish(runner)
    assert not decoding.error, decoding.error
    return decoding


@pytest.mark.parametrize(
    ("name", "spec", "cache_type"),
    [
        ("dense", "off", "f16"),
        ("dense", "ngram", "q4_0"),
        ("mixture", "itself", "f16"),
        ("recurrent", "mtp", "f16"),
        ("windowed", "ngram", "f16"),
    ],
)
def test_a_reply_is_the_same_alone_and_among_others(models, opened, monkeypatch, name, spec, cache_type):
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0)
    model, draws = models[name], random.Random(name)
    lengths = [1, 16, 17, 64, 65, 80, 81, 128, 129, 144, 145, 192, 200, 256, 272, 390, 130, 200]
    asked = [
        (TEXT[: n - (tail := draws.choice((0, 0, min(n, 30))))] + TEXT[-1 - tail : -1], draws.randint(1, 90))
        for n in lengths
    ]
    draws.shuffle(asked)
    lone, wanted = opened(model, alone=True, cache_type=cache_type), []
    for prompt, count in asked:
        lone._idle[0].context.rewind(0)
        wanted.append(reply(lone, model, prompt, count).seen)
    runner = opened(model, 5, 11, str(model.file.path) if spec == "itself" else spec, cache_type=cache_type)
    replies, leaving = [], []
    for prompt, count in asked:
        replies.append(start(runner, model, prompt, count))
        leaving.append(start(runner, model, prompt[::-1], 50))
        for _ in range(draws.randrange(4)):
            runner.step()
        draws.choice(leaving).is_cancelled = True
    finish(runner)
    assert [(each.error, each.seen) for each in replies] == [(None, seen) for seen in wanted]
    assert runner.preemptions and any(each.reply.cached for each in replies)
    assert any(each.reply.drafted for each in replies) == (spec != "off")
    assert runner.pool.free + runner.prefixes.idle_pages == 11


@pytest.mark.parametrize(("name", "second"), [("dense", 128), ("recurrent", 0), ("windowed", 0)])
def test_what_a_prompt_finds_cached(models, opened, name, second):
    """A model with more state than its pages resumes only where that was saved: near a prompt's end, or at a branch."""
    runner, prompts = opened(model := models[name], 2), [TEXT[:150] + [token] * 150 for token in (5, 6, 7)]
    turn = prompts[0][:290] + TEXT[:100]
    found = [reply(runner, model, prompt).reply.cached for prompt in (*prompts, prompts[0], turn)]
    assert found == [0, second, 128, 256, 256]
    assert reply(runner, model, turn, uses_cache=False).reply.cached == 0


def test_choices_of_one_prompt_compute_it_once(models, opened):
    runner = opened(model := models["dense"], 4)
    replies = [start(runner, model, TEXT[:300], seed=seed) for seed in range(4)]
    finish(runner)
    assert [each.reply.cached for each in replies] == [0, 256, 256, 256]


def test_a_long_prompt_does_not_stall_a_reply(models, opened, monkeypatch):
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0)
    runner = opened(model := models["dense"], 2)
    running = start(runner, model, TEXT[:5], 100)
    runner.step()
    long = start(runner, model, TEXT[:600])
    while not long.seen:
        runner.step()
    assert len(running.seen) == 1 + 600 // 64 + 1


def test_a_cancelled_reply_frees_its_pages_before_the_next_pass(models, opened):
    runner = opened(model := models["dense"], 1, idle=0)
    running, waiting = (start(runner, model, TEXT[:600]) for _ in range(2))
    runner.step()
    assert runner.pool.free < runner.pool.size
    running.is_cancelled = waiting.is_cancelled = True
    runner.step()
    assert (runner.pool.free, running.seen, waiting.seen) == (runner.pool.size, [None], [None])


def test_the_cache_keeps_what_was_used_last_and_a_prompts_start_longest(models, opened):
    runner, (a, b, c) = opened(model := models["dense"], idle=5 * 64), ([token] * 150 for token in (5, 6, 7))
    assert [reply(runner, model, prompt).reply.cached for prompt in (a, b, a, c, b)] == [0, 0, 128, 0, 64]
    assert runner.prefixes.idle_pages == 5


def test_saved_states_have_a_limit(models, opened, monkeypatch):
    monkeypatch.setattr(prefixes, "STATE_BYTES", 1)
    runner, (a, b) = opened(model := models["recurrent"]), ([token] * 100 for token in (5, 6))
    assert [reply(runner, model, prompt).reply.cached for prompt in (a, a, b, a)] == [0, 64, 0, 0]


def test_a_failure_ends_only_its_own_reply(models, opened):
    runner = opened(model := models["dense"], 2)
    wanted = reply(runner, model, TEXT[:9]).seen
    bad, good = (start(runner, model, TEXT[:9]) for _ in range(2))
    runner.step()
    bad.sampler.sample = lambda *arguments: 1 / 0
    finish(runner)
    assert isinstance(bad.error, ZeroDivisionError) and good.seen == wanted


def test_a_prompts_logprobs_are_those_of_one_pass(models, opened):
    model, prompt = models["dense"], TEXT[:300]
    found = reply(opened(model), model, prompt, 0, scores_prompt=True).reply.prompt_logprobs
    with model.open(select_backend(), Limits(CONTEXT)) as context:
        logits = context.extend_each(prompt).astype(np.float64)
    wanted = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(299), prompt[1:]]
    np.testing.assert_allclose([each.logprob for each in found], wanted, atol=1e-5)


def test_a_shared_page_cannot_be_written(models):
    with models["dense"].open(select_backend(), Limits(CONTEXT, sequences=2, pages=3)) as context:
        context.extend(TEXT[:128])
        (sequences := context.sequences).resume(1, sequences.page_tables[0])
        with pytest.raises(ValueError, match="shared"):
            sequences.run([Span([5], 127, slot=1)])
        with pytest.raises(MxtileError, match="lacks 1 pages"):
            sequences.run([Span([5], 128, slot=slot) for slot in (0, 1)])
