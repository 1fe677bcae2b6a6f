"""The `backend` fixture for this folder: each target in the emulator, and on this machine's GPU if that can run it."""

from functools import cache

import pytest

from mxtile.native.gpu.backend import CudaBackend, HipBackend
from mxtile.native.gpu.targets import GFX1100, GFX1151_IN_PLACE, GFX1201, SM_80, SM_89, SM_90, SM_100, SM_120A, TARGETS
from tests.native.gpu.double import double_for

UNLIKE = (SM_89, SM_90, SM_120A, GFX1100, GFX1201)
MIXED = (SM_80, SM_100, GFX1151_IN_PLACE)
"""These combine parts of those. Each other target has the same source and sizes as one that is `UNLIKE`."""


@cache
def backend_for(target, emulated=True):
    return double_for(target).backend(target) if emulated else (HipBackend if target.rdna else CudaBackend)(target)


def backend_fixture(quick=(), in_ci=UNLIKE):
    """`make test` emulates the `quick` targets, the oracle tests those `in_ci`, and `make test-full` the rest."""

    def marks(target):
        return () if target in quick else pytest.mark.oracle if target in in_ci else pytest.mark.full

    emulated = [pytest.param((t, True), id=f"emulated-{t.name}", marks=marks(t)) for t in (*UNLIKE, *MIXED)]
    real = [pytest.param((t, False), id=f"hardware-{t.name}") for t in TARGETS if not backend_for(t, False).obstacle()]

    @pytest.fixture(params=emulated + real)
    def backend(request):
        return backend_for(*request.param)

    return backend
