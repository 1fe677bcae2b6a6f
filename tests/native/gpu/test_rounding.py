"""Each type of activations. With the reference rounded in the same way, only the order of the sums differs."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import FORMATS, MXFP6, NVFP4
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.modules import FORMATS_BY_ACTIVATIONS
from mxtile.native.gpu.targets import FP8_FORMATS, GFX1100, GFX1151_IN_PLACE, GFX1201, SM_89, SM_120A, TARGETS
from mxtile.native.operands import Buffer
from mxtile.native.ops import Experts, Gated, Norm, Project, Target
from mxtile.system.errors import MxtileError
from tests.native.gpu.backends import backend_fixture
from tests.native.gpu.matched import matched_logits
from tests.native.programs import ending_in, given, run
from tests.native.roundings import with_limits
from tests.native.weights import random_weight

backend = backend_fixture(in_ci=[SM_89, SM_120A, GFX1100, GFX1151_IN_PLACE, GFX1201])

PRODUCTS = [(kind, name) for kind, names in FORMATS_BY_ACTIVATIONS.items() for name in names if name in FP8_FORMATS]
SUMS_ONLY, TIPPED_SHARE = 1e-4, 0.05
"""The first is 1/20 of the error of BF16. In a few tokens, a last bit may tip a rounding."""


def require_products(backend, activations):
    if activations and activations not in (target := backend.device.target).activations:
        pytest.skip(f"{target.name} has no {activations} products")


def assert_matched(backend, program, activations, batches):
    require_products(backend, activations)
    target, program = backend.device.target, replace(program, activation_dtype=activations)
    found, wanted = run(backend, program, batches), matched_logits(target, program, range(sum(batches)), batches)
    errors = np.linalg.norm(found - wanted, axis=1) / np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)
    alone = errors[np.repeat(batches, batches) == 1]
    assert np.quantile(errors, 1 - TIPPED_SHARE) < SUMS_ONLY and (not alone.size or np.median(alone) < SUMS_ONLY)
    assert errors.max() < (0.1 if activations == "fp4" else 0.03)


def projection(rng, weights, tokens):
    """Tokens of very different sizes, one of them zero and one with a block of zeros."""
    values = rng.standard_normal((tokens, weights[0].columns)) * 10.0 ** rng.uniform(-2, 0.5, (tokens, 1))
    values[-1] = values[-2, :32] = 0
    source, fill = given(values)
    targets = tuple(Target(Buffer("out", weight.rows), weight) for weight in weights)
    return ending_in(targets[-1].out, fill, Project(source, targets))


@pytest.mark.parametrize(("activations", "format"), PRODUCTS)
def test_a_product_without_calibration(backend, activations, format):
    rng, batches = np.random.default_rng(0), [1, 1, 1, 5, 17, 140]
    weight = random_weight(rng, FORMATS[format], 40, 320)
    assert_matched(backend, projection(rng, [weight], sum(batches)), activations, batches)


@pytest.mark.parametrize("limit", [2.1, 9000], ids=["clipping", "subnormal"])
@pytest.mark.parametrize(
    ("activations", "format"),
    [("fp8", MXFP6), ("fp8", NVFP4), ("fp4", NVFP4), ("fp4", MXFP6)],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_matrix_takes_its_own_input_scale(backend, activations, format, limit):
    rng = np.random.default_rng(1)
    weights = [with_limits(random_weight(rng, format, 24, 128), [own]) for own in (0.7, limit)]
    assert_matched(backend, projection(rng, weights, 41), activations, [1, 40])


@pytest.mark.parametrize("shared", [True, False], ids=["paired", "apart"])
@pytest.mark.parametrize("activations", ["int8", "fp8", "fp4"])
def test_each_expert_takes_its_own_scales(backend, activations, shared):
    """The last expert is one that calibration never reached."""
    rng, batches = np.random.default_rng(2), [1, 1, 1, 60]
    made = [given(rng.standard_normal((sum(batches), width)) * size) for width, size in ((48, 0.01), (128, 1), (3, 1))]
    (out, source, router), fills = zip(*made, strict=True)
    limits = [1.1, 3.3, 2688], [1.1, 3.3, 2688] if shared else [5.1, 0.9, 2688], [0.31, 4.1, 2688]
    shapes = (64, 128), (64, 128), (48, 64)
    weights = [
        with_limits(random_weight(rng, NVFP4, *shape, 3), own) for shape, own in zip(shapes, limits, strict=True)
    ]
    assert_matched(backend, ending_in(out, *fills, Experts(out, source, router, *weights, 2)), activations, batches)


@pytest.mark.parametrize("limits", [None, [3.0]], ids=["uncalibrated", "calibrated"])
@pytest.mark.parametrize("activations", ["int8", "fp8", "fp4"])
def test_a_norm_comes_before_the_rounding(backend, activations, limits):
    rng, normed, out = np.random.default_rng(3), Buffer("normed", 192), Buffer("out", 40)
    source, fill = given(30 * rng.standard_normal((41, 192)))
    norm = Norm(normed, source, rng.uniform(0.5, 1.5, 192).astype(np.float32), 1e-5)
    gated = Gated(out, normed, *(with_limits(random_weight(rng, NVFP4, 40, 192), limits) for _ in range(2)))
    # One token is rounded before the norm's factor. That changes nothing in INT8, which only AMD decodes with.
    is_scaled = backend.device.target.rdna and activations == "int8"
    assert_matched(backend, ending_in(out, fill, norm, gated), activations, [1, 40] if is_scaled else [40])


@pytest.mark.parametrize(("activations", "format"), PRODUCTS)
def test_a_nan_reaches_its_own_token_and_no_other(backend, activations, format):
    require_products(backend, activations)
    rng, out = np.random.default_rng(4), Buffer("out", 16)
    values = rng.standard_normal((22, 128))
    values[[0, 7], 70] = np.nan
    source, fill = given(values)
    weight = with_limits(random_weight(rng, FORMATS[format], 16, 128), [4.0])
    program = replace(ending_in(out, fill, Project(source, (Target(out, weight),))), activation_dtype=activations)
    assert np.flatnonzero(np.isnan(run(backend, program, [1, 1, 20])).any(axis=1)).tolist() == [0, 7]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_default_is_bf16(target):
    """INT8 adds up to 0.003 of divergence on small models, and FP8 five times that."""
    arithmetic = Arithmetic(target)
    assert {kind for name in FP8_FORMATS for kind in (arithmetic.of_one(name), arithmetic.of_batch(name, True))} == {
        "bf16"
    }


@pytest.mark.parametrize(
    ("target", "chosen", "format", "kinds"),
    [
        (SM_120A, "fp8", "mxfp6", ("bf16", "bf16", "fp8")),
        (SM_120A, "fp4", "nvfp4", ("bf16", "bf16", "fp4")),
        (SM_120A, "fp4", "mxfp8", ("bf16", "bf16", "fp8")),
        (SM_120A, "fp4", "q8_0", ("bf16", "bf16", "bf16")),
        (SM_89, "int8", "mxfp6", ("bf16", "bf16", "int8")),
        (SM_89, "int8", "mxfp8", ("bf16", "bf16", "bf16")),
        (GFX1100, "int8", "nvfp4", ("int8", "bf16", "int8")),
        (GFX1201, "fp8", "mxfp6", ("bf16", "bf16", "fp8")),
    ],
)
def test_the_types_for_one_token_a_few_and_many(target, chosen, format, kinds):
    arithmetic = Arithmetic(target, chosen)
    assert (arithmetic.of_one(format), arithmetic.of_batch(format, False), arithmetic.of_batch(format, True)) == kinds


def test_a_type_that_the_target_lacks_is_refused():
    with pytest.raises(
        MxtileError, match="sm_89 has no products with FP8 activations: only sm_120a, sm_121a, gfx1200, gfx1201"
    ):
        Arithmetic(SM_89, "fp8")
