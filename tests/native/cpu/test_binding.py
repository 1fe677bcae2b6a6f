"""Whoever calls the ops, nothing that does not fit their arrays reaches C."""

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.native.cpu.binding import BoundOps, Pool, allocate_state
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import REWIND_TOKENS, Span
from mxtile.native.operands import PAGE_TOKENS, Buffer
from tests.native.programs import delta_net, small_model

PROGRAM, ROWS, PAGES = small_model(MXFP6), 4, 2
LAST = Span([PROGRAM.vocabulary - 1] * ROWS, PAGES * PAGE_TOKENS - ROWS, ROWS, pages=[0, PAGES - 1])


def bind(change=lambda logits: logits):
    buffers = {buffer: np.zeros((ROWS, buffer.width), np.float32) for buffer in PROGRAM.operands(Buffer)}
    buffers[PROGRAM.logits] = logits = change(buffers[PROGRAM.logits])
    pool = Pool(best_cpu_target(), 1)
    ops, state = BoundOps(pool, PROGRAM.ops, buffers), allocate_state(pool, PROGRAM.ops, PAGES, 1)
    return lambda *spans: ops.run(spans, state), logits


def test_the_last_row_token_and_position_fit():
    run, logits = bind()
    run(LAST)
    assert logits.any(axis=1).all()


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [0] * (ROWS + 1), "position": 0},
        {"tokens": [], "outputs": 0},
        {"tokens": [0, 0, 0, PROGRAM.vocabulary]},
        {"tokens": [0, 0, 0, -1]},
        {"position": LAST.position + 1},
        {"pages": [0, PAGES]},
        {"pages": [-1, 0]},
        {"position": -1},
        {"outputs": ROWS + 1},
    ],
    ids=str,
)
def test_one_more_does_not(change):
    with pytest.raises(ValueError, match="would leave"):
        bind()[0](LAST._replace(**change))


def test_the_rows_of_all_spans_count():
    with pytest.raises(ValueError, match="would leave"):
        bind()[0](LAST, LAST._replace(tokens=[0], outputs=0))


@pytest.mark.parametrize(
    "change", [{"slot": 2}, {"slot": -1}, {"pending": REWIND_TOKENS + 1}, {"pending": -1}], ids=str
)
def test_a_recurrent_span_stays_within_its_slot(change):
    program, pool = delta_net(4), Pool(best_cpu_target(), 1)
    buffers = {buffer: np.zeros((1, buffer.width), np.float32) for buffer in program.operands(Buffer)}
    ops, state = BoundOps(pool, program.ops, buffers), allocate_state(pool, program.ops, 0, 2)
    ops.run([span := Span([0], 20, slot=1, pending=REWIND_TOKENS)], state)
    with pytest.raises(ValueError, match="would leave"):
        ops.run([span._replace(**change)], state)


def test_the_shortest_buffer_counts():
    with pytest.raises(ValueError, match="would leave"):
        bind(lambda logits: logits[1:])[0](LAST)


@pytest.mark.parametrize("change", [np.float16, np.ravel, lambda logits: logits[:, 1:].copy()])
def test_an_array_of_another_type_or_width(change):
    with pytest.raises(ValueError, match="cannot hold"):
        bind(change)
