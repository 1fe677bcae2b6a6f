from pathlib import Path

import pytest

from mxtile.runtime.benchmark import Result, Workload, benchmark, workloads
from tests.runtime.scripted import ScriptedEngine


class Recorder:
    """A back end on which every pass takes one second."""

    def __init__(self):
        self.engines, self.ticks = [], []

    def open(self, program, limits):
        self.engines.append(ScriptedEngine(limits, width=program.vocabulary))
        return self.engines[-1]

    def clock(self):
        self.ticks.append([len(engine.calls) for engine in self.engines])
        return sum(self.ticks[-1])

    def run(self, paths, tests, repetitions):
        return benchmark(paths, tests, self, repetitions=repetitions, batch=4, clock=self.clock)


def test_workloads():
    found = workloads([512, 0, 512], [128], [0, 4096])
    assert [test.label for test in found] == ["pp512", "tg128", "pp512 @ d4096", "tg128 @ d4096"]


@pytest.mark.parametrize(
    ("test", "one_run", "rate"),
    [(Workload("pp", 6, 3), [(4, 3, 0), (2, 7, 1)], 3), (Workload("tg", 2, 3), [(1, 3, 1), (1, 4, 1)], 1)],
)
def test_depth_and_warm_up_are_not_timed(tiny_gguf, test, one_run, rate):
    recorder = Recorder()
    (result,) = recorder.run([tiny_gguf], [test], 2)
    (engine,) = recorder.engines
    assert [(len(tokens), *rest) for tokens, *rest in engine.calls] == [(3, 0, 1), *one_run * 3]
    assert result.samples == [rate, rate]
    assert engine.closed


def test_models_take_turns_on_the_same_tokens(tiny_gguf):
    recorder = Recorder()
    recorder.run([tiny_gguf, tiny_gguf], [Workload("pp", 4)], 3)
    assert recorder.ticks[5::2] == [[2, 1], [2, 2], [2, 3], [3, 3], [4, 3], [4, 4]]
    assert recorder.engines[0].calls == recorder.engines[1].calls


def test_median_and_spread():
    result = Result(Path(), Workload("tg", 1), [1.0, 10.0, 1.0, 2.0, 1.0])
    assert (result.median, result.stdev) == (1, pytest.approx(15.5**0.5))
    assert Result(Path(), Workload("tg", 1), [3.0]).stdev == 0
