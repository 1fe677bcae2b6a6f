from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import F32
from mxtile.native.gpu.fusion import fuse_norms
from mxtile.native.operands import Buffer
from mxtile.native.ops import Copy, Gate, KeepOutputs, Norm, Project, Target
from mxtile.native.program import Program
from tests.native.programs import small_model
from tests.native.weights import plain_weight

STATE, NORMED, OTHER, OUT = (Buffer(name, 4) for name in ("state", "normed", "other", "out"))


def norm(span=4):
    return Norm(NORMED, STATE, np.ones(span, np.float32), 1e-5)


def project(out, source, accumulate=False):
    return Project(source, (Target(out, plain_weight(np.eye(4))),), accumulate=accumulate)


@pytest.mark.parametrize("experts", [0, 3])
def test_a_transformer_needs_no_norm_kernel(experts):
    program = small_model(F32, experts)
    remaining, fused = fuse_norms(program)
    assert remaining == [op for op in program.ops if not isinstance(op, Norm)]
    assert len(fused) == (7 if experts else 5)


def test_a_reader_gets_the_latest_norm():
    first, second, readers = norm(), norm(), [project(OUT, NORMED) for _ in range(2)]
    _, fused = fuse_norms(Program((first, readers[0], second, readers[1], KeepOutputs(OUT)), (OUT,)))
    assert fused == {(readers[0], NORMED): first, (readers[1], NORMED): second}


@pytest.mark.parametrize(
    ("ops", "logits"),
    [
        pytest.param((norm(2), project(OUT, NORMED)), OUT, id="over-part-of-the-row"),
        pytest.param((replace(norm(), groups=2), project(OUT, NORMED)), OUT, id="in-groups"),
        pytest.param((norm(), project(STATE, NORMED)), OUT, id="reader-writes-the-source"),
        pytest.param((norm(), project(STATE, OTHER), project(OUT, NORMED)), OUT, id="source-changes-first"),
        pytest.param((norm(), project(NORMED, OTHER, accumulate=True)), OUT, id="added-to"),
        pytest.param((norm(), project(OUT, NORMED)), NORMED, id="is-the-logits"),
        pytest.param((replace(norm(), accumulate=True), project(OUT, NORMED)), OUT, id="adds-to-its-output"),
        pytest.param((norm(), Gate(OUT, OTHER, NORMED, "sigmoid")), OUT, id="read-by-a-gate"),
        pytest.param((norm(), Copy(Buffer("part", 2), NORMED, 0)), OUT, id="copied"),
    ],
)
def test_a_norm_that_must_be_written_out_stays(ops, logits):
    program = Program((KeepOutputs(OTHER), *ops), (logits,))
    assert fuse_norms(program) == (list(program.ops), {})
