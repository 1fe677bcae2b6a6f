"""Every op, and whole small models, on each back end against the float64 reference."""

import numpy as np
import pytest

from mxtile.formats.quant.table import BF16, F32, FORMATS, MXFP6, NVFP4
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.ops import Copy, Experts, Gate, Gated, Norm, Project, Target
from mxtile.system.errors import MxtileError
from tests.native.programs import (
    attention,
    delta_net,
    ending_in,
    given,
    open_sequences,
    relative_error,
    run,
    small_model,
    tolerance,
)
from tests.native.reference import reference_logits
from tests.native.weights import random_weight

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def error(backend, program, batches):
    return relative_error(run(backend, program, batches), reference_logits(program, np.arange(sum(batches))))


@pytest.mark.parametrize(("width", "span"), [(64, 64), (2048, 2048), (75, 75), (96, 24)])
def test_norm(backend, width, span):
    rng = np.random.default_rng(width)
    source, fill = given(rng.standard_normal((41, width)) * 10.0 ** rng.integers(-4, 4, (41, 1)))
    out = Buffer("out", width)
    program = ending_in(out, fill, Norm(out, source, rng.standard_normal(span, np.float32), 1e-5))
    assert error(backend, program, [1, 40]) < 1e-5


def test_norm_that_accumulates(backend):
    rng = np.random.default_rng(0)
    (source, out), fills = zip(*(given(rng.standard_normal((21, 75))) for _ in range(2)), strict=True)
    program = ending_in(out, *fills, Norm(out, source, rng.standard_normal(25, np.float32), 1e-5, accumulate=True))
    assert error(backend, program, [1, 20]) < 1e-5


@pytest.mark.parametrize(("activation", "gates"), [("silu", 75), ("gelu", 75), ("sigmoid", 75), ("sigmoid", 1)])
def test_gate(backend, activation, gates):
    rng, out = np.random.default_rng(0), Buffer("out", 75)
    sizes = np.geomspace(0.01, 1e15 if gates > 1 else 5, 41)[:, None]
    inputs, fills = zip(
        given(rng.standard_normal((41, 75))), given(rng.standard_normal((41, gates)) * sizes), strict=True
    )
    assert error(backend, ending_in(out, *fills, Gate(out, *inputs, activation)), [1, 40]) < 1e-5


@pytest.mark.parametrize(
    ("out", "source", "start", "runs"), [(15, 36, 7, 3), (36, 15, 4, 3), (5, 9, 0, 1), (9, 5, 4, 1)]
)
def test_copy(backend, out, source, start, runs):
    rng = np.random.default_rng(0)
    (out, source), fills = zip(*(given(rng.standard_normal((21, width))) for width in (out, source)), strict=True)
    assert error(backend, ending_in(out, *fills, Copy(out, source, start, runs)), [1, 20]) == 0


def test_gated_by_gelu(backend):
    rng, out = np.random.default_rng(1), Buffer("out", 43)
    source, fill = given(rng.standard_normal((25, 64)) * np.geomspace(0.1, 100, 25)[:, None])
    op = Gated(out, source, *(random_weight(rng, F32, 43, 64) for _ in range(2)), "gelu")
    assert error(backend, ending_in(out, fill, op), [1, 3, 21]) < 2 * tolerance(backend, F32)


@pytest.mark.parametrize(
    ("key_heads", "value_heads", "key_size", "value_size", "span"),
    [(2, 4, 128, 128, 4), (2, 6, 24, 40, 4), (3, 3, 5, 3, 1), (1, 2, 256, 17, 21)],
)
def test_delta_net(backend, key_heads, value_heads, key_size, value_size, span):
    batches = [1, 1, 2, 45, 1, 16, 17, 5, 1]
    program = delta_net(sum(batches), key_heads, value_heads, key_size, value_size, span)
    assert error(backend, program, batches) < 2e-5


