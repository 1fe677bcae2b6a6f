"""Splits a program into fragments by where its ops run, and runs them on several back ends as one engine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import TypeVar

import numpy as np

from mxtile.native.backends import Backend, select_backend
from mxtile.native.engine import Engine, Limits, Span, StateMemory, StatePool, Values
from mxtile.native.ops import Op
from mxtile.native.program import Program

Place = TypeVar("Place")

log = logging.getLogger(__name__)


def split(program: Program, place: Callable[[Op], Place]) -> Iterator[tuple[Place, Program]]:
    """The longest runs of ops that have one place, each as a program with the inputs and outputs that join them."""
    start = 0
    for found, ops in groupby(program.ops, place):
        stop = start + len(list(ops))
        yield found, program.fragment(start, stop)
        start = stop


class SplitEngine:
    """An engine that is made of one engine for each back end that `place` names. Activations pass through the host."""

    def __init__(self, programs: Sequence[Program], place: Callable[[Op], Backend], limits: Limits) -> None:
        self.limits, self._place = limits, place
        self._fragments = placed = {program: list(split(program, place)) for program in programs}
        self._engines: dict[Backend, Engine] = {}
        with ExitStack() as stack:
            for backend in dict.fromkeys(backend for parts in placed.values() for backend, _ in parts):
                own = [fragment for parts in placed.values() for where, fragment in parts if where == backend]
                self._engines[backend] = engine = backend.open(own, limits)
                stack.callback(engine.close)
            self.close = stack.pop_all().close

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        memories: dict[Op, StateMemory] = {}
        for backend, engine in self._engines.items():
            memories |= engine.allocate([op for op in ops if self._place(op) == backend], pages, slots).memories
        return StatePool(memories, pages, slots)

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        values = dict(inputs)
        for backend, fragment in self._fragments[program]:
            if not spans:
                return {buffer: np.empty((0, buffer.width), np.float32) for buffer in program.outputs}
            given = {buffer: values[buffer] for buffer in fragment.inputs}
            values |= self._engines[backend].run(fragment, spans, state, given)
            if fragment.cut < len(fragment.ops):
                spans = [span._replace(tokens=span.tokens[-span.outputs :]) for span in spans if span.outputs]
        return {buffer: values[buffer] for buffer in program.outputs}


def open_engine(backend: Backend, programs: Sequence[Program], limits: Limits) -> Engine:
    """Opens programs on a back end. The ops that it does not support go to the CPU, and a notice names them."""
    lacking = dict.fromkeys(op.kind for program in programs for op in program.ops if not backend.supports(op))
    if not lacking:
        return backend.open(programs, limits)
    cpu = select_backend(cpu=True)
    log.info("%s cannot run some ops, so the CPU does: %s", backend.name, ", ".join(lacking).replace("_", " "))
    return SplitEngine(programs, lambda op: backend if backend.supports(op) else cpu, limits)
