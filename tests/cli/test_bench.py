import csv
import hashlib
import itertools
import json
import shlex
import shutil
import statistics
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mxtile.formats import limits
from mxtile.native.cpu import binding
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import SCALAR, best_cpu_target
from mxtile.native.sequences import Sequences
from mxtile.runtime.benchmark import machine
from mxtile.runtime.benchmark.turns import Stopwatch

TUNED = best_cpu_target().name
needs_tuned = pytest.mark.skipif(TUNED == "scalar", reason="this CPU has no back end but scalar")


@pytest.fixture
def bench(mxtile, tiny_gguf):
    return lambda *arguments: mxtile("bench", tiny_gguf, "-r", 2, "-t", 1, "-p", 0, "-n", 0, *arguments)


def test_json(bench, tiny_gguf, backend):
    report = bench("-p", "8,20", "-n", 4, "-d", "0,5", "--backend", backend.name, "--json").json()
    tests = [(test, depth) for depth in (0, 5) for test in ("pp8", "pp20", "tg4")]
    assert [(result["test"], result["depth"]) for result in report["results"]] == tests
    for result in report["results"]:
        assert (result["model"], result["backend"], result["layout"]) == (str(tiny_gguf), backend.name, "tile")
        assert result["tokens_per_second"] == statistics.median(result["samples"]) > 0
        assert len(result["samples"]) == len(result["page_faults"]) == len(result["token_hashes"]) == 2
        assert (result["fault"], result["error"] < 0.05) == (None, True)
    assert len({result["token_hashes"][0] for result in report["results"]}) > 1
    assert report["machine"]["cpu"]


def test_the_defaults_run_past_a_short_trained_context(mxtile, tiny_gguf):
    outcome = mxtile("bench", tiny_gguf, "-r", 1, "--format", "json")
    assert [result["test"] for result in outcome.json()["results"]] == ["pp512", "tg128"]
    assert "trained on a context of 256" in outcome.err


def test_every_combination_of_settings_is_compared_with_the_first(bench):
    report = bench("-n", 3, "-t", 2, "--prefetch", "0,4096", "--backend", TUNED, "-r", 5, "--json").json()
    results, peaks = report["results"], {entry["threads"]: entry for entry in report["machine"]["peaks"]}
    assert [(result["threads"], result["prefetch"]) for result in results] == [(1, 0), (1, 4096), (2, 0), (2, 4096)]
    assert [(entry["result"], entry["against"]) for entry in report["comparisons"]] == [(1, 0), (2, 0), (3, 0)]
    for entry in report["comparisons"]:
        ratios = np.divide(results[entry["result"]]["samples"], results[0]["samples"])
        assert entry["low"] <= entry["ratio"] == pytest.approx(np.median(ratios))
        assert (entry["verdict"] == "no difference") == (entry["low"] <= 1 <= entry["high"])
    assert all(min(peaks[result["threads"]].values()) > 0 < result["share_of_limit"] for result in results)


def test_other_formats(bench, tmp_path):
    arguments = ("-n", 2, "-d", 3, "-b", "2,4")
    lines = bench(*arguments, "--plot", tmp_path / "plot.svg").out.splitlines()
    assert ["tg2 @ d3" in line for line in lines[:6]] == [False, True, True, False, False, True]
    assert lines[5].startswith("tiny.gguf b=4  tiny.gguf b=2") and lines[5].endswith("too few runs")
    assert "tiny.gguf b=4" in (tmp_path / "plot.svg").read_text()
    assert "already exists" in bench(*arguments, "--plot", tmp_path / "plot.svg").err
    lines = bench(*arguments, "--format", "md").out.splitlines()
    assert [line.count("|") for line in lines[:8]] == [11, 11, 11, 11, 0, 7, 7, 7]
    first, second = csv.DictReader(bench(*arguments, "--format", "csv").out.splitlines())
    assert float(first["tokens_per_second"]) == statistics.median(map(float, first["samples"].split()))
    assert (first["ratio"], second["against"]) == ("", "tiny.gguf b=2")


