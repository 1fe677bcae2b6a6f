"""On a made-up machine, whose clock moves only when a pass or a guess says so."""

import random

import pytest

from mxtile.formats.progress import silent
from mxtile.runtime.speculation.draft_model import MOST_BEHIND
from mxtile.runtime.speculation.drafter import DraftToken
from mxtile.runtime.speculation.estimates import PassTimes
from mxtile.runtime.speculation.pacing import Speculation


class World:
    """A lone token takes about 1. The right token is always 1, and the drafter says the same whatever it knows."""

    def __init__(self, hit_rate, guess_cost, check_cost, confidence=0.7):
        self.hit_rate, self.guess_cost, self.check_cost, self.confidence = hit_rate, guess_cost, check_cost, confidence
        self.now, self.seen, self.tokens, self.random = 0.0, 1, [1, 1], random.Random(0)
        self.speculation = Speculation(self, clock=lambda: self.now)
        self.speculation.begin([1], silent)

    def begin(self, prompt, progress):
        pass

    def propose(self, tokens, sampler):
        self.now += self.guess_cost * min(len(tokens) - self.seen, MOST_BEHIND) * 0.3 * (len(tokens) - self.seen > 16)
        self.seen = len(tokens)
        while True:
            self.now += self.guess_cost
            yield DraftToken(int(self.random.random() < self.hit_rate), self.confidence)

    def speed(self, count):
        started, first = self.now, len(self.tokens)
        while (left := first + count - len(self.tokens)) > 0:
            draft = self.speculation.draft(self.tokens, None, left - 1)
            assert len(draft) <= min(left - 1, 15)
            with self.speculation.checking(draft):
                self.now += (1 + self.check_cost * len(draft)) * self.random.uniform(0.9, 1.1)
            self.tokens += [1] * ([*draft, 0].index(0) + 1)
        return count / (self.now - started)

    def best_fixed_speed(self):
        each = self.guess_cost + self.check_cost
        return max(sum(self.hit_rate**i for i in range(length + 1)) / (1 + each * length) for length in range(16))


@pytest.mark.parametrize("confidence", [0.1, 0.7, 0.99])
@pytest.mark.parametrize("guess_cost", [0.0001, 0.1, 0.3])
@pytest.mark.parametrize("check_cost", [0.05, 0.3])
def test_a_useless_drafter_loses_little(guess_cost, check_cost, confidence):
    assert World(0, guess_cost, check_cost, confidence).speed(256) > 0.95


@pytest.mark.parametrize("hit_rate", [0.5, 0.8, 0.97])
@pytest.mark.parametrize(("guess_cost", "check_cost"), [(0.0001, 0.3), (0.1, 0.02), (0.1, 0.3), (0.1, 0.9)])
def test_it_comes_near_the_best_fixed_length(hit_rate, guess_cost, check_cost):
    world = World(hit_rate, guess_cost, check_cost)
    assert world.speed(2000) > 0.9 * world.best_fixed_speed()


@pytest.mark.parametrize("guess_cost", [0.0001, 0.1])
def test_it_takes_up_a_drafter_that_has_begun_to_pay(guess_cost):
    world = World(0, guess_cost, 0.2)
    world.speed(2000)
    world.hit_rate = 1
    world.speed(150)
    assert world.speed(100) > 0.9 * world.best_fixed_speed()


def test_pass_times_are_learned_in_spite_of_a_stall():
    times = PassTimes()
    for index in range(200):
        times.add(index % 5, 100 if index == 120 else 0.08 + 0.004 * (index % 5))
    assert (times.alone, times.each) == pytest.approx((0.08, 0.004), abs=0.002)
