"""Every architecture's tiny model, from a checkpoint to its logits.

Against a reference that rounds as the target does, a token agrees to the last few bits until one of its roundings tips
the other way, or that of a token that it attends to. From then on it differs by about the rounding's own error.
"""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.gpu.targets import GFX1201, SM_90
from mxtile.native.ops import Gated
from mxtile.recipes.quantize import quantize
from mxtile.runtime.model import Model
from tests.native.gpu.backends import backend_fixture, backend_for
from tests.native.gpu.matched import matched_logits
from tests.native.programs import open_sequences
from tests.runtime.variants import TOKENS, WHOLLY_ON_GPU, write_variant

backend = backend_fixture(in_ci=[SM_90, GFX1201])

BATCHES = [19, 3, 1, 1]
CLOSEST = 1e-4
"""The best token, in the emulator. On hardware, approximate functions tip more roundings."""
TYPICAL = 0.01
"""The median token. Nine in ten are within twice that: a tipped one may go to another expert."""


@pytest.fixture(scope="module")
def program_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")

    def make(variant):
        if not (path := folder / f"{variant}.gguf").exists():
            quantize(str(write_variant(folder / variant, variant)), path, calibration="none")
        return Model.load(path).program

    return make


def logits(backend, program):
    starts = np.cumsum([0, *BATCHES]).tolist()
    with open_sequences(backend, program, Limits(len(TOKENS), max(BATCHES))) as engine:
        return np.concatenate(
            [engine.forward(TOKENS[at : at + n], at, n).copy() for at, n in zip(starts, BATCHES, strict=False)]
        )


def errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def agrees(backend, found, program):
    target = backend.device.target
    matched = errors(found, matched_logits(target, program, TOKENS, BATCHES))
    exact = errors(found, logits(select_backend("scalar"), program))
    return (
        np.median(matched) < TYPICAL
        and np.quantile(matched, 0.9) < 2 * TYPICAL
        and np.median(exact) < 2.5 * TYPICAL
        and (matched.min() < CLOSEST or backend is not backend_for(target))
    )


@pytest.mark.parametrize("variant", WHOLLY_ON_GPU)
def test_logits(backend, program_of, variant):
    program = program_of(variant)
    assert agrees(backend, logits(backend, program), program)


def wrong_scale(codes, scales):
    scales[5, 1] += 1


def wrong_lane(codes, scales):
    codes[[3, 4], :4] = codes[[4, 3], :4]


@pytest.mark.parametrize("spoil", [wrong_scale, wrong_lane])
@pytest.mark.parametrize("target", [SM_90, GFX1201], ids=lambda target: target.name)
@pytest.mark.oracle
def test_one_wrong_block_or_lane_in_one_tile_is_beyond_the_tolerance(program_of, target, spoil):
    program = program_of("llama")
    at, op = next((at, op) for at, op in enumerate(program.ops) if isinstance(op, Gated))
    layout, header = op.up.layout, op.up.data[: op.up.layout.header_bytes]
    codes, scales = (part.copy() for part in layout.unpack(op.up.data[header.size :], op.up.rows, op.up.columns))
    spoil(codes, scales)
    spoilt = replace(op, up=replace(op.up, data=np.concatenate([header, layout.pack(codes, scales)])))
    found = logits(backend_for(target), replace(program, ops=(*program.ops[:at], spoilt, *program.ops[at + 1 :])))
    assert not agrees(backend_for(target), found, program)