def test_the_profile_accounts_for_all_the_work(bench, monkeypatch):
    monkeypatch.setattr(binding, "time", SimpleNamespace(perf_counter=itertools.count().__next__))  # a second an op
    arguments = ("-n", 4, "--profile", "--backend", TUNED)
    (result,) = bench(*arguments, "--json").json()["results"]
    ops = {entry["op"]: entry for entry in result["profile"]}
    assert {"attention", "norm", "embed", "ffn_gate + ffn_up", "ffn_down"} < set(ops)
    assert [ops[name]["seconds"] for name in ("embed", "attention", "ffn_down", "norm")] == [1, 2, 2, 5]
    total = sum(entry["bytes"] for entry in ops.values())
    assert total == pytest.approx(result["bytes_per_second"] / result["tokens_per_second"])
    assert "ms/token" in bench(*arguments).out


@pytest.fixture
def break_kernels(monkeypatch):
    """Spoils the results of every target but scalar, in batches of the sizes for which `when` holds."""

    def spoil(when, how=lambda logits: logits[:, ::-1]):
        opened, run = CpuEngine.__init__, Sequences.run

        def remember(self, target, *arguments):
            opened(self, target, *arguments)
            self.is_spoilt = target is not SCALAR

        def spoilt(self, spans):
            found, is_spoilt = run(self, spans), self.engine.is_spoilt and when(len(spans[0].tokens))
            return {buffer: how(rows) for buffer, rows in found.items()} if is_spoilt else found

        monkeypatch.setattr(CpuEngine, "__init__", remember)
        monkeypatch.setattr(Sequences, "run", spoilt)

    return spoil


@needs_tuned
@pytest.mark.parametrize("when", [lambda tokens: tokens == 1, lambda tokens: tokens > 16], ids=["decode", "prefill"])
def test_garbage_is_flagged_and_gets_no_figure(bench, break_kernels, when):
    break_kernels(when)
    status, out, err = bench("-n", 2, "--backend", f"scalar,{TUNED}")
    assert [("WRONG" in line) for line in out.splitlines()[1:3]] == [False, True]
    assert (status, "verdict" in out, f"tiny.gguf {TUNED}: its outputs differ" in err) == (1, False, True)
    assert bench("-n", 2, "--backend", TUNED, "--no-check", "--json").json()["results"][0]["error"] is None


@needs_tuned
@pytest.mark.parametrize("flag", ["--check", "--no-check"])
def test_a_nan_voids_one_subject_and_spares_the_others(bench, break_kernels, flag):
    break_kernels(lambda tokens: True, lambda logits: logits * np.nan)
    status, out, _ = bench("-n", 2, "--backend", f"scalar,{TUNED}", flag, "--json")
    assert (status, [result["fault"] for result in json.loads(out)["results"]]) == (
        1,
        [None, "its outputs are not finite"],
    )


def test_kernels(mxtile):
    report = mxtile("bench", "--kernels", "--shape", "256x512", "-p", 20, "-r", 1, "--backend", TUNED, "--json").json()
    results = {(result["model"], result["test"]): result for result in report["results"]}
    assert len(results) == 2 * 14
    assert max(result["error"] for result in results.values()) < 0.02
    decoding = results["mxfp6 cpu 256x512", "tg1"]
    assert decoding["bytes_per_second"] / decoding["tokens_per_second"] == pytest.approx(32 + 256 * 512 * 6.25 / 8)


@needs_tuned
@pytest.mark.parametrize(
    "how",
    [lambda out: out * 1.1, lambda out: np.roll(out, 16, axis=1), lambda out: np.vstack([out[:-1], 0 * out[-1:]])],
    ids=["too large", "another group", "one token"],
)
def test_a_wrong_kernel_is_flagged(mxtile, break_kernels, how):
    break_kernels(lambda tokens: True, how)
    status, out, _ = mxtile(
        "bench", "--kernels", "--only", "nvfp4-cpu", "--shape", "256x512", "-p", 20, "-n", 0, "-r", 1, "--json"
    )
    faults = {result["backend"]: bool(result["fault"]) for result in json.loads(out)["results"]}
    assert (status, faults["scalar"], faults[TUNED]) == (1, False, True)


