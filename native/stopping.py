"""Lets another thread stop the batches that CPU engines are running, as Python handles no signal while C computes."""

FLAG = bytearray(1)
"""The stop flag, which engines read between pieces of work."""


def request() -> None:
    """Until `withdraw`, every batch soon ends in `KeyboardInterrupt`. Its engine stays usable."""
    FLAG[0] = 1


def withdraw() -> None:
    FLAG[0] = 0
