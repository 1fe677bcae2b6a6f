"""What the CPU back ends promise beyond being close: the same bits however the work is divided."""

import ctypes
import mmap
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mxtile.formats.quant.table import BF16, F16, FORMATS, MXFP6, NVFP4
from mxtile.native.cpu.read_pattern import READ_PATTERNS
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Embed, Project, Target
from tests.native.cpu.qemu import QemuBackend
from tests.native.programs import attention, ending_in, given, open_sequences, relative_error, rope, run, small_model
from tests.native.reference import reference_logits
from tests.native.weights import STORAGE_IDS, STORAGES, from_body, random_weight


@pytest.mark.parametrize("format", [MXFP6, NVFP4, BF16], ids=lambda format: format.name)
@pytest.mark.parametrize("experts", [0, 3])
def test_logits_do_not_depend_on_the_thread_count(cpu, format, experts):
    program, batches = small_model(format, experts), [70, 1, 9, 21]
    alone = run(cpu, program, batches, threads=1)
    for threads in (2, 3, 16):
        np.testing.assert_array_equal(run(cpu, program, batches, threads), alone)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("experts", [0, 3])
def test_a_token_gets_the_same_logits_alone_and_in_a_batch_of_up_to_16(cpu, format, experts):
    program = small_model(format, experts)
    np.testing.assert_array_equal(run(cpu, program, [16, 2, 3, 4, 5, 7, 16, 15, 9]), run(cpu, program, [1] * 77))


@pytest.mark.parametrize(("format", "layout"), STORAGES, ids=STORAGE_IDS)
def test_no_product_depends_on_a_small_batch_the_threads_or_the_prefetch_distance(cpu, format, layout):
    rng = np.random.default_rng(0)
    (source, fill), out = given(rng.standard_normal((46, 320))), Buffer("out", 300)
    program = ending_in(out, fill, Project(source, (Target(out, random_weight(rng, format, 300, 320, layout=layout)),)))
    alone = run(cpu, program, [1] * 26 + [20], threads=1, prefetch=0)
    np.testing.assert_array_equal(run(cpu, program, [16, 7, 3, 20], threads=3, prefetch=1 << 20), alone)


@pytest.mark.parametrize("window", [0, 40, 530])
def test_attention_over_several_spans_is_right_however_it_is_shared_out(cpu, window):
    """Batches straddle the spans' borders at 512 and 1024, and so do the windows' starts."""
    program = attention(1070, 3, 1, 16, 8, window=window)
    found = run(cpu, program, [505, 16, 1, 20, 15, 460, 16, 1, 16, 20], threads=1)
    assert relative_error(found, reference_logits(program, np.arange(1070))) < 3e-3
    np.testing.assert_array_equal(run(cpu, program, [500] + [1] * 70 + [430] + [1] * 70, 5, prefetch=0), found)


def test_crowded_engines_all_get_the_right_answer(cpu):
    program, batches = small_model(MXFP6, 3), [40] + [1] * 40
    wanted = run(cpu, program, batches, threads=1)
    with ThreadPoolExecutor(4) as crowd:
        for found in crowd.map(lambda _: run(cpu, program, batches, threads=8), range(4)):
            np.testing.assert_array_equal(found, wanted)


def sleeps(thread, least):
    """How often a thread has gone to sleep, once it is asleep and that is at least `least`."""
    for _ in range(3000):
        status = dict(line.split(":", 1) for line in thread.joinpath("status").read_text().splitlines())
        if "sleeping" in status["State"] and (count := int(status["voluntary_ctxt_switches"])) >= least:
            return count
        time.sleep(0.01)
    pytest.fail("a thread did not wake, or did not go back to sleep")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_that_fell_asleep_wake_for_work_and_for_closing(cpu):
    others = set(Path("/proc/self/task").iterdir())
    with open_sequences(cpu, small_model(NVFP4), Limits(context=64, batch=64, threads=4)) as engine:
        first = engine.forward(range(64), 0).copy()
        time.sleep(0.05)
        before = {thread: sleeps(thread, 1) for thread in set(Path("/proc/self/task").iterdir()) - others}
        assert len(before) == (0 if isinstance(cpu, QemuBackend) else 3)
        np.testing.assert_array_equal(engine.forward(range(64), 0), first)
        for thread, count in before.items():
            sleeps(thread, count + 1)
    with pytest.raises(ValueError, match="closed"):
        engine.forward([0], 0)


