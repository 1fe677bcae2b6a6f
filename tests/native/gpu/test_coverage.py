"""What has no GPU kernel is refused before the GPU is touched."""

from dataclasses import replace

import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.table import F32
from mxtile.native.backends import CpuBackend, select_backend
from mxtile.native.gpu.backend import CudaBackend
from mxtile.native.program import Buffer, Copy, Gate, Gated, Limits, Norm, Project
from tests.native.programs import delta_net, ending_in, small_model

MODEL = small_model(F32)
OPS = {type(op): op for op in MODEL.ops}
NARROW, WIDE = Buffer("narrow", 8), Buffer("wide", 16)
PROGRAMS = {
    "DeltaNet": delta_net(1),
    "Gate": ending_in(WIDE, Gate(WIDE, WIDE, WIDE, "silu")),
    "Copy": ending_in(WIDE, Copy(WIDE, NARROW, 0)),
    "norms that add": ending_in(WIDE, replace(OPS[Norm], accumulate=True)),
    "gelu": ending_in(WIDE, replace(OPS[Gated], activation="gelu")),
    "4 projections": ending_in(WIDE, replace(OPS[Project], targets=OPS[Project].targets * 4)),
    "draft head": replace(MODEL, given=WIDE),
}


@pytest.mark.parametrize("cause", PROGRAMS)
def test_refusal(cause):
    with pytest.raises(MxtileError, match=f"cannot run this model: it lacks .*{cause}.*--backend"):
        CudaBackend(driver=object()).open(PROGRAMS[cause], Limits(8))


def test_auto_passes_a_gpu_over_for_such_a_model(monkeypatch):
    monkeypatch.setattr(CudaBackend, "is_automatic", lambda self: True)
    assert select_backend(programs=[MODEL]).name == "cuda"
    assert isinstance(select_backend(programs=[MODEL, PROGRAMS["gelu"]]), CpuBackend)
