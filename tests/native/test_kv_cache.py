"""Quantized KV caches, and the rings of pages that sliding windows keep."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from mxtile.native.engine import Limits, Span
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention
from tests.native.programs import attention, ending_in, given, open_sequences, relative_error, rope, run
from tests.native.reference import reference_logits

TYPES = ("f16", "q8_0", "q4_0")


def cached(program, cache_type, context=1, batch=1):
    return with_kv_cache(program, Limits(context, batch, cache_type=cache_type))


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


@pytest.mark.parametrize(("cache_type", "limit"), [("q8_0", 0.012), ("q4_0", 0.2)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(2, 2, 64, 0), (9, 3, 128, 70), (4, 1, 80, 0), (8, 1, 24, 5), (5, 1, 11, 0), (2, 1, 256, 0)],
)
def test_quantized_attention_is_near_the_reference_in_any_batches(
    backend, cache_type, limit, heads, kv_heads, size, window
):
    program = cached(attention(141, heads, kv_heads, size, size // 2, window=window), cache_type)
    found, wanted = run(backend, program, [1, 1, 2, 59, 1, 1, 70, 5, 1]), reference_logits(program, np.arange(141))
    assert limit / 8 < rms(found - wanted) / rms(wanted) < limit
    at_once = run(backend, program, [141], threads=3)
    assert np.array_equal(found, at_once) if backend.is_cpu else relative_error(found, at_once) < 2e-3


def own_values(values):
    """With a window of 1, each token gets its own value back, as the cache holds it."""
    (zeros, fill_zeros), (value, fill) = given(np.zeros_like(values)), given(values)
    out = Buffer("out", size := values.shape[1])
    return ending_in(out, fill_zeros, fill, Attention(out, zeros, zeros, value, 1, 1, size, 1.0, rope(0), window=1))


@pytest.mark.parametrize("cache_type", TYPES[1:])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_values_are_rounded_better_than_by_ggml(backend, cache_type, size):
    size = size if backend.is_cpu else size**0.3  # A GPU's attention has the range of F16.
    values = np.random.default_rng(0).standard_normal((70, 128), np.float32)
    kind = GGMLQuantizationType[cache_type.upper()]
    theirs = rms(quants.dequantize(quants.quantize(values, kind), kind) - values)
    assert rms(run(backend, cached(own_values(values * size), cache_type), [70]) / size - values) < 0.97 * theirs


@pytest.mark.parametrize("cache_type", TYPES[1:])
def test_zeros_stay_zeros_and_nan_shows(cpu, cache_type):
    values = np.zeros((3, 64), np.float32)
    values[2, 5] = np.nan
    found = run(cpu, cached(own_values(values), cache_type), [1, 1, 1])
    assert np.abs(found[:2]).max() < 1e-15 and np.isnan(found[2]).all()


@pytest.mark.parametrize("cache_type", TYPES[1:])
def test_dropped_tokens_leave_no_trace(backend, cache_type):
    program = cached(attention(40, 2, 1, 32, 16), cache_type)
    with open_sequences(backend, program, Limits(40, 40)) as sequences:
        sequences.forward([*range(19), *[39] * 9], 0)
        np.testing.assert_array_equal(sequences.forward(range(19, 22), 19, 3), run(backend, program, [22])[19:])


def test_only_a_window_that_is_shorter_than_the_context_gets_a_ring():
    windowed, whole = (attention(1, 2, 2, 64, 32, window=window) for window in (1024, 0))
    token_bytes = 2 * 2 * 64 * 2
    assert cached(windowed, "f16", 1 << 17, 512).cache_bytes(1 << 17) == (1024 + 512 + 128) * token_bytes
    assert cached(windowed, "f16", 1600, 512).ops[-2].state.is_paged
    assert cached(whole, "q4_0", 1 << 17, 512).cache_bytes(1 << 17) == (1 << 17) * token_bytes * 4.5 / 16


@pytest.mark.parametrize("cache_type", TYPES)
def test_rings_give_the_bits_of_pages(backend, cache_type):
    """Two sequences go round their rings, and step back now and then as speculation does."""
    limits, base = Limits(480, 40, sequences=2, cache_type=cache_type), attention(50, 2, 1, 32, 16, window=60)
    ring, paged = with_kv_cache(base, limits), cached(base, cache_type)
    assert (ring.ops[-2].ring_pages, paged.ops[-2].ring_pages) == (3, 0)
    rng, lengths = np.random.default_rng(0), [0, 0]
    with open_sequences(backend, ring, limits) as ours, open_sequences(backend, paged, limits) as whole:
        while max(lengths) < 440:
            counts = rng.permutation([rng.choice([1, 3, 9]), rng.integers(17, 32)])
            spans = [Span(rng.integers(50, size=n).tolist(), lengths[at], int(n), at) for at, n in enumerate(counts)]
            np.testing.assert_array_equal(ours.run(spans)[ring.logits], whole.run(spans)[paged.logits])
            lengths = [int(length + n - rng.integers(min(n, 5))) for length, n in zip(lengths, counts, strict=True)]
    assert min(lengths) > 3 * 64


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_a_ring_rewinds_as_far_as_it_says_and_to_its_snapshot(cpu, cache_type):
    limits, base = Limits(500, 40, cache_type=cache_type), attention(500, 1, 1, 32, 16, window=60)
    wanted = run(cpu, cached(base, cache_type), [500])
    assert relative_error(wanted, reference_logits(base, np.arange(500))) < 0.6

    def extend(start, end):
        for at in range(start, end, 40):
            found = sequences.forward(tokens := range(at, min(at + 40, end)), at, len(tokens))
            np.testing.assert_array_equal(found, wanted[at : tokens.stop])

    with open_sequences(cpu, with_kv_cache(base, limits), replace(limits, threads=2)) as sequences:
        extend(0, 190)
        assert sequences.rewind(7) == 7
        extend(7, 230)
        sequences.snapshot()
        extend(230, 453)
        assert sequences.rewind(453 - 69) == 453 - 69
        extend(453 - 69, 400)
        assert sequences.rewind(453 - 70) == 230
        extend(230, 500)
        assert sequences.rewind(220) == 220
        extend(220, 300)
        assert sequences.rewind(100) == 0
        extend(0, 50)
