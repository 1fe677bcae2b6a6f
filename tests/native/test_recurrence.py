"""A recurrent state gives the same bits however its tokens are batched, shared out or taken back."""

import numpy as np
import pytest

from mxtile.native.cpu.binding import HostMemory
from mxtile.native.engine import REWIND_TOKENS, Limits
from mxtile.native.operands import RecurrentState
from mxtile.native.ops import Embed
from mxtile.native.rewinding import ResumePoints
from tests.native.programs import delta_net, open_sequences, run

TOKENS = 200
PROGRAM = delta_net(TOKENS)
LIMITS = Limits(TOKENS, 64, threads=2)


def test_neither_batches_nor_threads_change_a_bit(backend):
    program = delta_net(90, 4, 8, 128, 64)
    alone = run(backend, program, [1] * 90, threads=1)
    for batches, threads in (([16, 2, 3, 17, 1, 40, 11], 3), ([90], 16)):
        np.testing.assert_array_equal(run(backend, program, batches, threads), alone)


def test_any_of_a_batchs_last_tokens_can_be_dropped(backend):
    wanted, rng, position = run(backend, PROGRAM, [1] * TOKENS), np.random.default_rng(0), 0
    with open_sequences(backend, PROGRAM, LIMITS) as engine:
        for count, kept in [
            (16, 0),
            (16, 1),
            (1, 0),
            (16, 16),
            (5, 2),
            (40, 24),
            (16, 0),
            (2, 1),
            (17, 1),
            (30, 30),
        ] * 2:
            tokens = [*range(position, position + kept), *rng.integers(TOKENS, size=count - kept).tolist()]
            np.testing.assert_array_equal(engine.forward(tokens, position, count)[:kept], wanted[position:][:kept])
            position += kept
        np.testing.assert_array_equal(engine.forward([position], position)[0], wanted[position])


def test_a_dropped_token_that_was_not_finite_leaves_no_trace(backend):
    program = delta_net(TOKENS)
    for op in program.ops:
        if isinstance(op, Embed):
            op.table.data.view(np.float32).reshape(TOKENS, -1)[-1] = np.nan
    wanted = run(backend, program, [6])
    with open_sequences(backend, program, LIMITS) as engine:
        engine.forward([TOKENS - 1] * 20, 0)
        engine.forward([0, 1, TOKENS - 1], 0)
        engine.forward([TOKENS - 1], 2)
        np.testing.assert_array_equal(engine.forward(range(2, 6), 2, 4), wanted[2:])


def test_a_position_out_of_reach_is_refused_and_does_no_harm(backend):
    wanted = run(backend, PROGRAM, [41])
    with open_sequences(backend, PROGRAM, LIMITS) as engine:
        with pytest.raises(ValueError, match="position 1;"):
            engine.forward([0], 1)
        engine.forward(range(40), 0)
        for position in (1, 40 - REWIND_TOKENS - 1, 41):
            with pytest.raises(ValueError, match=f"position {position};"):
                engine.forward([0], position)
        np.testing.assert_array_equal(engine.forward([40], 40), wanted[40:])


def test_a_snapshot_serves_until_a_token_before_it_changes(backend):
    wanted = run(backend, PROGRAM, [50])
    with open_sequences(backend, PROGRAM, LIMITS) as engine:
        engine.forward(range(40), 0)
        engine.snapshot()
        reached = 40
        for asked, expected in ((45, 40), (33, 33), (38, 33), (24, 24), (23, 0)):
            engine.forward([7] * 60, reached)
            reached = engine.rewind(asked)
            assert reached == expected
            np.testing.assert_array_equal(engine.forward(range(reached, 50), reached), wanted[49:])
            reached = engine.rewind(reached)
        engine.forward([7] * 60, 0)
        assert engine.rewind(30) == 0


def test_an_interrupted_batch_leaves_only_the_snapshot():
    recurrence = ResumePoints([RecurrentState(1)], [HostMemory(memory := np.zeros((1, 1), np.uint8))], slot=0)
    with recurrence.advancing(0, 30):
        memory[:] = 1
    recurrence.snapshot("")
    with recurrence.advancing(30, 60):
        memory[:] = 2
    with pytest.raises(KeyboardInterrupt), recurrence.advancing(60, 90):
        raise KeyboardInterrupt
    recurrence.snapshot("")
    assert (recurrence.rewind(60), memory[0, 0]) == (30, 1)
