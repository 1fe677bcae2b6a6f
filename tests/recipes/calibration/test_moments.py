from types import SimpleNamespace

import numpy as np
import pytest

from mxtile.recipes.calibration import moments
from mxtile.recipes.calibration import statistics as summing
from mxtile.recipes.calibration.moments import Inputs, Outputs, Sample, Spilled, column_runs, row_runs, second_moments
from mxtile.recipes.parallel import Workers


@pytest.mark.parametrize("rows", [1, 64, 640, 641, 1536, 49155])
def test_runs_cover_the_rows_and_start_where_layouts_can(rows):
    runs = row_runs(rows)
    assert [row for run in runs for row in range(rows)[run]] == list(range(rows))
    assert all(run.start % 16 == 0 and run.stop - run.start <= moments.MOST_ROWS for run in runs)


@pytest.mark.parametrize(
    ("columns", "lengths"), [(576, [576]), (4096, [4096]), (4160, [2304, 1856]), (14336, [3584] * 4)]
)
def test_runs_of_columns_cut_no_block(columns, lengths):
    assert [len(range(columns)[run]) for run in column_runs(columns, 4096)] == lengths


@pytest.mark.parametrize("resident", [0, 40_000, 1 << 20])
def test_sums_over_batches_and_panels_are_the_weighted_moments_wherever_samples_lie(monkeypatch, tmp_path, resident):
    for name, value in {"TOKEN_WEIGHT_POWER": 1.0, "PANEL": 100, "TOKENS_PER_PRODUCT": 30}.items():
        monkeypatch.setattr(moments, name, value)
    monkeypatch.setattr(summing, "RESIDENT_BYTES", resident)
    rng = np.random.default_rng(0)
    inputs, gradients = rng.standard_normal((3, 20, 448), np.float32), rng.standard_normal((3, 20, 700), np.float32)
    x, g, samples = inputs.reshape(60, -1), gradients.reshape(60, -1), [Sample({"w"}, 256) for _ in inputs]
    with Workers(2) as workers, (tmp_path / "scratch").open("w+b") as file:
        statistics = summing.Statistics(file, workers)
        for sample, rows, gradient in zip(samples, inputs, gradients, strict=True):
            sample.product([SimpleNamespace(name="w")], 0, rows, [gradient])
            statistics.add(workers.share(sample), sample.totals)
        assert sum(r.nbytes for s in samples for r in s.rows.values() if not isinstance(r, Spilled)) <= resident
        weighted = x * np.linalg.norm(g, axis=1)[:, None]
        for side, rows, runs in (
            (Inputs(("w",), 0), weighted, column_runs(448, 256)),
            (Outputs("w", 0), g, row_runs(700)),
        ):
            assert statistics.totals.tokens[side] == 60 and len(runs) == 2
            for run in runs:
                found, wanted = second_moments((side, run.start), *samples), rows[:, run].T @ rows[:, run]
                np.testing.assert_allclose(found, wanted, atol=0.01 * wanted.max())  # The samples are in BF16.
    assert statistics.totals.largest[Outputs("w", 0)] == np.abs(x).max()
    statistics.forget({"w"})
    assert not statistics.samples and statistics.totals == moments.Totals()
