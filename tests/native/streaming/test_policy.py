import numpy as np
import pytest

from tests.native.streaming.replay import cache_hit_rate, lru_hit_rate, optimal_hit_rate

LAYERS, EXPERTS, TOP_K = 6, 16, 4


def skewed_trace(seed, tokens=150):
    random = np.random.default_rng(seed)
    liking = 1.5 * random.standard_normal((LAYERS, EXPERTS))
    return np.argsort(-liking - random.gumbel(size=(tokens, LAYERS, EXPERTS)))[..., :TOP_K]


def test_the_peak_meters_on_a_textbook_sequence():
    trace = np.array([7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]).reshape(-1, 1, 1)
    assert (lru_hit_rate(trace, 3), optimal_hit_rate(trace, 3)) == (8 / 20, 11 / 20)


def test_it_hits_with_less_room_than_one_token_takes():
    trace, slots = skewed_trace(0), LAYERS * TOP_K // 2
    assert lru_hit_rate(trace, slots) == 0
    assert 0.25 < cache_hit_rate(trace, slots) <= optimal_hit_rate(trace, slots)


@pytest.mark.parametrize("slots", [24, 48, 72])
def test_it_lies_between_lru_and_the_optimum(slots):
    trace = skewed_trace(slots)
    assert lru_hit_rate(trace, slots) < cache_hit_rate(trace, slots) < optimal_hit_rate(trace, slots)


def test_it_follows_a_change_of_subject():
    first, second = skewed_trace(1), skewed_trace(2)
    apart = (cache_hit_rate(first, 48) + cache_hit_rate(second, 48)) / 2
    assert cache_hit_rate(np.concatenate([first, second]), 48) > apart - 0.02
