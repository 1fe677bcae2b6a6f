"""Several sequences in one call, over a pool of KV pages and recurrent slots."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import F32, NVFP4, Q8_0
from mxtile.native.engine import Limits, Span
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.sequences import Sequences
from mxtile.system.errors import MxtileError
from tests.native.cpu.qemu import QemuBackend
from tests.native.programs import attention, delta_net, open_sequences, relative_error, run, small_model
from tests.native.reference import reference_logits

VOCABULARY = 101
PROGRAMS = {
    "dense": lambda: small_model(NVFP4),
    "experts": lambda: routed(small_model(Q8_0, experts=3)),
    "window": lambda: attention(VOCABULARY, 4, 2, 32, 16, window=20),
    "recurrent": lambda: delta_net(VOCABULARY),
}
CALLS = [
    [(0, 40, 1), (1, 3, 3), (2, 17, 17), (3, 18, 0)],
    [(3, 1, 1), (2, 48, 2), (1, 16, 16), (0, 1, 1)],
    [(1, 1, 1, True), (0, 1, 1, True), (2, 2, 0, True), (3, 2, 1, True)],
    [(0, 16, 16), (1, 9, 0), (3, 1, 1), (2, 1, 1)],
    [(0, 8, 1), (2, 1, 1)],
]
"""Each span's slot, tokens and outputs, and whether it asks for the prefill kernels. Sequences 0 and 2 pass a page."""


def routed(program):
    """Tokens take different experts, so that an expert's rows depend on what else is in the call."""
    return replace(program, ops=tuple(replace(op, top_k=2) if hasattr(op, "top_k") else op for op in program.ops))


def spans_of(calls):
    rng, lengths = np.random.default_rng(0), [0] * 4
    for call in calls:
        spans = []
        for slot, count, outputs, *is_prefill in call:
            spans.append(Span(rng.integers(VOCABULARY, size=count).tolist(), lengths[slot], outputs, slot, *is_prefill))
            lengths[slot] += count
        yield spans


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_sequence_gets_the_same_bits_alone_and_among_others(backend, name):
    assert_same_bits_alone_and_together(backend, PROGRAMS[name]())


def assert_same_bits_alone_and_together(backend, program):
    calls = list(spans_of(CALLS))
    with open_sequences(backend, program, Limits(80, 80, threads=3, sequences=4)) as sequences:
        together = [
            np.split(sequences.run(spans)[program.logits].copy(), np.cumsum([span.outputs for span in spans[:-1]]))
            for spans in calls
        ]
    for slot in range(4):
        with open_sequences(backend, program, Limits(80, 48)) as alone:
            for spans, results in zip(calls, together, strict=True):
                for span, found in zip(spans, results, strict=True):
                    if span.slot == slot:
                        np.testing.assert_array_equal(found, alone.run([span._replace(slot=0)])[program.logits])


def test_pages_in_any_order_and_with_anothers_leftovers_give_the_right_result(backend):
    program, tokens = attention(150, 2, 1, 64, 32), list(range(150))
    with open_sequences(backend, program, Limits(150, 147, sequences=2), pages=4) as sequences:
        for slot, position in [(0, 0), (1, 0), (0, PAGE_TOKENS), (1, PAGE_TOKENS)]:
            sequences.forward([149] * PAGE_TOKENS, position, 0, slot)
        assert (sequences.rewind(0, slot=1), sequences.rewind(PAGE_TOKENS, slot=0)) == (0, PAGE_TOKENS)
        parts = [
            sequences.forward(tokens[at:end], at, end - at, slot=1).copy()
            for at, end in [(0, 147), (147, 149), (149, 150)]
        ]
        assert sequences.page_tables[1] == [1, 2, 0]
    np.testing.assert_array_equal(np.concatenate(parts), run(backend, program, [147, 2, 1]))
    assert relative_error(np.concatenate(parts), reference_logits(program, np.arange(150))) < 1e-2


def test_a_sequence_cannot_reach_what_another_left_in_a_page(backend):
    with open_sequences(
        backend, attention(VOCABULARY, 2, 1, 32, 16), Limits(64, 20, sequences=2), pages=1
    ) as sequences:
        sequences.forward(range(20), 0, 0, slot=0)
        assert (sequences.rewind(0, slot=0), sequences.rewind(15, slot=1)) == (0, 0)
        sequences.forward([1, 2], 0, 0, slot=1)
        assert sequences.rewind(15, slot=1) == 2


def test_each_slot_has_its_own_snapshot(backend):
    program = delta_net(VOCABULARY)
    wanted = run(backend, program, [31])[-1:]
    with open_sequences(backend, program, Limits(80, 80, sequences=2)) as sequences:
        sequences.run([Span([9] * 25, 0, slot=0), Span(range(30), 0, slot=1)])
        for slot in range(2):
            sequences.snapshot(slot=slot)
        sequences.run([Span([7] * 40, 25, slot=0), Span([7] * 40, 30, slot=1)])
        assert (sequences.rewind(35, slot=1), sequences.rewind(35, slot=0)) == (30, 25)
        np.testing.assert_array_equal(sequences.forward([30], 30, slot=1), wanted)


def test_a_snapshot_does_not_outlive_the_pages_that_it_needs(backend):
    with open_sequences(backend, delta_net(VOCABULARY), Limits(100, 80)) as sequences:
        sequences.forward(range(80), 0)
        sequences.snapshot()
        assert (sequences.rewind(10), sequences.rewind(80)) == (0, 0)


def test_two_pools_on_one_engine_are_independent(backend):
    if isinstance(backend, QemuBackend):
        pytest.skip("the guest under qemu takes one pool of state")
    program = small_model(F32)
    engine = backend.open([program], Limits(4, 3))
    first, second = Sequences(engine, program), Sequences(engine, program)
    first.forward(range(3), 0)
    second.forward([9, 9, 9], 0)
    np.testing.assert_array_equal(first.forward([3], 3), run(backend, program, [3, 1])[3:])
    engine.close()


def test_a_call_that_is_refused_changes_nothing(backend):
    program = attention(VOCABULARY, 2, 1, 32, 16)
    with open_sequences(backend, program, Limits(100, 80, sequences=3), pages=2) as sequences:
        sequences.run([Span(range(64), 0, 0, slot=0), Span([1], 0, 0, slot=1)])
        for others, error, cause in [
            ([Span([1], 0, slot=2)], MxtileError, "the KV cache is full"),
            ([Span([1], 0, slot=0)], ValueError, "two spans of one sequence"),
            ([Span([1], 0, slot=3)], ValueError, "sequence 3 of 3"),
            ([Span([], 1, 0, slot=1)], ValueError, "of 0 tokens"),
            ([Span([1], 2, slot=1)], ValueError, "cannot go on from position 2"),
            ([Span([VOCABULARY], 1, slot=1)], MxtileError, "vocabulary"),
        ]:
            with pytest.raises(error, match=cause):
                sequences.run([Span([5], 0, slot=0), *others])
        sequences.rewind(0, slot=1)
        np.testing.assert_array_equal(sequences.forward([64], 64), run(backend, program, [64, 1])[64:])