FAKE_PEER = """
import json, sys
flag, log, *words = sys.argv[1:]
if "--help" in words:
    sys.exit(print("  -m, --model <filename>\\n  -" + flag + " <n>"))
if "crash.gguf" in words:
    sys.exit("loading\\nerror: no such model")
print(*words, file=open(log, "a"))
record = {"samples_ts": [1, 12.5], "n_ubatch": 512, "backends": "CUDA" if "-mg" in words else "CPU"}
print("a line of logging")
print(json.dumps([record] * (2 if "a,b" in words else 1), indent=2))
"""


@pytest.fixture
def peer(tmp_path):
    (tmp_path / "peer.py").write_text(FAKE_PEER)
    return lambda flag, *words: shlex.join(
        map(str, [sys.executable, tmp_path / "peer.py", flag, tmp_path / flag, *words])
    )


def test_peers_are_given_each_test_in_their_own_flags(bench, peer, tmp_path, tiny_gguf):
    peers = ("--peer", peer("d", "-m", tiny_gguf), "--peer", peer("gp", "-m", "other.gguf", "-t", 3, "-ub", 9))
    outcome = bench("-p", 4, "-n", 2, "-d", 7, "-r", 1, *peers, "--json")
    assert (tmp_path / "d").read_text().splitlines()[1:] == [
        f"-m {tiny_gguf} -t 1 -b 512 -ub 512 -p 4 -n 0 -d 7 -r 2 -o json",
        f"-m {tiny_gguf} -t 1 -b 512 -ub 512 -p 0 -n 2 -d 7 -r 1 -o json",
    ]
    assert (tmp_path / "gp").read_text().splitlines()[1:] == ["-m other.gguf -t 3 -ub 9 -p 0 -n 0 -gp 7,2 -r 1 -o json"]
    assert "cannot run pp4 @ d7" in outcome.err
    report = outcome.json()
    theirs = [(r["samples"], r["threads"], r["limit"] is not None) for r in report["results"] if r["peer"]]
    assert theirs == [([12.5], 1, True), ([12.5], 1, True), ([12.5], 3, False)]
    assert report["comparisons"][0]["ratio"] == report["results"][0]["tokens_per_second"] / 12.5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-m", "crash.gguf"], "failed with status 1: error: no such model"),
        (["-m", "a,b"], "should print one result"),
        (["-m", "a", "-n", "3"], "sets -n"),
        (["-m", "a", "-t", "1,2"], "one thread count"),
        ([], "names no model"),
    ],
)
def test_a_bad_peer(bench, peer, words, cause):
    outcome = bench("-n", 1, "--peer", peer("d", *words))
    assert (outcome.status, outcome.out, cause in outcome.err) == (1, "", True)


def test_a_peer_on_a_gpu_is_pointed_out_and_csv_keeps_every_comparison(bench, peer, tiny_gguf):
    outcome = bench(
        "-n", 1, "--peer", peer("d", "-m", tiny_gguf), "--peer", peer("d", "-m", tiny_gguf, "-mg", 0), "--format", "csv"
    )
    ours, *theirs = csv.DictReader(outcome.out.splitlines())
    assert ([bool(row["limit"]) for row in theirs], outcome.err.count("runs on a GPU")) == ([True, False], 1)
    assert ours["against"] == "peer 1: tiny.gguf;peer 2: tiny.gguf"


