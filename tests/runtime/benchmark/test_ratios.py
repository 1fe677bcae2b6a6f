from collections import Counter

import numpy as np
import pytest

from mxtile.runtime.benchmark.ratios import paired_ratio, unpaired_ratio


def verdicts(ratio, change, samples, trials=100):
    """On a machine that drifts by a fifth between repetitions, and by 1% within one."""
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(trials):
        old, new = np.exp(rng.normal(0, 0.2, samples) + rng.normal(0, 0.01, (2, samples)))
        found[ratio(change * new, old).verdict] += 1
    return found


@pytest.mark.parametrize("samples", [5, 7, 12])
def test_noise_is_seldom_called_a_difference(samples):
    assert verdicts(paired_ratio, 1, samples, trials=150)["no difference"] >= 137


def test_pairing_finds_three_percent_under_drift_that_hides_it_otherwise():
    assert verdicts(paired_ratio, 1.03, 12)["faster"] >= 90
    assert verdicts(paired_ratio, 0.97, 12)["slower"] >= 90
    assert verdicts(unpaired_ratio, 1.03, 10, trials=20)["faster"] == 0


@pytest.mark.parametrize(("count", "ranks"), [(7, (1, 7)), (9, (2, 8)), (20, (6, 15))])
def test_the_interval_is_as_wide_as_the_sign_tests_tables_say(count, ranks):
    assert paired_ratio(range(1, count + 1), [1] * count).interval == ranks


def test_one_disturbed_run_does_not_move_the_ratio():
    assert paired_ratio([2, 4, 0.1, 6, 8], [1, 2, 3, 3, 4]).value == 2


def test_four_samples_get_no_verdict():
    for ratio in (paired_ratio([2] * 4, [1] * 4), unpaired_ratio([2] * 9, [1] * 4)):
        assert (ratio.value, ratio.interval, ratio.verdict) == (2, None, "too few runs")
