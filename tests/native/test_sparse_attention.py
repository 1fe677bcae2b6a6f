"""The indexer, and attention over the blocks that it chose."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Indexer
from tests.native.programs import ending_in, given, open_sequences, relative_error, rope, run
from tests.native.reference import block_scores, index, reference_logits

TOKENS = 330
BATCHES = [1, 2, 100, 17, 1, 200, 1, 8]


def indexer(block_size=4, chosen=5, heads=4, size=24):
    rng = np.random.default_rng(block_size)
    values = [rng.standard_normal((TOKENS, width), np.float32) for width in (heads * size, size)]
    (query, key), fills = zip(*map(given, values), strict=True)
    turns = replace(rope(5), interleaved=False, magnitude=1.2)
    op = Indexer(Buffer("blocks", chosen), query, key, rng.standard_normal(size, np.float32), 1e-6, turns, block_size)
    return op, fills, [np.float64(each) for each in values]


def sparse_attention(blocks, block_size, heads=14, size=40, **options):
    rng = np.random.default_rng(0)
    inputs, fills = zip(*(given(rng.standard_normal((TOKENS, n * size))) for n in (heads, 2, 2)), strict=True)
    out, options = Buffer("out", heads * size), options | {"blocks": blocks, "block_size": block_size}
    return *fills, Attention(out, *inputs, heads, 2, size, size**-0.5, rope(8), **options)


@pytest.mark.parametrize("sizes", [(4, 5, 4, 24), (2, 70, 9, 128), (16, 1, 2, 10), (8, 30, 1, 32)])
def test_the_indexer_chooses_the_best_complete_blocks(backend, sizes):
    """Rounding may swap two blocks whose scores are nearly equal. With one head, half of the scores tie at 0."""
    op, fills, values = indexer(*sizes)
    found, wanted = run(backend, ending_in(op.out, *fills, op), BATCHES).astype(int), index(op, *values).astype(int)
    assert (found == wanted).all(axis=1).mean() > 0.97
    scores = np.pad(block_scores(op, *values), ((0, 0), (0, 1)))
    ours, theirs = (np.sort(np.take_along_axis(scores, blocks, axis=1)) for blocks in (found, wanted))
    np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("cache_type", "allowed"), [("f16", 2e-3), ("q8_0", 0.02), ("q4_0", 0.2)])
@pytest.mark.parametrize(("block_size", "chosen"), [(4, 64), (2, 3), (16, 9), (8, 2)])
def test_attention_reads_the_chosen_blocks_and_the_unfinished_one(backend, block_size, chosen, cache_type, allowed):
    op, _, values = indexer(block_size, chosen)
    blocks, fill = given(index(op, *values))
    *fills, attention = sparse_attention(blocks, block_size, cache_type=cache_type)
    found = run(backend, program := ending_in(attention.out, fill, *fills, attention), BATCHES)
    assert relative_error(found[-60:], reference_logits(program, np.arange(TOKENS))[-60:]) < allowed
    dense = run(backend, ending_in(attention.out, *fills, replace(attention, blocks=None)), BATCHES)
    first_sparse = (chosen + 1) * block_size - 1
    assert relative_error(found[:first_sparse], dense[:first_sparse]) <= (0 if backend.is_cpu else 2e-3)
    assert relative_error(found[-60:], dense[-60:]) > 1.5 * allowed


def test_ties_among_more_blocks_than_a_gpu_has_threads_go_to_the_earlier(backend):
    """The keys take few values, and are not rotated."""
    rng = np.random.default_rng(0)
    values = np.ones((700, 8)), np.repeat(rng.standard_normal((6, 8))[rng.integers(6, size=350)], 2, axis=0)
    (query, key), fills = zip(*map(given, values), strict=True)
    op = Indexer(Buffer("blocks", 90), query, key, np.ones(8, np.float32), 1e-6, rope(0, interleaved=False), 2)
    with open_sequences(backend, ending_in(op.out, *fills, op), Limits(700, 700)) as sequences:
        np.testing.assert_array_equal(sequences.forward(range(700), 0, 5), index(op, *values)[-5:])


def test_batches_threads_and_rewinds_change_no_bit(backend):
    """On a GPU the size of a batch decides the order of the sums."""
    op, fills, _ = indexer(chosen=33)
    *more, attention = sparse_attention(op.out, op.block_size)
    program, rng, position = ending_in(attention.out, *fills, op, *more, attention), np.random.default_rng(0), 0
    wanted = run(backend, program, [1] * TOKENS, threads=1)
    with open_sequences(backend, program, Limits(TOKENS, 90, threads=3)) as engine:
        for count, kept in [(90, 61), (16, 1), (1, 0), (70, 66), (5, 2), (17, 1), (9, 9)] * 2:
            tokens = [*range(position, position + kept), *rng.integers(TOKENS, size=count - kept).tolist()]
            found = engine.forward(tokens, position, count)[:kept]
            np.testing.assert_allclose(found, wanted[position:][:kept], rtol=0, atol=0 if backend.is_cpu else 2e-3)
            position += kept
