"""The first few cases of every fuzzer."""

import pytest

from mxtile.formats import logits_file
from tests.fuzzing.fuzzers import FUZZERS, run_case
from tests.fuzzing.judge import Finding
from tests.fuzzing.originals import Originals

CASES = 50


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return Originals(tmp_path_factory.mktemp("fuzzing"), ("llama", "qwen35moe"))


@pytest.mark.parametrize("name", FUZZERS)
def test_every_case_works_or_is_explained(originals, name):
    for seed in range(2):
        run_case(name, seed, originals)


@pytest.mark.oracle
@pytest.mark.parametrize("name", FUZZERS)
def test_many_cases_some_of_which_work(originals, name):
    assert 0 < sum(run_case(name, seed, originals) for seed in range(CASES)) < CASES


@pytest.mark.parametrize(
    ("fault", "finding"), [(lambda *_: [][0], "unexpected IndexError"), (lambda *_: print("\x1b[2J") or 0, "printed")]
)
def test_a_planted_fault_is_found(originals, monkeypatch, fault, finding):
    originals.logits()
    monkeypatch.setattr(logits_file, "scored_positions", fault)
    with pytest.raises(Finding, match=finding):
        for seed in range(CASES):
            run_case("logits_file", seed, originals)
