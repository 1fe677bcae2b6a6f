"""The shapes at which the GPU kernels change course, which the harness shared with the CPU does not reach."""

from itertools import pairwise

import numpy as np
import pytest

from mxtile.formats.quant.table import BF16, F16, F32, FORMATS, MXFP6, NVFP4, Q8_0
from mxtile.native.engine import Limits
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.targets import GFX1100, SM_89, SM_90
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Experts, Gated, Norm, Project, Target
from tests.native import test_ops
from tests.native.gpu.backends import backend_fixture
from tests.native.gpu.matched import matched_logits
from tests.native.programs import ending_in, given, open_sequences, relative_error, rope, run, small_model
from tests.native.reference import reference_logits, softmax, turn
from tests.native.test_ops import error
from tests.native.test_products import assert_close, product
from tests.native.weights import random_weight

backend = backend_fixture(quick=[SM_90], in_ci=[SM_89, GFX1100])


def matched_error(backend, program, batches):
    """Against the reference with the target's own rounding."""
    wanted = matched_logits(backend.device.target, program, np.arange(sum(batches)), batches)
    return relative_error(run(backend, program, batches), wanted)


def gain(rng, size):
    return rng.uniform(0.5, 1.5, size).astype(np.float32)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_each_weight_is_read_exactly_by_every_kernel(backend, format):
    """A one-hot input picks one weight, which is exact in BF16 or else rounded once."""
    weight = random_weight(np.random.default_rng(0), format, 19, 64)
    found, wanted = product(backend, weight, np.tile(np.eye(64), (3, 1)), [1] * 40 + [16, 16, 16, 9, 7, 88])
    np.testing.assert_allclose(found, wanted, rtol=2**-8 if format in (Q8_0, F16, F32) else 1e-6)


def test_an_unfused_norm(backend):
    test_ops.test_norm(backend, 96, 24)


@pytest.mark.parametrize(
    ("format", "rows", "columns"),
    [(MXFP6, 6400, 64), (MXFP6, 40, 20544), (NVFP4, 112, 4160), (Q8_0, 33, 96), (BF16, 70, 2056)],
    ids=lambda value: getattr(value, "name", value),
)
def test_many_strips_to_a_block_and_rings_that_wrap(backend, format, rows, columns):
    rng = np.random.default_rng(rows)
    assert_close(backend, random_weight(rng, format, rows, columns), rng.standard_normal((27, columns)), [1, 9, 17])


@pytest.mark.parametrize("format", [MXFP6, NVFP4, Q8_0], ids=lambda format: format.name)
def test_chains_of_uneven_links(backend, format):
    """More steps than a block plans ahead. Some leave blocks or warps without work, and some have uneven chunks."""
    rng, widths = np.random.default_rng(0), [128, 2368, 64, 448, 64, 320, 64, 16]
    assert len(widths) - 1 > C.CHAIN_ROUNDS
    source, fill = given(rng.standard_normal((5, widths[0])))
    ops = [fill]
    for width in widths[1:]:
        normed, out = Buffer("normed", source.width), Buffer("out", width)
        ops.append(Norm(normed, source, gain(rng, source.width), 1e-5))
        ops.append(Project(normed, (Target(out, random_weight(rng, format, width, source.width)),)))
        source = out
    assert matched_error(backend, ending_in(source, *ops), [1, 1, 3]) < 0.015


def test_a_chain_that_overwrites_its_inputs_and_has_more_than_one_takes(backend):
    """No product waits for another, so only the copies of the inputs keep a late reader from an early writer."""
    rng, count = np.random.default_rng(0), C.CHAIN_MAX_INPUTS + 2
    buffers, fills = zip(*(given(rng.standard_normal((2, 72))) for _ in range(count)), strict=True)
    total = Buffer("total", 72)
    ops = [Project(buffers[0], (Target(total, random_weight(rng, BF16, 72, 72)),))]
    for out, source in pairwise(buffers):
        ops.append(Project(source, (Target(out, random_weight(rng, BF16, 72, 72)),)))
    ops += [Project(one, (Target(total, random_weight(rng, BF16, 72, 72)),), accumulate=True) for one in buffers]
    assert matched_error(backend, ending_in(total, *fills, *ops), [1, 1]) < 5e-3


def test_a_result_of_zero_is_not_taken_for_one_that_has_not_come(backend):
    source, fill = given(np.zeros((1, 64)))
    inner, out, weight = Buffer("inner", 64), Buffer("out", 64), random_weight(np.random.default_rng(0), MXFP6, 64, 64)
    program = ending_in(out, fill, Project(source, (Target(inner, weight),)), Project(inner, (Target(out, weight),)))
    assert not run(backend, program, [1]).any()


@pytest.mark.parametrize("experts", [7, 128, 200, 512])
def test_one_tokens_experts_are_the_best_and_the_lower_index_wins_a_tie(backend, experts):
    rng = np.random.default_rng(experts)
    scores = rng.integers(-2, 3, (4, experts)) * rng.choice([0.5, 1], experts)
    scores[0, -6:] = 3
    (out, source, router), fills = zip(
        *map(given, (np.zeros((4, 16)), rng.standard_normal((4, 64)), scores)), strict=True
    )
    weights = [random_weight(rng, MXFP6, rows, 64, experts) for rows in (64, 64, 16)]
    assert matched_error(backend, ending_in(out, *fills, Experts(out, source, router, *weights, 5)), [1] * 4) < 0.01


