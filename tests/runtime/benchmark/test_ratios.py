from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from mxtile.runtime.benchmark import ratios
from mxtile.runtime.benchmark.ratios import MOST_SAMPLES, paired_ratio, unpaired_ratio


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
    for ratio in (paired_ratio([2] * 4, [1] * 4), unpaired_ratio([2] * 3, [1] * 4)):
        assert (ratio.value, ratio.interval, ratio.verdict) == (2, None, "too few runs")


@pytest.mark.parametrize(
    ("sizes", "critical"), [((3, 5), 0), ((5, 5), 2), ((10, 10), 23), ((5, 20), 20), ((20, 20), 127)]
)
def test_the_rank_sum_cutoffs_are_those_of_the_published_tables(sizes, critical):
    assert ratios._rank_sum_cutoff(*sizes) == critical + 1


def test_the_rank_sum_cutoff_agrees_with_counting_and_with_its_approximation(monkeypatch):
    sums = sorted(sum(ranks) - 6 for ranks in combinations(range(13), 4))
    assert ratios._rank_sum_cutoff(4, 9) == sums[int(0.025 * len(sums))]
    exact = ratios._rank_sum_cutoff(40, 60)
    monkeypatch.setattr(ratios, "MOST_EXACT_PAIRS", 0)
    assert abs(ratios._rank_sum_cutoff(40, 60) - exact) <= 1


def gate_decisions(change, baseline_runs, noise, trials=40):
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(trials):
        old, new = (np.exp(rng.normal(0, noise, count)).tolist() for count in (baseline_runs, MOST_SAMPLES))
        steps = (
            unpaired_ratio([change * rate for rate in new[:count]], old).reaches(0.95, count)
            for count in range(1, MOST_SAMPLES + 1)
        )
        found[next((step for step in steps if step != "undecided"), "undecided")] += 1
    return found


@pytest.mark.parametrize("baseline_runs", [1, 3, 5])
def test_the_gate_spares_an_unchanged_speed_and_fails_a_lower_one(baseline_runs):
    assert gate_decisions(1, baseline_runs, 0.06)["failed"] <= 1
    assert gate_decisions(0.7, baseline_runs, 0.06)["failed"] >= 38
