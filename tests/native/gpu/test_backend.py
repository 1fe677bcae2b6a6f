"""The loading, launching and copying code, on the stand-in for the driver."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.table import MXFP4, MXFP6
from mxtile.native.gpu import backend as backend_module
from mxtile.native.gpu import products, targets
from mxtile.native.gpu.backend import CudaBackend
from mxtile.native.gpu.driver import C
from mxtile.native.gpu.engine import KEPT_GRAPHS, GpuEngine
from mxtile.native.gpu.retiling import device_bytes
from mxtile.native.gpu.targets import SM_89, SM_90
from mxtile.native.program import Buffer, Embed, Limits
from tests.native.gpu.double import LAUNCH_FAILED, UNKNOWN, Double
from tests.native.programs import ending_in, given, relative_error, run, small_model
from tests.native.reference import reference_logits
from tests.native.weights import STORAGE_IDS, STORAGES, random_weight

LIMITS = Limits(context=16, batch=12)
VALUES = np.random.default_rng(0).standard_normal((16, 8), np.float32)


def lookup():
    buffer, fill = given(VALUES)
    return ending_in(buffer, fill)


def unchecked(double, program, limits=LIMITS):
    return closing(GpuEngine(double.backend().device, program, limits))


def holds_nothing(double):
    return not (double.allocations or double.pinned or double.owned)


@pytest.mark.parametrize(
    ("capability", "target"),
    [((8, 0), "sm_80"), ((8, 6), "sm_80"), ((8, 9), "sm_89"), ((9, 0), "sm_90"), ((12, 0), "sm_89")],
)
def test_a_card_gets_the_newest_target_that_it_runs(capability, target):
    assert Double(capability=capability).backend().device.target.name == target


@pytest.mark.parametrize(
    ("capability", "passed_on", "automatic"),
    [((8, 9), "a card", True), ((8, 9), None, False), ((12, 0), "a card", False)],
)
def test_auto_takes_only_a_capability_that_has_passed_on_hardware(monkeypatch, capability, passed_on, automatic):
    monkeypatch.setattr(targets, "TARGETS", (replace(SM_89, passed_on=passed_on),))
    backend = Double(capability=capability).backend()
    assert backend.obstacle() is None
    assert backend.is_automatic() == automatic


def test_obstacles_are_named(monkeypatch):
    no_device = Double()
    no_device.failing["cuInit"] = 100
    monkeypatch.setattr(backend_module, "DRIVER_LIBRARY", "libabsent.so")
    for backend, cause in [
        (CudaBackend(), "no NVIDIA driver"),
        (Double(capability=(7, 5)).backend(), "is sm_75, and the kernels need sm_80"),
        (Double(version=11080).backend(), "for CUDA 11"),
        (no_device.backend(), "cuInit failed with CUDA_ERROR_100"),
    ]:
        assert cause in backend.obstacle()
        assert not backend.is_automatic()


def test_too_little_memory_is_reported_before_anything_is_taken():
    double = Double(memory=50_000_000)
    sizes = r"needs 10\d MB .*weights 0 MB, KV cache 102 MB.* 50 MB of 50 MB free. Try a shorter context"
    with pytest.raises(MxtileError, match=sizes):
        unchecked(double, small_model(MXFP6), Limits(100_000, 4))
    assert "cuMemAlloc_v2" not in double.calls


@pytest.mark.parametrize(("format", "layout"), STORAGES, ids=STORAGE_IDS)
@pytest.mark.parametrize(("experts", "rows"), [(1, 275), (3, 96)])
def test_every_layout_reaches_the_gpu_as_the_first(format, layout, experts, rows):
    weight, first = (random_weight(np.random.default_rng(0), format, rows, 128, experts, at) for at in (layout, None))
    assert np.array_equal(device_bytes(weight), first.data[first.layout.header_bytes :])
    assert np.shares_memory(device_bytes(first), first.data)


def test_a_failure_of_any_call_is_reported_and_leaves_nothing_behind():
    def use(double):
        with unchecked(double, lookup()) as engine:
            engine.forward([1], 0)
            return list(double.calls)

    for function in set(use(Double())):
        double = Double()
        double.failing[function] = UNKNOWN
        with pytest.raises(MxtileError, match=f"{function} failed with status {UNKNOWN}"):
            use(double)
        assert holds_nothing(double) or function == "cuGraphDestroy"


def test_memory_that_another_process_takes_first():
    double = Double()
    double.failing["cuMemAlloc_v2"] = C.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(MxtileError, match="GPU is out of memory"):
        unchecked(double, lookup())


@pytest.mark.parametrize(("version", "overlaps"), [(12020, False), (12030, True)])
def test_a_decoding_step_is_one_graph_of_two_kernels_to_a_layer(version, overlaps):
    double = Double(SM_90, version=version)
    with unchecked(double, small_model(MXFP6)) as engine:
        engine.forward([1], 0)
        double.calls.clear()
        engine.forward([2], 1)
        assert double.calls == ["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"]
    kernels = ["multiply_one", *["attend_one", "multiply_one"] * 2]
    assert double.launched == [("embed", False), *((kernel, overlaps) for kernel in kernels)]


def test_graphs_are_bounded_and_the_logits_outlive_the_engine():
    double = Double()
    with unchecked(double, lookup()) as engine:
        for count, outputs in [(3, 1), (2, 0), *((count, 2) for count in range(2, 13)), (3, 1), (12, 12)]:
            logits = engine.forward(range(count), 0, outputs)
            assert np.array_equal(logits, VALUES[count - outputs : count])
            assert len(double.owned) <= KEPT_GRAPHS + 1
    assert holds_nothing(double)
    assert np.array_equal(logits, VALUES[:12])
    with pytest.raises(ValueError, match="closed"):
        engine.forward([1], 0)


def test_a_kernel_that_leaves_its_buffer_is_reported(monkeypatch):
    table, out = random_weight(np.random.default_rng(0), MXFP6, 16, 64), Buffer("out", 64)
    monkeypatch.setattr(Limits, "check", lambda *call: None)
    report = rf"CUDA_ERROR_{LAUNCH_FAILED} \(embed: an access out of bounds"
    with unchecked(Double(), ending_in(out, Embed(out, table))) as engine, pytest.raises(MxtileError, match=report):
        engine.forward([16], 0)


def test_the_self_check_runs_once():
    double, program = Double(), small_model(MXFP6)
    backend = double.backend()
    assert relative_error(run(backend, program, [2]), reference_logits(program, np.arange(2))) < 0.02
    assert ("attend_one", True) in double.launched
    double.launched.clear()
    backend.open(program, LIMITS).close()
    assert not double.launched


def test_the_self_check_refuses_kernels_that_compute_something_else(monkeypatch):
    monkeypatch.setattr(products, "product_module", lambda format: targets.product_module(MXFP4))
    double = Double()
    with pytest.raises(MxtileError, match="sm_90 kernels for mxfp6 differ from the CPU's"):
        double.backend().open(small_model(MXFP6), LIMITS)
    assert holds_nothing(double)
