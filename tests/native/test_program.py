"""Sizes that disagree never reach native code."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.native import ops
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.library import load
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Attention, Copy, DeltaNet, Embed, Experts, Gate, Gated, Norm, Project
from mxtile.native.program import operands
from mxtile.recipes.calibration.backward import Backward
from mxtile.recipes.calibration.stages import cut_into_stages
from mxtile.runtime.architectures import build_program
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.native.programs import delta_net, rope, small_model
from tests.runtime.variants import write_variant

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


def test_every_op_has_a_cpu_struct_and_a_gradient():
    ffi = load(SCALAR.artifact()).ffi
    gradients = vars(Backward)["_backward"].dispatcher.registry
    for op in ops.Op.__subclasses__():
        assert op.kind in dict(ffi.typeof("mx_op").fields)
        assert op in gradients or op in (ops.KeepOutputs, ops.Indexer)  # These only choose.


@pytest.mark.parametrize("variant", ["granitemoe", "qwen35moe", "gemma3-soft-cap", "olmo2"])
def test_ops_name_all_their_buffers_and_only_the_stream_crosses_between_stages(tmp_path, variant):
    model = open_source(str(write_variant(tmp_path, variant)))
    stages = cut_into_stages(build_program(model))
    assert len(stages) == 2 * 2 + 2
    for stage in stages:
        written = {stage.stream}
        for op in stage.ops:
            assert {*op.reads, *op.writes} == set(operands((op,), Buffer))
            assert set(op.reads) <= written
            written |= set(op.writes)
