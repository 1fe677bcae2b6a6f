"""llama-bench, or a fork's, as a subject. Each sample is one run of the program, with its own warm-up."""

import itertools
import json
import logging
import math
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxtile.runtime.benchmark.models import Setting
from mxtile.runtime.benchmark.results import Result, Sample, Setup
from mxtile.runtime.benchmark.turns import Run
from mxtile.runtime.benchmark.workloads import Workload, token_work
from mxtile.runtime.model import Model
from mxtile.system.child_processes import run_child, split_command
from mxtile.system.errors import MxtileError
from mxtile.system.memory import page_faults

OURS_TO_SET = {"-p", "--n-prompt", "-n", "--n-gen", "-d", "--n-depth", "-pg", "-gp", "-r", "--repetitions"}
OURS_TO_SET |= {"-o", "--output"}
JSON_LINE = re.compile(r'".*|[][{}],?|[\d.e+-]+,?')
BATCH_FLAGS = ("-ub", "--ubatch-size", "-b", "--batch-size")
GPU_KEYS = ("cuda", "vulkan", "metal", "sycl")
"""ik_llama.cpp reports its GPU in these keys, where llama.cpp uses `backends`."""
WARMING_BATCHES = 8
"""In a prompt of this many batches, the first batch's page faults are lost in the noise."""

log = logging.getLogger(__name__)


def _value(words: Sequence[str], *flags: str) -> str | None:
    return next((value for flag, value in itertools.pairwise(words) if flag in flags), None)


def _words(command: str) -> list[str]:
    try:
        words = split_command(command)
    except ValueError as error:
        raise MxtileError(f"cannot read the peer's command {command!r}: {str(error).lower()}") from error
    if _value(words, "-m", "--model") is None:
        raise MxtileError(f'the peer {command!r} names no model. Write it as in "llama-bench -m model.gguf"')
    if taken := sorted(OURS_TO_SET.intersection(words)):
        raise MxtileError(f"the peer {command!r} sets {taken[0]}, which bench sets for each test. Leave it out")
    if not (_value(words, "-t", "--threads") or "1").isdecimal():
        raise MxtileError(f"the peer {command!r} should have one thread count, or none to share ours")
    return words


class Peer:
    def __init__(self, command: str, threads: int, batch: int) -> None:
        """`threads` and `batch` apply unless the command has its own."""
        self.words = _words(command)
        own = _value(self.words, "-t", "--threads")
        self.words += [] if own else ["-t", str(threads)]
        self.words += [] if _value(self.words, *BATCH_FLAGS) else ["-b", str(batch), "-ub", str(batch)]
        model = _value(self.words, "-m", "--model") or ""
        self.setup = Setup(model, "peer", int(own or threads), peer=command)
        self._flags: set[str] = set()
        self._uses_gpu = False

    def _call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return run_child([*self.words, *arguments])
        except OSError as error:
            raise MxtileError(f"cannot start the peer {self.words[0]}: {error.strerror}") from error

    def open(self) -> None:
        """Finds the peer's supported flags and checks that it runs, which also brings its model into the page cache."""
        usage = self._call("--help")
        self._flags = set((usage.stdout + usage.stderr).replace(",", " ").split())
        record = self._record(["-p", "0", "-n", "1", "-r", "1"])
        batches = [
            record[key] for key in ("n_batch", "n_ubatch") if isinstance(record.get(key), int) and record[key] > 0
        ]
        self.setup = replace(self.setup, batch_size=min(batches, default=None))
        has_gpu = set(str(record.get("backends", "CPU")).split(",")) - {"CPU", "BLAS"} or any(map(record.get, GPU_KEYS))
        self._uses_gpu = bool(has_gpu) and record.get("n_gpu_layers") != 0
        if self._uses_gpu:
            log.warning("the peer %r runs on a GPU. For its speed on the CPU, add -ngl 0", self.setup.peer)

    def _arguments(self, test: Workload) -> list[str] | None:
        prompt, steps = (test.tokens, 0) if test.kind == "pp" else (0, test.tokens)
        lengths = ["-p", str(prompt), "-n", str(steps)]
        if not test.depth:
            return lengths
        if "-d" in self._flags:
            return [*lengths, "-d", str(test.depth)]
        # ik_llama.cpp's way to decode after a prompt that is not timed.
        return ["-p", "0", "-n", "0", "-gp", f"{test.depth},{steps}"] if steps and "-gp" in self._flags else None

    def _record(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Runs the peer and returns its JSON record, with the last repetition's rate added as `rate`."""
        done = self._call(*arguments, "-o", "json")
        if done.returncode:
            said = (done.stderr.strip() or done.stdout.strip() or "no message").splitlines()[-1]
            raise MxtileError(f"the peer {self.setup.peer!r} failed with status {done.returncode}: {said[:300]}")
        # Some builds log to standard output, before the list or inside it.
        lines = [line for line in done.stdout.splitlines() if JSON_LINE.fullmatch(line.strip())]
        try:
            (record,) = json.loads("".join(lines) if len(lines) > 1 else done.stdout)
            if math.isfinite(rate := float(record["samples_ts"][-1])) and rate > 0:
                return dict(record, rate=rate)
        except (ValueError, TypeError, LookupError):
            pass
        raise MxtileError(f"the peer {self.setup.peer!r} should print one result, as `llama-bench -o json` does")

    def prepare(self, test: Workload) -> Result | None:
        if self._arguments(test) is None:
            log.warning("the peer %r cannot run %s, and is left out of it", self.setup.peer, test.label)
            return None
        work = None
        if self.setup.batch_size and not self._uses_gpu:
            with suppress(MxtileError, OSError):  # A file that mxtile cannot read has no share of a limit.
                batch = self.setup.batch_size if test.kind == "pp" else 1
                work = token_work(Model.load(Path(self.setup.model)).program, test, batch)
        return Result(self.setup, test, work)

    def run(self, test: Workload) -> Run:
        yield from ()
        # ik_llama.cpp warms up on one token, which leaves a batch's buffers untouched. So an extra run warms them.
        runs = "2" if test.tokens < WARMING_BATCHES * (self.setup.batch_size or test.tokens) else "1"
        warming = ["-r", runs, *({"--no-warmup"} & self._flags)] if test.kind == "pp" else ["-r", "1"]
        faults = page_faults(of_children=True)
        record = self._record([*(self._arguments(test) or ()), *warming])
        return Sample(record["rate"], page_faults(of_children=True) - faults)


def peer_subjects(commands: Sequence[str], settings: Sequence[Setting]) -> list[Peer]:
    peers = [Peer(command, setting.threads, setting.batch) for command in commands for setting in settings]
    return list({tuple(peer.words): peer for peer in peers}.values())
