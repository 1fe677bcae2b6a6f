from types import SimpleNamespace

import numpy as np
import pytest

from mxtile.recipes.calibration import moments
from mxtile.recipes.calibration import statistics as summing
from mxtile.recipes.calibration.moments import Inputs, Outputs, Sample, row_runs
from mxtile.recipes.parallel import Workers


@pytest.mark.parametrize("rows", [1, 64, 640, 641, 1536, 49155])
def test_runs_cover_the_rows_and_start_where_layouts_can(rows):
    runs = row_runs(rows)
    assert [row for run in runs for row in range(rows)[run]] == list(range(rows))
    assert all(run.start % 16 == 0 and run.stop - run.start <= moments.MOST_ROWS for run in runs)


@pytest.fixture
def statistics(tmp_path):
    with (tmp_path / "scratch").open("w+b") as file:
        yield summing.Statistics(file)


def test_sums_over_batches_and_panels_are_the_weighted_moments(monkeypatch, statistics):
    monkeypatch.setattr(moments, "TOKEN_WEIGHT_POWER", 1.0)
    monkeypatch.setattr(summing, "PANEL", 24)
    rng = np.random.default_rng(0)
    inputs, gradients = rng.standard_normal((3, 20, 64), np.float32), rng.standard_normal((3, 20, 700), np.float32)
    samples = [Sample({"w"}) for _ in inputs]
    for sample, rows, gradient in zip(samples, inputs, gradients, strict=True):
        sample.product([SimpleNamespace(name="w")], 0, rows, [gradient])
    with Workers(2) as workers:
        statistics.add(samples[:2], workers)
        statistics.add(samples[2:], workers)
    found, x, g = statistics.moments, inputs.reshape(60, -1), gradients.reshape(60, -1)
    assert found[Inputs(("w",), 0, True)].tokens == 60
    np.testing.assert_allclose(found[Inputs(("w",), 0, True)].block(), x.T * (g * g).sum(axis=1) @ x, atol=0.1)
    for run in row_runs(700):
        np.testing.assert_allclose(found[Outputs("w", 0)].block(run), g[:, run].T @ g[:, run], atol=1e-3)
    assert statistics.largest[Outputs("w", 0)] == np.abs(x).max()
    statistics.forget({"w"})
    assert not statistics.moments and not statistics.largest