def test_more_tokens_than_a_block_takes(backend):
    rng = np.random.default_rng(0)
    source, fill = given(rng.standard_normal((200, 384)))
    normed, out = Buffer("normed", 384), Buffer("out", 72)
    gated = Gated(out, normed, *(random_weight(rng, MXFP6, 72, 384) for _ in range(2)))
    program = ending_in(out, fill, Norm(normed, source, gain(rng, 384), 1e-5), gated)
    assert matched_error(backend, program, [200]) < 3e-3


def test_more_matrices_than_a_kernel_takes(backend):
    rng, count = np.random.default_rng(0), C.MAX_MATRICES + 1
    source, fill = given(rng.standard_normal((21, 64)))
    targets = tuple(Target(Buffer("out", 16), random_weight(rng, MXFP6, 16, 64)) for _ in range(count))
    for target in (targets[0], targets[-1]):
        assert matched_error(backend, ending_in(target.out, fill, Project(source, targets)), [1, 3, 17]) < 1e-4


def test_a_row_too_long_for_shared_memory_takes_the_batch_kernel(backend):
    rng, columns = np.random.default_rng(0), backend.device.shared_limit // 64 * 64
    source, fill = given(rng.standard_normal((1, columns)))
    out = Buffer("out", 16)
    program = ending_in(out, fill, Project(source, (Target(out, random_weight(rng, MXFP6, 16, columns)),)))
    assert error(backend, program, [1]) < 6e-3  # A BF16 is within 2^-9 of the number it stands for.


@pytest.mark.parametrize(
    ("experts", "top_k", "formats", "batches"),
    [
        (3, 2, (NVFP4, MXFP6, BF16), [1, 210, 1, 3]),
        (1024, 1, (MXFP6,) * 3, [1, 1]),
        (C.STREAM_MAX_STRIPS + 1, C.STREAM_MAX_STRIPS + 1, (MXFP6,) * 3, [1]),
    ],
    ids=["crowded-and-mixed", "most-experts", "too-many-chosen"],
)
def test_experts_at_the_limits(backend, experts, top_k, formats, batches):
    rng = np.random.default_rng(experts)
    (out, source, router), fills = zip(
        *(given(rng.standard_normal((sum(batches), n))) for n in (16, 64, experts)), strict=True
    )
    weights = [
        random_weight(rng, format, rows, 64, experts) for format, rows in zip(formats, (64, 64, 16), strict=True)
    ]
    program = ending_in(out, *fills, Experts(out, source, router, *weights, top_k, 10.0))
    assert matched_error(backend, program, batches) < 0.02


def test_a_router_of_nan_stays_inside_the_experts(backend):
    rng = np.random.default_rng(0)
    logits = np.array([[np.nan] * 4, [np.nan, 1, -np.inf, -np.nan], [0, 1, 2, 3]])
    made = [given(values) for values in (np.ones((3, 64)), rng.standard_normal((3, 64)), logits)]
    (out, source, router), fills = zip(*made, strict=True)
    program = ending_in(
        out, *fills, Experts(out, source, router, *(random_weight(rng, MXFP6, 64, 64, 4) for _ in range(3)), 2)
    )
    with np.errstate(invalid="ignore"):
        wanted = reference_logits(program, np.arange(3))
    assert relative_error(run(backend, program, [1, 2])[2:], wanted[2:]) < 0.02


@pytest.mark.parametrize(
    ("heads", "size", "window", "batches"),
    [(2, 128, 0, [255, 1, 1, 300, 1, 1]), (10, 16, 270, [290, 1, 1]), (1, 200, 0, [260, 1])],
)
def test_attention_in_splits_with_norms_on_the_heads(backend, heads, size, window, batches):
    rng = np.random.default_rng(size)
    made = [given(rng.standard_normal((sum(batches), count * size))) for count in (heads, 1, 1)]
    (query, key, value), fills = zip(*made, strict=True)
    out, norms = Buffer("out", heads * size), [Norm(buffer, buffer, gain(rng, size), 1e-5) for buffer in (query, key)]
    op = Attention(out, query, key, value, heads, 1, size, 2 * size**-0.5, rope(size // 4, False), window)
    assert error(backend, ending_in(out, *fills, *norms, op), batches) < 4e-3


def test_rope_keeps_its_precision_far_into_a_text(backend):
    """With a window of 2, a result depends on the turn between two neighbours and on nothing before."""
    rng, position = np.random.default_rng(0), 120_000
    values = [rng.standard_normal((position + 3, 8), np.float32) for _ in range(3)]
    (query, key, value), fills = zip(*map(given, values), strict=True)
    out = Buffer("out", 8)
    op = Attention(out, query, key, value, 1, 1, 8, 1.0, rope(4), window=2)
    with open_sequences(backend, ending_in(out, *fills, op), Limits(position + 3, 2)) as engine:
        engine.pool._free.reverse()  # The last position lies at the highest address, after an untouched cache.
        engine._resume_points[0]._live = range(position + 1)
        found = [
            engine.forward([position, position + 1], position).copy(),
            engine.forward([position + 2], position + 2),
        ]
    queries, keys = (turn(x[:, None].astype(np.float64), op.rope)[position:, 0] for x in values[:2])
    wanted = [softmax(keys[at - 1 : at + 1] @ queries[at]) @ values[2][position + at - 1 :][:2] for at in (1, 2)]
    assert relative_error(np.concatenate(found), np.array(wanted)) < 3e-3


@pytest.mark.parametrize("experts", [0, 3])
def test_the_same_call_gives_the_same_bits(backend, experts):
    first, second = (run(backend, small_model(MXFP6, experts), [20, 1, 1]) for _ in range(2))
    assert np.array_equal(first, second)
