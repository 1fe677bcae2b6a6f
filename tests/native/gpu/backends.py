"""The `backend` fixture for this folder: each target in the emulator, and on this machine's GPU if that can run it."""

from functools import cache

import pytest

from mxtile.native.gpu.backend import CudaBackend
from mxtile.native.gpu.targets import TARGETS
from tests.native.gpu.double import Double


@cache
def _backend(target, emulated):
    return Double(target).backend() if emulated else CudaBackend(target)


def backend_fixture(quick):
    """The emulation of targets that are not `quick` is left to the oracle tests."""
    slow = pytest.mark.oracle
    emulated = [pytest.param((t, True), id=f"emulated-{t.name}", marks=() if t in quick else slow) for t in TARGETS]
    real = [pytest.param((t, False), id=f"cuda-{t.name}") for t in TARGETS if not _backend(t, False).obstacle()]

    @pytest.fixture(params=emulated + real)
    def backend(request):
        return _backend(*request.param)

    return backend
