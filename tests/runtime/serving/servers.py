"""A server on a thread of the tests' own process, and plain HTTP to it."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import anthropic
import numpy as np
import openai

from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.model import Model
from mxtile.runtime.serving.access import Access
from mxtile.runtime.serving.application import Application
from mxtile.runtime.serving.server import Server, bind, url_of
from mxtile.runtime.serving.service import Capacity, Service
from tests.faults.processes import PATIENCE_SECONDS

LOOPBACK = Access("127.0.0.1")


def eventually(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    def __init__(self, url, service=None):
        self.url, self.service = url, service
        options = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        plain = anthropic.DefaultHttpxClient(transport=None)  # Wine lacks its usual options for sockets.
        self.anthropic = anthropic.Anthropic(base_url=url, http_client=plain, **options)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, with the response still to be read."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *arguments, **options):
        """The status and the body, which is parsed if it is JSON."""
        with closing(self.send(*arguments, **options)) as connection:
            text = (response := connection.getresponse()).read().decode()
            self.headers = response.headers
            return response.status, json.loads(text) if "json" in response.getheader("content-type", "") else text

    def metrics(self):
        lines = (line.split() for line in self.call("/metrics")[1].splitlines() if not line.startswith("#"))
        return {name.removeprefix("mxtile_"): float(value) for name, value in lines}


@contextmanager
def serving(path, access=LOOPBACK, queue=64, **capacity):
    capacity = Capacity(**{"parallel": 4, "context": 2048} | capacity)
    with bind(access, 0) as listener, Service(Model.load(path), EngineOptions(threads=1), capacity) as service:
        server, is_ready = Server(Application(service, "tiny", access, queue), listener), threading.Event()
        client = Client(url_of(listener), service)
        (thread := threading.Thread(target=server.serve_until_drained, args=[is_ready.set])).start()
        try:
            is_ready.wait()
            with client.openai, client.anthropic:
                yield client
        finally:
            server.drain()
            thread.join()


def dictate(monkeypatch, service, text):
    """Makes the model write `text` in every reply, and then end, as far as the grammar allows."""
    prompter, original = service.prompter, type(service.prompter).decoding

    def decoding(*arguments):
        found, script = original(prompter, *arguments), iter(prompter.tokenizer.encode(text + "<|im_end|>"))

        def sample(logits, history):
            token = next(script)
            assert np.isfinite(logits[token]), "the grammar refuses it"
            return token

        found[0].sampler.sample = sample
        return found

    monkeypatch.setattr(prompter, "decoding", decoding)
