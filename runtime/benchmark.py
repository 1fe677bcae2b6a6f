"""Prefill and decoding speed, measured as llama-bench measures them so that the figures compare."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mxtile.formats.progress import Progress, silent
from mxtile.native.backends import Backend
from mxtile.native.program import Limits
from mxtile.runtime.model import Context, Model
from mxtile.runtime.sampling import require_finite
from mxtile.runtime.substitution import foreign_types


@dataclass(frozen=True)
class Workload:
    """`pp` runs random tokens in batches, for the last one's logits; `tg` runs them singly. Neither samples."""

    kind: Literal["pp", "tg"]
    tokens: int
    depth: int = 0
    """The tokens that are in the KV cache before the clock starts."""

    @property
    def name(self) -> str:
        return f"{self.kind}{self.tokens}"

    @property
    def label(self) -> str:
        return f"{self.name} @ d{self.depth}" if self.depth else self.name


@dataclass(frozen=True)
class Result:
    model: Path
    workload: Workload
    samples: list[float] = field(default_factory=list)
    """Tokens per second, in the order measured."""
    converted_from: Sequence[str] = ()
    """The file's types that have no kernels. The speed is that of Q8_0 in their place."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def stdev(self) -> float:
        return statistics.stdev(self.samples) if len(self.samples) > 1 else 0.0


def workloads(prompts: Sequence[int], generations: Sequence[int], depths: Sequence[int]) -> list[Workload]:
    """Every length at every depth. A length of 0 stands for no test."""
    found = []
    for depth in depths:
        found += [Workload("pp", count, depth) for count in prompts if count]
        found += [Workload("tg", count, depth) for count in generations if count]
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class _Subject:
    model: Model
    context: Context
    clock: Callable[[], float]
    draw: random.Random = field(default_factory=lambda: random.Random(0))

    def _tokens(self, count: int) -> list[int]:
        return self.draw.choices(range(self.model.program.vocabulary), k=count)

    def measure(self, workload: Workload) -> float:
        self.context.rewind(workload.depth)
        if missing := workload.depth - len(self.context.tokens):
            self.context.extend(self._tokens(missing))
        tokens = self._tokens(workload.tokens)
        calls = [tokens] if workload.kind == "pp" else [[token] for token in tokens]
        started = self.clock()
        for call in calls:
            logits = self.context.extend(call)
        seconds = self.clock() - started
        require_finite(logits, self.context.name)
        return workload.tokens / seconds

    def warm_up(self, workload: Workload) -> None:
        """A whole prefill, or a few decoding steps, to map the weights in and wake the threads."""
        self.measure(workload if workload.kind == "pp" else Workload("tg", min(workload.tokens, 8), workload.depth))


def benchmark(
    paths: Sequence[Path],
    tests: Sequence[Workload],
    backend: Backend,
    *,
    repetitions: int = 5,
    batch: int = 512,
    threads: int = 1,
    progress: Progress = silent,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Result]:
    """Results by model, then by test. Models take turns in alternating order, so that drift falls on all alike."""
    models = [Model.load(path) for path in paths]
    limits = Limits(max(test.depth + test.tokens for test in tests), batch, threads)
    results = [[Result(model.file.path, test, [], foreign_types(model.file)) for test in tests] for model in models]
    done, total = 0, len(models) * len(tests) * (repetitions + 1)
    with ExitStack() as stack:
        subjects = [_Subject(model, stack.enter_context(model.open(backend, limits)), clock) for model in models]
        for column, test in enumerate(tests):
            turns = [(subject, row[column]) for subject, row in zip(subjects, results, strict=True)]
            for repetition in range(repetitions + 1):
                for subject, result in turns if repetition % 2 else reversed(turns):
                    progress(done, total, f"{result.model.name} {test.label}")
                    if repetition:
                        result.samples.append(subject.measure(test))
                    else:
                        subject.warm_up(test)
                    done += 1
    return [result for row in results for result in row]
