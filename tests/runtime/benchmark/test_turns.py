import itertools
from types import SimpleNamespace

import pytest

from mxtile.native.work import Work
from mxtile.runtime.benchmark.machine import Peaks
from mxtile.runtime.benchmark.models import Setting
from mxtile.runtime.benchmark.report import Benchmark
from mxtile.runtime.benchmark.results import Result, Sample, Setup
from mxtile.runtime.benchmark.turns import Stopwatch, compare, measure
from mxtile.runtime.benchmark.workloads import Workload
from tests.runtime.scripted import ScriptedEngine


class Recorder:
    """A back end on which every pass takes one second."""

    name, target_name, is_cpu = "recorder", "recorder", False

    def __init__(self):
        self.engines = []

    def open(self, programs, limits):
        self.engines.append(ScriptedEngine(limits, width=programs[0].vocabulary))
        return self.engines[-1]

    def clock(self):
        return sum(len(engine.calls) for engine in self.engines)


@pytest.fixture
def recorded(monkeypatch):
    def run(paths, test, repetitions):
        recorder = Recorder()
        monkeypatch.setattr(Stopwatch, "clock", recorder.clock)
        report = Benchmark([Setting(backend=recorder, threads=1, batch=4)], [test], repetitions).of_models(
            paths, check=False
        )
        return report.results, recorder.engines

    return run


@pytest.mark.parametrize(
    ("test", "warm_up", "one_run", "rate"),
    [
        (Workload("pp", 6, 3), [(4, 3, 1)], [(4, 3, 0), (2, 7, 1)], 3),
        (Workload("tg", 2, 3), [(1, 3, 1), (1, 4, 1)], [(1, 3, 1), (1, 4, 1)], 1),
    ],
)
def test_depth_and_warm_up_are_not_timed(recorded, tiny_gguf, test, warm_up, one_run, rate):
    (result,), (engine,) = recorded([tiny_gguf], test, 2)
    assert [(len(tokens), *rest) for tokens, *rest in engine.calls] == [(3, 0, 1), *warm_up, *one_run * 2]
    assert result.rates == [rate, rate]
    assert engine.closed


def test_models_get_the_same_tokens_and_are_not_charged_for_each_others_turns(recorded, tiny_gguf):
    results, engines = recorded([tiny_gguf, tiny_gguf], Workload("tg", 40), 2)
    assert [result.rates for result in results] == [[1, 1], [1, 1]]
    assert engines[0].calls == engines[1].calls


class MadeUp:
    def __init__(self, name, log, turns=1, rate=1.0, hashes="a", threads=1, model=None):
        self.setup = Setup(model or name, "made up", threads, **{"peer": name} if name.isupper() else {"prefetch": 0})
        self.name, self.log, self.turns, self.rate, self.hashes = name, log, turns, rate, itertools.cycle(hashes)

    def prepare(self, test):
        return Result(self.setup, test, Work(bytes=10, integer_products=10))

    def run(self, test):
        for turn in range(self.turns):
            if turn:
                yield
            self.log.append(self.name)
        return Sample(self.rate, 0, next(self.hashes))


def measured(subjects, repetitions=2, peaks=(40,)):
    readings = itertools.cycle(Peaks(rate, 100, 1) for rate in peaks)
    peak_meter = SimpleNamespace(read=lambda threads: next(readings))
    return measure(subjects, Workload("tg", 1), repetitions, peak_meter, lambda step: None)


def test_the_order_alternates_within_a_repetition_and_between_them():
    log = []
    measured([MadeUp("a", log, 3), MadeUp("b", log, 3), MadeUp("P", log), MadeUp("Q", log)])
    assert "".join(log) == "abbaabPQ" + "QPbaabba"


def test_a_share_is_of_the_peaks_read_around_the_sample():
    (result,) = measured([MadeUp("a", [], rate=3)], peaks=(30, 50))
    assert result.share() == ("memory", 0.75)
    (result,) = measured([MadeUp("a", [], rate=3)], peaks=(1000,))
    assert result.share() == ("multiply", pytest.approx(0.3))


def test_tokens_that_change_between_runs_or_with_the_thread_count_void_a_result():
    subjects = [MadeUp("a", [], hashes="xy"), MadeUp("b", []), MadeUp("c", [], hashes="z"), MadeUp("d", [])]
    results = measured([*subjects, MadeUp("e", [], hashes="z", threads=2, model="d")])
    assert [bool(result.fault) for result in results] == [True, False, False, True, True]
    assert [(c.result.setup.model, c.other.setup.model) for c in compare(results)] == [("c", "b")]
    assert results[0].share() is None


def test_ours_are_compared_with_the_first_and_with_peers_of_as_many_threads():
    subjects = [
        MadeUp(name, [], rate=n, threads=t) for name, n, t in zip("abPQ", (2, 6, 1, 4), (1, 2, 1, 2), strict=True)
    ]
    found = [(c.result.setup.model, c.other.setup.model, c.ratio.value) for c in compare(measured(subjects))]
    assert found == [("b", "a", 3), ("a", "P", 2), ("b", "Q", 1.5)]
