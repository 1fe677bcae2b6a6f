"""Activations rounded to FP8 and FP4, against ml_dtypes."""

import numpy as np
import pytest

from mxtile.formats.quant.table import FORMATS
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.ops import Embed, Experts, KeepOutputs, Project, Target
from mxtile.native.program import Program
from tests.native.programs import open_sequences
from tests.native.reference import silu
from tests.native.roundings import narrowed, with_limits
from tests.native.weights import exact_values, plain_weight, random_weight


def run(cpu, x, ops, source, out, activation_dtype):
    program = Program((Embed(source, plain_weight(x)), *ops, KeepOutputs(out)), (out,), activation_dtype)
    with open_sequences(cpu, program, Limits(len(x), len(x), 2)) as engine:
        return engine.forward(range(len(x)), 0, len(x)).copy()


@pytest.mark.parametrize("limits", [None, [2.1], [9000]], ids=["uncalibrated", "clipping", "subnormal"])
@pytest.mark.parametrize("activation_dtype", ["fp8", "fp4"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp6", "q8_0"])
def test_a_product_reads_rounded_inputs(cpu, format, activation_dtype, limits):
    rng, source, out = np.random.default_rng(0), Buffer("x", 128), Buffer("y", 48)
    x, weight = (
        rng.standard_normal((20, 128), np.float32),
        with_limits(random_weight(rng, FORMATS[format], 48, 128), limits),
    )
    x[3, :16] = 0
    found = run(cpu, x, [Project(source, (Target(out, weight),))], source, out, activation_dtype)
    np.testing.assert_allclose(found, narrowed(x, weight, 0, activation_dtype) @ exact_values(weight)[0].T, atol=2e-4)


@pytest.mark.parametrize("activation_dtype", ["fp8", "fp4"])
def test_each_expert_and_matrix_has_its_own_scale(cpu, activation_dtype):
    rng, source, router, out = np.random.default_rng(1), Buffer("x", 64), Buffer("router", 3), Buffer("y", 64)
    x, routes = rng.standard_normal((9, 64), np.float32), rng.standard_normal((3, 64), np.float32)
    limits = [1.1, 3.3, 0.7], [5.1, 0.9, 2.3], [0.31, 0.9, 4.1]
    gate, up, down = (with_limits(random_weight(rng, FORMATS["nvfp4"], 64, 64, 3), own) for own in limits)
    ops = Project(source, (Target(router, plain_weight(routes)),)), Experts(out, source, router, gate, up, down, 1)
    found = run(cpu, x, ops, source, out, activation_dtype)
    for row, expert, result in zip(x[:, None], (x @ routes.T).argmax(axis=1), found, strict=True):

        def product(weight, rows, expert=expert):
            return narrowed(rows, weight, expert, activation_dtype) @ exact_values(weight)[expert].T

        np.testing.assert_allclose(result, product(down, silu(product(gate, row)) * product(up, row))[0], atol=1e-4)
