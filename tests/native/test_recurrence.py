"""A recurrent state gives the same bits however its tokens are batched, shared out or taken back."""

from contextlib import closing

import numpy as np
import pytest

from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import REWIND_TOKENS, Limits
from mxtile.native.ops import Embed
from mxtile.native.recurrence import HostMemory, Recurrence
from tests.native.programs import delta_net, run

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
    with closing(backend.open(PROGRAM, LIMITS)) as engine:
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
    with closing(backend.open(program, LIMITS)) as engine:
        engine.forward([TOKENS - 1] * 20, 0)
        engine.forward([0, 1, TOKENS - 1], 0)
        engine.forward([TOKENS - 1], 2)
        np.testing.assert_array_equal(engine.forward(range(2, 6), 2, 4), wanted[2:])


def test_a_position_out_of_reach_is_refused_and_does_no_harm(backend):
    wanted = run(backend, PROGRAM, [41])
    with closing(backend.open(PROGRAM, LIMITS)) as engine:
        with pytest.raises(ValueError, match="position 1;"):
            engine.forward([0], 1)
        engine.forward(range(40), 0)
        for position in (1, 40 - REWIND_TOKENS - 1, 41):
            with pytest.raises(ValueError, match=f"position {position};"):
                engine.forward([0], position)
        np.testing.assert_array_equal(engine.forward([40], 40), wanted[40:])


def test_a_snapshot_serves_until_a_token_before_it_changes(backend):
    wanted = run(backend, PROGRAM, [50])
    with closing(backend.open(PROGRAM, LIMITS)) as engine:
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
    recurrence = Recurrence([HostMemory(memory := np.zeros(1, np.uint8))])
    with recurrence.advancing(0, 30):
        memory[:] = 1
    recurrence.snapshot()
    with recurrence.advancing(30, 30):
        memory[:] = 2
    with pytest.raises(KeyboardInterrupt), recurrence.advancing(60, 30):
        raise KeyboardInterrupt
    recurrence.snapshot()
    assert (recurrence.rewind(60), memory[0]) == (30, 1)


def test_texts_side_by_side_do_not_see_each_other():
    texts, target = np.arange(3 * 25).reshape(3, 25), best_cpu_target()
    with closing(CpuEngine(target, PROGRAM, LIMITS, texts=3)) as engine:
        parts = [
            engine.forward(texts[:, start:stop].ravel().tolist(), start, 3 * (stop - start)).reshape(3, -1).copy()
            for start, stop in ((0, 1), (1, 21), (21, 22), (22, 25))
        ]
    with closing(CpuEngine(target, PROGRAM, LIMITS)) as engine:
        for text, found in zip(texts.tolist(), np.concatenate(parts, axis=1), strict=True):
            np.testing.assert_array_equal(found, engine.forward(text, 0, 25).ravel())
