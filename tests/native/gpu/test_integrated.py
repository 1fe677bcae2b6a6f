"""Integrated GPUs, whose memory is the host's."""

import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest

from mxtile.formats.quant.table import FORMATS, MXFP6
from mxtile.native.engine import Limits
from mxtile.native.gpu.drivers import hip
from mxtile.native.gpu.drivers.hip import IN_PLACE
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.proof import kernels_hash
from mxtile.native.gpu.targets import GFX1151, GFX1151_IN_PLACE, GFX1201
from mxtile.native.operands import Weight
from mxtile.native.program import without_experts
from mxtile.native.sequences import Sequences
from mxtile.recipes.quantize import quantize
from mxtile.runtime.model import Model
from mxtile.runtime.streaming import opening
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.errors import MxtileError
from tests.native.gpu.double import UNKNOWN, CudaDouble, HipDouble
from tests.native.gpu.test_backend import holds_nothing
from tests.native.programs import small_model
from tests.tiny_models import write_checkpoint


def opened(device, program):
    return closing(Sequences(GpuEngine(device, [program], Limits(context=32, batch=20)), program))


def logits(engine):
    return np.concatenate([engine.forward(range(20), 0, 20).copy(), engine.forward([3], 20).copy()])


def body_bytes(program):
    tiled = (one for one in program.operands(Weight) if one.layout.name == "tile")
    return sum(one.data.size - one.layout.header_bytes for one in tiled)


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setenv(IN_PLACE, "1")
    return HipDouble(GFX1151_IN_PLACE)


def test_the_file_cache_counts_as_free(monkeypatch):
    monkeypatch.setattr("mxtile.native.gpu.drivers.device.memory_bytes", lambda: 900)
    for double, free in [
        (CudaDouble(memory=1000), 100),
        (CudaDouble(memory=1000, is_integrated=True), 900),
        (HipDouble(GFX1151, memory=1000), 900),
    ]:
        (device := double.backend().device).enter()
        double.taken = lambda card: 900
        assert device.free_memory() == (free, 1000)


def strix_halo(monkeypatch, folder, reserved):
    (card := folder / "0000:00:00.0").mkdir()
    (card / "mem_info_vram_total").write_text(f"{reserved}\n")
    monkeypatch.setattr(hip, "PCI_DEVICES", folder)
    return HipDouble(GFX1151, memory=1 << 30).backend()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is reserved")
@pytest.mark.parametrize(("reserved", "is_own"), [(1 << 29, False), (1 << 30, True)])
def test_experts_are_cached_only_in_reserved_memory(monkeypatch, tmp_path, tiny_mixture, reserved, is_own):
    gpu, model = strix_halo(monkeypatch, tmp_path, reserved), Model.load(tiny_mixture)
    parts = model.placement(gpu, Limits(16), streaming=Streaming()).parts
    assert any("hottest" in part.what for part in parts) == is_own == (not gpu.copies_on_host(model.program.ops))


@pytest.mark.oracle
@pytest.mark.parametrize("layout", ["tile", "ggml"])
def test_a_streams_cache_leaves_room_for_the_copies_that_are_made(monkeypatch, tmp_path, layout):
    folder, fixed, allocated = write_checkpoint(tmp_path / "in", "qwen3moe"), [], []
    model = Model.load(
        quantize(str(folder), tmp_path / "a.gguf", recipe="nvfp4", layout=layout, calibration="none").output
    )
    monkeypatch.setattr(opening, "_cache_budget", lambda _, __, size, ___: fixed.append(size) or 1 << 20)
    for double in (CudaDouble(), CudaDouble(is_integrated=True)):
        with model.open(gpu := double.backend(), Limits(16, cpu_moe=True), streaming=Streaming()):
            allocated.append(double.taken())
    all_copies = CudaDouble(is_integrated=True).backend()
    all_copies.device.reads_host_memory, dense = False, without_experts(model.program.ops)
    assert (
        fixed[1] - fixed[0]
        == gpu.copies_on_host(dense)
        == all_copies.copies_on_host(dense) - (allocated[0] - allocated[1])
    )
    assert (allocated[0] > allocated[1]) == (layout == "tile") and fixed[1] > fixed[0]


