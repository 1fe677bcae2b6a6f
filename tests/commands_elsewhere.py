"""Runs mxtile's commands in the Python of another system, for comparison with this one's."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager

import psutil

from tests.conftest import Outcome


class Elsewhere:
    def __init__(self, python, environment, spell=str):
        """`python` is a command, and `spell` writes a path as that system does."""
        self._python, self._environment, self._spell = python, environment, spell

    def start(self, *arguments, **options):
        words = [self._spell(word) if hasattr(word, "parent") else str(word) for word in arguments]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self._python, "-m", "mxtile.cli", *words]
        return subprocess.Popen(command, env=self._environment, **streams, **options)

    def __call__(self, *arguments, given=""):
        with self.start(*arguments) as process:
            out, err = process.communicate(given.encode())
        return Outcome(process.returncode, out.decode(), err.decode(errors="replace"))

    @contextmanager
    def serving(self, model):
        """Gives a function that has the server continue a text greedily."""
        with self.start("serve", model, "--port", 0, "-c", 256, "--json") as server:
            try:
                ready = ""
                while not ready.rstrip().endswith("}"):
                    line = server.stdout.readline()
                    assert line, server.stderr.read()
                    ready += line.decode()

                def complete(prompt, tokens):
                    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "temperature": 0}).encode()
                    url = json.loads(ready)["url"].removesuffix("/v1") + "/v1/completions"
                    with urllib.request.urlopen(url, body) as response:
                        return json.load(response)["choices"][0]["text"]

                yield complete
            finally:
                for process in psutil.Process(server.pid).children(recursive=True):
                    process.kill()
                server.kill()