@pytest.fixture
def gated(mxtile, tiny_gguf, tmp_path, monkeypatch):
    """Gates a file whose samples have the given rates, over and over, on a machine of constant peaks."""

    def bench(path, rates, *arguments, peak=1e9):
        cycle, sample = itertools.cycle(rates), Stopwatch.sample
        with monkeypatch.context() as patch:
            patch.setattr(Stopwatch, "sample", lambda *given: replace(sample(*given), rate=next(cycle)))
            patch.setattr(machine, "_rate", lambda run, seconds: peak)
            return mxtile("bench", *path, "-p", 0, "-n", 1, "-r", 3, "-t", 1, "--no-check", "--json", *arguments)

    def gate(rates, path=tiny_gguf, before=(tiny_gguf,), **options):
        (old := tmp_path / "old.json").write_text(bench(before, [100, 104, 96]).out)
        return bench([path], rates, "--baseline", old, "--fail-below", 0.95, **options)

    return gate


def decision(outcome):
    report = json.loads(outcome.out)
    return outcome.status, report["comparisons"][-1]["gate"], len(report["results"][0]["samples"])


def test_a_gate_measures_until_it_has_evidence(gated):
    assert decision(gated([100, 101])) == (0, "passed", 5)
    assert decision(gated([80, 82])) == (3, "failed", 15)
    straddling = gated([93.6, 92, 95])
    assert decision(straddling) == (0, "undecided", 40) and "0.936 of the baseline" in straddling.err


def test_a_slower_machine_is_no_evidence_of_a_slower_program(gated):
    assert decision(gated([80, 82], peak=0.8e9)) == (0, "undecided", 40)
    assert decision(gated([60, 62], peak=0.8e9)) == (3, "failed", 15)


def test_a_baseline_applies_to_the_next_build_under_another_name(gated, mxtile, tiny_gguf, tiny_mixture, tmp_path):
    one, two, other = (shutil.copy(tiny_gguf, tmp_path / f"build-{n}.gguf") for n in range(3))
    assert mxtile("repack", tiny_gguf, "--layout", "cpu", "-o", other, "--force").status == 0
    assert decision(gated([50], two, before=[one, other, tiny_mixture]))[:2] == (3, "failed")
    for before, cause in (([tiny_mixture], "has no tg1 of"), ([one, tiny_gguf], "has both")):
        outcome = gated([50], two, before=before)
        assert (outcome.status, outcome.out, cause in outcome.err) == (1, "", True)


def test_the_largest_batch_is_that_of_the_limits(bench):
    assert [bench("-n", 1, "-b", limits.BATCH.most + over).status for over in (0, 1)] == [0, 2]


def test_the_gate(bench, tmp_path):
    report, old = bench("-n", 2, "--json").json(), tmp_path / "old.json"

    def against(samples, *arguments):
        report["results"][0] |= {"samples": samples, "model": "elsewhere/tiny.gguf"}
        old.write_text(json.dumps(report), encoding="utf-16")
        return bench("-n", 2, "--baseline", old, *arguments)

    assert against([1e-3], "--fail-below", 0.95).status == 0
    missed = against([1e12], "--fail-below", 0.95, "--json")
    assert (missed.status, "below --fail-below 0.95" in missed.err) == (3, True)
    assert json.loads(missed.out)["comparisons"][0]["against"] is None
    assert against([1e12]).status == 0
    unmatched = against([1e-3], "--fail-below", 0.95, "-t", 2)
    assert (unmatched.status, unmatched.out, "has no tg2" in unmatched.err) == (1, "", True)
    for samples in ([], [0], ["x"], None):
        assert "is not a report" in against(samples).err


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-p", "8,x"], 2, "not a whole number"),
        (["-n", 1, "-t", 0], 2, "number from 1 to 1024"),
        ([], 2, "nothing to measure"),
        (["--json", "--format", "csv"], 2, "give one"),
        (["-n", 1, "--backend", "scalar,abacus"], 2, "'abacus' is not one of"),
        (["-n", 1, "-d", 999999999], 1, "past the limit"),
        (["--kernels"], 2, "takes no MODEL"),
        (["--only", "mxfp6"], 2, "needs --kernels"),
        (["--fail-below", 1], 2, "--baseline"),
        (["-n", 1, "absent.gguf"], 1, "absent.gguf"),
        (["-n", 1, "--baseline", "absent.json"], 1, "absent.json"),
        (["-n", 1, "--peer", "absent-program -m a"], 1, "cannot start the peer"),
        (["-n", 1, "--peer", "a 'b"], 1, "no closing quotation"),
    ],
)
def test_bad_input(bench, arguments, status, cause):
    outcome = bench(*arguments)
    assert (outcome.status, outcome.out, cause in outcome.err) == (status, "", True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "at least one MODEL"),
        (["--kernels", "--shape", "64"], 2, "rows and columns"),
        (["--kernels", "--shape", "20x64"], 1, "not a multiple of 16x64"),
        (["--kernels", "--shape", "6400000x6400000"], 1, "not enough memory"),
        (["--kernels", "--only", "mxfp6-ggml"], 1, "choose from mxfp6-tile, mxfp6-cpu"),
    ],
)
def test_bad_input_without_a_model(mxtile, arguments, status, cause):
    outcome = mxtile("bench", *arguments)
    assert (outcome.status, outcome.out, cause in outcome.err) == (status, "", True)


