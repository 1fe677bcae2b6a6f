"""The speed of a server with one client, as a share of what `mxtile bench` measures for the same tokens.

python -m tests.runtime.serving.overhead MODEL.gguf PAIRS

The two take turns every few seconds, since a machine's speed drifts by more than the difference between them.
"""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from mxtile.native.backends import select_backend
from mxtile.runtime.benchmark.models import ModelSubject, Setting
from mxtile.runtime.benchmark.servers import SPARE_CONTEXT, own_server
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.runtime.model import Model
from mxtile.system.memory import memory_bytes

PROMPT, REPLY, THREADS = 512, 128, 2
ENGINE, SERVED = [Workload("pp", PROMPT), Workload("tg", REPLY, PROMPT)], Workload("serve", REPLY, PROMPT)


def rate(subject, test):
    turns = subject.run(test)
    try:
        while True:
            next(turns)
    except StopIteration as end:
        return end.value.rate


def main(path, pairs):
    setting = Setting(backend=select_backend(cpu=True), threads=THREADS)
    engine = ModelSubject(Model.load(Path(path)), setting, PROMPT + SPARE_CONTEXT)
    command = [sys.executable, "-m", "mxtile.cli", "serve", path, "--json", "--port", "0", "-t", str(THREADS)]
    command += ["--backend", setting.backend.name]
    with ExitStack() as stack:
        engine.open(stack, memory_bytes(), 1)
        (server := own_server(engine.setup, command, stack)).prepare(SERVED)
        seconds = {
            "engine": lambda: sum(test.tokens / rate(engine, test) for test in ENGINE),
            "server": lambda: (PROMPT + REPLY) / rate(server, SERVED),
        }
        seconds["engine"]()
        turns = [{name: seconds[name]() for name in sorted(seconds, reverse=at % 2)} for at in range(int(pairs))]
    shares = [turn["engine"] / turn["server"] for turn in turns]
    print(f"median {statistics.median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
