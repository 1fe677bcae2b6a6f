import math
import statistics

import numpy as np
import pytest

from mxtile.formats import logits_file
from mxtile.runtime.evaluation.scores import SCORE, Figures, Prediction, StoredPrediction, score

ROWS, VOCABULARY = 16, 20001


def log_softmax(logits):
    return np.float64(logits) - np.logaddexp.reduce(np.float64(logits), axis=1, keepdims=True)


def sample(noise):
    """Reference and model logits with a long tail, and following tokens from all through it."""
    rng = np.random.default_rng(1)
    reference = rng.normal(50, 4, (ROWS, VOCABULARY)).astype(np.float32)
    model = reference + rng.normal(0, noise, reference.shape).astype(np.float32)
    return reference, model, rng.integers(0, VOCABULARY, ROWS, np.int32)


@pytest.mark.parametrize("noise", [0, 0.02, 3])
def test_scores_are_those_of_the_definitions(noise):
    reference, model, following = sample(noise)
    p, q = log_softmax(reference), log_softmax(model)
    found = score(Prediction.from_logits(model), Prediction.from_logits(reference), following)
    np.testing.assert_allclose(found["divergence"], (np.exp(p) * (p - q)).sum(1), rtol=1e-5, atol=5e-7 * bool(noise))
    np.testing.assert_allclose(found["loss"], -q[range(ROWS), following], rtol=1e-6)
    np.testing.assert_allclose(found["reference_loss"], -p[range(ROWS), following], rtol=1e-6)
    assert found["same_top"].tolist() == (p.argmax(1) == q.argmax(1)).tolist()


@pytest.mark.parametrize("noise", [0.01, 1])
@pytest.mark.parametrize("depth", [16, logits_file.DEPTH])
def test_storing_the_reference_does_not_shift_the_divergence(monkeypatch, noise, depth):
    monkeypatch.setattr(logits_file, "DEPTH", depth)
    reference, model, following = sample(noise)
    reference, model = Prediction.from_logits(reference), Prediction.from_logits(model)
    stored = StoredPrediction.from_records(logits_file.encode(reference.logs, np.int32(reference.top)), VOCABULARY)
    exact, found = score(model, reference, following), score(model, stored, following)
    assert found["divergence"].mean() == pytest.approx(exact["divergence"].mean(), rel=0.005)
    assert found["same_top"].tolist() == exact["same_top"].tolist()
    # A following token that was cut off must not make the reference look better than an equal model.
    itself = score(reference, stored, following)
    np.testing.assert_allclose(itself["reference_loss"], itself["loss"], atol=3e-4)


def test_figures():
    scores = np.zeros(1001, SCORE)
    scores["loss"], scores["reference_loss"] = np.log(np.resize([2, 8], 1001)), math.log(2)
    scores["divergence"], scores["same_top"][:143] = np.arange(1001)[::-1], True
    found, ppl = Figures.from_scores(scores, compared=True), 2 * 4 ** (500 / 1001)
    error = statistics.stdev(scores["loss"].tolist()) / math.sqrt(1001)
    assert vars(found) == pytest.approx(
        {
            **{"ppl": ppl, "ppl_error": ppl * error, "reference_ppl": 2},
            **{"ppl_ratio": ppl / 2, "ppl_ratio_error": ppl / 2 * error},
            **{"kld_mean": 500, "kld_mean_error": math.sqrt(1002 / 12), "kld_median": 500},
            **{"kld_p99": 990, "kld_p999": 999, "kld_max": 1000},
            **{"delta_p_rms": 0.375 * math.sqrt(500 / 1001), "same_top": 1 / 7},
        }
    )
    assert Figures.from_scores(scores[:1], compared=False) == Figures(pytest.approx(2), 0)
