import csv
import statistics

import pytest


@pytest.fixture
def bench(mxtile, tiny_gguf):
    return lambda *arguments: mxtile("bench", tiny_gguf, "-r", 3, "-t", 1, *arguments)


def test_json(bench, tiny_gguf, backend):
    results = bench("-p", "8,16", "-n", 4, "-d", "0,5", "--backend", backend.name, "--json").json()["results"]
    tests = [(test, depth) for depth in (0, 5) for test in ("pp8", "pp16", "tg4")]
    assert [(result["test"], result["depth"]) for result in results] == tests
    for result in results:
        assert (result["model"], result["backend"], len(result["samples"])) == (str(tiny_gguf), backend.name, 3)
        assert result["tokens_per_second"] == statistics.median(result["samples"]) > 0


def test_the_defaults_run_past_a_short_trained_context(bench):
    outcome = bench("-r", 1, "--format", "json")
    assert [result["test"] for result in outcome.json()["results"]] == ["pp512", "tg128"]
    assert "trained on a context of 256" in outcome.err


def test_other_formats(bench, tiny_gguf):
    arguments = (tiny_gguf, "-p", 0, "-n", 2, "-d", 3)
    assert ["tg2 @ d3" in line for line in bench(*arguments).out.splitlines()] == [False, True, True]
    assert [line.count("|") for line in bench(*arguments, "--format", "md").out.splitlines()] == [9] * 4
    first, _ = csv.DictReader(bench(*arguments, "--format", "csv").out.splitlines())
    assert float(first["tokens_per_second"]) == statistics.median(map(float, first["samples"].split()))


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-p", "8,x"], 2, "not a list of counts"),
        (["-p", 0, "-n", 0], 2, "nothing to measure"),
        (["--json", "--format", "csv"], 2, "give one"),
        (["absent.gguf"], 1, "absent.gguf"),
    ],
)
def test_bad_input(bench, arguments, status, cause):
    outcome = bench(*arguments)
    assert (outcome.status, outcome.out, cause in outcome.err) == (status, "", True)
