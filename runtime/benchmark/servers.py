"""The speed of an OpenAI-compatible server under several clients at once, as those clients see it."""

import hashlib
import http.client
import json
import logging
import os
import random
import secrets
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from subprocess import DEVNULL, PIPE
from typing import Any
from urllib.parse import urlsplit

from mxtile.runtime.benchmark.results import Result, Sample, Served, Setup
from mxtile.runtime.benchmark.turns import Run
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.system.child_processes import child_process
from mxtile.system.errors import MxtileError

WORDS = (  # noqa: SIM905
    "the of and to in is that it was for on are as with his they at be this from have or by one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many some so these "
    "would other into has more her two like him see time could no make than first been its who now people my made over "
    "did down only way find use may water long little very after called just where most know get through back much good"
).split()
"""Each is one token in any common tokenizer. With another, a prompt has only about the length that was asked for."""
PROBE_WORDS, PROBE_TOKENS = 16, 4
SPARE_CONTEXT = 256
CONNECT_SECONDS = 30
CACHED_SHARE = 0.02
"""A server that takes more of a prompt than this from its cache has not been measured on it."""

log = logging.getLogger(__name__)


def prompt(words: int, client: int) -> str:
    """The same for every server, and different for every client and length."""
    draws = random.Random(f"{words} {client}")
    return "".join(f" {WORDS[int(draws.random() * len(WORDS))]}" for _ in range(words))


@dataclass
class _Streamed:
    started: float
    times: list[float] = field(default_factory=list)
    """When each piece of text arrived."""
    ended: float = 0.0
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0

    @property
    def first(self) -> float:
        return self.times[0] if self.times else self.ended


class ServerSubject:
    def __init__(self, setup: Setup, url: str, key: str | None = None) -> None:
        self.setup, self._url, self._key = setup, url, key
        self._result: Result | None = None
        self._texts: list[str] = []

    @contextmanager
    def _call(self, path: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {self._key}"} if self._key else {})
        try:
            url = urlsplit(self._url)
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[url.scheme]
            with closing(kind(url.netloc, timeout=CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(None)
                target = url.path.rstrip("/").removesuffix("/v1") + path
                connection.request("POST" if body else "GET", target, body and json.dumps(body), headers)
                if (response := connection.getresponse()).status != 200:
                    said = response.read(300).decode(errors="replace")
                    raise MxtileError(f"{self._url} answered {path} with status {response.status}: {said}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise MxtileError(f"cannot use the server at {self._url}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise MxtileError(f"{self._url} is not the http:// address of a server with OpenAI's API") from error

    @cached_property
    def _model(self) -> str:
        with self._call("/v1/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def _complete(self, text: str, tokens: int) -> _Streamed:
        """Prompt caches are turned off as llama.cpp and vLLM each have it."""
        body = {"model": self._model, "prompt": text, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"cache_prompt": False, "cache_salt": secrets.token_hex(8), "repeat_penalty": 1}
        found = _Streamed(time.perf_counter())
        with self._call("/v1/completions", body) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if "error" in (event := {} if data == b"[DONE]" else json.loads(data)):
                    raise MxtileError(f"{self._url} failed: {str(event['error'])[:300]}")
                if piece := "".join(choice.get("text") or "" for choice in event.get("choices") or ()):
                    found.times.append(time.perf_counter())
                    found.text += piece
                if usage := event.get("usage"):
                    found.prompt_tokens, found.tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
                    found.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        if not found.prompt_tokens:
            raise MxtileError(f"{self._url} reports no usage in its streams, so its tokens cannot be counted")
        found.ended = time.perf_counter()
        return found

    @cached_property
    def _probes(self) -> list[int]:
        """The tokens that the server counts in two short prompts, BOS and all. Asking also warms it up."""
        return [self._complete(prompt(PROBE_WORDS, -1) * times, PROBE_TOKENS).prompt_tokens for times in (1, 2)]

    def _words(self, tokens: int) -> int:
        once, twice = self._probes
        return max(round(PROBE_WORDS * (1 + (tokens - once) / max(twice - once, 1))), 1)

    def prepare(self, test: Workload) -> Result:
        self._texts = [prompt(self._words(test.depth), client) for client in range(test.clients)]
        self._result = Result(self.setup, test)
        return self._result

    def _all_at_once(self, test: Workload) -> list[_Streamed]:
        """The threads are daemons, so that Ctrl-C need not wait for the server."""

        def client(text: str, outcome: Future[_Streamed]) -> None:
            try:
                outcome.set_result(self._complete(text, test.tokens))
            except Exception as error:
                outcome.set_exception(error)

        outcomes = [Future[_Streamed]() for _ in self._texts]
        for arguments in zip(self._texts, outcomes, strict=True):
            threading.Thread(target=client, args=arguments, daemon=True).start()
        return [outcome.result() for outcome in outcomes]

    def run(self, test: Workload) -> Run:
        yield
        replies = self._all_at_once(test)
        started, prompt_tokens = min(each.started for each in replies), sum(each.prompt_tokens for each in replies)
        seconds, generated = max(each.ended for each in replies) - started, sum(each.tokens for each in replies)
        assert self._result
        if sum(each.cached_tokens for each in replies) > CACHED_SHARE * prompt_tokens:
            self._result.fault = "it took prompts from its cache; start it without one"
        if not self._result.samples and (prompt_tokens, generated) != (
            test.clients * test.depth,
            test.clients * test.tokens,
        ):
            log.warning(
                "%s counted %d prompt tokens and generated %d in %s", self._url, prompt_tokens, generated, test.label
            )
        served = Served(
            prefill_rate=prompt_tokens / (max(each.first for each in replies) - started),
            decode_rate=statistics.median(
                max(each.tokens - 1, 1) / max(each.ended - each.first, 1e-9) for each in replies
            ),
            output_rate=generated / seconds,
            first_token_seconds=statistics.median(each.first - each.started for each in replies),
        )
        digest = hashlib.sha256(json.dumps([each.text for each in replies]).encode()).hexdigest()[:16]
        return Sample((prompt_tokens + generated) / seconds, 0, digest, served=served)


def own_server(setup: Setup, command: Sequence[str], stack: ExitStack) -> ServerSubject:
    """Starts `mxtile serve --json`, with a key that only this process knows, and waits until it is ready."""
    environment = os.environ | {"MXTILE_API_KEY": (key := secrets.token_hex(16))}
    server = stack.enter_context(child_process(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE))
    if not (ready := server.stdout and server.stdout.readline()):
        said = server.communicate()[1].decode(errors="replace").strip().rpartition("error: ")[2]
        raise MxtileError(said or f"the server for {setup.model} ended as it started")
    return ServerSubject(setup, json.loads(ready)["url"], key)
