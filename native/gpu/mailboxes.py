"""Gives each value that passes between a chain's steps a place of its own, which is written once in a launch."""

from dataclasses import dataclass, field
from typing import Any

from mxtile.native.gpu.drivers.driver import ffi
from mxtile.native.gpu.launches import FLOAT, Fields, divide_up

LINE_FLOATS = 32
"""Each mailbox starts a cache line."""


def room_for(floats: int) -> int:
    return divide_up(floats, LINE_FLOATS) * LINE_FLOATS


@dataclass
class Value:
    """What a buffer holds from one write to the next."""

    buffer: Any
    floats: int
    is_input: bool = False
    is_read: bool = False
    is_final: bool = True
    mailbox: Any = ffi.NULL

    @property
    def out(self) -> Any:
        """The buffer itself gets only its last value."""
        return self.buffer if self.is_final else ffi.NULL


@dataclass
class Mailboxes:
    """Follows the reads and writes of a chain's steps, in order."""

    values: list[Value] = field(default_factory=list)
    _latest: dict[Any, Value] = field(default_factory=dict)

    def _add(self, value: Value) -> Value:
        self.values.append(value)
        self._latest[value.buffer] = value
        return value

    def read(self, buffer: Any, floats: int) -> Value:
        value = self._latest.get(buffer) or self._add(Value(buffer, floats, is_input=True))
        assert floats == value.floats
        value.is_read = True
        return value

    def write(self, buffer: Any, floats: int) -> Value:
        if earlier := self._latest.get(buffer):
            earlier.is_final = False
        return self._add(Value(buffer, floats))

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.values if value.is_input]

    def assign(self, start: Any) -> Fields:
        """Lays out the mailboxes from `start`, the inputs' last. Returns what arguments.h's `Chain` says of them."""
        results = [value for value in self.values if value.is_read and not value.is_input]
        address = start
        for value in (*results, *self.inputs):
            value.mailbox, address = address, address + room_for(value.floats) * FLOAT
        return {
            "mailboxes": start,
            "mailbox_floats": sum(room_for(value.floats) for value in results),
            "inputs": [(value.buffer, value.mailbox, value.floats) for value in self.inputs],
        }