@pytest.mark.parametrize("looked_at", range(3))
def test_projection_to_mixed_formats_with_bias_scale_and_residual(backend, looked_at):
    rng = np.random.default_rng(0)
    source, fill = given(rng.standard_normal((25, 128)))
    outs, fills = zip(*(given(rng.standard_normal((25, rows))) for rows in (40, 16, 27)), strict=True)
    targets = tuple(
        Target(out, random_weight(rng, format, out.width, 128), rng.standard_normal(out.width, np.float32))
        for out, format in zip(outs, (MXFP6, NVFP4, BF16), strict=True)
    )
    program = ending_in(outs[looked_at], fill, *fills, Project(source, targets, 0.7, accumulate=True))
    assert error(backend, program, [1, 3, 21]) < tolerance(backend, targets[looked_at].weight.format)


@pytest.mark.parametrize(("gate", "up"), [(MXFP6, MXFP6), (NVFP4, MXFP6), (F32, BF16)], ids=lambda f: f.name)
def test_gated(backend, gate, up):
    rng = np.random.default_rng(1)
    source, fill = given(rng.standard_normal((25, 128)) * np.geomspace(0.1, 100, 25)[:, None])
    out = Buffer("out", 203)
    op = Gated(out, source, random_weight(rng, gate, 203, 128), random_weight(rng, up, 203, 128))
    assert error(backend, ending_in(out, fill, op), [1, 3, 21]) < tolerance(backend, gate) + tolerance(backend, up)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "interleaved", "window"),
    [
        (2, 2, 64, 32, True, 0),
        (4, 2, 128, 64, False, 0),
        (9, 3, 64, 32, True, 70),
        (8, 1, 24, 4, False, 5),
        (5, 1, 10, 5, True, 0),
        (2, 1, 256, 0, True, 0),
    ],
)
def test_attention(backend, heads, kv_heads, size, pairs, interleaved, window):
    batches = [1, 1, 2, 59, 1, 1, 70, 5, 1]
    program = attention(sum(batches), heads, kv_heads, size, pairs, interleaved, window)
    assert error(backend, program, batches) < 3e-3  # A key may round to the neighbouring F16.


@every_format
@pytest.mark.parametrize(("experts", "top_k"), [(5, 2), (40, 8)])
def test_experts(backend, format, experts, top_k):
    rng = np.random.default_rng(experts)
    logits = rng.standard_normal((45, experts)).round(1)  # with ties
    logits[:, 1] = -30  # and an expert that nobody chooses
    made = [given(values) for values in (rng.standard_normal((45, 80)) / 100, rng.standard_normal((45, 128)), logits)]
    (out, source, router), fills = zip(*made, strict=True)
    weights = [random_weight(rng, format, *shape, experts) for shape in ((64, 128), (64, 128), (80, 64))]
    program = ending_in(out, *fills, Experts(out, source, router, *weights, top_k, 0.3))
    assert error(backend, program, [1, 4, 40]) < 3 * tolerance(backend, format)


@every_format
@pytest.mark.parametrize("experts", [0, 3])
def test_whole_model(backend, format, experts):
    assert error(backend, small_model(format, experts), [30, 1, 1, 5, 40]) < 2e-3 + 4 * tolerance(backend, format)


def test_outputs_are_the_last_tokens_and_the_cache_rewinds(backend):
    program = small_model(F32)
    wanted, limit = reference_logits(program, np.arange(30)), 2e-3 + 4 * tolerance(backend, F32)
    with open_sequences(backend, program, Limits(context=64, batch=32, threads=2)) as engine:
        assert engine.forward(range(20), 0, outputs=0).shape == (0, 101)
        engine.forward([99] * 25, 20)
        assert relative_error(engine.forward(range(20, 29), 20, outputs=3), wanted[26:29]) < limit
        assert relative_error(engine.forward([29], 29), wanted[29:]) < limit


def test_a_call_that_would_leave_a_buffer_is_refused(backend):
    with open_sequences(backend, small_model(F32), Limits(context=8, batch=4)) as engine:
        for tokens in ([101], [-1]):
            with pytest.raises(MxtileError, match="vocabulary of 101"):
                engine.forward(tokens, 0)
        with pytest.raises(MxtileError, match="context of 8"):
            engine.forward([1, 2], 7)
        with pytest.raises(ValueError, match="at most 4"):
            engine.forward([1] * 5, 0)
