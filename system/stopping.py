"""Lets another thread stop a call while it is in C, where Python handles no signal."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

stop_flag: ContextVar[bytearray | None] = ContextVar("stop_flag", default=None)
"""The byte that the present call reads between pieces of work. Any thread stops the call by setting it to 1."""


@contextmanager
def stoppable() -> Iterator[bytearray]:
    """Gives the calls in the block a flag of their own. Once it is set, they soon end in `KeyboardInterrupt`."""
    before = stop_flag.set(flag := bytearray(1))
    try:
        yield flag
    finally:
        stop_flag.reset(before)