def test_nvidia_reads_tiles_in_place():
    program, found = small_model(MXFP6), []
    for double in (CudaDouble(), CudaDouble(is_integrated=True)):
        with opened(double.backend().device, program) as engine:
            found.append((logits(engine), double.taken()))
    (copied, with_copies), (uncopied, without) = found
    assert np.array_equal(copied, uncopied) and with_copies - without == body_bytes(program)


@pytest.mark.parametrize(
    ("value", "card", "target"),
    [("", GFX1151, GFX1151), ("0", GFX1151, GFX1151), ("1", GFX1151, GFX1151_IN_PLACE), ("1", GFX1201, GFX1201)],
)
def test_amd_reads_in_place_only_if_it_is_integrated_and_asked_to(monkeypatch, value, card, target):
    monkeypatch.setenv(IN_PLACE, value)
    backend = HipDouble(card).backend()
    assert backend.device.target is target and backend.copies_weights == (target is card)


def test_reading_in_place_needs_a_trial_of_its_own():
    assert kernels_hash(GFX1151) != kernels_hash(GFX1151_IN_PLACE)


@pytest.mark.oracle
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("experts", [0, 3])
def test_amd_gives_the_same_bits_in_place_and_takes_no_memory_for_the_weights(format, experts):
    program, found = small_model(format, experts=experts), []
    for target in (GFX1151, GFX1151_IN_PLACE):
        with opened((double := HipDouble(target)).backend(target).device, program) as engine:
            found.append((logits(engine), double.taken()))
        assert holds_nothing(double)
    (copied, with_copies), (uncopied, without) = found
    assert np.array_equal(copied, uncopied)
    assert with_copies - without == body_bytes(program) * (800 if format is MXFP6 else 832) // 832


@pytest.mark.oracle
def test_an_engine_keeps_its_weights_when_another_with_the_same_ones_closes(in_place):
    program, device = small_model(MXFP6), in_place.backend().device
    with ExitStack() as first:
        wanted = logits(first.enter_context(opened(device, program)))
        with opened(device, program) as second:
            first.close()
            assert np.array_equal(logits(second), wanted)
    assert holds_nothing(in_place)
    with opened(device, program) as again:
        assert np.array_equal(logits(again), wanted)


@pytest.mark.oracle
def test_a_runtime_that_takes_no_advice_gives_the_same_bits(in_place):
    program, device = small_model(MXFP6), in_place.backend().device
    with opened(device, program) as engine:
        wanted = logits(engine)
    in_place.failing["hipMemAdvise"] = UNKNOWN
    with opened(device, program) as engine:
        assert np.array_equal(logits(engine), wanted)


@pytest.mark.oracle
def test_a_refused_weight_is_reported_and_leaves_nothing_registered(in_place):
    def pin(host, size, flags, right=in_place.pin):
        right(host, size, flags)
        if len(in_place.pinned) == 4:
            in_place.failing["hipHostRegister"] = UNKNOWN

    in_place.pin = pin
    with pytest.raises(MxtileError, match=f"cannot be read in place: .*hipHostRegister failed.* Unset {IN_PLACE}"):
        opened(in_place.backend().device, small_model(MXFP6))
    assert holds_nothing(in_place)


@pytest.mark.parametrize("vendor", ["cuda", pytest.param("hip", marks=pytest.mark.oracle)])
def test_weights_that_are_read_in_place_leave_less_room_for_another_model(in_place, monkeypatch, vendor):
    monkeypatch.setattr("mxtile.native.gpu.drivers.device.memory_bytes", lambda: 5_000_000)
    double = in_place if vendor == "hip" else CudaDouble(is_integrated=True)
    program, device = small_model(MXFP6), double.backend().device
    with opened(device, program), opened(device, program):
        double.taken = lambda card: double.memory
        assert device.free_memory()[0] == 5_000_000 - body_bytes(program)
    assert device.free_memory()[0] == 5_000_000


def test_amd_in_place_has_no_more_room_than_the_host(in_place, monkeypatch):
    monkeypatch.setattr("mxtile.native.gpu.drivers.device.memory_bytes", lambda: 900)
    (device := in_place.backend().device).enter()
    assert device.free_memory() == (900, in_place.memory)
