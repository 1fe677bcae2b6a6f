"""The callback through which long-running work reports its progress."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]
"""Called with the amount done, the total amount, and a few words on the current step."""


def silent(done: int, total: int, step: str) -> None:
    """The default callback, which does nothing."""
