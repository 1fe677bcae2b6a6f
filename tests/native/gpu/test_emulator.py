"""The emulator proves something only if it notices mistakes."""

import ctypes
import struct

import numpy as np
import pytest

from mxtile.native.gpu.targets import SM_90
from tests.native.gpu.double import HERE, emulate, guarded, host_kernels

COUNT = 64


def trial(kernel, size=0, careful=False, threads=32):
    _pages, address = guarded(4 * COUNT)
    values = np.ctypeslib.as_array((ctypes.c_float * COUNT).from_address(address))
    values[:] = np.arange(COUNT)
    code = host_kernels(HERE / "mistakes.c", SM_90.defines)[kernel]
    return emulate(code, struct.pack("Pii", address, size, careful), [1, 1, 1], threads, 4 * COUNT), values.copy()


@pytest.mark.parametrize(
    ("kernel", "good", "bad", "report"),
    [
        ("write_at", COUNT - 1, COUNT, "out of bounds"),
        ("write_shared_at", COUNT - 1, COUNT, "out of bounds"),
        ("write_shared_at", 0, 4096, "out of bounds"),
        ("write_four_at", 4, 2, "misaligned"),
        ("shuffle_below", 32, 31, "not all lanes"),
    ],
)
def test_faults_are_reported(kernel, good, bad, report):
    assert report in trial(kernel, bad)[0]
    assert trial(kernel, good)[0] is None


@pytest.mark.parametrize("kernel", ["reverse", "reverse_by_copy"])
def test_a_missing_barrier_or_wait_gives_nan(kernel):
    assert np.isnan(trial(kernel, threads=COUNT)[1]).any()
    assert np.array_equal(trial(kernel, careful=True, threads=COUNT)[1], np.arange(COUNT)[::-1])
