"""`mxtile serve` as a process, and `mxtile bench --serve`."""

import json
import signal
import socket
from contextlib import closing, contextmanager

import pytest

from tests.faults.processes import Process, slow
from tests.runtime.serving.servers import Client, eventually, serving
from tests.runtime.serving.soak import soak

LONG = {
    "prompt": "a",
    "max_tokens": 1500,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}
SMALL = "-p", 40, "-n", 4, "-r", 5, "-t", 1


@contextmanager
def started(path, *flags):
    with Process("serve", path, "--port", 0, "--json", "-t", 1, *flags) as process:
        yield process, Client(json.loads(process.popen.stdout.readline())["url"])


@pytest.mark.posix
def test_sigterm_lets_running_and_waiting_requests_finish(tiny_gguf):
    with started(tiny_gguf, "-c", 2000, "--parallel", 1) as (process, client):
        assert client.url.startswith("http://127.0.0.1:")
        with closing(client.send("/v1/completions", LONG)) as one, closing(client.send("/v1/completions", LONG)) as two:
            responses = [one.getresponse(), two.getresponse()]
            process.popen.send_signal(signal.SIGTERM)
            assert all(b'"completion_tokens":1500' in response.read() for response in responses)
        assert process.outcome()[0] == 0


@slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ctrl_c_or_a_second_sigterm_stops_at_once(tiny_gguf, number, status):
    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(client.url.rpartition(":")[2])))

    with (
        started(tiny_gguf, "-c", 10**6) as (process, client),
        closing(client.send("/v1/completions", LONG | {"max_tokens": -1})) as endless,
    ):
        endless.getresponse().readline()
        if number == signal.SIGTERM:
            process.popen.send_signal(number)
            eventually(is_refused)
        process.popen.send_signal(number)
        found, _, err = process.outcome()
        assert found == status and "Traceback" not in err


def test_what_it_refuses_to_start_with(mxtile, tiny_gguf):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, status, words in (
            (["--port", taken.getsockname()[1]], 1, "cannot listen"),
            (["--host", "0.0.0.0"], 1, "needs --api-key"),
            (["--api-key", ""], 2, "not empty"),
            (["--port", 0, "-c", 200, "--kv-size", 100], 1, "--kv-size"),
        ):
            found = mxtile("serve", tiny_gguf, *flags)
            assert found.status == status and words in found.err


@slow
def test_a_soak_leaves_memory_flat_and_every_reply_right(tiny_gguf):
    with started(tiny_gguf, "-c", 1024, "--kv-size", 1536, "--spec", "ngram") as (process, client):
        found = soak(client, process.popen.pid, 2000)
    assert found["wrong"] == found["pages in use"] == 0 and found["preemptions"] > 0
    assert min(found["right"], found["left"], found["refused"]) > 100
    assert found["MB at the end"] - found["MB after a quarter"] < 8


def test_bench_compares_its_own_server_with_another(mxtile, tiny_gguf, tmp_path):
    with serving(tiny_gguf) as peer:
        report = mxtile(
            "bench", tiny_gguf, "--serve", "--url", f"{peer.url}/v1", "--clients", "1,3", *SMALL, "--json"
        ).json()
        figures = peer.metrics()
    assert (figures["cached_tokens_total"], figures["prompt_tokens_total"] > 5 * 4 * 25) == (0, True)
    ours, theirs = report["results"][:2], report["results"][2:]
    assert [result["test"] for result in ours] == ["pp40+tg4 x1", "pp40+tg4 x3"]
    for own, other, compared in zip(ours, theirs, report["comparisons"], strict=True):
        assert len({*own["token_hashes"], *other["token_hashes"]}) == 1 and len(own["samples"]) == 5
        assert own["output_tokens_per_second"] / own["tokens_per_second"] < 0.2
        assert all(each["low"] <= each["ratio"] <= each["high"] for each in (compared, compared["first_token_seconds"]))


def test_bench_of_urls_alone_and_its_gate(mxtile, tiny_gguf, tmp_path):
    with serving(tiny_gguf) as server:
        bench = "bench", "--serve", "--url", server.url, "--clients", 2, *SMALL
        (old := tmp_path / "old.json").write_text(mxtile(*bench, "--json").out)
        for least, status in ((1e-4, 0), (1e4, 3)):
            found = mxtile(*bench, "--baseline", old, "--fail-below", least)
            assert found.status == status and "first token s" in found.out and server.url in found.out
        assert "status 400" in mxtile(*bench, "-p", 9000).err
    assert "cannot use the server" in mxtile(*bench).err
    assert "OpenAI's API" in mxtile("bench", "--serve", "--url", "localhost").err


def test_bench_voids_a_server_that_uses_its_cache(mxtile, tiny_gguf, monkeypatch):
    with serving(tiny_gguf) as server:
        add = server.service.scheduler.add
        monkeypatch.setattr(
            server.service.scheduler, "add", lambda each: (setattr(each, "uses_cache", True), add(each))
        )
        status, _, err = mxtile("bench", "--serve", "--url", server.url, "--clients", 1, "-p", 200, "-n", 2, "-r", 2)
    assert status == 1 and "from its cache" in err
