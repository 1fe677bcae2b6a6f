"""Sizes that disagree never reach native code."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.table import MXFP6
from mxtile.native.program import Attention, Buffer, Copy, DeltaNet, Embed, Experts, Gate, Gated, Norm, Project, Weight
from tests.native.programs import delta_net, rope, small_model

OPS = {type(op): op for experts in (0, 3) for op in small_model(MXFP6, experts).ops}
OPS[Weight] = OPS[Embed].table
NARROW, WIDE = Buffer("narrow", 32), Buffer("wide", 96)
OPS |= {DeltaNet: delta_net(1).ops[-2], Gate: Gate(WIDE, WIDE, WIDE, "silu"), Copy: Copy(NARROW, WIDE, 32, 2)}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Weight, {"rows": 200}),
        (Weight, {"columns": 100}),
        (Weight, {"data": OPS[Weight].data[:-1]}),
        (Weight, {"scales": np.ones(0, np.float32)}),
        (Embed, {"out": NARROW}),
        (Norm, {"gain": np.ones(100, np.float32)}),
        (Norm, {"out": NARROW}),
        (Project, {"source": NARROW}),
        (Project, {"targets": (replace(OPS[Project].targets[0], bias=np.ones(5, np.float32)),)}),
        (Gated, {"up": OPS[Weight]}),
        (Gate, {"gate": NARROW}),
        (Gate, {"out": NARROW}),
        (Copy, {"start": 33}),
        (Copy, {"start": -1}),
        (Copy, {"runs": 3, "start": 0}),
        (Copy, {"runs": 0}),
        (DeltaNet, {"key_heads": 3}),
        (DeltaNet, {"key_heads": 0}),
        (DeltaNet, {"source": NARROW}),
        (DeltaNet, {"out": Buffer("odd", 162)}),
        (DeltaNet, {"decay": NARROW}),
        (DeltaNet, {"taps": OPS[DeltaNet].taps.T}),
        (DeltaNet, {"decay_bias": np.ones(3, np.float32)}),
        (Attention, {"kv_heads": 3}),
        (Attention, {"kv_heads": 0}),
        (Attention, {"value": NARROW}),
        (Attention, {"out": NARROW}),
        (Attention, {"rope": rope(17)}),
        (Attention, {"window": -1}),
        (Experts, {"top_k": 4}),
        (Experts, {"top_k": 0}),
        (Experts, {"router": NARROW}),
        (Experts, {"out": NARROW}),
    ],
)
def test_disagreement_is_refused(kind, change):
    with pytest.raises(MxtileError, match="shapes disagree"):
        replace(OPS[kind], **change)
