"""The ops, and the options of ops, that only some families of models have, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import F32, MXFP6, Q8_0
from mxtile.native.engine import Limits
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.operands import Buffer
from mxtile.native.ops import (
    Attention,
    Convolution,
    EmbedNgrams,
    Experts,
    Gate,
    Gated,
    Inject,
    KeepOutputs,
    MatchStreams,
    MixStreams,
    Norm,
    ProjectHeads,
    Route,
    Scale,
    StateSpace,
)
from mxtile.native.program import Program
from mxtile.system.mapping import reserve_zeroed
from tests.native.programs import attention, ending_in, given, open_sequences, relative_error, rope, run, tolerance
from tests.native.reference import reference_logits
from tests.native.test_sequences import assert_same_bits_alone_and_together
from tests.native.weights import random_weight

TOKENS = 150


def inputs(rng, *widths, tokens=TOKENS, size=1.0):
    return zip(*(given(size * rng.standard_normal((tokens, width))) for width in widths), strict=True)


def error(backend, program, batches):
    return relative_error(run(backend, program, batches), reference_logits(program, np.arange(sum(batches))))


def convolution(width=75, taps=4, activation="silu"):
    rng, out = np.random.default_rng(taps), Buffer("out", width)
    (source,), fills = inputs(rng, width)
    bias = rng.standard_normal(width, np.float32) if activation == "silu" else None
    return ending_in(
        out, *fills, Convolution(out, source, rng.standard_normal((taps, width), np.float32), bias, activation)
    )


def state_space(heads=6, head_size=20, state_size=24, groups=2):
    """The first head never forgets, and the last forgets everything."""
    rng, out = np.random.default_rng(heads), Buffer("out", heads * head_size)
    (source, step), fills = inputs(rng, out.width + 2 * groups * state_size, heads)
    decays = -np.geomspace(1e-4, 1e3, heads, dtype=np.float32)
    return ending_in(
        out, *fills, StateSpace(out, source, step, decays, *rng.standard_normal((2, heads), np.float32), groups)
    )


def ngrams(longest=3, heads=4, format=F32):
    rng, out = np.random.default_rng(longest), Buffer("out", heads * 64)
    multipliers = tuple(rng.integers(2**63, size=longest).tolist())
    ranges = tuple(range(0, 30 * heads, 30)), tuple(rng.integers(11, 30, heads).tolist())
    return ending_in(out, EmbedNgrams(out, random_weight(rng, format, 30 * heads, 64), multipliers, *ranges, 20))


@pytest.mark.parametrize("sizes", [(3, 4, F32), (2, 1, Q8_0), (8, 7, MXFP6)], ids=lambda sizes: str(sizes[0]))
def test_ngrams(cpu, sizes):
    assert error(cpu, ngrams(*sizes), [1, 1, 2, 17, 1, 40]) < 1e-6


def test_a_table_of_ngrams_may_be_larger_than_four_gigabytes(cpu):
    rows, out = 40_000_000, Buffer("out", 32)
    data = reserve_zeroed(4 * rows * 32)
    data.view(np.float32)[-32:] = wanted = np.arange(32)
    table = replace(random_weight(np.random.default_rng(0), F32, 1, 32), rows=rows, data=data)
    found = run(cpu, ending_in(out, EmbedNgrams(out, table, (3, 5), (rows - 1,), (1,), 0)), [2])
    np.testing.assert_allclose(found, np.tile(wanted * table.scales[0], (2, 1)), rtol=1e-6)


@pytest.mark.parametrize("width", [5, 75])
def test_the_ops_between_streams(backend, width):
    (wide, gate, narrow, shares), fills = inputs(np.random.default_rng(0), 3 * width, 3 * width, width, 3)
    taps = np.random.default_rng(0).standard_normal((4, 3 * width), np.float32)
    for op in (
        MixStreams(narrow, wide, gate),
        MatchStreams(shares, wide, gate, least=0.1),
        Inject(wide, narrow, shares, 2.0),
        Inject(wide, narrow, shares, accumulate=False),
        Convolution(wide, gate, taps, activation="silu", accumulate=True),
    ):
        assert error(backend, ending_in(op.out, *fills, op), [1, 3, 40]) < 1e-5, op


@pytest.mark.parametrize("sizes", [(75, 4, "silu"), (64, 3, "linear"), (5, 1, "linear"), (33, 20, "silu")])
def test_convolution(backend, sizes):
    assert error(backend, convolution(*sizes), [1, 1, 2, 40, 1, 17]) < 1e-5


@pytest.mark.parametrize("sizes", [(6, 20, 24, 2), (3, 64, 128, 1), (4, 1, 256, 4), (2, 80, 5, 1)])
def test_state_space(backend, sizes):
    assert error(backend, state_space(*sizes), [1, 1, 2, 40, 1, 17]) < 1e-4


@pytest.mark.parametrize("make", [convolution, state_space, ngrams])
def test_batches_threads_and_rewinds_change_no_bit_of_a_recurrence(backend, make):
    if make is ngrams and not backend.is_cpu:
        pytest.skip("a table of n-grams stays on the CPU")
    program, rng, position = make(), np.random.default_rng(0), 0
    wanted = run(backend, program, [1] * TOKENS, threads=1)
    with open_sequences(backend, program, Limits(TOKENS, 64, threads=3)) as engine:
        engine.forward(range(50, 90), 0)  # A slot that is used again starts from nothing.
        for count, kept in [(16, 0), (16, 1), (1, 0), (16, 16), (5, 2), (40, 24), (16, 0), (2, 1), (17, 1), (9, 9)] * 2:
            tokens = [*range(position, position + kept), *rng.integers(TOKENS, size=count - kept).tolist()]
            np.testing.assert_array_equal(engine.forward(tokens, position, count)[:kept], wanted[position:][:kept])
            position += kept


@pytest.mark.parametrize(("experts", "top_k", "groups", "used"), [(7, 3, 1, 1), (256, 8, 8, 4), (6, 2, 3, 1)])
def test_route(backend, experts, top_k, groups, used):
    rng, out = np.random.default_rng(experts), Buffer("out", experts)
    (source,), fills = inputs(rng, experts)
    op = Route(out, source, rng.standard_normal(experts, np.float32) * np.float32(0.3), top_k, groups, used)
    found = run(backend, program := ending_in(out, *fills, op), [1, 40])
    np.testing.assert_allclose(found, reference_logits(program, np.arange(41)), atol=1e-6 if backend.is_cpu else 1e-5)
    assert (np.isfinite(found).sum(axis=1) == top_k).all()


@pytest.mark.parametrize("format", [F32, Q8_0, MXFP6], ids=lambda format: format.name)
def test_project_heads(backend, format):
    rng, out = np.random.default_rng(0), Buffer("out", 3 * 48)
    (source,), fills = inputs(rng, 3 * 128)
    program = ending_in(out, *fills, ProjectHeads(out, source, random_weight(rng, format, 48, 128, 3)))
    assert error(backend, program, [1, 3, 40]) < tolerance(backend, format)


def test_a_network_without_a_gate(backend):
    rng, out = np.random.default_rng(0), Buffer("out", 75)
    (source,), fills = inputs(rng, 64)
    assert error(
        backend, ending_in(out, *fills, Gated(out, source, None, random_weight(rng, F32, 75, 64), "relu2")), [1, 40]
    ) < tolerance(backend, F32)


@pytest.mark.parametrize(("activation", "accumulate"), [("relu2", False), ("clamped", True), ("gelu", False)])
def test_experts_with_biases_and_other_activations(backend, activation, accumulate):
    rng = np.random.default_rng(0)
    (source, out, router), fills = inputs(rng, 64, 40, 5, size=4)
    gate, up, down = (random_weight(rng, F32, *shape, 5) for shape in ((48, 64), (48, 64), (40, 48)))
    biases = {
        f"{part}_bias": 3 * rng.standard_normal((5, rows), np.float32) for part, rows in (("up", 48), ("down", 40))
    }
    biases |= {} if activation == "relu2" else {"gate_bias": 3 * rng.standard_normal((5, 48), np.float32)}
    options = {"activation": activation, "accumulate": accumulate, **biases}
    op = Experts(out, source, router, None if activation == "relu2" else gate, up, down, 2, 0.7, **options)
    assert error(backend, ending_in(out, *fills, op), [1, 3, 40]) < tolerance(backend, F32)


@pytest.mark.parametrize("activation", ["linear", "relu2"])
@pytest.mark.parametrize("gate_width", [1, 300])
def test_a_gate_with_another_activation(backend, activation, gate_width):
    (source, gate), fills = inputs(np.random.default_rng(0), 300, gate_width)
    program = ending_in(source, *fills, Gate(source, source, gate, activation))
    np.testing.assert_allclose(run(backend, program, [1, 9]), reference_logits(program, np.arange(10)), rtol=1e-5)


def test_a_norm_in_groups_and_a_scale(backend):
    rng, out = np.random.default_rng(0), Buffer("out", 150)
    (source,), fills = inputs(rng, 150)
    norm = Norm(out, source, rng.standard_normal(75, np.float32), 1e-5, groups=3)
    assert error(backend, ending_in(out, *fills, norm, Scale(out, -0.3)), [1, 40]) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"sinks": np.float32([-30, 0, 3, 8])},
        {"sinks": np.float32([1, 2, 3, 4]), "window": 5},
        {"soft_cap": 1.5},
        {"temperature": 0.4, "temperature_period": 70},
        {"rope": replace(rope(5), magnitude=1.3)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_attention(backend, options):
    """The context spans two chunks, and ends with single tokens, whose chunks are shared among the threads."""
    *fills, op, _ = attention(530, 4, 2, 24, 5).ops
    assert error(backend, ending_in(op.out, *fills, replace(op, **options)), [1, 20, 506, 1, 2]) < 2e-3


@pytest.mark.parametrize(("cache_type", "allowed"), [("f16", 2e-3), ("q8_0", 0.03)])
@pytest.mark.parametrize(("size", "value_size"), [(576, 512), (512, 512), (80, 24)])
def test_wide_heads_and_fewer_values(backend, size, value_size, cache_type, allowed):
    (query, key, value), fills = inputs(np.random.default_rng(0), 6 * size, 2 * size, 2 * value_size, tokens=70)
    out = Buffer("out", 6 * value_size)
    op = Attention(out, query, key, value, 6, 2, size, size**-0.5, rope(8), cache_type=cache_type)
    assert error(backend, ending_in(out, *fills, op), [1, 66, 3]) < allowed


@pytest.mark.parametrize("window", [0, 9])
def test_a_borrowed_cache_gives_the_bits_of_an_own_one_and_takes_no_memory(backend, window):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((500, 48))
    (query, later, value), fills = inputs(rng, 96, 96, 48, tokens=500)
    (key, again), more = zip(given(keys), given(keys), strict=True)
    first = Attention(Buffer("first", 96), query, key, value, 4, 2, 24, 0.3, rope(12), window)
    second, limits = replace(first, out=Buffer("second", 96), query=later, key=again, soft_cap=9.0), Limits(500, 40)
    own, borrowed = (
        with_kv_cache(ending_in(op.out, *fills, *more, first, op), limits)
        for op in (second, replace(second, cache_of=first))
    )
    batches = [1, 19, *[40] * 12]
    np.testing.assert_array_equal(run(backend, borrowed, batches), run(backend, own, batches))
    assert 2 * borrowed.cache_bytes(500) == own.cache_bytes(500)


def borrowing(size=24, cache_type="f16"):
    """The second attention has options of its own, and runs only on the tokens whose results are wanted."""
    *fills, first, _ = attention(TOKENS, 6, 2, size, 8, window=40).ops
    first = replace(first, cache_type=cache_type)
    second = replace(first, out=Buffer("second", 6 * size), query=first.out, cache_of=first, soft_cap=2.0)
    return Program((*fills, first, KeepOutputs(first.out, (first.key, first.value)), second), (second.out,))


@pytest.mark.parametrize(
    ("size", "cache_type", "allowed"), [(24, "f16", 3e-3), (128, "q8_0", 0.04), (512, "q4_0", 0.7)]
)
def test_a_borrowed_cache_is_read_at_the_positions_of_the_wanted_tokens(backend, size, cache_type, allowed):
    program = borrowing(size, cache_type)
    wanted = reference_logits(program, np.arange(71))
    with open_sequences(backend, program, Limits(71, 48)) as sequences:
        for start, end, outputs in [(0, 20, 1), (20, 21, 1), (21, 69, 19), (69, 71, 1)]:
            found = sequences.forward(range(start, end), start, outputs)
            assert relative_error(found, wanted[end - outputs : end]) < allowed


@pytest.mark.parametrize("make", [convolution, state_space, borrowing])
def test_a_sequence_gets_the_same_bits_beside_others(backend, make):
    assert_same_bits_alone_and_together(backend, make())
