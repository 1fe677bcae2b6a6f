"""Sizes that disagree never reach native code."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.table import MXFP6
from mxtile.native.program import Attention, Buffer, Embed, Experts, Gated, Norm, Project, Weight
from tests.native.programs import rope, small_model

OPS = {type(op): op for experts in (0, 3) for op in small_model(MXFP6, experts).ops}
OPS[Weight] = OPS[Embed].table
NARROW = Buffer("narrow", 32)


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
