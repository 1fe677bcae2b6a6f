from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtile.formats.model import ModelFile
from mxtile.runtime.generation.sampling import Sampler, Sampling, require_finite
from mxtile.system.errors import MxtileError

OPEN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def by_sorting(logits, settings):
    """The definition, with none of the sampler's short cuts."""
    ids = np.argsort(-logits, kind="stable")[: settings.top_k or None]
    weights = np.exp((logits[ids].astype(np.float64) - logits.max()) / settings.temperature)
    before = (weights.cumsum() - weights) / weights.sum()
    keep = ((before < settings.top_p) | (ids == ids[0]) | (settings.top_p == 1)) & (weights >= settings.min_p)
    return ids[keep], weights[keep]


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([7, 1024, 5003]),
    settings=st.builds(
        Sampling,
        st.sampled_from([0.3, 1.0, 2.5]),
        st.sampled_from([0, 1, 5, 40, 600, 9999]),
        st.sampled_from([0.0, 0.5, 0.95, 1.0]),
        st.sampled_from([0.0, 0.05, 1.0]),
    ),
)
def test_the_distribution_is_the_defined_one(seed, size, settings):
    logits = np.random.default_rng(seed).normal(0, 2, size).astype(np.float32)
    found = dict(zip(*Sampler(settings, 0).distribution(logits, []), strict=True))
    assert found == pytest.approx(dict(zip(*by_sorting(logits, settings), strict=True)), rel=1e-4)


def draws(seed, count):
    sampler, logits = Sampler(Sampling(**OPEN), seed), np.log(np.float32([0.1, 0.6, 0.3]))
    return [sampler.sample(logits, []) for _ in range(count)]


def test_draws_follow_the_probabilities_and_the_seed():
    assert Counter(draws(1, 2000)) == pytest.approx({0: 200, 1: 1200, 2: 600}, abs=70)
    assert draws(1, 50) == draws(1, 50) != draws(2, 50)


def test_draws_from_a_whole_vocabulary():
    sampler, logits = Sampler(Sampling(**OPEN), 1), np.full(1500, -40, np.float32)
    logits[[3, 511, 512, 1499]] = np.log([0.1, 0.2, 0.3, 0.4])
    counts = Counter(sampler.sample(logits, []) for _ in range(2000))
    assert counts == pytest.approx({3: 200, 511: 400, 512: 600, 1499: 800}, abs=70)


@pytest.mark.parametrize("changed", [{"temperature": 0}, {"temperature": 1e6}, {"top_k": 3}, {"top_p": 0.99}])
def test_padding_is_never_a_candidate(changed):
    logits = np.float32([0, 9, 1, 9])
    ids, _ = Sampler(Sampling(**OPEN | changed), 0, banned=[1, 3]).distribution(logits, [])
    assert {2} <= set(ids) <= {0, 2}
    assert list(logits) == [0, 9, 1, 9]


def test_the_penalty_falls_once_on_each_recent_token():
    sampler = Sampler(Sampling(**OPEN, repeat_penalty=2, repeat_last_n=3), 0)
    _, weights = sampler.distribution(np.float32([4, 4, -1, 0]), [0, 1, 2, 1])
    np.testing.assert_allclose(np.log(weights) + 4, [4, 2, -2, 0], atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite(value):
    with pytest.raises(MxtileError, match=r"m\.gguf computed logits that are not finite"):
        require_finite(np.float32([1, value, 2]), "m.gguf")


def test_options_override_the_model_which_overrides_the_defaults():
    own = {"temp": float(np.float32(0.6)), "top_k": np.int32(20), "top_p": 7.0, "penalty_repeat": 1.5}
    model = ModelFile(Path("m.gguf"), {f"general.sampling.{key}": value for key, value in own.items()}, {})
    assert Sampling.for_model(model, top_k=0, top_p=0.5, min_p=None) == Sampling(0.6, 0, 0.5, 0, 1.5, -1)
    with pytest.raises(MxtileError, match=r"m\.gguf: general\.sampling\.top_p is unusable"):
        Sampling.for_model(model)
    with pytest.raises(MxtileError, match="temperature is nan"):
        Sampling.for_model(model, temperature=float("nan"))


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, Sampling(0.8, 40, 0.95, 0.05, 1, 64)),
        ({"temp": 0.5}, Sampling(0.5, 0, 1, 0, 1, 64)),
        ({"top_p": 0.5}, Sampling(1, 0, 0.5, 0, 1, 64)),
        ({"penalty_repeat": 1.5, "penalty_last_n": 9}, Sampling(1, 0, 1, 0, 1.5, 9)),
    ],
)
def test_what_a_model_with_settings_leaves_out_is_neutral(own, expected):
    model = ModelFile(Path("m.gguf"), {f"general.sampling.{key}": value for key, value in own.items()}, {})
    assert Sampling.for_model(model) == expected


def test_a_sampler_that_we_lack_is_named(caplog):
    own = {"general.sampling.mirostat": 2, "general.sampling.xtc_probability": 0.0}
    Sampling.for_model(ModelFile(Path("m.gguf"), own, {}))
    assert "m.gguf sets general.sampling.mirostat, which" in caplog.text


def test_the_penalty_can_fall_on_all_tokens():
    sampler = Sampler(Sampling(**OPEN, repeat_penalty=2, repeat_last_n=-1), 0)
    _, weights = sampler.distribution(np.float32([4, 4, 0]), [0, *[2] * 100])
    np.testing.assert_allclose(np.log(weights) + 4, [2, 4, 0], atol=1e-5)


def test_openais_penalties_count_only_the_reply():
    sampler, history = Sampler(Sampling(0, presence_penalty=1, frequency_penalty=0.25), 0, bias={2: 0.5}), [0, 0, 0]
    for _ in range(6):
        history.append(sampler.sample(np.float32([2, 0.6, -0.1]), history))
    # Token 0 falls to 0.75, 0.5 and 0.25; token 1 to -0.65; and token 2 from 0.4 to -0.85.
    assert history[3:] == [0, 0, 1, 0, 2, 0]
