"""Whoever calls the ops, nothing that does not fit their arrays reaches C."""

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.native.cpu.binding import BoundOps, Pool
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.operands import Buffer
from tests.native.programs import small_model

PROGRAM, ROWS, CONTEXT = small_model(MXFP6), 4, 8
LAST = {"count": ROWS, "tokens": [PROGRAM.vocabulary - 1] * ROWS, "position": CONTEXT - ROWS, "outputs": ROWS}


def bind(change=lambda logits: logits):
    buffers = {buffer: np.zeros((ROWS, buffer.width), np.float32) for buffer in PROGRAM.operands(Buffer)}
    buffers[PROGRAM.logits] = logits = change(buffers[PROGRAM.logits])
    return BoundOps(Pool(best_cpu_target(), 1), PROGRAM.ops, buffers, CONTEXT), logits


def test_the_last_row_token_and_position_fit():
    ops, logits = bind()
    ops.run(**LAST)
    assert logits.any(axis=1).all()


@pytest.mark.parametrize(
    "change",
    [
        {"count": ROWS + 1, "tokens": [0] * (ROWS + 1), "position": 0},
        {"tokens": [0] * (ROWS - 1)},
        {"tokens": [0, 0, 0, PROGRAM.vocabulary]},
        {"tokens": [0, 0, 0, -1]},
        {"position": CONTEXT - ROWS + 1},
        {"position": -1},
        {"outputs": ROWS + 1},
    ],
    ids=str,
)
def test_one_more_does_not(change):
    with pytest.raises(ValueError, match="would leave"):
        bind()[0].run(**LAST | change)


def test_the_shortest_buffer_counts():
    with pytest.raises(ValueError, match="would leave"):
        bind(lambda logits: logits[1:])[0].run(**LAST)


@pytest.mark.parametrize("change", [np.float16, np.ravel, lambda logits: logits[:, 1:].copy()])
def test_an_array_of_another_type_or_width(change):
    with pytest.raises(ValueError, match="cannot hold"):
        bind(change)
