"""Experts on the host, of which a GPU takes the hottest, or all in a long prompt."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6, NVFP4, Q8_0, WRITTEN_FORMATS
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.gpu import uploads
from mxtile.native.gpu.hot_experts import ABSENT, HotExperts
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.retiling import device_bytes
from mxtile.native.gpu.shared_experts import SharedExperts
from mxtile.native.gpu.targets import GFX1201, SM_90
from mxtile.native.ops import Experts
from mxtile.native.sequences import Sequences
from mxtile.native.split_engine import SplitEngine
from mxtile.system.errors import MxtileError
from tests.native.gpu.backends import backend_fixture
from tests.native.gpu.double import UNKNOWN, CudaDouble, double_for
from tests.native.programs import ending_in, given, relative_error
from tests.native.reference import reference_logits
from tests.native.weights import random_weight

backend = backend_fixture(quick=[SM_90], in_ci=[GFX1201])
CPU, EXPERTS, TOP_K, TOKENS = select_backend("scalar"), 8, 3, 110
FAVOURED = [5, 6, 7]


def mixture(formats=(MXFP6, Q8_0, NVFP4)):
    """A layer for each format. Its routers are given, so rounding reroutes nothing, and favour the last experts."""
    rng = np.random.default_rng(0)
    (out, fill), (source, fill_source) = (given(size * rng.standard_normal((TOKENS, 64))) for size in (0.01, 1))
    ops = [fill, fill_source]
    for format in formats:
        router, fill = given(rng.standard_normal((TOKENS, EXPERTS)) + 2 * np.isin(range(EXPERTS), FAVOURED))
        weights = (random_weight(rng, format, 64, 64, EXPERTS, format.layouts[-1]) for _ in range(3))
        ops += [fill, Experts(out, source, router, *weights, TOP_K, 0.7)]
    return ending_in(out, *ops)


def results(gpu, program, batches, slots, has_beds=False):
    """Every token's, and the engine that did the experts."""
    shared = SharedExperts(gpu, CPU, slots, 0, has_beds)
    engine = SplitEngine([program], lambda op: shared if isinstance(op, Experts) else CPU, Limits(TOKENS, 48))
    with closing(Sequences(engine, program)) as sequences:
        starts = np.cumsum([0, *batches]).tolist()
        parts = [sequences.forward(range(at, at + n), at, n).copy() for at, n in zip(starts, batches, strict=False)]
    return np.concatenate(parts), engine._engines[shared]


@pytest.mark.parametrize(("slots", "least_hits"), [(1, 0.2), (3, 0.55), (EXPERTS, 1)])
def test_the_sum_is_the_same_whichever_experts_the_gpu_has(backend, slots, least_hits):
    program, batches = mixture(), [5, *[1] * 12, 2, 17, 1]
    found, engine = results(backend, program, batches, slots)
    assert relative_error(found, reference_logits(program, np.arange(sum(batches)))) < 0.012
    assert least_hits <= engine.hits / engine.choices <= slots / TOP_K
    assert np.array_equal(found, results(backend, program, batches, slots)[0])


@pytest.mark.parametrize("accumulate", [False, True])
def test_an_experts_biases_go_with_it(backend, accumulate):
    *fills, op, _ = mixture([MXFP6]).ops
    gate, up, down = np.random.default_rng(0).standard_normal((3, EXPERTS, 64), np.float32)
    own = {"gate_bias": gate, "activation": "clamped"} if accumulate else {"gate": None, "activation": "relu2"}
    program = ending_in(op.out, *fills, replace(op, up_bias=up, down_bias=down, accumulate=accumulate, **own))
    batches = [5, *[1] * 9, 48, 2]
    found, engine = results(backend, program, batches, slots=2, has_beds=True)
    assert relative_error(found, reference_logits(program, np.arange(sum(batches)))) < 0.012
    assert 0.3 < engine.hits / engine.choices < 1 and ABSENT in engine._order[0].hot.slots[:2]


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("slots", [0, 2])
def test_a_long_prompt_runs_on_the_gpu_a_layer_at_a_time(backend, layers, slots):
    program, batches = mixture((MXFP6, Q8_0, NVFP4)[:layers]), [48, 1, 45, 3]
    found, engine = results(backend, program, batches, slots, has_beds=True)
    assert relative_error(found, reference_logits(program, np.arange(sum(batches)))) < 0.012
    assert engine.choices == (1 + 3) * TOP_K * layers


@pytest.mark.oracle
@pytest.mark.parametrize("target", [SM_90, GFX1201], ids=lambda target: target.name)
@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q5_0"])
@pytest.mark.parametrize("layout", [0, 1], ids=["ggml", "cpu"])
def test_the_gpu_reorders_a_stock_type_as_the_host_would(monkeypatch, target, name, layout):
    monkeypatch.setattr(uploads, "LANDING_BYTES", 20_000)
    double, rng, format = double_for(target), np.random.default_rng(0), WRITTEN_FORMATS[name]
    weight = random_weight(rng, format, 48, 512, 3)
    if layout:
        weight = replace(weight, layout=format.layouts[1], data=format.layouts[1].interleave(weight.data, 3 * 48, 512))
    (device := double.backend().device).enter()
    with ExitStack() as cleanup:
        uploader = uploads.Uploader(memory := Memory(device, {}), [(weight, format)])
        region = memory.state(1, weight.data.size)
        memory.allocate(cleanup)
        uploader.start(cleanup)
        uploader.submit([(region.address, weight, format)]).result()
        assert np.array_equal(region.read(0), np.concatenate(list(device_bytes(target, weight, format))))
    assert len(double.launched) > 2


def test_a_failed_upload_is_reported_and_leaves_nothing_behind():
    class Failing(CudaDouble):
        def create_stream(self, stream, flags):
            super().create_stream(stream, flags)
            if sum(queue == [] for queue in self.owned.values()) > 1:
                self.failing["cuMemcpyHtoDAsync_v2"] = UNKNOWN

    with pytest.raises(MxtileError, match="cuMemcpyHtoDAsync_v2 failed"):
        results((double := Failing()).backend(), mixture(), [48], 0, has_beds=True)
    assert not (double.allocations or double.pinned or double.owned)


def settled(hot, chosen):
    swaps = 0
    for row in chosen:
        hot.count(row[None])
        if swap := hot.evict():
            hot.fill(*swap)
            swaps += 1
    return set(np.flatnonzero(hot.slots != ABSENT)), swaps


def test_the_slots_follow_the_favourites_and_an_even_use_leaves_them_alone():
    rng, hot = np.random.default_rng(0), HotExperts(64, 4)

    def choices(favourites):
        return np.argsort(-(rng.gumbel(size=(1500, 64)) + 3 * np.isin(range(64), favourites)), axis=1)[:, :4]

    for favourites in ({9, 20, 40, 63}, {1, 20, 33, 34}):
        assert settled(hot, choices(list(favourites)))[0] == favourites
    settled(hot, choices([]))
    assert settled(hot, choices([]))[1] < 30
