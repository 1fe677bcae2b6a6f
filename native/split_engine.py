"""Splits a program into fragments by where its ops run, and runs them in several places as one engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Protocol, TypeVar

import numpy as np

from mxtile.native.engine import Engine, Limits, Span, StateMemory, StatePool, Values
from mxtile.native.ops import Op
from mxtile.native.program import Program

Key = TypeVar("Key")


class Place(Protocol):
    """A back end, or several that work together."""

    def open(self, programs: Sequence[Program], limits: Limits) -> Engine: ...


def split(program: Program, place: Callable[[Op], Key]) -> Iterator[tuple[Key, Program]]:
    """The longest runs of ops that have one place, each as a program with the inputs and outputs that join them."""
    start = 0
    for found, ops in groupby(program.ops, place):
        stop = start + len(list(ops))
        yield found, program.fragment(start, stop)
        start = stop


def _outputs_of(span: Span) -> Span:
    dropped = len(span.tokens) - span.outputs
    return span._replace(tokens=span.tokens[dropped:], position=span.position + dropped)


class SplitEngine:
    """An engine that is made of one engine for each place. Activations pass through the host."""

    def __init__(self, programs: Sequence[Program], place: Callable[[Op], Place], limits: Limits) -> None:
        self.limits, self._place = limits, place
        self._fragments = placed = {program: list(split(program, place)) for program in programs}
        self._engines: dict[Place, Engine] = {}
        with ExitStack() as stack:
            for there in dict.fromkeys(there for parts in placed.values() for there, _ in parts):
                own = [fragment for parts in placed.values() for where, fragment in parts if where == there]
                self._engines[there] = engine = there.open(own, limits)
                stack.callback(engine.close)
            self.close = stack.pop_all().close

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        memories: dict[Op, StateMemory] = {}
        for there, engine in self._engines.items():
            memories |= engine.allocate([op for op in ops if self._place(op) == there], pages, slots).memories
        return StatePool(memories, pages, slots)

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        values = dict(inputs)
        for there, fragment in self._fragments[program]:
            if not spans:
                return {buffer: np.empty((0, buffer.width), np.float32) for buffer in program.outputs}
            given = {buffer: values[buffer] for buffer in fragment.inputs}
            values |= self._engines[there].run(fragment, spans, state, given)
            if fragment.cut < len(fragment.ops):
                spans = [_outputs_of(span) for span in spans if span.outputs]
        return {buffer: values[buffer] for buffer in program.outputs}
