"""Whole benchmarks: of models and servers beside their peers, and of kernels."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from mxtile.formats.progress import Progress, silent
from mxtile.native.placement import gpu_shares
from mxtile.runtime.benchmark.accuracy import PROBE_TOKENS
from mxtile.runtime.benchmark.baseline import Baseline
from mxtile.runtime.benchmark.kernels import KernelSubject, Matrix
from mxtile.runtime.benchmark.machine import PeakMeter, Peaks, median_peaks
from mxtile.runtime.benchmark.models import ModelSubject, Setting, exact_logits
from mxtile.runtime.benchmark.peers import peer_subjects
from mxtile.runtime.benchmark.ratios import MOST_SAMPLES
from mxtile.runtime.benchmark.replies import ReplySubject, gather_prompt
from mxtile.runtime.benchmark.results import Comparison, Result, Setup
from mxtile.runtime.benchmark.servers import SPARE_CONTEXT, ServerSubject, own_server
from mxtile.runtime.benchmark.turns import Subject, compare, measure
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.runtime.model import Model
from mxtile.runtime.substitution import loaded_bytes
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes


@dataclass(frozen=True)
class Report:
    results: list[Result]
    comparisons: list[Comparison]
    peaks: dict[int, Peaks]
    """The machine's median peaks, keyed by thread count."""


@dataclass(frozen=True)
class Benchmark:
    settings: Sequence[Setting]
    tests: Sequence[Workload]
    repetitions: int = 5
    baseline: Baseline | None = None
    fail_below: float | None = None
    """The share of the baseline's speed that a result has to keep."""
    progress: Progress = silent
    _peak_meter: PeakMeter = field(default_factory=PeakMeter)

    def _counter(self, sets: int) -> Callable[[str], None]:
        total, done = sets * len(self.tests) * (self.repetitions + 1), itertools.count()
        return lambda step: self.progress(min(next(done), total), total, step)

    def _against_baseline(self, result: Result) -> Comparison | None:
        found = self.baseline.compare(result) if self.baseline else None
        if found is None or self.fail_below is None:
            return found
        return replace(found, gate=found.ratio.reaches(self.fail_below, len(result.samples)))

    def _wants_more(self, result: Result) -> bool:
        found = self._against_baseline(result)
        return found is not None and found.gate == "undecided" and len(result.samples) < MOST_SAMPLES

    def _measure(self, subjects: Sequence[Subject], test: Workload, starting: Callable[[str], None]) -> list[Result]:
        return measure(subjects, test, self.repetitions, self._peak_meter, starting, self._wants_more)

    def _report(self, rounds: Sequence[Sequence[Result]]) -> Report:
        """Builds the report, with results ordered by subject and then by test."""
        results = [result for group in rounds for result in group]
        comparisons = [comparison for group in rounds for comparison in compare(group)]
        order = list(dict.fromkeys(result.setup for result in results))
        results.sort(key=lambda result: order.index(result.setup))
        peaks = {threads: median_peaks(readings) for threads, readings in sorted(self._peak_meter.readings.items())}
        return Report(results, [*comparisons, *filter(None, map(self._against_baseline, results))], peaks)

    def _subject(self, model: Model, setting: Setting, prompt: str | None) -> ModelSubject:
        size = max(test.depth + test.tokens for test in self.tests)
        if prompt is None:
            return ModelSubject(model, setting, max(PROBE_TOKENS, size))
        return ReplySubject(model, setting, size, prompt)

    def of_models(
        self,
        paths: Sequence[Path],
        commands: Sequence[str] = (),
        *,
        prompt: Iterable[str] | None = None,
        check: bool = True,
        profile: bool = False,
    ) -> Report:
        """Benchmarks models, all loaded at once. Any error in the request is raised before timing starts.

        `prompt` is a text in blocks, which is read only as far as it can fit.
        """
        models = list(map(Model.load, paths))
        text = None if prompt is None else gather_prompt(min(models, key=lambda model: model.trained_context), prompt)
        subjects = [self._subject(model, setting, text) for model in models for setting in self.settings]
        peers = peer_subjects(commands, self.settings)
        if profile and (gpu := next((each.backend for each in self.settings if not each.backend.is_cpu), None)):
            raise MxtileError(f"the {gpu.name} back end cannot time single ops. Choose one for CPUs")
        if self.baseline:
            self.baseline.require([subject.setup for subject in subjects], self.tests, self.fail_below is not None)
        for peer in peers:
            peer.open()
        if check:
            self.progress(0, 1, "checking results")
        exact = exact_logits(subjects) if check else {}
        self._peak_meter.reserve()
        share = memory_bytes() // len(subjects)
        sizes = [0 if one.setting.backend.is_cpu else loaded_bytes(one.model.file, exact=False) for one in subjects]
        with ExitStack() as stack:
            for subject, gpu_share in zip(subjects, gpu_shares(sizes), strict=True):
                subject.open(stack, share, gpu_share)
            for subject in subjects if check else ():
                subject.check(exact[subject.model.file.path])
            starting, rounds = self._counter(1), []
            for test in self.tests:
                rounds.append(self._measure([*subjects, *peers], test, starting))
                for subject, result in zip(subjects if profile else (), rounds[-1], strict=False):
                    result.profile = subject.profile(test)
        return self._report(rounds)

    def of_servers(
        self,
        paths: Sequence[Path],
        urls: Sequence[str],
        key: str | None,
        command: Callable[[Path, Setting, int, int], Sequence[str]],
    ) -> Report:
        """`command` starts a server for a model, setting, context and number of clients.

        The URLs are peers. If there is no model, the first is what the others are compared with.
        """
        size, clients = max(test.depth + test.tokens for test in self.tests), max(test.clients for test in self.tests)
        own = [ModelSubject(model, setting, size) for model in map(Model.load, paths) for setting in self.settings]
        setups = [Setup(url, "server", 0, peer=url if at or own else None) for at, url in enumerate(urls)]
        others = [ServerSubject(setup, setup.model, key) for setup in setups]
        if self.baseline:
            gated = [each.setup for each in own] or setups[:1]
            self.baseline.require(gated, self.tests, self.fail_below is not None)
        for other in others:
            other.prepare(self.tests[0])
        with ExitStack() as stack:
            ours = [
                own_server(s.setup, command(s.model.file.path, s.setting, size + SPARE_CONTEXT, clients), stack)
                for s in own
            ]
            starting = self._counter(1)
            return self._report([self._measure([*ours, *others], test, starting) for test in self.tests])

    def of_kernels(self, sets: Sequence[Sequence[Matrix]]) -> Report:
        """Benchmarks kernels. The matrices of a set take turns, and only one set is in memory at a time."""
        if self.baseline:
            setups = [KernelSubject(m, setting).setup for group in sets for m in group for setting in self.settings]
            self.baseline.require(setups, self.tests, self.fail_below is not None)
        starting, rounds = self._counter(len(sets)), []
        for group in sets:
            subjects = [KernelSubject(matrix, setting) for matrix in map(replace, group) for setting in self.settings]
            for test in self.tests:
                with ExitStack() as stack:
                    for subject in subjects:
                        subject.open(stack, test)
                    rounds.append(self._measure(subjects, test, starting))
        return self._report(rounds)
