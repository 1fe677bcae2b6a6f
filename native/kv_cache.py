"""Chooses how a program's attention stores keys and values: in which type, and in pages or in a ring."""

from dataclasses import replace
from functools import cache

from mxtile.native.engine import REWIND_TOKENS, Limits, pages_for
from mxtile.native.ops import Attention
from mxtile.native.program import Program


def with_kv_cache(program: Program, limits: Limits) -> Program:
    """The program with a cache of the limits' type. A sliding window gets a ring if that saves memory.

    A ring holds the window, a whole batch, some tokens to rewind by, and the page that is being reused. A snapshot may
    take as much again. All the keys in a cache are rotated alike, so the context's size chooses LongRoPE's frequencies.
    """

    @cache
    def changed(op: Attention) -> Attention:
        pages = pages_for(op.window + limits.batch + REWIND_TOKENS) + 1
        ring_pages = pages if op.window and 2 * pages <= pages_for(limits.context) else 0
        rope, keeper = op.rope, op.cache_of and changed(op.cache_of)
        if rope.long_frequencies is not None and limits.context > rope.short_context:
            rope = replace(rope, frequencies=rope.long_frequencies)
        return replace(op, cache_type=limits.cache_type, ring_pages=ring_pages, rope=rope, cache_of=keeper)

    return replace(program, ops=tuple(changed(op) if isinstance(op, Attention) else op for op in program.ops))
