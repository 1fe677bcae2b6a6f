"""The emulator proves something only if it notices mistakes."""

import ctypes
import struct

import numpy as np
import pytest

from mxtile.native.gpu.targets import SM_90
from tests.native.gpu.emulation import HERE, emulate, guarded, host_kernels

COUNT = 64


def trial(kernel, size=0, careful=False, threads=32, blocks=1, at_once=1):
    _pages, address = guarded(4 * COUNT)
    values = np.ctypeslib.as_array((ctypes.c_float * COUNT).from_address(address))
    values[:] = np.arange(COUNT)
    code = host_kernels(HERE / "mistakes.c", SM_90.defines)[kernel]
    arguments = struct.pack("Pii", address, size, careful)
    return emulate(code, arguments, [blocks, 1, 1], threads, 4 * COUNT, at_once), values.copy()


@pytest.mark.parametrize(
    ("kernel", "good", "bad", "report"),
    [
        ("write_at", COUNT - 1, COUNT, "out of bounds"),
        ("write_shared_at", COUNT - 1, COUNT, "out of bounds"),
        ("write_shared_at", 0, 4096, "out of bounds"),
        ("write_four_at", 4, 2, "misaligned"),
        ("shuffle_below", 32, 31, "not all lanes"),
        ("reverse_by_signal", 0, 1, "signal that does not come"),
    ],
)
def test_faults_are_reported(kernel, good, bad, report):
    assert report in trial(kernel, bad)[0]
    assert trial(kernel, good)[0] is None


@pytest.mark.parametrize("kernel", ["reverse", "reverse_by_copy"])
def test_a_missing_barrier_or_wait_gives_nan(kernel):
    assert np.isnan(trial(kernel, threads=COUNT)[1]).any()
    assert np.array_equal(trial(kernel, careful=True, threads=COUNT)[1], np.arange(COUNT)[::-1])


def test_a_bulk_copy_lands_only_when_its_signal_is_awaited():
    assert np.isnan(trial("reverse_by_signal")[1]).any()
    assert np.array_equal(trial("reverse_by_signal", careful=True)[1][:32], np.arange(32)[::-1])


def test_blocks_see_each_other_only_through_a_barrier_that_all_can_reach():
    def passed_on(**options):
        failure, values = trial("pass_on", blocks=3, **options)
        return failure or values[32:35].tolist()

    assert passed_on(careful=True, at_once=3) == [-1, -1, -1]
    assert passed_on(careful=False, at_once=3) == [2, 3, -1]
    assert "wait for each other" in passed_on(careful=True, at_once=2)
