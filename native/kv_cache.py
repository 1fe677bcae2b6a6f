"""Chooses how a program's attention stores keys and values: in which type, and in pages or in a ring."""

from dataclasses import replace

from mxtile.native.engine import REWIND_TOKENS, Limits, pages_for
from mxtile.native.ops import Attention, Op
from mxtile.native.program import Program


def with_kv_cache(program: Program, limits: Limits) -> Program:
    """The program with a cache of the limits' type. A sliding window gets a ring if that saves memory.

    A ring holds the window, a whole batch, some tokens to rewind by, and the page that is being reused. A snapshot may
    take as much again.
    """

    def changed(op: Op) -> Op:
        if not isinstance(op, Attention):
            return op
        pages = pages_for(op.window + limits.batch + REWIND_TOKENS) + 1
        ring_pages = pages if op.window and 2 * pages <= pages_for(limits.context) else 0
        return replace(op, cache_type=limits.cache_type, ring_pages=ring_pages)

    return replace(program, ops=tuple(map(changed, program.ops)))
