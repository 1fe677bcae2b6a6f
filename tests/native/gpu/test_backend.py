"""The loading, launching and copying code, on the stand-ins for the vendors' libraries."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.native.engine import Limits
from mxtile.native.gpu import retiling
from mxtile.native.gpu.backend import CudaBackend, HipBackend
from mxtile.native.gpu.drivers.driver import OUT_OF_MEMORY, ffi
from mxtile.native.gpu.engine import KEPT_BATCHES, GpuEngine
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.products import Matrix
from mxtile.native.gpu.retiling import device_bytes, device_size
from mxtile.native.gpu.targets import GFX1100, GFX1201, SM_90, TARGETS
from mxtile.native.sequences import Sequences
from mxtile.system.errors import MxtileError
from tests.native.gpu.backends import UNLIKE
from tests.native.gpu.double import LAUNCH_FAILED, UNKNOWN, CudaDouble, HipDouble, double_for
from tests.native.programs import ending_in, given, relative_error, run, small_model
from tests.native.reference import reference_logits
from tests.native.weights import STORAGE_IDS, STORAGES, random_weight

vendors = pytest.mark.parametrize(
    "vendor", [CudaDouble, pytest.param(HipDouble, marks=pytest.mark.oracle)], ids=["cuda", "hip"]
)

LIMITS = Limits(context=16, batch=12)
VALUES = np.random.default_rng(0).standard_normal((16, 8), np.float32)


def lookup():
    buffer, fill = given(VALUES)
    return ending_in(buffer, fill)


def unchecked(double, program, limits=LIMITS):
    return closing(Sequences(GpuEngine(double.backend().device, [program], limits), program))


def holds_nothing(double):
    return not (double.allocations or double.pinned or double.owned)


@pytest.mark.parametrize(
    ("capability", "target"),
    [
        ((8, 0), "sm_80"),
        ((8, 6), "sm_80"),
        ((8, 9), "sm_89"),
        ((9, 0), "sm_90"),
        ((10, 0), "sm_100"),
        ((10, 3), "sm_100"),
        ((12, 0), "sm_120a"),
        ((12, 1), "sm_121a"),
        ((13, 0), "sm_100"),
    ],
)
def test_a_card_gets_the_newest_target_that_it_runs(capability, target):
    assert CudaDouble(capability=capability).backend().device.target.name == target


def test_a_processors_own_graphics_is_passed_over():
    double = HipDouble(cards=["gfx1036", "gfx1151", "gfx1100:xnack-"])
    with unchecked(double, lookup()) as engine:
        assert np.array_equal(engine.forward([3], 0), VALUES[3:4])


@pytest.mark.full
@pytest.mark.parametrize("target", [one for one in TARGETS if one not in UNLIKE], ids=lambda target: target.name)
def test_a_target_that_is_like_another_runs_a_model(target):
    backend, program = double_for(target).backend(target), small_model(MXFP6, experts=3)
    assert backend.target_name == target.name
    assert relative_error(run(backend, program, [20, 1, 3]), reference_logits(program, np.arange(24))) < 0.02


def test_obstacles_are_named(monkeypatch):
    no_card, no_amd_card, old = CudaDouble(), HipDouble(), HipDouble().backend()
    no_card.failing["cuInit"] = no_amd_card.failing["hipGetDeviceCount"] = 100
    del old._library.hipGetDevicePropertiesR0600
    for vendor in (CudaBackend, HipBackend):
        monkeypatch.setattr(vendor, "libraries", ("libabsent.so",))
    for backend, cause in [
        (CudaBackend(), "no NVIDIA driver"),
        (CudaDouble(capability=(7, 5)).backend(), "is sm_75, and the kernels need sm_80"),
        (CudaDouble(version=11080).backend(), "for CUDA 11"),
        (no_card.backend(), "cuInit failed with ERROR_100"),
        (HipBackend(), "no HIP runtime"),
        (HipDouble(cards=[]).backend(), "there is no AMD GPU"),
        (HipDouble(cards=["gfx90a:xnack-"]).backend(), "is gfx90a, and the kernels need one of gfx1100, gfx1101"),
        (CudaDouble(cards=0).backend(), "there is no NVIDIA GPU"),
        (no_amd_card.backend(), "hipGetDeviceCount failed with ERROR_100"),
        (HipDouble(version=60032831).backend(), "the HIP runtime is 6.0, and 6.1 or later is needed"),
        (old, "HIP runtime is too old"),
    ]:
        assert cause in backend.obstacle()
        assert not backend.automatic()


@vendors
def test_too_little_memory_is_reported_before_anything_is_taken(vendor):
    double = vendor(memory=50_000_000)
    sizes = r"needs 10\d MB .*weights 0 MB, KV cache 102 MB.* 50 MB of 50 MB free. Try a shorter context"
    with pytest.raises(MxtileError, match=sizes):
        unchecked(double, small_model(MXFP6), Limits(100_000, 4))
    assert double.driver.symbols["allocate"] not in double.calls


@pytest.mark.parametrize(("format", "layout"), STORAGES, ids=STORAGE_IDS)
@pytest.mark.parametrize(("experts", "rows"), [(1, 275), (3, 96)])
def test_every_layout_reaches_the_gpu_as_the_first(monkeypatch, format, layout, experts, rows):
    monkeypatch.setattr(retiling, "SLICE_WEIGHTS", 64 * 128)

    def uploaded(target, weight):
        return np.concatenate(list(device_bytes(target, weight, format)))

    weight, first = (random_weight(np.random.default_rng(0), format, rows, 128, experts, at) for at in (layout, None))
    assert np.shares_memory(next(device_bytes(SM_90, first, format)), first.data) == (first.layout.name == "tile")
    for target in (SM_90, GFX1100):
        assert np.array_equal(uploaded(target, weight), uploaded(target, first))
        assert uploaded(target, weight).size == device_size(target, weight, format)


@vendors
def test_a_failure_of_any_call_is_reported_and_leaves_nothing_behind(vendor):
    def use(double):
        with unchecked(double, lookup()) as engine:
            engine.forward([1], 0)
            return list(double.calls)

    for function in set(use(vendor())):
        double = vendor()
        double.failing[function] = UNKNOWN
        with pytest.raises(MxtileError, match=f"{function} failed with status {UNKNOWN}"):
            use(double)
        assert holds_nothing(double) or function.endswith("GraphDestroy")


@pytest.mark.parametrize("size", [1, 1000, 1001, 2999])
def test_amd_copies_in_pieces_through_pinned_memory_for_several_threads_at_once(monkeypatch, size):
    """The stand-in refuses a copy from or to any other memory."""
    monkeypatch.setattr("mxtile.native.gpu.drivers.hip.STAGING_BYTES", 1000)
    device = HipDouble().backend().device

    def comes_back(seed):
        device.enter()
        address = device.driver.get("allocate", "void *", size)
        stream = device.driver.get("create_stream", "void *", 0) if seed % 2 else None
        sent, back = np.random.default_rng(seed).integers(256, size=(2, size), dtype=np.uint8)
        device.upload(address, sent, stream)
        device.download(back, address)
        return np.array_equal(sent, back)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(comes_back, range(40)))


@vendors
def test_memory_that_another_process_takes_first(vendor):
    double = vendor()
    double.failing[double.driver.symbols["allocate"]] = OUT_OF_MEMORY
    with pytest.raises(MxtileError, match="GPU is out of memory"):
        unchecked(double, lookup())


def calls_of_a_second_step(double):
    with unchecked(double, small_model(MXFP6)) as engine:
        engine.forward([1], 0)
        double.calls.clear()
        engine.forward([2], 1)
        return list(double.calls)


@pytest.mark.parametrize(("version", "overlaps"), [(12020, False), (12030, True)])
def test_a_decoding_step_is_one_graph_of_two_kernels(version, overlaps):
    double = CudaDouble(version=version)
    assert calls_of_a_second_step(double) == ["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"]
    assert double.launched == [("embed", False), ("run_chain", overlaps)]


@pytest.mark.oracle
def test_a_decoding_step_on_amd_waits_only_at_its_end():
    calls = [call for call, _ in groupby(calls_of_a_second_step(HipDouble()))]
    steps = ["hipMemcpyHtoDAsync", "hipModuleLaunchKernel"]
    assert calls == ["hipSetDevice", *steps, "hipStreamSynchronize"]


@pytest.mark.oracle
def test_a_batch_that_fails_midway_leaves_nothing_queued():
    double = HipDouble()
    with unchecked(double, lookup()) as engine:
        double.failing["hipMemcpyDtoHAsync"] = UNKNOWN
        with pytest.raises(MxtileError, match="hipMemcpyDtoHAsync failed"):
            engine.forward([1, 2], 0)
        assert list(double.owned.values()) == [[]]


def test_graphs_are_bounded_and_the_logits_outlive_the_engine():
    double = CudaDouble()
    with unchecked(double, lookup()) as engine:
        for count, outputs in [(3, 1), (2, 0), *((count, 2) for count in range(2, 13)), (3, 1), (12, 12)]:
            logits = engine.forward(range(count), 0, outputs)
            assert np.array_equal(logits, VALUES[count - outputs : count])
            assert len(double.owned) <= KEPT_BATCHES + 1
    assert holds_nothing(double)
    assert np.array_equal(logits, VALUES[:12])
    with pytest.raises(ValueError, match="closed"):
        engine.forward([1], 0)


@vendors
def test_a_kernel_that_leaves_its_buffer_is_reported(monkeypatch, vendor):
    buffer, fill = given(np.ones((16, 64)))
    monkeypatch.setattr(Sequences, "_check", lambda *call: None)
    report = rf"ERROR_{LAUNCH_FAILED} \(embed: an access out of bounds"
    with unchecked(vendor(), ending_in(buffer, fill)) as engine, pytest.raises(MxtileError, match=report):
        engine.forward([16], 0)


def test_the_self_check_runs_once():
    double, program = CudaDouble(), small_model(MXFP6)
    backend = double.backend()
    assert relative_error(run(backend, program, [2]), reference_logits(program, np.arange(2))) < 0.02
    assert ("attend_one", True) in double.launched
    double.launched.clear()
    backend.open([program], LIMITS).close()
    assert not double.launched


def two_lanes_swapped(monkeypatch):
    def to_amd_layout(*arguments, right=retiling.to_amd_layout):
        tiles = right(*arguments).reshape(-1, retiling.amd_layout_bytes(arguments[0], 1, 1))
        tiles[:, :16] = np.roll(tiles[:, :16], 8, axis=1)
        return tiles.ravel()

    monkeypatch.setattr(retiling, "to_amd_layout", to_amd_layout)


def weight_scales_too_large(monkeypatch):
    def weight_fields(matrix, memory, format, right=Matrix.fields):
        return right(matrix, memory, format) | {"scales": memory.floats(spoilt(matrix.weight))}

    spoilt = cache(lambda weight: weight.scales * np.float32(1.05))
    monkeypatch.setattr(Matrix, "fields", weight_fields)


def input_limits_halved(monkeypatch):
    spoilt = cache(lambda weight: weight.input_limits / 2)
    monkeypatch.setattr(Memory, "input_limits", lambda memory, weight: memory.floats(spoilt(weight)))


@pytest.mark.parametrize(
    ("target", "spoil", "kinds"),
    [
        pytest.param(SM_90, weight_scales_too_large, "bf16", id="scale"),
        pytest.param(GFX1100, two_lanes_swapped, "bf16", id="lane", marks=pytest.mark.oracle),
        pytest.param(GFX1201, input_limits_halved, "bf16 and fp8", id="input-scale", marks=pytest.mark.oracle),
    ],
)
def test_the_self_check_refuses_kernels_that_compute_something_else(monkeypatch, target, spoil, kinds):
    double = double_for(target)
    spoil(monkeypatch)
    with pytest.raises(MxtileError, match=f"{target.name} kernels for mxfp6 with {kinds} activations differ from the"):
        double.backend().open([replace(small_model(MXFP6), activation_dtype=kinds.split()[-1])], LIMITS)
    assert holds_nothing(double)


def test_the_self_check_refuses_a_graph_that_keeps_its_first_inputs():
    class Stale(CudaDouble):
        def queue_upload(self, address, host, size, stream):
            first = cache(lambda: ffi.buffer(host, size)[:])
            self._enqueue(stream, lambda: self.upload(address, first(), size))

    with pytest.raises(MxtileError, match="differ from the CPU's"):
        Stale().backend().open([lookup()], LIMITS)


@pytest.mark.oracle
def test_the_self_check_refuses_attention_that_loses_a_split():
    class Short(CudaDouble):
        def _launch(self, kernel, grid, *rest):
            if kernel.name == "attend_one":  # Then no block finds that it is the last.
                ffi.cast("Attention *", rest[3][0]).arrivals[0] = -1
            super()._launch(kernel, grid, *rest)

    with pytest.raises(MxtileError, match="kernels for heads of 64 in f16 differ from the CPU's"):
        Short().backend().open([small_model(MXFP6)], LIMITS)
