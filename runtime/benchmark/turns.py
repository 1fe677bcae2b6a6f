"""Interleaves the benchmark subjects' runs, so that drift in the machine's speed affects all alike."""

import hashlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.streaming.binding import ExpertStore
from mxtile.runtime.benchmark.accuracy import NOT_FINITE
from mxtile.runtime.benchmark.machine import SETTLING_SECONDS, PeakMeter, median_peaks
from mxtile.runtime.benchmark.ratios import paired_ratio
from mxtile.runtime.benchmark.results import Comparison, Result, Sample, Setup
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.runtime.streaming.figures import StreamFigures
from mxtile.system.memory import page_faults

Run = Generator[None, None, Sample]
"""Takes one sample, and yields wherever another subject may have a turn."""


class Subject(Protocol):
    @property
    def setup(self) -> Setup: ...

    def prepare(self, test: Workload) -> Result | None:
        """Warms up, and returns a result with no samples yet. None if it cannot run the test."""

    def run(self, test: Workload) -> Run: ...


class Stopwatch:
    """Adds up the timed parts of one sample."""

    clock = staticmethod(time.perf_counter)

    def __init__(self, store: ExpertStore | None = None) -> None:
        self._store, self._before = store, store and store.counters()
        self._seconds, self._faults, self._hash = 0.0, 0, hashlib.sha256()
        self._is_finite = True

    @contextmanager
    def running(self) -> Iterator[None]:
        faults, started = page_faults(), self.clock()
        yield
        self._seconds += self.clock() - started
        self._faults += page_faults() - faults

    def note_tokens(self, tokens: Sequence[int]) -> None:
        self._hash.update(np.array(tokens, "<u4").tobytes())

    def note(self, logits: Floats) -> None:
        """The likeliest token of each row goes into the hash."""
        self.note_tokens(np.atleast_2d(logits).argmax(axis=1).tolist())
        self._is_finite &= bool(np.isfinite(logits).all())

    def sample(self, tokens: int) -> Sample:
        counters = self._store.counters() - self._before if self._store and self._before else None
        streamed = StreamFigures.of(counters, tokens, self._seconds) if counters else None
        return Sample(
            tokens / self._seconds, self._faults, self._hash.hexdigest()[:16], self._is_finite, streamed=streamed
        )


def _take_samples(entrants: Sequence[tuple[Subject, Result]], peak_meter: PeakMeter) -> None:
    """Takes one sample from each subject, between two readings of the machine's peaks."""
    counts = {result.setup.threads for _, result in entrants if result.work}
    before = {threads: peak_meter.read(threads) for threads in counts}
    running = [(subject.run(result.workload), result) for subject, result in entrants]
    while running:
        for run, result in list(running):
            time.sleep(SETTLING_SECONDS)
            try:
                next(run)
            except StopIteration as end:
                result.samples.append(end.value)
                running.remove((run, result))
        running.reverse()
    around = {threads: median_peaks([before[threads], peak_meter.read(threads)]) for threads in counts}
    for _, result in entrants:
        if result.work:
            result.peaks.append(around[result.setup.threads])


def _flag_changing_tokens(results: Sequence[Result]) -> None:
    """Flags nondeterminism. On a CPU, tokens depend on the file, target, batch size, cache and dropped experts."""
    hashes: dict[object, set[str | None]] = {}
    setups = {result: result.setup for result in results if result.setup.is_repeatable}
    keys = {result: (s.model, s.target, s.batch_size, s.cache_type) for result, s in setups.items()}
    for result, key in keys.items():
        hashes.setdefault(key, set()).update(sample.token_hash for sample in result.samples)
    for result, key in keys.items():
        if len(hashes[key]) > 1:
            result.fault = result.fault or "the same input gave different tokens"


def measure(
    subjects: Sequence[Subject],
    test: Workload,
    repetitions: int,
    peak_meter: PeakMeter,
    starting: Callable[[str], None],
    wants_more: Callable[[Result], bool] = lambda result: False,
) -> list[Result]:
    """`starting` is called before the warm-ups, and before each repetition.

    All go on past `repetitions` for as long as `wants_more` holds for one of them.
    """
    starting(f"{test.label}, warming up")
    entrants = [(subject, result) for subject in subjects if (result := subject.prepare(test))]
    # A peer's run cannot be cut into turns, so it comes before or after all of ours.
    parties = [[entrant for entrant in entrants if not entrant[1].setup.peer]]
    parties += [[entrant] for entrant in entrants if entrant[1].setup.peer]
    results, number = [result for _, result in entrants], 0
    while (number := number + 1) <= repetitions or any(map(wants_more, results)):
        starting(test.label if number <= repetitions else f"{test.label}, run {number} for the gate")
        for party in parties:
            _take_samples(party, peak_meter)
        parties = [party[::-1] for party in reversed(parties)]
    for result in results:
        if not all(sample.is_finite for sample in result.samples):
            result.fault = NOT_FINITE
    _flag_changing_tokens(results)
    return results


def compare(results: Sequence[Result]) -> list[Comparison]:
    """Compares each of our results of a test with the first, and with the peers of equal threads, or else all."""
    sound = [result for result in results if not result.fault]
    ours, peers = ([result for result in sound if bool(result.setup.peer) == wanted] for wanted in (False, True))
    pairs = [(result, ours[0]) for result in ours[1:]]
    for result in ours:
        pairs += [(result, peer) for peer in [p for p in peers if p.setup.threads == result.setup.threads] or peers]
    return [Comparison(result, other, paired_ratio(result.rates, other.rates)) for result, other in pairs]
