"""llama-bench, or a fork's, as a subject. Each sample is one run of the program, with its own warm-up."""

import itertools
import json
import logging
import math
import resource
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mxtile.formats.errors import MxtileError
from mxtile.runtime.benchmark.results import Result, Sample, Setup
from mxtile.runtime.benchmark.turns import Run, page_faults
from mxtile.runtime.benchmark.workloads import Workload, token_work
from mxtile.runtime.model import Model

OURS_TO_SET = {"-p", "--n-prompt", "-n", "--n-gen", "-d", "--n-depth", "-pg", "-gp", "-r", "--repetitions"}
OURS_TO_SET |= {"-o", "--output"}
DEFAULT_BATCH = 512

log = logging.getLogger(__name__)


def _value(words: Sequence[str], *flags: str) -> str | None:
    return next((value for flag, value in itertools.pairwise(words) if flag in flags), None)


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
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
    def __init__(self, command: str, threads: int) -> None:
        """`threads` applies unless the command has its own."""
        self._words = _words(command)
        own = _value(self._words, "-t", "--threads")
        self._words += [] if own else ["-t", str(threads)]
        model = _value(self._words, "-m", "--model") or ""
        self.setup = Setup(model, "peer", int(own or threads), peer=command)
        self._flags: set[str] = set()

    def _call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self._words, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise MxtileError(f"cannot start the peer {self._words[0]}: {error.strerror}") from error

    def open(self) -> None:
        """Finds out what it can do, and that it works at all. That also brings its file into memory."""
        usage = self._call("--help")
        self._flags = set((usage.stdout + usage.stderr).replace(",", " ").split())
        self._rate(["-p", "0", "-n", "1"])

    def _arguments(self, test: Workload) -> list[str] | None:
        prompt, steps = (test.tokens, 0) if test.kind == "pp" else (0, test.tokens)
        lengths = ["-p", str(prompt), "-n", str(steps)]
        if not test.depth:
            return lengths
        if "-d" in self._flags:
            return [*lengths, "-d", str(test.depth)]
        # ik_llama.cpp's way to decode after a prompt that is not timed.
        return ["-p", "0", "-n", "0", "-gp", f"{test.depth},{steps}"] if steps and "-gp" in self._flags else None

    def _rate(self, arguments: Sequence[str]) -> float:
        done = self._call(*arguments, "-r", "1", "-o", "json")
        if done.returncode:
            said = (done.stderr.strip() or done.stdout.strip() or "no message").splitlines()[-1]
            raise MxtileError(f"the peer {self.setup.peer!r} failed with status {done.returncode}: {said[:300]}")
        # Some builds log to standard output, before the list or inside it.
        lines = [line for line in done.stdout.splitlines() if line.strip()[:1] in ('"', "{", "}") or line in ("[", "]")]
        try:
            (record,) = json.loads("".join(lines) if len(lines) > 1 else done.stdout)
            if math.isfinite(rate := float(record["avg_ts"])) and rate > 0:
                return rate
        except (ValueError, TypeError, KeyError):
            pass
        raise MxtileError(f"the peer {self.setup.peer!r} should print one result, as `llama-bench -o json` does")

    def prepare(self, test: Workload) -> Result | None:
        if self._arguments(test) is None:
            log.warning("the peer %r cannot run %s, and is left out of it", self.setup.peer, test.label)
            return None
        try:
            work = token_work(Model.load(Path(self.setup.model)).program, test, DEFAULT_BATCH)
        except (MxtileError, OSError):
            work = None  # A file that mxtile cannot read has no share of a limit.
        return Result(self.setup, test, work)

    def run(self, test: Workload) -> Run:
        yield from ()
        faults = page_faults(resource.RUSAGE_CHILDREN)
        rate = self._rate(self._arguments(test) or ())
        return Sample(rate, page_faults(resource.RUSAGE_CHILDREN) - faults)


def peer_subjects(commands: Sequence[str], thread_counts: Sequence[int]) -> list[Peer]:
    peers = [Peer(command, threads) for command in commands for threads in thread_counts]
    return list({peer.setup: peer for peer in peers}.values())