def test_every_f16_weight_is_read_exactly(cpu):
    halves = np.arange(1 << 16, dtype=np.uint16)
    table, out = from_body(F16, F16.layouts[0], halves.view(np.uint8), (1, 1, 1 << 16)), Buffer("out", 1 << 16)
    np.testing.assert_array_equal(run(cpu, ending_in(out, Embed(out, table)), [1])[0], halves.view(np.float16))


def test_the_cache_rounds_to_f16_as_numpy_does(cpu):
    """A lone token attends only to itself, so its value comes back as the cache holds it."""
    ladder = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((ladder[:-1] + ladder[1:]) / 2, np.float32(65520))
    values = np.concatenate([ladder, ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)])[None]
    (value, fill_value), (zero, fill_zero) = given(values), given(np.zeros_like(values))
    out, heads = Buffer("out", values.size), values.size // 256
    op = Attention(out, zero, zero, value, heads, heads, 256, 1.0, rope(0))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            run(cpu, ending_in(out, fill_value, fill_zero, op), [1]), values.astype(np.float16)
        )


@pytest.mark.parametrize("format", [MXFP6, NVFP4], ids=lambda format: format.name)
@pytest.mark.parametrize("batch", [1, 20])
def test_rounding_activations_does_not_hide_a_nan(cpu, format, batch):
    inputs = np.ones((20, 64))
    inputs[:, 37] = np.nan
    (source, fill), out = given(inputs), Buffer("out", 16)
    op = Project(source, (Target(out, random_weight(np.random.default_rng(0), format, 16, 64)),))
    assert np.isnan(run(cpu, ending_in(out, fill, op), [batch])).all()


def beside_a_forbidden_page(data, side):
    pages = -(-data.size // mmap.PAGESIZE)
    room = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for fence in (0, pages + 1):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + fence * mmap.PAGESIZE), 1, 0) == 0
    inside = room[mmap.PAGESIZE : -mmap.PAGESIZE]
    placed = inside[: data.size] if side == "start" else inside[-data.size :]
    placed[:] = data
    return placed


@pytest.mark.parametrize(("format", "layout"), STORAGES, ids=STORAGE_IDS)
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.posix
def test_no_kernel_reads_outside_its_tensor(cpu, format, layout, side):
    """A tensor may end where the mapped file does. Three units wide, so that row-wise layouts end mid-vector."""
    rng, columns = np.random.default_rng(0), 3 * layout.unit_columns
    weight = random_weight(rng, format, 19, columns, layout=layout)

    def logits(weight):
        source, out = Buffer("source", columns), Buffer("out", 19)
        program = ending_in(out, Embed(source, weight), Project(source, (Target(out, weight),)))
        return run(cpu, program, [1, 18])

    fenced = replace(weight, data=beside_a_forbidden_page(weight.data, side))
    np.testing.assert_array_equal(logits(fenced), logits(weight))


@pytest.mark.parametrize(("format", "layout"), STORAGES, ids=STORAGE_IDS)
def test_no_product_depends_on_the_number_of_streams(cpu, format, layout, monkeypatch):
    rng, found = np.random.default_rng(0), []
    (source, fill), out = given(rng.standard_normal((1, 128))), Buffer("out", 563)
    program = ending_in(out, fill, Project(source, (Target(out, random_weight(rng, format, 563, 128, layout=layout)),)))
    for pattern in READ_PATTERNS:
        monkeypatch.setattr("mxtile.native.cpu.binding.host_read_pattern", lambda pattern=pattern: pattern)
        found.append(run(cpu, program, [1], threads=1))
    np.testing.assert_array_equal(*found)