def test_steps_of_several_tokens_give_the_same_tokens(bench):
    one, several = bench("-n", 20, "--step", "1,3", "--json").json()["results"]
    assert (one["step"], several["step"], several["token_hashes"]) == (1, 3, one["token_hashes"])
    weight_passes = [r["bytes_per_second"] / r["tokens_per_second"] for r in (one, several)]
    assert weight_passes[1] / weight_passes[0] == pytest.approx(7 / 20, abs=0.01)


def test_replies_with_and_without_speculation(mxtile, tiny_gguf, tmp_path, free_guesses):
    (prompt := tmp_path / "p.txt").write_text("hello hello\n")
    arguments = ("bench", tiny_gguf, "-f", prompt, "-n", 20, "-r", 2, "--spec", f"off,ngram,{tiny_gguf}")
    results = mxtile(*arguments, "--json").json()["results"]
    assert [(r["test"], r["speculation"]) for r in results] == [("gen20", s) for s in ("off", "ngram", str(tiny_gguf))]
    tokens = mxtile("run", tiny_gguf, "-f", prompt, "-n", 21, "--temp", 0, "--json").json()["tokens"]
    expected = hashlib.sha256(np.array(tokens, "<u4").tobytes()).hexdigest()[:16]
    assert {found for result in results for found in result["token_hashes"]} == {expected}
    assert results[0]["drafted"] == [0, 0] < results[2]["drafted"] == results[2]["accepted"]
    assert "tiny.gguf spec=ngram  " in mxtile(*arguments).out
    for wrong in (["--spec", "ngram"], ["-f", prompt, "-p", 8], ["--step", 17], ["--step", 4, "-b", 3]):
        assert mxtile("bench", tiny_gguf, *wrong).status == 2


def test_cache_types(bench):
    results = bench("-n", 2, "-d", 30, "--cache-type", "f16,q8_0,q4_0", "--json").json()["results"]
    assert [(result["cache_type"], result["fault"]) for result in results] == [
        ("f16", None),
        ("q8_0", None),
        ("q4_0", None),
    ]
    assert [result["kv_cache_bytes"] / results[0]["kv_cache_bytes"] for result in results] == [1, 8.5 / 16, 4.5 / 16]
    assert results[0]["error"] < results[2]["error"]


def test_a_baseline_with_another_cpus_prefetch_distance_applies(bench, tmp_path):
    old = tmp_path / "old.json"
    for distance, status in [(2048, 0), (8192, 0), (0, 1)]:
        report = bench("-n", 2, "--prefetch", distance, "--json").json()
        del report["results"][0]["cache_type"]
        old.write_text(json.dumps(report))
        assert bench("-n", 2, "--prefetch", "auto", "--baseline", old, "--fail-below", 1e-9).status == status
        assert bench("-n", 2, "--cache-type", "q8_0", "--baseline", old, "--fail-below", 1e-9).status == 1
