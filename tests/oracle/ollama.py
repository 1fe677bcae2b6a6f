"""ollama as an oracle: a server of the tests' own on a loopback port, with its own home and no cloud.

The program is the one that `MXTILE_OLLAMA` names, and otherwise the one on PATH.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

from tests.oracle.required import lacking

VARIABLE = "MXTILE_OLLAMA"
START_SECONDS, REPLY_SECONDS = 60, 300


class RefusedError(Exception):
    pass


class Ollama:
    def __init__(self, host):
        self._host, self._opener = host, urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, route, data=None):
        body = json.dumps(data).encode() if isinstance(data, dict) else data
        try:
            with self._opener.open(f"http://{self._host}/api/{route}", body, REPLY_SECONDS) as response:
                return json.loads(response.read() or "{}")
        except urllib.error.HTTPError as error:
            with error:
                raise RefusedError(error.read().decode()) from None

    def next_tokens(self, path, prompts):
        """For each raw prompt, the log-probabilities of the likeliest next tokens, by their text.

        There are none if the likeliest is only a part of a character.
        """
        content = path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        model = {"model": digest[:12], "stream": False}
        self.ask(f"blobs/sha256:{digest}", content)
        self.ask("create", model | {"files": {path.name: f"sha256:{digest}"}})
        options = {"temperature": 0, "num_predict": 1, "num_ctx": 256, "num_thread": 1, "num_gpu": 0}
        request = model | {"raw": True, "options": options, "logprobs": True, "top_logprobs": 20}
        replies = [self.ask("generate", request | {"prompt": prompt}) for prompt in prompts]
        self.ask("generate", model | {"keep_alive": 0})
        return [
            {t["token"]: t["logprob"] for r in reply.get("logprobs", []) for t in r["top_logprobs"]}
            for reply in replies
        ]


@contextmanager
def serving(home):
    if not (program := shutil.which(os.environ.get(VARIABLE) or "ollama")):
        lacking(f"no ollama: put it on PATH, or name it in {VARIABLE}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": 1}
    env = {name: str(value) for name, value in settings.items()} | {"PATH": os.defpath}
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([program, "serve"], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            ollama, deadline = Ollama(host), time.monotonic() + START_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    ollama.ask("version")
                    break
                time.sleep(0.05)
            else:
                raise AssertionError((home / "log").read_text()[-2000:])
            yield ollama
        finally:
            server.terminate()
