"""`--moe-stream` in `run`, `bench` and `eval`."""

import signal
import subprocess
import sys

import pytest

from tests.tiny_tokenizer import CORPUS

FIGURES = ("compute_seconds", "stall_seconds", "bytes_read", "hit_rate", "dropped_share")

pytestmark = pytest.mark.usefixtures("kilobytes")


@pytest.fixture
def run(mxtile, tiny_mixture):
    return lambda *arguments: mxtile(
        "run", tiny_mixture, "-p", "hello there", "--raw", "-n", 12, "--temp", 0, *arguments
    )


@pytest.mark.parametrize("more", [(), ("--no-overlap", "--io-threads", 1), ("--spec", "ngram")])
def test_run_gives_the_resident_reply(run, more):
    resident, streamed = run("--json").json(), run("--json", "--moe-stream", "--cache-mb", 400, *more).json()
    assert streamed["text"] == resident["text"]
    assert [resident[key] for key in (*FIGURES, "cache_bytes")] == [None] * 6
    assert streamed["cache_bytes"] == 10 * 36864 and streamed["dropped_share"] == 0 < streamed["hit_rate"] < 1
    assert streamed["bytes_read"] > 0 and streamed["compute_seconds"] > 0


def test_run_reports_the_cache_and_a_tokens_figures(run):
    outcome = run("--moe-stream")
    assert "(auto) holds 36 of the 36 experts" in outcome.err
    assert "stalls for" in outcome.err and "0% dropped" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--cache-mb 100", "--cache-mb needs --moe-stream"),
        ("--no-overlap", "needs --moe-stream"),
        ("--moe-stream --cache-mb 0", "not a whole number"),
        ("--moe-stream --cache-mb 2GB", "not a whole number"),
        ("--moe-stream --io-threads 0", "from 1 to"),
        ("--moe-stream --drop-cold-experts nan", "from 0 up"),
        ("--moe-stream --drop-cold-experts -1", "from 0 up"),
        ("--moe-stream --drop-cold-experts 1 --spec ngram", "give one"),
    ],
)
def test_bad_options(run, arguments, cause):
    outcome = run(*arguments.split())
    assert outcome.status == 2 and cause in outcome.err


@pytest.mark.parametrize("command", [("run", "-p", "hi"), ("bench",), ("eval", "--text", __file__)])
def test_a_dense_model_is_explained(mxtile, tiny_gguf, command):
    outcome = mxtile(command[0], tiny_gguf, *command[1:], "--moe-stream")
    assert outcome.status == 1 and "is a dense model" in outcome.err


def test_bench_compares_settings(mxtile, tiny_mixture):
    settings = "--cache-mb", "300,auto", "--overlap", "--no-overlap", "--drop-cold-experts", "0,1"
    arguments = "bench", tiny_mixture, "-p", 0, "-n", 10, "-r", 2, "-t", 1, "--moe-stream", *settings
    results = mxtile(*arguments, "--json").json()["results"]
    assert [(each["cache_mb"], each["overlap"], each["drop_cold_experts"]) for each in results] == [
        (cache, overlap, drop) for cache in (300, "auto") for overlap in (True, False) for drop in (0, 1)
    ]
    assert len({hash for each in results[::2] for hash in each["token_hashes"]}) == 1
    assert [each["dropped_share"] > 0 for each in results[:4]] == [False, True] * 2
    for each in results:
        assert each["fault"] is None and each["cache_bytes"] == (8 if each["cache_mb"] == 300 else 36) * 36864
    assert results[0]["hit_rate"] < results[4]["hit_rate"] and results[0]["bytes_read"] > results[4]["bytes_read"]
    assert "stall ms" in mxtile(*arguments).out


def test_bench_finds_the_hit_rate_of_a_run(mxtile, tiny_mixture, tmp_path):
    """Not that of a cache which has seen the same reply before."""
    (prompt := tmp_path / "prompt").write_text("hi")
    options = tiny_mixture, "-f", prompt, "--moe-stream", "--cache-mb", 900, "--no-overlap", "--json"
    reply = mxtile("run", *options, "-n", 9, "--temp", 0).json()
    (result,) = mxtile("bench", *options, "-n", 8, "-r", 3).json()["results"]
    assert result["hit_rate"] == pytest.approx(reply["hit_rate"]) and reply["hit_rate"] < 1
    assert result["limit"] in ("disk", "memory", "multiply")


def test_benchs_random_tokens_are_new_to_the_cache_each_time(mxtile, tiny_mixture):
    arguments = "bench", tiny_mixture, "-p", 2, "-n", 2, "--moe-stream", "--cache-mb", 700, "--no-overlap", "--json"
    once, often = ([each["hit_rate"] for each in mxtile(*arguments, "-r", r).json()["results"]] for r in (1, 3))
    assert once == pytest.approx(often) and 0 == once[0] < once[1] < 1


def test_benchs_subjects_get_equal_shares_of_the_memory(mxtile, tiny_mixture, monkeypatch):
    monkeypatch.setattr("mxtile.runtime.streaming.opening.WORKING_BYTES", 0)
    monkeypatch.setattr("mxtile.runtime.benchmark.report.memory_bytes", lambda: 2_400_000)
    arguments = "bench", tiny_mixture, "-p", 0, "-n", 2, "-r", 1, "--moe-stream", "--io-threads", "1,2,3", "--json"
    (size,) = {each["cache_bytes"] for each in mxtile(*arguments).json()["results"]}
    assert 300_000 < size < 800_000


def test_bench_does_not_drop_in_batches(mxtile, tiny_mixture):
    outcome = mxtile("bench", tiny_mixture, "--moe-stream", "--drop-cold-experts", "0,1", "--step", "1,2")
    assert outcome.status == 2 and "--step runs several" in outcome.err


def test_eval_measures_what_dropping_costs(mxtile, tiny_mixture, tmp_path):
    (text := tmp_path / "text").write_text(CORPUS * 3)
    arguments = "eval", tiny_mixture, "--reference", tiny_mixture, "--text", text, "-c", 32, "--chunks", 2, "--json"
    whole, lossy = (
        mxtile(*arguments, "--moe-stream", "--cache-mb", 200, "--drop-cold-experts", threshold).json()["results"][0]
        for threshold in (0, 1)
    )
    assert whole["kld_mean"] < 1e-6 and whole["dropped_share"] == 0
    assert lossy["kld_mean"] > 1e-3 and lossy["dropped_share"] > 0.1


@pytest.mark.posix
def test_ctrl_c_ends_the_process(tiny_mixture):
    arguments = "run", tiny_mixture, "-p", "hi", "--raw", "-c", 100000, "-n", 99000, "--temp", 0, "--moe-stream"
    command = [sys.executable, "-m", "mxtile.cli", *map(str, arguments), "--cache-mb", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and b"Traceback" not in err
