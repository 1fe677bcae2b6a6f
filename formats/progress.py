"""How long work says how far it is, without knowing who listens."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]
"""Called with the amount done, the whole amount, and a few words on the step in hand."""


def silent(done: int, total: int, step: str) -> None:
    """The listener for callers who have none."""
